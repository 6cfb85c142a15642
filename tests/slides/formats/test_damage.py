"""A file that lost its end is never taken for whole, and a black border is never taken for loss."""

import shutil

import numcodecs
import numpy as np
import pytest
import tifffile
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image

from tests import builders
from tests.pipeline.running import run
from tests.slides.making import reduced, write_dicom_level, write_pages, write_zarr_image
from wsikit.errors import WsikitError
from wsikit.slides.geometry import Box
from wsikit.slides.opening import open_slide
from wsikit.tiling.grid import TileSpec, lay_grid
from wsikit.tiling.tissue import find_tissue, keep_tissue
from wsikit.tiling.windows import read_boxes

SIZE = (500, 400)
TISSUE = Box(128, 64, 320, 320)
PIXELS = builders.tissue_on_glass(SIZE, TISSUE)
TILED = {"tile": (128, 128)}


def tiff(**options):
    return lambda path, pixels: builders.write_tiff(path, pixels, **options)


def image(kind, **options):
    return lambda path, pixels: builders.write_image(path, pixels, format=kind, **options)


def dicom(**options):
    return lambda path, pixels: write_dicom_level(path, [pixels], **options)


def store(*factors, **options):
    def write(path, pixels):
        levels = [reduced(pixels, by) for by in factors]
        write_zarr_image(path, levels, mpps=np.multiply(factors, 0.5), **options)

    return write


def write_raw_planes(path, pixels):
    builders.write_tiff(path, np.moveaxis(pixels, 2, 0), planarconfig="separate")


STRIP_CODECS = "zlib", "lzw", "jpeg"
TILE_CODECS = (*STRIP_CODECS, "packbits", "zstd", "jpeg2000", "png", "webp")
RAW = {
    "raw strips": tiff(rowsperstrip=16),
    "raw tiles": tiff(**TILED),
    "raw planes": write_raw_planes,
    "raw pyramid": lambda path, pixels: builders.write_ome_tiff(path, pixels),
    "bmp": image("bmp"),
    "raw dicom": dicom(),
}
FILES = RAW | {
    **{f"{codec} strips": tiff(compression=codec, rowsperstrip=32) for codec in STRIP_CODECS},
    **{f"{codec} tiles": tiff(compression=codec, **TILED) for codec in TILE_CODECS},
    "tables last": image("tiff", compression="tiff_lzw"),
    "cmyk": lambda path, pixels: Image.fromarray(pixels).convert("CMYK").save(path, "tiff"),
    "svs": lambda path, pixels: builders.write_svs(path, pixels, tile_px=128),
    "jpeg 2000 svs": tiff(compression=33005, description="Aperio", **TILED),
    "png": image("png"),
    "jpeg": image("jpeg"),
    "progressive": image("jpeg", progressive=True),
    "webp": image("webp"),
    "jpeg dicom": dicom(codec="jpeg"),
    "jpeg 2000 dicom": dicom(codec="jpeg2k"),
}
STORES = {
    "zarr": store(1, 2, 4),
    "one level": store(1),
    "white fill": store(1, 4, fill_value=255),
    "raw zarr": store(1, 4, compressors=None),
    "raw in blosc": store(1, 2, compressors=numcodecs.Blosc(clevel=0)),
    "by channel": store(1, chunks=(128, 128, 1)),
    "shards": store(1, 2, zarr_format=3, chunks=(64, 64, 3), shards=(128, 256, 3)),
}


def outcome(path):
    """What a run would go by: None if it would fail or be partial, or else the tissue's pixels."""
    try:
        with open_slide(path, mpp=0.5) as slide:
            slide.require_brightfield()
            grid = lay_grid(slide.bounds, slide.mpp, TileSpec((64, 64), 0, 0.5))
            boxes = keep_tissue(grid, find_tissue(slide)).boxes_level0
            if not read_boxes(slide, boxes, (64, 64))[1].all():
                return None
            return [slide.overview(TISSUE, (side, side))[0].astype(int) for side in (320, 40)]
    except WsikitError:
        return None


