"""An image that only decodes whole is kept on disk, and so fits a worker's memory."""

import subprocess
import sys

import imagecodecs
import numpy as np
import pytest
from PIL import Image

import wsikit
from tests import builders
from wsikit.errors import WsikitError
from wsikit.slides import limits
from wsikit.slides.formats import image
from wsikit.slides.formats.decoding.spill import SpilledReader
from wsikit.slides.formats.tiff import opening as tiff

PIXELS = builders.tissue_on_glass((300, 200))
DEEP = PIXELS.astype(np.uint16) * 257
OPACITY = np.broadcast_to(np.arange(300, dtype=np.uint8), (200, 300))


def turned():
    exif = Image.Exif()
    exif[274] = 6
    return exif


WRITERS = {
    "a.png": lambda path: builders.write_image(path, PIXELS),
    "rgba.png": lambda path: Image.fromarray(np.dstack([PIXELS, OPACITY])).save(path),
    "deep.png": lambda path: path.write_bytes(imagecodecs.png_encode(DEEP)),
    "palette.png": lambda path: Image.fromarray(PIXELS).quantize(16).save(path),
    "grey.png": lambda path: Image.fromarray(PIXELS).convert("L").save(path),
    "turned.jpg": lambda path: builders.write_image(path, PIXELS, exif=turned()),
    "a.webp": lambda path: Image.fromarray(PIXELS).save(path, lossless=True),
    "a.bmp": lambda path: builders.write_image(path, PIXELS),
    "strips.tif": lambda path: builders.write_tiff(path, DEEP, compression="lzw", rowsperstrip=128),
}


@pytest.mark.parametrize("name", WRITERS)
def test_an_image_on_disk_reads_as_it_does_in_memory(tmp_path, monkeypatch, name):
    WRITERS[name](path := tmp_path / name)
    held = wsikit.open_slide(path)
    for module in image, tiff:
        monkeypatch.setattr(module, "MOST_HELD_PIXELS", 1000)
    spilled = wsikit.open_slide(path)
    assert isinstance(spilled.reader, SpilledReader)
    assert wsikit.open_slide(path).reader is spilled.reader
    assert np.array_equal(spilled.thumbnail(), held.thumbnail())
    assert (spilled.mpp, spilled.colour) == (held.mpp, held.colour)


def test_an_image_that_no_worker_could_decode_is_refused(tmp_path, monkeypatch):
    WRITERS["deep.png"](tmp_path / "a.png")
    monkeypatch.setattr(image, "MOST_HELD_PIXELS", 1000)
    monkeypatch.setattr(limits, "MAX_DECODING_BYTES", DEEP.nbytes)
    with pytest.raises(WsikitError, match="tiled TIFF"):
        wsikit.open_slide(tmp_path / "a.png")


@pytest.mark.skipif(sys.platform != "linux", reason="It reads Linux's record of memory.")
def test_a_png_of_149_megapixels_is_opened_many_times_in_under_a_gibibyte(tmp_path):
    pixels = np.full((12_200, 12_200, 3), 243, np.uint8)
    pixels[-200:, -300:] = PIXELS
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(pixels, level=1, filter=8))
    del pixels
    script = """
import pathlib, re, sys, wsikit
from concurrent.futures import ThreadPoolExecutor
slides = list(ThreadPoolExecutor(4).map(wsikit.open_slide, [sys.argv[1]] * 4))
print(slides[3].read_box((11_900, 12_000, 300, 200), (300, 200)).sum())
print(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
"""
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path / "a.png"])
    total, peak_kib = map(int, output.split())
    assert total == PIXELS.sum()
    assert peak_kib < 2**20
