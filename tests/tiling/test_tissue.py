import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

from tests import builders
from wsikit.slides.geometry import Box
from wsikit.slides.opening import open_slide
from wsikit.slides.synthetic import tissue_pixels
from wsikit.tiling.detection import detect_tissue, opened
from wsikit.tiling.grid import TileSpec, lay_grid
from wsikit.tiling.tissue import TissueMask, find_tissue, keep_tissue
from wsikit.tiling.windows import read_boxes

SIZE, PIECE = (400, 300), (40, 50, 160, 200)
INSIDE, AROUND = np.s_[60:240, 50:190], np.s_[40:260, 30:210]


def section(**look):
    return builders.tissue_on_glass(SIZE, PIECE, mpp=2, **look)


def assert_only_the_piece(pixels):
    tissue, pen, *_ = detect_tissue(pixels, 2)
    assert tissue[INSIDE].mean() > 0.97
    assert tissue.sum() == tissue[AROUND].sum()
    return pen


@pytest.mark.parametrize(
    "look", [{"kind": "fat"}, {"kind": "stroma", "strength": 0.15}, {"strength": 2.5}]
)
def test_fat_pale_and_dark_tissue_are_kept(look):
    assert not assert_only_the_piece(section(**look)).any()


@pytest.mark.parametrize("look", [{}, {"kind": "fat"}, {"kind": "stroma", "strength": 0.2}])
def test_a_field_with_no_glass_is_kept_whole(look):
    assert detect_tissue(tissue_pixels(SIZE, mpp=2, **look), 2)[0].mean() > 0.95


@pytest.mark.parametrize(
    "ink", [(30, 70, 170), (40, 40, 160), (120, 160, 230), (30, 130, 80), (25, 25, 30)]
)
def test_pen_is_not_tissue_on_glass_or_over_tissue(ink):
    pixels = section()
    pixels[20:280, 300:330] = ink
    assert assert_only_the_piece(pixels)[30:270, 305:325].all()
    pixels[130:160, 20:330] = pixels[130:160, 20:330] * 0.1 + np.multiply(ink, 0.9)
    tissue, *_ = detect_tissue(pixels, 2)
    assert not tissue[130:160].any()
    assert tissue[60:100, 50:190].all()


@pytest.mark.parametrize("ink", [(215, 45, 60), (235, 110, 130), (120, 50, 170)])
def test_red_or_violet_is_pen_on_glass_and_tissue_within_a_section(tmp_path, ink):
    pixels = builders.tissue_on_glass((800, 600), (40, 50, 300, 300), mpp=2)
    uneven = np.linspace(0.7, 1, 560)[:, None, None] * ink
    pixels[20:580, 600:720] = np.random.default_rng(0).normal(uneven, 2, (560, 120, 3)).clip(0, 255)
    pixels[150:250, 150:250] = ink
    with open_slide(builders.write_svs(tmp_path / "a.svs", pixels, mpp=2)) as slide:
        tissue = find_tissue(slide)
    assert tissue.mask[55:345, 45:335].all()
    assert not tissue.mask[:, 400:].any()
    assert tissue.pen_fraction == pytest.approx(0.43, abs=0.03)


def tissue_of(pixels, tmp_path):
    with open_slide(builders.write_svs(tmp_path / "a.svs", pixels, mpp=2)) as slide:
        return find_tissue(slide)


@pytest.mark.parametrize("cover", [None, 0.7, 1])
@pytest.mark.parametrize("ink", [(215, 45, 60), (235, 110, 130), (120, 50, 170)])
def test_red_or_violet_pen_is_followed_across_the_tissue(tmp_path, ink, cover):
    pixels = builders.tissue_on_glass((600, 500), (100, 50, 400, 400), mpp=2)
    under = pixels[220:280, 20:580]
    clear = under * np.divide(ink, 245)
    under[:] = clear if cover is None else under * (1 - cover) + np.multiply(ink, cover)
    tissue = tissue_of(pixels, tmp_path)
    assert not tissue.mask[220:280].any()
    assert tissue.mask[60:195, 110:490].all()
    assert tissue.mask[305:440, 110:490].all()
    assert tissue.pen_fraction == pytest.approx(0.2, abs=0.05)
    grid = keep_tissue(lay_grid(tissue.box, None, TileSpec((50, 50))), tissue)
    assert set(grid.boxes_level0[:, 1]) == {50, 100, 150, 300, 350, 400}


@pytest.mark.parametrize("blur_um", [4, 8])
@pytest.mark.parametrize("kind", ["tumor", "stroma", "lymphocytes"])
def test_a_fragment_out_of_focus_is_not_pen(tmp_path, kind, blur_um):
    pixels = builders.tissue_on_glass((600, 500), (100, 50, 200, 300), kind, mpp=2)
    tissue = tissue_of(ndimage.gaussian_filter(pixels, blur_um / 2, axes=(0, 1)), tmp_path)
    assert tissue.mask[60:340, 110:290].all()
    assert tissue.pen_fraction == 0


@pytest.mark.parametrize("look", [{"kind": "fat"}, {"kind": "stroma", "strength": 0.2}, {}])
@pytest.mark.parametrize("glass", [(226, 208, 228), (240, 190, 215), (240, 230, 180), (150,) * 3])
def test_faint_tissue_is_kept_on_any_tint_beside_white(look, glass):
    pixels = (section(**look) * np.divide(glass, 245)).astype(np.uint8)
    pixels[:, 300:] = 255
    assert_only_the_piece(pixels)


def test_colloid_on_pure_white_glass_is_not_the_glass():
    pixels = section()
    pixels[pixels.min(-1) > 240] = 255
    pixels[120:180, 90:150] = 240, 205, 225
    assert detect_tissue(pixels, 2).glass is None


