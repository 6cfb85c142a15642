import math

import pytest
import tifffile

from tests import builders
from wsikit.errors import UsageError, WsikitError
from wsikit.slides.opening import open_slide

PIXELS = builders.glass((64, 64))


def mpp_of(path, **options):
    with open_slide(path, **options) as slide:
        return slide.mpp


def aperio(path, text):
    options = {"tile": (32, 32), "compression": "jpeg", "description": f"Aperio\n{text}"}
    return builders.write_tiff(path, PIXELS, mpp=None, **options)


@pytest.mark.parametrize("dpi", [1, 72, 96, 300, 600])
def test_print_densities_are_no_resolution(tmp_path, dpi):
    paths = [
        builders.write_tiff(tmp_path / "a.tif", PIXELS, mpp=25400 / dpi, tile=(32, 32)),
        builders.write_image(tmp_path / "a.png", PIXELS, dpi=(dpi, dpi)),
        builders.write_image(tmp_path / "a.jpg", PIXELS, dpi=(dpi, dpi)),
    ]
    assert list(map(mpp_of, paths)) == [None] * 3


@pytest.mark.parametrize("text", ["|MPP = 0", "|MPP = -1", "|MPP = nan", "|MPP = 352.8", ""])
def test_impossible_values_and_objective_power_are_no_resolution(tmp_path, text):
    assert mpp_of(aperio(tmp_path / "a.svs", "|AppMag = 20" + text)) is None


def test_every_unit_gives_the_same_resolution(tmp_path):
    inches = {"resolution": (101_600, 101_600), "resolutionunit": "INCH"}
    imagej = {"imagej": True, "resolution": (4, 4), "metadata": {"unit": "micron"}}
    tifffile.imwrite(tmp_path / "imagej.tif", PIXELS, **imagej)
    builders.write_tiff(tmp_path / "cm.tif", PIXELS, mpp=0.25)
    builders.write_tiff(tmp_path / "inch.tif", PIXELS, **inches)
    builders.write_ome_tiff(tmp_path / "nm.ome.tif", PIXELS, mpp=250, unit="nm")
    builders.write_ome_zarr(tmp_path / "mm.zarr", PIXELS, mpp=0.00025, unit="millimeter")
    builders.write_image(tmp_path / "a.png", PIXELS, dpi=(101_600, 101_600))
    aperio(tmp_path / "comma.svs", "|AppMag = 20|MPP = 0,25|Left = 3")
    for path in tmp_path.iterdir():
        assert mpp_of(path) == pytest.approx((0.25, 0.25)), path


def test_a_zarr_scale_with_no_unit_is_no_resolution(tmp_path):
    assert mpp_of(builders.write_ome_zarr(tmp_path / "a.zarr", PIXELS, mpp=1, unit=None)) is None


def test_mpp_serves_only_a_file_that_states_none_and_the_override_serves_all(tmp_path):
    stated = builders.write_tiff(tmp_path / "a.tif", PIXELS, mpp=0.25)
    unstated = builders.write_image(tmp_path / "a.png", PIXELS)
    assert mpp_of(stated, mpp=0.5) == (0.25, 0.25)
    assert mpp_of(unstated, mpp=0.5) == (0.5, 0.5)
    assert mpp_of(stated, mpp=0.5, override_mpp=1) == (1, 1)


@pytest.mark.parametrize("mpp", [0, -1, math.nan, math.inf])
def test_an_impossible_mpp_is_a_wrong_call(tmp_path, mpp):
    with pytest.raises(UsageError, match="positive"):
        open_slide(builders.write_image(tmp_path / "a.png", PIXELS), mpp=mpp)


def test_no_resolution_and_a_far_coarser_one_are_refused(tmp_path):
    path = builders.write_image(tmp_path / "a.png", PIXELS)
    with pytest.raises(WsikitError, match="mpp="):
        open_slide(path).read_region((0, 0), (8, 8), 0.5)
    with pytest.raises(WsikitError, match=r"1\.1 µm/px.*0\.5 µm/px"):
        open_slide(path, mpp=1.1).require_resolution(0.5)
    for mpp in 0.499, 0.504:
        assert open_slide(path, mpp=mpp).require_resolution(0.25) == (mpp, mpp)
