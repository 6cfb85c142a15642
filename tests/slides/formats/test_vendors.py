import shutil
import sys

import numpy as np
import pytest

from tests import builders
from tests.slides.vendor_files import write_czi, write_vsi
from wsikit import open_slide
from wsikit.errors import MissingExtraError, WsikitError
from wsikit.slides.fingerprint import fingerprint

pytest.importorskip("fastslide")

PIXELS = builders.tissue_on_glass((900, 600), (256, 0, 600, 500))
OTHER = builders.tissue_on_glass((600, 300), kind="stroma")
LABEL = np.full((1100, 1100, 3), (0, 200, 0), np.uint8)
WRITERS = {
    "a.czi": lambda path, **how: write_czi(path, {(-5000, 700): PIXELS}, mpp=0.25, **how),
    "a.vsi": lambda path, **how: write_vsi(
        path, {"Label": (LABEL, 0.25), "Overview": (OTHER, 2.7), "40x_01": (PIXELS, 0.25)}, **how
    ),
}


def error(slide, box, expected):
    return np.abs(slide.read_box(box, expected.shape[1::-1]) - expected.astype(int)).mean()


@pytest.mark.parametrize("name", WRITERS)
def test_the_scan_is_read_at_its_resolution_and_the_label_is_not(tmp_path, name):
    with open_slide(WRITERS[name](tmp_path / name)) as slide:
        assert slide.mpp == pytest.approx((0.25, 0.25))
        assert (slide.size_level0, slide.downsamples, slide.colour) == ((900, 600), (1, 2), "rgb")
        assert error(slide, slide.bounds, PIXELS) < 2
        assert error(slide, slide.bounds, PIXELS[::2, ::2]) < 6


@pytest.mark.parametrize("name", WRITERS)
def test_a_tile_that_fails_to_decode_does_not_pass_for_glass(tmp_path, name):
    slide = open_slide(WRITERS[name](tmp_path / name, spoiled=[(0, 2, 0)]))
    with pytest.raises(WsikitError, match="damaged near"):
        slide.read_box((600, 50, 100, 100), (100, 100))
    assert error(slide, (300, 50, 100, 100), PIXELS[50:150, 300:400]) < 5


def test_what_a_czi_never_scanned_is_white(tmp_path):
    slide = open_slide(write_czi(tmp_path / "a.czi", {(0, 0): PIXELS}, missing=[(0, 0, 1)]))
    assert slide.read_box((10, 300, 100, 100), (100, 100)).min() == 255


def test_the_scenes_of_a_czi_are_one_slide(tmp_path):
    slide = open_slide(write_czi(tmp_path / "a.czi", {(0, 0): PIXELS, (9000, 4000): OTHER}))
    for region, pixels in zip(slide.regions, (PIXELS, OTHER), strict=True):
        assert error(slide, region, pixels) == 0


def test_a_vsi_whose_scan_is_lost_is_not_answered_from_its_overview(tmp_path):
    path = WRITERS["a.vsi"](tmp_path / "a.vsi")
    before = fingerprint(path)
    scan = tmp_path / "_a_" / "stack10002" / "frame_t.ets"
    scan.write_bytes(scan.read_bytes()[:5000])
    assert fingerprint(path) != before
    for lost in (None, scan.parent, scan.parents[1]):
        if lost:
            shutil.rmtree(lost)
        with pytest.raises(WsikitError, match="_a_"):
            open_slide(path)


def test_a_file_that_is_no_isyntax_is_refused(tmp_path):
    (tmp_path / "a.isyntax").write_text("<DataObject>")
    with pytest.raises(WsikitError, match=r"a\.isyntax is damaged"):
        open_slide(tmp_path / "a.isyntax")


def test_the_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "fastslide", None)
    with pytest.raises(MissingExtraError, match="'formats' extra"):
        open_slide(WRITERS["a.czi"](tmp_path / "a.czi"))