def test_black_borders_scan_blocks_and_coverslip_edges_are_background():
    pixels = section()
    pixels[:, 370:] = pixels[:20] = 0
    pixels[100:200, 230:300] = 222, 220, 223
    pixels[20:, 320:326] = 110, 112, 108
    pixels[20:, 340:343] = 170, 150, 180
    assert not assert_only_the_piece(pixels).any()


@pytest.mark.parametrize("noise", [0, 3, 8])
@pytest.mark.parametrize(
    "tint", [(255, 255, 255), (242, 226, 238), (240, 232, 205), (205, 225, 240), (190, 190, 190)]
)
@pytest.mark.parametrize("mpp", [0.5, 8])
def test_blank_glass_has_no_tissue(tint, noise, mpp):
    shading = np.linspace(0.92, 1, 200)[:, None, None]
    pixels = np.random.default_rng(0).normal(shading * tint, noise, (200, 240, 3))
    assert not detect_tissue(pixels.clip(0, 255).astype(np.uint8), mpp)[0].any()


def test_tinted_glass_beside_white_padding_is_background():
    pixels = (section() * np.array([0.99, 0.95, 0.99])).astype(np.uint8)
    pixels[:, 300:] = 255
    assert_only_the_piece(pixels)


def test_the_mask_lines_up_with_scanned_bounds(tmp_path):
    with open_slide(builders.write_scn(tmp_path / "a.scn", section(), mpp=2)) as slide:
        mask = pickle.loads(pickle.dumps(find_tissue(slide)))
    assert mask.box == (512, 256, *SIZE)
    shares = mask.fractions([(552, 306, 160, 200), (632, 306, 160, 200), (0, 0, 500, 500)])
    assert shares == pytest.approx([1, 0.5, 0], abs=0.03)


def test_an_unreadable_area_is_tried_not_taken_for_background(tmp_path):
    path = builders.write_svs(tmp_path / "a.svs", builders.glass((768, 512)), downsamples=(1,))
    with open_slide(builders.corrupt_tile(path, (300, 300))) as slide:
        grid = keep_tissue(lay_grid(slide.bounds, None, TileSpec((256, 256))), find_tissue(slide))
        assert grid.cells.tolist() == [[1, 1]]
        assert not read_boxes(slide, grid.boxes_level0, (256, 256))[1].any()


def test_an_image_far_smaller_than_a_tile_keeps_its_tile(tmp_path):
    slide = open_slide(builders.write_image(tmp_path / "a.png", size=(40, 40)))
    grid = lay_grid(slide.bounds, None, TileSpec((224, 224)))
    assert len(keep_tissue(grid, find_tissue(slide))) == 1


seeded = settings(max_examples=40, derandomize=True, deadline=None, database=None)


@seeded
@given(
    st.integers(0, 999),
    st.tuples(*[st.floats(0.2, 1)] * 2),
    st.integers(30, 400),
    st.floats(0, 0.6),
)
def test_a_tile_is_kept_by_its_share_of_ragged_tissue(seed, mpp, tile_px, overlap):
    pixels = np.random.default_rng(seed).random((8, 10)).repeat(5, 0).repeat(4, 1) < 0.2
    mask = TissueMask(pixels, Box(300, 700, 1200, 1000), np.empty(0), 0, mpp=0.01)
    whole = lay_grid(mask.box, mpp, TileSpec((tile_px, tile_px), int(tile_px * overlap), 0.5))
    kept = set(map(tuple, keep_tissue(whole, mask).cells.tolist()))
    x, y, width, height = whole.boxes_level0.T

    def overlaps(starts, lengths, edges):
        ends = (starts + lengths)[:, None]
        return np.diff(edges.clip(starts[:, None], ends), axis=1)

    across = overlaps(x, width, np.linspace(300, 1500, 41))
    down = overlaps(y, height, np.linspace(700, 1700, 41))
    shares = (down @ pixels * across).sum(1) / np.minimum(whole.tile_level0, (1200, 1000)).prod()
    is_kept = np.array([tuple(cell) in kept for cell in whole.cells.tolist()])
    assert is_kept[shares > 0.1001].all()
    assert not is_kept[shares < 0.0999].any()


@seeded
@given(*[st.integers(0, 60)] * 2, st.integers(40, 300), st.floats(0, 0.6))
def test_tiles_cover_the_tissue_up_to_a_fringe(left, top, tile_px, overlap):
    pixels = np.zeros((100, 100), bool)
    pixels[top:, left:] = True
    mask = TissueMask(pixels, Box(300, 700, 1000, 1000), np.empty(0), 0)
    spec = TileSpec((tile_px, tile_px), int(tile_px * overlap))
    grid = keep_tissue(lay_grid(mask.box, None, spec), mask)
    covered = np.zeros((1400, 1400), bool)
    for x, y, _, _ in (grid.boxes_level0 - (300, 700, 0, 0)).astype(int):
        covered[y : y + tile_px, x : x + tile_px] = True
    fringe = tile_px // 3
    assert covered[top * 10 + fringe : 1000 - fringe, left * 10 + fringe : 1000 - fringe].all()
    assert (mask.fractions(grid.boxes_level0) > 0).all()


@pytest.mark.parametrize("side_px", [1, 3, 5, 13, 61])
def test_an_opening_is_scipys(side_px):
    plane = np.random.default_rng(0).random((23, 40))
    expected = ndimage.maximum_filter(ndimage.minimum_filter(plane, side_px), side_px)
    assert np.array_equal(opened(plane, side_px), expected)
    assert np.array_equal(opened(plane > 0.02, side_px), expected > 0.02)
