import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from tests import builders
from wsikit.errors import WsikitError
from wsikit.slides.formats.scanner import OpenSlideReader
from wsikit.slides.geometry import Box
from wsikit.slides.opening import open_slide
from wsikit.slides.slide import Slide
from wsikit.slides.synthetic import tissue_pixels
from wsikit.tiling.grid import TileSpec, lay_grid
from wsikit.tiling.windows import read_boxes

PIXELS = builders.tissue_on_glass((1203, 901), (100, 100, 1000, 700))


def through_openslide(path):
    return Slide(path, OpenSlideReader(path), (0.5, 0.5))


@pytest.fixture(scope="module")
def svs(tmp_path_factory):
    with open_slide(builders.write_svs(tmp_path_factory.mktemp("svs") / "a.svs", PIXELS)) as slide:
        yield slide


@pytest.mark.parametrize("mpp", [(0.25, 0.25), (0.46, 0.46), (0.5, 0.5), (0.25, 0.4)])
def test_a_region_covers_the_same_tissue_at_any_resolution(tmp_path, mpp):
    side_um = 230
    pixels = builders.position_pixels([round(side_um / side_mpp) for side_mpp in mpp])
    with open_slide(builders.write_tiff(tmp_path / "a.tif", pixels, mpp=mpp)) as slide:
        region = slide.read_region((50 / mpp[0], 80 / mpp[1]), (200, 100), 0.5)
    across_um, down_um = (region[..., channel] / 255 * side_um for channel in (0, 1))
    assert np.allclose(across_um, 50 + (np.arange(200) + 0.5) / 2, atol=1)
    assert np.allclose(down_um.T, 80 + (np.arange(100) + 0.5) / 2, atol=1)


@pytest.mark.parametrize("opener", [open_slide, through_openslide])
@pytest.mark.parametrize("scale", [1.3, 2, 4, 4.4, 8])
def test_a_spot_at_the_far_corner_is_in_place_at_every_level(tmp_path, opener, scale):
    pixels = np.full((1001, 2001, 3), 255, np.uint8)
    pixels[900:932, 1900:1932] = 0
    with opener(builders.write_svs(tmp_path / "a.svs", pixels)) as slide:
        corner = np.array([1916, 916]) - 8.3 * scale - 16
        size = int(16 + 32 / scale)
        ink = 255.0 - slide.read_box(Box(*corner, size * scale, size * scale), (size, size))[..., 1]
    centre = [np.average(np.arange(size) + 0.5, weights=ink.sum(axis)) for axis in (0, 1)]
    assert np.allclose(centre, ([1916, 916] - corner) / scale, atol=0.75)


@pytest.mark.parametrize("opener", [open_slide, through_openslide])
def test_a_level_of_4_0003_serves_a_read_at_4(tmp_path, monkeypatch, opener):
    with opener(builders.write_svs(tmp_path / "a.svs", PIXELS)) as slide:
        levels = set()
        read = slide.reader.read_chunk
        monkeypatch.setattr(
            slide.reader, "read_chunk", lambda *place: levels.add(place[0]) or read(*place)
        )
        slide.read_box(Box(0, 0, 400, 400), (100, 100))
    assert [(level.index, level.shrink) for level in levels] == [(1, 1)]


@pytest.mark.parametrize("opener", [open_slide, through_openslide])
def test_a_long_narrow_slide_does_not_drift_at_its_far_end(tmp_path, opener):
    pixels = np.full((203, 6003, 3), 255, np.uint8)
    pixels[:, 5920:5952] = 0
    with opener(builders.write_svs(tmp_path / "a.svs", pixels)) as slide:
        ink = 255.0 - slide.read_box(Box(5872, 64, 128, 64), (32, 16))[..., 1].mean(0)
    assert 5872 + 4 * np.average(np.arange(32) + 0.5, weights=ink) == pytest.approx(5936, abs=1)


@pytest.fixture(scope="module")
def positions(tmp_path_factory):
    path = tmp_path_factory.mktemp("positions") / "a.ome.tif"
    return builders.write_ome_tiff(
        path, builders.position_pixels((511, 509)), downsamples=(1, 2, 4)
    )


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(st.floats(0.1, 1), st.integers(16, 40), st.integers(0, 8), st.floats(0.3, 1))
def test_a_tiles_pixels_come_from_the_place_that_its_box_names(
    positions, slide_mpp, tile_px, overlap_px, mpp
):
    with open_slide(positions, override_mpp=slide_mpp) as slide:
        grid = lay_grid(slide.bounds, slide.mpp, TileSpec((tile_px, tile_px), overlap_px, mpp))
        boxes = grid.boxes_level0
        boxes = boxes[(boxes[:, :2] + boxes[:, 2:] <= (511, 509)).all(1)][::-1][:400:20]
        pixels, _ = read_boxes(slide, boxes, (tile_px, tile_px))
    centres = pixels[..., :2].mean((1, 2)) / 255 * (511, 509)
    # A grey level is two pixels wide, and a copied tile may lie half a pixel of its own off.
    assert np.allclose(centres, boxes[:, :2] + boxes[:, 2:] / 2, atol=1.5 + mpp / slide_mpp / 2)