def assert_whole_or_reported(path, expected):
    for found, whole in zip(outcome(path) or expected, expected, strict=True):
        assert np.mean(np.abs(found - whole).max(2) > 40) < 0.001


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    made = {}

    def write(name):
        if name not in made:
            (FILES | STORES)[name](path := tmp_path_factory.mktemp("whole") / "a", PIXELS)
            made[name] = path, outcome(path)
            assert made[name][1]
        return made[name]

    return write


def spoil(path, kept, zeroed):
    data = path.read_bytes()
    path.write_bytes(data[:kept].ljust(len(data) * zeroed, b"\0"))


@pytest.mark.parametrize("name", FILES)
@settings(max_examples=10, derandomize=True, database=None, deadline=None)
@given(thousandths=st.integers(1, 1000), less=st.integers(1, 300), zeroed=st.booleans())
def test_a_file_without_its_end_is_whole_or_reported(
    written, tmp_path_factory, name, thousandths, less, zeroed
):
    whole, expected = written(name)
    path = shutil.copy(whole, tmp_path_factory.mktemp("spoilt") / "a")
    spoil(path, max(path.stat().st_size * thousandths // 1000 - less, 0), zeroed)
    assert_whole_or_reported(path, expected)


@pytest.mark.parametrize("name", ["raw strips", "raw tiles", "zlib tiles"])
def test_zeros_from_the_start_of_any_strip_or_tile_of_tissue_are_reported(written, tmp_path, name):
    whole, expected = written(name)
    with tifffile.TiffFile(whole) as file:
        starts = file.pages[0].dataoffsets[5:]
    for start in starts:
        spoil(path := shutil.copy(whole, tmp_path / "a"), start, zeroed=True)
        assert_whole_or_reported(path, expected)


@pytest.mark.parametrize("name", STORES)
@settings(max_examples=8, derandomize=True, database=None, deadline=None)
@example(percent=7, kept=0, zeroed=False)
@given(percent=st.integers(0, 99), kept=st.integers(0, 99), zeroed=st.booleans())
def test_a_zarr_that_was_copied_in_part_is_whole_or_reported(
    written, tmp_path_factory, name, percent, kept, zeroed
):
    whole, expected = written(name)
    path = shutil.copytree(whole, tmp_path_factory.mktemp("spoilt") / "a")
    chunks = sorted(file for file in path.rglob("[0-9]*") if file.is_file())
    last, *lost = chunks[len(chunks) * percent // 100 :]
    spoil(last, last.stat().st_size * kept // 100, zeroed) if kept % 2 else last.unlink()
    for chunk in lost:
        chunk.unlink()
    assert_whole_or_reported(path, expected)


@pytest.mark.parametrize("kept_bytes", [8, 26_000])
def test_a_blosc_chunk_that_is_cut_short_is_damage(written, tmp_path, kept_bytes):
    whole, _ = written("raw in blosc")
    path = shutil.copytree(whole, tmp_path / "a")
    chunk = path / "0" / "1.1.0"
    chunk.write_bytes(chunk.read_bytes()[:kept_bytes])
    with open_slide(path) as slide, pytest.raises(WsikitError, match="is damaged near"):
        slide.read_box(Box(128, 128, 128, 128), (128, 128))


def bordered(shape):
    rows, cols = np.mgrid[: SIZE[1], : SIZE[0]]
    black = {
        "frame": (np.minimum(rows, cols) < 40) | (rows >= 300) | (cols >= 400),
        "bottom": rows >= 390,
        "padded": (rows >= 300) | (cols >= 400),
        "right": cols >= 460,
        "corner": (rows >= 390) & (cols >= 256),
        "unscanned": (rows >= 384) & (cols < 128),
        "round": np.hypot(rows - 200, cols - 250) > 170,
        "tilted": (abs(rows - 200 + (cols - 250) / 9) > 150) | (abs(cols - 250) > 200),
    }[shape]
    return np.where(black[..., None], np.uint8(0), PIXELS)


@pytest.mark.parametrize(
    "shape", ["frame", "bottom", "padded", "right", "corner", "unscanned", "round", "tilted"]
)
@pytest.mark.parametrize(
    "name", [*RAW, "lzw tiles", "packbits tiles", "zarr", "one level", "raw zarr"]
)
def test_a_true_black_border_is_no_damage(tmp_path, name, shape):
    (FILES | STORES)[name](tmp_path / "a", bordered(shape))
    assert outcome(tmp_path / "a")


@pytest.mark.parametrize("name", ["raw strips", "raw tiles"])
def test_zeros_from_a_row_of_glass_are_not_blank_glass(tmp_path, name):
    RAW[name](path := tmp_path / "a", builders.tissue_on_glass(SIZE, (128, 160, 320, 200)))
    with tifffile.TiffFile(path) as file:
        start = file.pages[0].dataoffsets[4]
    spoil(path, start, zeroed=True)
    with pytest.raises(WsikitError, match="ends in zeros"):
        open_slide(path)


@pytest.mark.parametrize("name", ["raw strips", "raw tiles", "raw planes", "raw pyramid"])
@pytest.mark.parametrize("start", [2**17, 250_001, 5 * 2**16])
def test_zeros_in_the_middle_of_a_raw_tiff_are_reported(written, tmp_path, name, start):
    whole, expected = written(name)
    data = bytearray(whole.read_bytes())
    data[start : start + 2**16] = bytes(2**16)
    (tmp_path / "a").write_bytes(data)
    assert_whole_or_reported(tmp_path / "a", expected)


def test_a_tile_that_a_coarse_level_lacks_is_made_good_from_a_finer_one(tmp_path):
    path = builders.write_svs(tmp_path / "a.svs", PIXELS)
    with tifffile.TiffFile(path, mode="r+") as file:
        file.pages[1].tags["TileByteCounts"].overwrite(0)
    with open_slide(path) as slide:
        for pixels in slide.thumbnail(125), slide.read_box(slide.bounds, (125, 100)):
            assert np.abs(pixels.astype(int) - reduced(PIXELS, 4)).mean() < 3


def test_zeros_in_a_raw_coarse_level_are_made_good_from_a_finer_one(tmp_path):
    pages = [(reduced(PIXELS, by), {"subfiletype": int(by > 1)}) for by in (1, 4)]
    write_pages(path := tmp_path / "a.tif", pages, **TILED)
    spoil(path, path.stat().st_size - 40_000, zeroed=True)
    assert np.array_equal(open_slide(path).thumbnail(125), reduced(PIXELS, 4))


def test_half_written_files_are_partial_or_failed(tiny_model, tmp_path):
    (folder := tmp_path / "in").mkdir()
    spoil(builders.write_tiff(folder / "a.tif", PIXELS, **TILED), 350_000, zeroed=True)
    for name, lost in ("b.zarr", ["[12]/0*", "0/[23].*"]), ("c.zarr", ["*/[0-9]*"]):
        STORES["zarr"](folder / name, PIXELS)
        for chunk in [file for pattern in lost for file in (folder / name).glob(pattern)]:
            chunk.unlink()
    rows = run(folder, tiny_model, tmp_path / "out")
    assert [row.status for row in rows] == ["failed", "partial", "failed"]


@pytest.mark.parametrize("name", [name for name in FILES if "tiles" in name or "dicom" in name])
def test_a_last_tile_that_is_black_beside_tissue_is_no_damage(tmp_path, name):
    pixels = builders.tissue_on_glass((512, 384), Box(128, 64, 384, 320))
    pixels[256:, 384:] = 0
    FILES[name](tmp_path / "a", pixels)
    with open_slide(tmp_path / "a") as slide:
        assert np.abs(slide.read_box(slide.bounds, (512, 384)).astype(int) - pixels).mean() < 5


@pytest.mark.parametrize("name", ["svs", "tables last", "png", "jpeg", "jpeg dicom"])
@pytest.mark.parametrize("kept", [8, 150, 400])
def test_a_damaged_header_is_explained_in_words(written, tmp_path, name, kept):
    path = shutil.copy(written(name)[0], tmp_path / "a")
    spoil(path, kept, zeroed=False)
    with pytest.raises(WsikitError, match=r"damaged|cut short|no whole-slide image") as refusal:
        open_slide(path)
    assert "Error" not in str(refusal.value)
