"""A resolution or a tile size that cannot be right is flagged or refused."""

import pickle

import numpy as np
import pytest
from scipy import ndimage

import wsikit
from tests import builders
from tests.slides.making import reduced
from wsikit.errors import UsageError, WsikitError
from wsikit.results.flags import Flag
from wsikit.slides.synthetic import tissue_pixels

PIXELS = builders.tissue_on_glass()


def test_mpp_wins_over_a_writers_default_which_is_otherwise_flagged(tmp_path, tiny_model):
    path = builders.write_ome_tiff(tmp_path / "a.ome.tif", PIXELS, mpp=1.0)
    given = wsikit.plan_tiles(wsikit.open_slide(path, mpp=0.5), tiny_model)
    assert given.source.mpp == (0.5, 0.5)
    assert given.notes == ("The file states 1 µm/px, and the given 0.5 µm/px is used.",)
    assert Flag.DOUBTFUL_RESOLUTION in wsikit.plan_tiles(path, tiny_model).flags
    confirmed = wsikit.plan_tiles(wsikit.open_slide(path, mpp=1.0), tiny_model)
    assert (confirmed.notes, Flag.DOUBTFUL_RESOLUTION in confirmed.flags) == ((), False)


def test_any_other_conflict_is_stated_and_rounding_is_none(tmp_path):
    path = builders.write_svs(tmp_path / "a.svs", mpp=0.499)
    slide = pickle.loads(pickle.dumps(wsikit.open_slide(path, mpp=0.25)))
    assert slide.mpp == (0.499, 0.499)
    assert "The given 0.25 µm/px is not used" in slide.notes[0]
    assert "given 0.25 µm/px is used" in wsikit.open_slide(path, override_mpp=0.25).notes[0]
    assert wsikit.open_slide(path, mpp=0.5).notes == ()


def test_a_true_tag_wins_over_a_default_in_the_ome_description(tmp_path):
    tags = {"resolution": (40_000, 40_000), "resolutionunit": "CENTIMETER"}
    path = builders.write_ome_tiff(tmp_path / "a.ome.tif", PIXELS, mpp=1.0, **tags)
    assert wsikit.open_slide(path).mpp == (0.25, 0.25)


def test_tissue_longer_than_a_glass_slide_is_flagged(tmp_path):
    path = builders.write_tiff(tmp_path / "a.tif", tissue_pixels((3000, 200)), mpp=None)
    [tiled] = wsikit.tile(path, tmp_path / "out", mpp=40, target_mpp=40, tile_px=200)
    assert "120 mm long" in tiled.notes[0]


@pytest.mark.parametrize(
    ("kind", "coarser_by", "is_flagged"),
    [("stroma", 1, False), ("stroma", 4, True), ("tumor", 1, False), ("tumor", 8, True)],
)
def test_tissue_that_is_far_coarser_than_mpp_says_is_flagged(
    tmp_path, tiny_model, kind, coarser_by, is_flagged
):
    field = reduced(tissue_pixels((1536, 1536), kind), coarser_by)
    path = builders.write_image(tmp_path / "a.bmp", np.tile(field, (4, 4, 1))[:768, :768])
    plan = wsikit.plan_tiles(wsikit.open_slide(path, mpp=0.5), tiny_model)
    assert (Flag.DOUBTFUL_RESOLUTION in plan.flags) == is_flagged
    assert ("mpp column" in " ".join(plan.notes)) == is_flagged


@pytest.mark.parametrize(
    ("name", "is_flagged"),
    [
        ("breast-frozen-section.jpg", False),
        ("TCGA-A1-A0SB-low-power.jpg", True),
        ("tcga-cr-7395-01a-01-ts1.svs", True),
    ],
)
def test_one_mpp_for_two_real_slides_is_doubted_for_the_coarser(real_data, name, is_flagged):
    slide = wsikit.open_slide(real_data / "slides" / name, mpp=0.69)
    plan = wsikit.plan_tiles(slide, "colorectal_fast")
    assert (Flag.DOUBTFUL_RESOLUTION in plan.flags) == is_flagged


def test_a_sharp_picture_with_no_spots_of_a_nucleus_size_is_doubted(tmp_path, tiny_model):
    noise = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(768, 768)), 1.2)
    density = (0.8 + 0.15 * noise / noise.std())[..., None] * (0.45, 0.85, 0.3)
    path = builders.write_image(tmp_path / "a.bmp", (243 * np.exp(-density)).astype(np.uint8))
    plan = wsikit.plan_tiles(wsikit.open_slide(path, mpp=0.5), tiny_model)
    assert Flag.DOUBTFUL_RESOLUTION in plan.flags


def test_tiles_that_glass_would_outvote_are_refused(tmp_path):
    path = builders.write_svs(tmp_path / "a.svs", PIXELS)
    with pytest.raises(WsikitError, match="so much glass"):
        wsikit.plan_tiles(path, "colorectal_fast", tile_px=4000)
    full = builders.write_svs(tmp_path / "b.svs", tissue_pixels((1200, 900)))
    assert len(wsikit.plan_tiles(full, "colorectal_fast", tile_px=4000)) == 1


@pytest.mark.parametrize("tile_px", [1200, 1400])
def test_tiles_are_refused_if_glass_could_outvote_each_class_in_all_of_them(tmp_path, tile_px):
    path = builders.write_svs(
        tmp_path / "a.svs", builders.tissue_on_glass((2100, 1500), (300, 300, 1200, 900))
    )
    with pytest.raises(WsikitError, match="so much glass"):
        wsikit.plan_tiles(path, "colorectal_fast", tile_px=tile_px)
    assert len(wsikit.plan_tiles(path, "colorectal_fast", tile_px=300)) >= 12


@pytest.mark.parametrize("model", ["colorectal_fast", None])
def test_tiles_of_one_pixel_are_refused(tmp_path, model):
    with pytest.raises(UsageError, match="at least"):
        wsikit.plan_tiles(builders.write_svs(tmp_path / "a.svs", PIXELS), model, tile_px=1)
