import numpy as np
import pytest

import wsikit
from tests.builders import tissue_on_glass, write_svs
from tests.viewing.marked import MARK, write_marked
from wsikit.errors import WsikitError
from wsikit.slides.geometry import Box
from wsikit.viewing.scene import open_scene

MARK_AND_GLASS = Box(MARK.x - MARK.width, MARK.y, 2 * MARK.width, MARK.height)


@pytest.mark.parametrize("has_moved", [False, True])
def test_a_picture_of_a_box_comes_from_the_slide_or_else_its_thumbnail(tmp_path, has_moved):
    store = write_marked(tmp_path, mpp=(0.25, 0.5))
    if has_moved:
        (tmp_path / "marked.tif").unlink()
    scene = open_scene(store)
    assert (scene.slide is None) == has_moved
    assert (scene.name, scene.mpp) == ("marked.tif", (0.25, 0.5))
    picture = scene.picture(MARK_AND_GLASS, 100)
    assert picture.shape == (50, 100, 3)
    np.testing.assert_allclose(picture[2:-2, :48], 235, atol=3)
    np.testing.assert_allclose(picture[2:-2, 52:-2], 60, atol=3)


def test_a_resolution_is_typed_only_once_for_a_slide_with_examples(tmp_path, tiny_model):
    path = write_svs(tmp_path / "a.svs", mpp=None)
    assert open_scene(path).mpp is None
    with wsikit.teach(path, backbone=tiny_model.folder, mpp=0.7) as session:
        session.slides[0].label_tiles([0], "stroma")
    assert open_scene(path).mpp == (0.7, 0.7)


def test_features_have_no_scene(tmp_path, tiny_model):
    slide = write_svs(tmp_path / "a.svs", tissue_on_glass((640, 640)))
    [row] = wsikit.embed(slide, tiny_model.folder, tmp_path / "features", tile_px=128)
    with pytest.raises(WsikitError, match="holds features, which have no picture"):
        open_scene(row.result)
