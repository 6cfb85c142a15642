"""Small files that claim to be huge, and a huge one that must fit in memory."""

import struct
import subprocess
import sys
import zlib

import imagecodecs
import numcodecs
import numpy as np
import pytest
import simplejpeg
import tifffile
from zarr import codecs

from tests import builders
from tests.slides.making import edit_json, write_dicom, write_ome_xml
from wsikit import open_result
from wsikit.slides.synthetic import tissue_pixels

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the caps are Linux's")

PIXELS = tissue_pixels((128, 128))
# Once the libraries are loaded, the command gets this much more memory and CPU time, or dies.
CAPPED = """
import os, resource, sys, time
import pydicom, wsikit.pipeline.inspection.info, wsikit.pipeline.tiles
import wsikit.slides.formats.zarr.reader, wsikit.slides.formats.tiff
from wsikit_cli.app import main
mebibytes, seconds = map(int, sys.argv[1:3])
with open("/proc/self/statm") as file:
    used = int(file.read().split()[5]) * os.sysconf("SC_PAGESIZE")
resource.setrlimit(resource.RLIMIT_DATA, (used + mebibytes * 2**20,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + seconds,) * 2)
main(sys.argv[3:])
"""


def capped(mebibytes, seconds, *arguments):
    command = [sys.executable, "-c", CAPPED, *map(str, (mebibytes, seconds, *arguments))]
    return subprocess.run(command, capture_output=True, text=True)


def png(path):
    data = bytearray(builders.write_image(path, PIXELS).read_bytes())
    data[16:24] = struct.pack(">II", 50_000, 50_000)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    path.write_bytes(data)


def huge_jpeg():
    data = bytearray(simplejpeg.encode_jpeg(PIXELS))
    size_at = data.index(b"\xff\xc0") + 5
    data[size_at : size_at + 4] = struct.pack(">HH", 65_000, 65_000)
    return bytes(data)


def tiff(**tags):
    def write(path):
        builders.write_tiff(path, PIXELS, tile=(128, 128), compression="zlib")
        with tifffile.TiffFile(path, mode="r+") as file:
            for name, value in tags.items():
                file.pages[0].tags[name].overwrite(value)

    return write


def looping_tiff(path):
    builders.write_tiff(path, np.stack([PIXELS[:8, :8]] * 150))
    with tifffile.TiffFile(path) as file:
        last_link, earlier_page = file.pages.next_page_offset, file.pages[120].offset
    with path.open("r+b") as file:
        file.seek(last_link)
        file.write(struct.pack("<I", earlier_page))


def ome(**options):
    return lambda path: write_ome_xml(path, PIXELS, **options)


def zarr(**array):
    def write(path):
        builders.write_ome_zarr(path, PIXELS, zarr_format=2)
        edit_json(path / "0/.zarray", lambda metadata: metadata.update(array))

    return write


def dicom(side, **tags):
    tags |= {"TotalPixelMatrixColumns": side, "TotalPixelMatrixRows": side}
    tags["SeriesInstanceUID"] = f"1.2.3.{side}"
    return lambda path: write_dicom(path, PIXELS, **tags)


SIDE, PIECE, PAGES = "1,000,000 a side", "limit is 150,000,000", "limit of 1,000."
LAUGHS = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(9))
MODULO = """<StructuredAnnotations><XMLAnnotation ID="a" Namespace="modulo"><Value><Modulo>
<ModuloAlongZ Start="0" End="1e9"/></Modulo></Value></XMLAnnotation></StructuredAnnotations>"""
BOMBS = {
    "size.png": (png, PIECE),
    "size.jpg": (lambda path: path.write_bytes(huge_jpeg()), PIECE),
    "size.tif": (tiff(ImageWidth=2**31 - 1), SIDE),
    "tiles.tif": (tiff(ImageWidth=400_000, ImageLength=400_000), "cut short"),
    "tile.tif": (tiff(TileWidth=65_536, TileLength=65_536), PIECE),
    "samples.tif": (tiff(SamplesPerPixel=65_535, TileWidth=8192, TileLength=8192), PIECE),
    "loop.tif": (looping_tiff, PAGES),
    "planes.ome.tif": (ome(SizeZ=10**9), PAGES),
    "count.ome.tif": (ome(inside='<TiffData PlaneCount="1000000000"/>'), PAGES),
    "modulo.ome.tif": (ome(after=MODULO), PAGES),
    "laughs.ome.tif": (
        ome(prolog=f'<!DOCTYPE a [<!ENTITY e0 "a">{LAUGHS}]>', ID="&e9;"),
        "XML entities",
    ),
    "size.zarr": (zarr(shape=[3, 10**9, 10**9]), SIDE),
    "chunks.zarr": (zarr(shape=[3, 400_000, 400_000], chunks=[1, 1, 1]), "limit is 20,000,000"),
    "chunk.zarr": (zarr(chunks=[10**6, 256, 256]), PIECE),
    "size.dcm": (dicom(2**31 - 1), SIDE),
    "frames.dcm": (dicom(400_000, NumberOfFrames=3125**2), "cut short"),
    "frame.dcm": (dicom(60_000, Rows=60_000, Columns=60_000), PIECE),
}


