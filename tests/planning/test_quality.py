"""Ink on tissue, folds and gross blur are flagged at any resolution, and clean slides are not."""

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

import wsikit
from wsikit.slides.synthetic import section_painter

MPP, SIDE_PX = 4, 1024
ROWS, COLUMNS = np.indices((SIDE_PX, SIDE_PX))
DOT_MM2 = np.pi * 0.15**2


@pytest.fixture(scope="module")
def section():
    """4 mm wide, with stroma, a tumour and lymphocytes."""
    shrink = 8
    return section_painter((SIDE_PX * shrink,) * 2)(0, 0, SIDE_PX, shrink)


def planned(pixels, tmp_path, mpp=MPP):
    Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / "a.png", compress_level=1)
    slide = wsikit.open_slide(tmp_path / "a.png", mpp=mpp)
    return wsikit.plan_tiles(slide, tile_px=64, mpp=mpp)


def with_dot(pixels, colour, row=450, column=390):
    cover = 0.9 * (np.hypot(ROWS - row, COLUMNS - column) * MPP < 150)[..., None]
    return pixels * (1 - cover) + cover * colour


def test_a_clean_section_has_no_flag(section, tmp_path):
    plan = planned(section, tmp_path)
    assert (plan.flags, plan.quality["inked_tissue_mm2"], plan.quality["folded_mm2"]) == ((), 0, 0)


@pytest.mark.parametrize(
    "colour", [(20, 120, 80), (20, 50, 170), (15, 15, 15), (200, 30, 40), (90, 20, 150)]
)
def test_a_dot_on_tissue_is_flagged_with_the_area_that_it_hides(section, tmp_path, colour):
    plan = planned(with_dot(section, colour), tmp_path)
    assert plan.flags == ("pen",)
    assert plan.quality["inked_tissue_mm2"] == pytest.approx(DOT_MM2, rel=0.25)
    assert any(note.startswith("Ink hides about 0.0") for note in plan.notes)


@pytest.mark.parametrize("light", [0.1, 0.2, 0.27, 0.35])
def test_a_black_dot_that_lets_light_through_is_flagged(section, tmp_path, light):
    is_inked = np.hypot(ROWS - 450, COLUMNS - 390) * MPP < 150
    plan = planned(np.where(is_inked[..., None], section * light, section), tmp_path)
    assert plan.flags == ("pen",)
    assert plan.quality["inked_tissue_mm2"] == pytest.approx(DOT_MM2, rel=0.25)


@pytest.mark.parametrize("light", [(0.3, 0.3, 0.3), (0.43, 0.16, 0.63)], ids=["black", "violet"])
def test_a_cross_is_flagged_with_the_area_that_it_hides(section, tmp_path, light):
    offsets_um = np.abs([ROWS - 450, COLUMNS - 390]) * MPP
    is_inked = (offsets_um.min(axis=0) < 80) & (offsets_um.max(axis=0) < 300)
    plan = planned(np.where(is_inked[..., None], section * light, section), tmp_path)
    assert plan.flags == ("pen",)
    inked_mm2 = is_inked.sum() * MPP**2 / 1e6
    assert plan.quality["inked_tissue_mm2"] == pytest.approx(inked_mm2, rel=0.25)


def test_a_dot_on_glass_hides_nothing(section, tmp_path):
    plan = planned(with_dot(section, (20, 120, 80), row=80, column=80), tmp_path)
    assert (plan.flags, plan.quality["inked_tissue_mm2"]) == ((), 0)


@pytest.mark.parametrize(("width_um", "slope"), [(100, 0.1), (300, 0.9)])
def test_a_fold_is_flagged_with_its_area(section, tmp_path, width_um, slope):
    from_middle_um = np.abs(ROWS - 500 - slope * (COLUMNS - 450)) * MPP / np.hypot(1, slope)
    band = (from_middle_um < width_um / 2) & (np.hypot(ROWS - 500, COLUMNS - 450) < 300)
    upper_layer = np.roll(section, (9, 14), (0, 1)) / 245
    plan = planned(np.where(band[..., None], section * upper_layer.clip(0, 1), section), tmp_path)
    assert plan.flags == ("fold",)
    assert plan.quality["folded_mm2"] == pytest.approx(band.sum() * MPP**2 / 1e6, rel=0.5)


@pytest.mark.parametrize(("mpp", "sigma_px"), [(1, 5), (4, 2)])
def test_gross_blur_on_part_of_a_coarse_slide_is_flagged(tmp_path, mpp, sigma_px):
    sharp = section_painter((SIDE_PX * 2 * mpp,) * 2)(0, 0, SIDE_PX, 2 * mpp)
    pixels = sharp.copy()
    pixels[:, :420] = ndimage.gaussian_filter(sharp, (sigma_px, sigma_px, 0))[:, :420]
    assert "blur" not in planned(sharp, tmp_path, mpp).flags
    assert "blur" in planned(pixels, tmp_path, mpp).flags


@pytest.mark.parametrize(
    ("name", "mpp"), [("CMU-1-Small-Region.svs", None), ("breast-frozen-section.jpg", 0.69)]
)
def test_real_clean_slides_have_no_flag(real_data, name, mpp):
    slide = wsikit.open_slide(real_data / "slides" / name, mpp=mpp)
    assert wsikit.plan_tiles(slide, tile_px=128, mpp=1).flags == ()
