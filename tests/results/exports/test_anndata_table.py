import numpy as np
import pytest

import wsikit
from wsikit.slides.synthetic import write_slide

pytestmark = pytest.mark.anndata


@pytest.fixture(scope="module")
def slide(tmp_path_factory):
    pytest.importorskip("anndata")
    write_slide(path := tmp_path_factory.mktemp("slide") / "a.svs", (1536, 1152))
    return path


def test_features_and_centres_survive_anndatas_own_file(slide, tiny_model, tmp_path):
    import anndata

    result = wsikit.embed(slide, tiny_model.folder, tmp_path / "features", tile_px=128)[0].open()
    result.to_anndata().write_h5ad(tmp_path / "a.h5ad")
    tiles = anndata.read_h5ad(tmp_path / "a.h5ad")
    np.testing.assert_array_equal(tiles.X, result.features[:])
    np.testing.assert_allclose(tiles.obsm["spatial"], result.boxes_level0[:, :2] + 64)
    assert list(tiles.uns["wsikit"]["mpp"]) == [0.5, 0.5]


def test_a_regions_tiles_lie_on_their_own_pixels_of_the_picture(slide, tiny_model):
    scores = wsikit.predict(slide, tiny_model, region=(512, 384, 512, 384))
    tiles = scores.to_anndata()
    assert list(tiles.obs["predicted"]) == list(scores.to_frame()["predicted"])
    library = tiles.uns["spatial"]["a.svs"]
    picture, scale = library["images"]["hires"], library["scalefactors"]["tissue_hires_scalef"]
    with wsikit.open_slide(slide) as opened:
        for box in scores.boxes_level0:
            x, y, width, height = np.round(box * scale).astype(int)
            shown = picture[y : y + height, x : x + width].mean((0, 1))
            np.testing.assert_allclose(shown, opened.read_box(box, (16, 16)).mean((0, 1)), atol=4)
