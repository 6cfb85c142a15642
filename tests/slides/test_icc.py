from dataclasses import replace

import numpy as np
import pytest
from PIL import ImageCms

import wsikit
from tests import builders
from tests.slides.making import dataset, write_dicom, write_dicom_level
from wsikit.errors import WsikitError
from wsikit.slides.synthetic import tissue_pixels

TRUE = builders.tissue_on_glass((640, 512))
STORED = TRUE[..., ::-1].copy()
_SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
# A scanner whose first channel is sRGB's blue, and whose third is its red.
SWAPPED = _SRGB.replace(b"rXYZ", b"....").replace(b"bXYZ", b"rXYZ").replace(b"....", b"bXYZ")
PATHS = [dataset(ICCProfile=SWAPPED)]
WRITERS = {
    "a.tif": lambda path: builders.write_tiff(path, STORED, iccprofile=SWAPPED, tile=(128, 128)),
    "a.svs": lambda path: builders.write_tiff(
        path, STORED, iccprofile=SWAPPED, tile=(128, 128), description="Aperio\n|MPP = 0.5"
    ),
    "a.png": lambda path: builders.write_image(path, STORED, icc_profile=SWAPPED),
    "a.dcm": lambda path: write_dicom(path, STORED, OpticalPathSequence=PATHS),
    "stack.dcm": lambda path: write_dicom_level(path, [STORED] * 2, OpticalPathSequence=PATHS),
}


def distance(pixels, other):
    return np.abs(np.asarray(pixels, int) - other).max()


@pytest.mark.parametrize("name", WRITERS)
def test_a_picture_gets_the_profile_and_a_read_does_not(tmp_path, name):
    WRITERS[name](tmp_path / name)
    slide = wsikit.open_slide(tmp_path / name)
    assert distance(slide.thumbnail(640), TRUE) <= 1
    assert distance(slide.read_box(slide.bounds, (640, 512)), STORED) == 0


def test_the_card_decides_what_a_network_sees(tmp_path, tiny_model):
    def scores(path, model):
        return wsikit.predict(path, model, precision="fp32", stain="macenko")

    profiled = WRITERS["a.tif"](tmp_path / "a.tif")
    true = builders.write_tiff(tmp_path / "true.tif", TRUE)
    untagged = builders.write_tiff(tmp_path / "untagged.tif", STORED)
    seen = tiny_model.preprocessing.model_copy(update={"icc": True})
    managed = replace(tiny_model, card=tiny_model.card.model_copy(update={"preprocessing": seen}))
    assert np.allclose(scores(profiled, managed).values, scores(true, tiny_model).values, atol=0.02)

    plain = wsikit.predict(profiled, tiny_model, stain="none")
    assert np.array_equal(plain.values, wsikit.predict(untagged, tiny_model, stain="none").values)
    assert distance(plain.thumbnail.values, TRUE) <= 1
    assert not tiny_model.card.preprocessing.icc


def test_a_damaged_profile_stops_only_a_model_that_needs_it(tmp_path):
    slide = wsikit.open_slide(builders.write_tiff(tmp_path / "a.tif", TRUE, iccprofile=b"x" * 200))
    assert distance(slide.thumbnail(640), TRUE) == 0
    with pytest.raises(WsikitError, match="damaged ICC profile"):
        slide.to_srgb(TRUE, strict=True)


def test_tiles_that_lost_their_profile_do_not_train_a_model_that_applies_one(tmp_path, tiny_model):
    rows = ["path,label,patient"]
    for seed, label in enumerate(["a", "b"]):
        pixels = tissue_pixels((256, 128), seed=seed)
        builders.write_tiff(tmp_path / f"{label}.tif", pixels, iccprofile=SWAPPED)
        rows.append(f"{label}.tif,{label},{seed}")
    (table := tmp_path / "slides.csv").write_text("\n".join(rows))
    wsikit.tile(table, tmp_path / "cut", tile_px=128, mpp=0.5, workers=0)
    with pytest.raises(WsikitError, match="lack their slide's ICC profile"):
        wsikit.train(
            tmp_path / "cut/tiles.csv", tiny_model, tmp_path / "out", icc=True, unscored=True
        )
