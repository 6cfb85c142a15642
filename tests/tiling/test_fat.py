import numpy as np
import pytest
from PIL import Image
from scipy import spatial

import wsikit
from tests.builders import tissue_on_glass
from wsikit.tiling.detection import detect_tissue
from wsikit.tiling.fat import find_fat

MPP = 8
SIDE_PX = 400
GLASS = 243
PIECE = np.s_[50:350, 50:350]


def net(darkness):
    """How much darker than glass a field is, of cells about 80 µm wide with walls of one pixel."""
    random = np.random.default_rng(0)
    lattice = np.mgrid[0:SIDE_PX:10, 0:SIDE_PX:10].reshape(2, -1).T
    centres = lattice + random.uniform(-4, 4, lattice.shape)
    _, cells = spatial.KDTree(centres).query(np.indices((SIDE_PX, SIDE_PX)).transpose(1, 2, 0))
    walls = (cells != np.roll(cells, 1, 0)) | (cells != np.roll(cells, 1, 1))
    return walls[..., None] * np.array(darkness)


def on_glass(darkness, noise=0.5):
    pixels = np.random.default_rng(1).normal(GLASS, noise, (SIDE_PX, SIDE_PX, 3))
    pixels[PIECE] -= darkness[PIECE]
    return pixels.round().clip(0, 255).astype(np.uint8)


def fat_in(pixels):
    found = detect_tissue(pixels, MPP)
    return find_fat(pixels, found.tissue, found.pen | found.obscured, MPP)


def test_pale_fat_has_its_true_area(tmp_path):
    pixels = on_glass(net((2, 6, 3)))
    assert detect_tissue(pixels, MPP).tissue[PIECE].mean() < 0.5
    enlarged = pixels.repeat(2, axis=0).repeat(2, axis=1)
    Image.fromarray(enlarged).save(tmp_path / "a.png")
    with wsikit.open_slide(tmp_path / "a.png", mpp=MPP / 2) as slide:
        tissue = wsikit.find_tissue(slide)
    assert tissue.mask.mean() == pytest.approx((300 / SIDE_PX) ** 2, rel=0.05)


def test_a_lumen_and_the_space_between_fragments_stay_glass():
    darkness = net((2, 6, 3))
    darkness[:, 185:215] = 0
    darkness[100:140, 90:130] = 0
    fat = fat_in(on_glass(darkness))
    assert fat[200:340, 60:175].all()
    assert not fat[:, 190:210].any()
    assert not fat[108:132, 98:122].any()


def test_fat_keeps_clear_of_ink():
    pixels = on_glass(net((2, 6, 3)))
    pixels[190:200, 20:380] = 30, 130, 80
    fat = fat_in(pixels)
    assert fat[60:180, 60:340].all()
    assert not fat[188:202].any()


def test_a_net_of_grey_scratches_is_not_fat():
    assert not fat_in(on_glass(net((8, 8, 8)))).any()


def test_scattered_pink_dust_is_not_fat():
    specks = np.random.default_rng(2).random((SIDE_PX, SIDE_PX, 1)) < 0.02
    assert not fat_in(on_glass(specks * np.array((3, 8, 4)))).any()


@pytest.mark.parametrize("noise", [1, 2, 4, 8])
def test_noisy_glass_is_not_fat_even_beside_unscanned_white(noise):
    pixels = on_glass(net((0, 0, 0)), noise)
    pixels[:, 150:] = 255
    assert not fat_in(pixels).any()


@pytest.mark.parametrize("look", [{}, {"kind": "stroma", "strength": 0.15}])
def test_a_section_with_no_fat_gains_nothing(look):
    pixels = tissue_on_glass((SIDE_PX, SIDE_PX), mpp=MPP, **look)
    assert not fat_in(pixels).any()