def test_fine_stripes_are_averaged_not_aliased(tmp_path):
    pixels = np.zeros((300, 300, 3), np.uint8)
    pixels[:, ::2] = 254
    slide = open_slide(builders.write_image(tmp_path / "a.png", pixels))
    assert np.allclose(slide.read_box(Box(30, 30, 230, 230), (50, 50)), 127, atol=5)


def test_a_resized_image_matches_pillow_up_to_its_edges(tmp_path):
    pixels = tissue_pixels((150, 120))
    slide = open_slide(builders.write_image(tmp_path / "a.png", pixels))
    expected = Image.fromarray(pixels).resize((224, 224), Image.Resampling.BICUBIC)
    assert np.array_equal(slide.read_box(slide.bounds, (224, 224)), expected)


def test_a_slide_pickles_with_the_resolution_that_it_was_given(svs):
    with open_slide(svs.path, override_mpp=0.3) as slide, pickle.loads(pickle.dumps(slide)) as copy:
        assert (copy.mpp, copy.reader.mpp) == ((0.3, 0.3), (0.5, 0.5))
        assert np.array_equal(copy.thumbnail(100), slide.thumbnail(100))


def test_beyond_the_slide_is_white(svs):
    assert (svs.read_box(Box(1100, 800, 300, 300), (100, 100))[40:, 40:] == 255).all()
    assert (svs.read_box(Box(-900, -900, 300, 300), (100, 100)) == 255).all()


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.tuples(st.floats(-200, 1300), st.floats(-200, 1000), st.floats(8, 600)), max_size=5)
)
def test_a_box_does_not_depend_on_its_company(svs, squares):
    boxes = np.array([(x, y, side, side) for x, y, side in squares])
    together, readable = read_boxes(svs, boxes, (48, 48))
    assert readable.all()
    for box, pixels in zip(boxes, together, strict=True):
        assert np.array_equal(pixels, svs.read_box(box, (48, 48)))


def test_overlap_adds_no_decoding(svs, monkeypatch):
    chunks, read = [], svs.reader.read_chunk
    monkeypatch.setattr(
        svs.reader, "read_chunk", lambda *place: chunks.append(place) or read(*place)
    )
    grid = lay_grid(svs.bounds, svs.mpp, TileSpec((100, 100), 60, 0.99))
    read_boxes(svs, grid.boxes_level0, (100, 100))
    assert len(chunks) == len(set(chunks)) == 5 * 4
    assert {level.shrink for level, _, _ in chunks} == {2}


@pytest.mark.parametrize("opener", [open_slide, through_openslide])
def test_a_corrupt_tile_spoils_only_the_boxes_on_it_in_any_thread(tmp_path, opener):
    path = builders.corrupt_tile(builders.write_svs(tmp_path / "a.svs", PIXELS), (300, 300))
    with opener(path) as slide, ThreadPoolExecutor(4) as pool:
        boxes = lay_grid(slide.bounds, None, TileSpec((256, 256))).boxes_level0
        pixels, readable = read_boxes(slide, boxes, (256, 256))
        assert boxes[~readable].tolist() == [[256, 256, 256, 256]]
        for again in pool.map(lambda _: read_boxes(slide, boxes, (256, 256)), range(4)):
            assert np.array_equal(again[0], pixels)
        with pytest.raises(WsikitError, match="damaged near x=256"):
            slide.read_box(boxes[~readable][0], (64 * 4, 64 * 4))


@pytest.mark.parametrize(("kept", "readable"), [(0.5, False), (0, True)])
def test_a_truncated_tile_is_unreadable_and_an_absent_one_is_background(tmp_path, kept, readable):
    path = builders.write_svs(tmp_path / "a.svs", PIXELS, downsamples=(1,))
    with tifffile.TiffFile(path, mode="r+") as tiff:
        lengths = list(tiff.pages[0].databytecounts)
        lengths[0] = int(lengths[0] * kept)
        tiff.pages[0].tags["TileByteCounts"].overwrite(lengths)
    with open_slide(path) as slide:
        for size in 256, 128, 32:
            pixels, flags = read_boxes(slide, [(0, 0, 256, 256)], (size, size))
            assert (flags[0], pixels.min()) == (readable, 255)


def test_damage_in_a_coarse_level_is_made_good_from_a_finer_one(tmp_path, svs):
    path = builders.corrupt_tile(builders.write_svs(tmp_path / "a.svs", PIXELS), (0, 0), level=1)
    with open_slide(path) as slide:
        pixels, unreadable = slide.overview(slide.bounds, (150, 112))
    assert not unreadable.any()
    assert np.abs(pixels - svs.overview(svs.bounds, (150, 112))[0].astype(int)).mean() < 4


@pytest.mark.parametrize("layout", [{}, {"compression": "zstd", "rowsperstrip": 8}])
def test_strips_are_read_without_holding_the_image(tmp_path, layout):
    pixels = np.broadcast_to(builders.position_pixels((8000, 1)), (3000, 8000, 3))
    path = builders.write_tiff(tmp_path / "a.tif", pixels, **layout)
    tracemalloc.start()
    with open_slide(path) as slide:
        thumbnail = slide.thumbnail(200)
        column, _ = read_boxes(slide, [(7000, y, 200, 200) for y in range(0, 3000, 200)], (8, 8))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < pixels.nbytes / 3
    assert np.allclose(thumbnail[..., 0], builders.position_pixels((200, 1))[..., 0], atol=1)
    assert column[..., 0].mean() == pytest.approx(7100 / 8000 * 255, abs=1)
