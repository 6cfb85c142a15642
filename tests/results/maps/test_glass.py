import numpy as np
import pytest

import wsikit
from tests.builders import tissue_on_glass, write_svs
from tests.tiny_models import write_tiny_model
from wsikit.results.maps.glass import bare_glass
from wsikit.tiling.detection import detect_tissue

MPP = 2
SIZE = 600, 500
PIECE = 100, 100, 400, 300


def glass_in(pixels, called_glass=None):
    tissue = detect_tissue(pixels, MPP).tissue
    if called_glass is None:
        called_glass = np.zeros_like(tissue)
    return bare_glass(pixels, tissue, called_glass, MPP)


def test_the_bays_of_a_piece_have_no_area_under_a_model_with_no_class_for_glass(tmp_path):
    pixels = tissue_on_glass(SIZE, PIECE, mpp=MPP)
    for left in range(140, 460, 80):
        pixels[100:180, left : left + 40] = pixels[:80, :40]
    slide = write_svs(tmp_path / "a.svs", pixels.repeat(2, axis=0).repeat(2, axis=1), mpp=MPP / 2)
    (tmp_path / "model").mkdir()
    scores = wsikit.predict(slide, write_tiny_model(tmp_path / "model"), stain="none")
    true_mm2 = (400 * 300 - 4 * 80 * 40) * MPP**2 / 1e6
    assert sum(scores.areas.values()) == pytest.approx(true_mm2, rel=0.03)


def test_an_enclosed_space_goes_whole_if_the_model_calls_a_part_of_it_glass():
    pixels = tissue_on_glass(SIZE, PIECE, mpp=MPP)
    pixels[220:260, 260:340] = pixels[:40, :80]
    assert not glass_in(pixels)[220:260, 260:340].any()
    called_glass = np.zeros(pixels.shape[:2], bool)
    called_glass[200:300, 200:300] = True
    assert glass_in(pixels, called_glass)[225:255, 265:335].all()


@pytest.mark.parametrize("look", [{"kind": "fat"}, {"kind": "stroma", "strength": 0.15}])
def test_fat_and_pale_tissue_are_not_glass(look):
    assert not glass_in(tissue_on_glass(SIZE, PIECE, mpp=MPP, **look)).any()


def test_a_dark_border_is_not_taken_for_the_colour_of_glass():
    pixels = tissue_on_glass(SIZE, (0, 0, *SIZE), mpp=MPP)
    pixels[:, :100] = 20
    assert not glass_in(pixels).any()