def test_a_header_past_a_limit_is_refused_with_little_time_and_memory(tmp_path):
    for name, (write, _) in BOMBS.items():
        (folder := tmp_path / name.replace(".", "-")).mkdir()
        write(folder / name)
    call = capped(300, 20, "info", tmp_path)
    errors = call.stderr.splitlines()
    assert (call.returncode, call.stdout, len(errors)) == (1, "", len(BOMBS))
    for name, (_, cause) in BOMBS.items():
        assert cause in next(line for line in errors if f"/{name} " in line)


def test_too_many_tiles_or_a_bomb_in_one_fail_with_little_time_and_memory(tmp_path):
    layout = {"dtype": "u1", "tile": (128, 128), "compression": "jpeg"}
    tifffile.imwrite(tmp_path / "jpeg.tif", iter([huge_jpeg()]), shape=PIXELS.shape, **layout)
    layout |= {"tile": (4096, 4096), "description": "Aperio\n|MPP = 0.5"}
    empty = iter([simplejpeg.encode_jpeg(PIXELS)] + [b""] * 9999)
    tifffile.imwrite(tmp_path / "vast.svs", empty, shape=(409_600, 409_600, 3), **layout)
    call = capped(
        500, 20, "tile", tmp_path, "--out", tmp_path / "out", "--tile-size", 64, "--workers", 0
    )
    assert "jpeg.tif: partial, 0 tiles" in call.stdout
    assert "40,960,000 tiles, and the limit is 20,000,000" in call.stderr


def test_no_tile_or_chunk_expands_past_its_stated_size(tmp_path):
    layout = {"shape": PIXELS.shape, "dtype": "u1", "tile": (128, 128)}
    png(tmp_path / "bomb.png")
    jpeg_2000 = bytearray(imagecodecs.jpeg2k_encode(PIXELS, codecformat="j2k"))
    struct.pack_into(">II", jpeg_2000, 8, 20_000, 20_000)
    struct.pack_into(">II", jpeg_2000, 24, 20_000, 20_000)
    zeros = bytes(2**27)
    tiles = {"png": (tmp_path / "bomb.png").read_bytes(), "jpeg2000": bytes(jpeg_2000)}
    for codec in "zlib", "zstd":
        tiles[codec] = getattr(imagecodecs, f"{codec}_encode")(zeros, 1)
    for name, tile in tiles.items():
        builders.write_tiff(tmp_path / f"in/{name}.tif", iter([tile]), compression=name, **layout)
    zarrs = {"downsamples": (1,), "chunks": (3, 128, 128)}
    for codec in numcodecs.Blosc(), numcodecs.Zstd(), numcodecs.LZ4(), numcodecs.Zlib():
        store = tmp_path / f"in/{codec.codec_id}-2.zarr"
        builders.write_ome_zarr(store, PIXELS, zarr_format=2, compressors=codec, **zarrs)
        (store / "0/0.0.0").write_bytes(codec.encode(zeros))
    store = tmp_path / "in/zstd-3.zarr"
    builders.write_ome_zarr(store, PIXELS, compressors=codecs.ZstdCodec(), **zarrs)
    (store / "0/c/0/0/0").write_bytes(tiles["zstd"])
    call = capped(
        120,
        30,
        "tile",
        tmp_path / "in",
        "--out",
        tmp_path / "out",
        "--tile-size",
        64,
        "--workers",
        0,
    )
    assert call.stdout.count(": partial, 0 tiles") == 9, call.stderr


def test_a_200000_by_100000_slide_with_no_pyramid_is_classified_in_2_gib(tiny_model, tmp_path):
    tile = simplejpeg.encode_jpeg(tissue_pixels((512, 512)), colorsubsampling="420")
    # Tiles of no bytes are background. The tissue is in the far corner.
    tiles = (tile if col > 385 and row > 190 else b"" for row in range(196) for col in range(391))
    options = {"tile": (512, 512), "compression": "jpeg", "description": "Aperio\n|MPP = 0.25"}
    tifffile.imwrite(tmp_path / "a.svs", tiles, shape=(100_000, 200_000, 3), dtype="u1", **options)
    script = """if True:
        import pathlib, re, sys, wsikit
        wsikit.classify(*sys.argv[1:], device="cpu")
        print(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
    """
    arguments = tmp_path / "a.svs", tiny_model.folder, tmp_path / "out"
    assert int(subprocess.check_output([sys.executable, "-c", script, *arguments])) < 2 * 2**20
    cells = open_result(tmp_path / "out/a.zarr").grid.cells
    assert [*cells.min(0), *cells.max(0)] == pytest.approx([382, 772, 390, 781], abs=1)
