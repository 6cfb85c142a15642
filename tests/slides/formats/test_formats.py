import os
import sys

import imagecodecs
import numpy as np
import openslide
import pytest
import tifffile
import zarr
from PIL import ExifTags, Image

from tests import builders
from tests.slides.making import write_dicom
from wsikit.errors import MissingExtraError, UsageError, WsikitError
from wsikit.slides.geometry import Box
from wsikit.slides.opening import open_slide
from wsikit.slides.synthetic import tissue_pixels

PIXELS = tissue_pixels((300, 200))
PLANES = np.moveaxis(PIXELS, 2, 0)
DEEP = PIXELS.astype(np.uint16) * 257
FOUR_STAINS = np.dstack([PIXELS, PIXELS[::-1, :, 0]])
OPAQUE = np.dstack([PIXELS, np.full((200, 300), 255, np.uint8)])


def whole(path):
    with open_slide(path) as slide:
        return slide.read_box(slide.bounds, slide.size_level0)


def difference(a, b):
    return np.abs(np.asarray(a, int) - b).mean()


def rotated_with_exif(path):
    exif = Image.Exif()
    exif[274] = 6
    Image.fromarray(np.rot90(PIXELS)).save(path, exif=exif)


LOSSLESS = {
    "plain.png": lambda path: builders.write_image(path, PIXELS),
    "alpha.png": lambda path: builders.write_image(path, OPAQUE),
    "16-bit.png": lambda path: path.write_bytes(imagecodecs.png_encode(DEEP)),
    "rotated.png": rotated_with_exif,
    "rotated.tif": rotated_with_exif,
    "plain.bmp": lambda path: builders.write_image(path, PIXELS),
    "really a png.JPG": lambda path: builders.write_image(path, PIXELS, format="png"),
    "é 切片.TIF": lambda path: builders.write_tiff(path, PIXELS, rowsperstrip=7),
    "lzw.tif": lambda path: builders.write_tiff(path, PIXELS, compression="lzw", rowsperstrip=7),
    "tiled.tif": lambda path: builders.write_tiff(path, PIXELS, tile=(64, 128), compression="zstd"),
    "big.tif": lambda path: builders.write_tiff(path, PIXELS, bigtiff=True, tile=(64, 64)),
    "planar.tif": lambda path: builders.write_tiff(path, PLANES, planarconfig="separate"),
    "alpha.tif": lambda path: builders.write_tiff(path, OPAQUE),
    "16-bit.tif": lambda path: builders.write_tiff(path, DEEP, byteorder=">"),
    "cmyk.tif": lambda path: Image.fromarray(PIXELS).convert("CMYK").save(path),
    "pyramid.ome.tif": lambda path: builders.write_ome_tiff(path, PIXELS),
    "channels.ome.tif": lambda path: tifffile.imwrite(
        path, PLANES, photometric="minisblack", metadata={"axes": "CYX"}
    ),
    "12-bit.ome.tif": lambda path: tifffile.imwrite(
        path, PIXELS.astype(np.uint16) * 16, photometric="rgb", metadata={"SignificantBits": 12}
    ),
    "2.ome.zarr": lambda path: builders.write_ome_zarr(path, PIXELS, zarr_format=2),
    "3.ome.zarr": lambda path: builders.write_ome_zarr(path, PIXELS),
}


@pytest.mark.parametrize("name", LOSSLESS)
def test_a_lossless_file_gives_the_plain_pixels(tmp_path, name):
    LOSSLESS[name](tmp_path / name)
    assert np.array_equal(whole(tmp_path / name), PIXELS)
    with open_slide(tmp_path / name) as slide:
        assert slide.is_brightfield_rgb


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_a_palette_gives_its_colours(tmp_path, suffix):
    image = Image.fromarray(PIXELS).quantize(200)
    image.save(tmp_path / f"a.{suffix}")
    assert np.array_equal(whole(tmp_path / f"a.{suffix}"), image.convert("RGB"))


@pytest.mark.parametrize("subsampling", [0, 2])
def test_a_jpeg_gives_exactly_what_pillow_decodes(tmp_path, subsampling):
    path = builders.write_image(tmp_path / "a.jpg", PIXELS, subsampling=subsampling)
    assert np.array_equal(whole(path), Image.open(path))


def test_cmyk_rotated_and_stripped_jpeg_look_like_the_plain_picture(tmp_path):
    Image.fromarray(PIXELS).convert("CMYK").save(tmp_path / "cmyk.jpg")
    rotated_with_exif(tmp_path / "rotated.jpg")
    builders.write_tiff(tmp_path / "strips.tif", PIXELS, compression="jpeg", rowsperstrip=48)
    for path in tmp_path.iterdir():
        assert difference(whole(path), PIXELS) < 7
    with open_slide(tmp_path / "strips.tif") as slide:
        assert difference(slide.thumbnail(75), Image.fromarray(PIXELS).reduce(4)) < 4


@pytest.mark.parametrize("write", [builders.write_image, builders.write_tiff])
def test_transparent_pixels_are_white(tmp_path, write):
    pixels = OPAQUE.copy()
    pixels[:50] = 0
    assert (whole(write(tmp_path / "a.png", pixels))[:50] == 255).all()


def test_scanned_bounds_are_kept_and_the_unscanned_area_is_white(tmp_path):
    with open_slide(builders.write_scn(tmp_path / "a.scn", PIXELS)) as slide:
        assert (slide.format, slide.bounds, slide.mpp) == (
            "leica",
            (512, 256, 300, 200),
            (0.5, 0.5),
        )
        assert np.array_equal(slide.read_box(slide.bounds, (300, 200)), PIXELS)
        assert (slide.read_box(Box(0, 0, 500, 500), (50, 50)) == 255).all()


@pytest.mark.parametrize("stored_as", ["ycbcr", "rgb"])
def test_direct_jpeg_matches_openslide(tmp_path, stored_as):
    path = tmp_path / "a.SVS"
    pixels = builders.tissue_on_glass((1024, 768))
    if stored_as == "ycbcr":
        builders.write_svs(path, pixels, tile_px=240)
    else:
        arguments = {"compression": "jpeg", "compressionargs": {"outcolorspace": "rgb"}}
        builders.write_tiff(path, pixels, tile=(240, 240), description="Aperio", **arguments)
    with open_slide(path) as slide, openslide.OpenSlide(path) as peer:
        theirs = peer.read_region((200, 160), 0, (512, 512)).convert("RGB")
        box = Box(200, 160, 512, 512)
        assert slide.level_sizes == peer.level_dimensions
        assert np.array_equal(slide.read_box(box, (512, 512)), theirs)
        assert difference(slide.read_box(box, (256, 256)), theirs.reduce(2)) < 2


@pytest.mark.parametrize("write", [builders.write_ome_tiff, builders.write_ome_zarr])
def test_ome_pyramids_are_seen(tmp_path, write):
    with open_slide(write(tmp_path / "a", PIXELS, downsamples=(1, 2, 4))) as slide:
        assert slide.downsamples == (1, 2, 4)
        assert np.array_equal(slide.thumbnail(75), Image.fromarray(PIXELS).reduce(4))


def test_a_label_image_is_never_read_as_a_level(tmp_path):
    options = {"tile": (64, 64), "compression": "jpeg", "metadata": None}
    with tifffile.TiffWriter(tmp_path / "a.svs") as tiff:
        tiff.write(PIXELS, description="Aperio\n|MPP = 0.5", **options)
        label = np.zeros((50, 75, 3), np.uint8)
        tiff.write(label, description="Aperio\nlabel 75x50", subfiletype=1, **options)
    with open_slide(tmp_path / "a.svs") as slide:
        assert slide.thumbnail(75).mean() == pytest.approx(PIXELS.mean(), abs=2)


def test_only_slides_are_whole_slides(tmp_path):
    def is_whole(path):
        with open_slide(path) as slide:
            return slide.is_whole_slide

    assert is_whole(builders.write_svs(tmp_path / "a.svs", PIXELS, downsamples=(1,)))
    assert is_whole(builders.write_ome_tiff(tmp_path / "a.ome.tif", PIXELS))
    assert is_whole(builders.write_image(tmp_path / "long.png", builders.glass((10_001, 8))))
    (exif := Image.Exif())[ExifTags.Base.Make] = "A camera"
    for name, says, expected in ("scan.jpg", Image.Exif(), True), ("phone.jpg", exif, False):
        path = builders.write_image(tmp_path / name, builders.glass((8160, 8)), exif=says)
        assert is_whole(path) == expected
    assert not is_whole(builders.write_tiff(tmp_path / "a.tif", PIXELS))
    assert not is_whole(builders.write_image(tmp_path / "a.jpg", builders.glass((2048, 1536))))


def grey():
    return np.asarray(Image.fromarray(PIXELS).convert("L"))


def emitting():
    pixels = np.random.default_rng(0).integers(0, 10, PIXELS.shape, np.uint8)
    pixels[grey() < 100] = 20, 40, 230
    return pixels


@pytest.mark.parametrize(
    ("name", "write", "named"),
    [
        ("a.png", lambda path: builders.write_image(path, grey()), "grey"),
        ("a.png", lambda path: builders.write_image(path, grey().astype(np.uint16)), "grey"),
        ("a.jpg", lambda path: builders.write_image(path, np.dstack([grey()] * 3)), "grey"),
        ("a.tif", lambda path: tifffile.imwrite(path, grey()), "grey"),
        ("a.jpg", lambda path: builders.write_image(path, emitting()), "fluorescence"),
        ("a.svs", lambda path: builders.write_svs(path, emitting()), "fluorescence"),
        ("a.tif", lambda path: tifffile.imwrite(path, np.stack([grey()] * 6)), "many-channel"),
        ("a.zarr", lambda path: builders.write_ome_zarr(path, FOUR_STAINS), "many-channel"),
        (
            "a.ome.tif",
            lambda path: tifffile.imwrite(
                path,
                PLANES,
                photometric="minisblack",
                metadata={"axes": "CYX", "Channel": {"Name": ["DAPI", "CD3", "CD8"]}},
            ),
            "fluorescence",
        ),
    ],
)
def test_what_is_not_brightfield_is_refused_by_name(tmp_path, name, write, named):
    write(tmp_path / name)
    with open_slide(tmp_path / name) as slide, pytest.raises(WsikitError, match=f"is a {named}"):
        slide.require_brightfield()


def test_glass_and_black_borders_are_still_brightfield(tmp_path):
    for number, pixels in enumerate([builders.glass((300, 200)), PIXELS | 255, PIXELS.copy()]):
        pixels[:, :140] = 0
        assert open_slide(builders.write_image(tmp_path / f"{number}.jpg", pixels)).colour == "rgb"


def cut_short(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def two_fields(path):
    with tifffile.TiffWriter(path) as tiff:
        for pixels in (PIXELS, PIXELS[:-8]):
            tiff.write(pixels, photometric="rgb")


def result(path):
    zarr.open_group(path, mode="w").attrs["wsikit"] = {}


REFUSED = {
    "missing.svs": (lambda path: None, "No such file"),
    "empty.svs": (lambda path: path.touch(), "is empty"),
    "text.svs": (lambda path: path.write_text("not a slide"), "not a slide or image"),
    "cut.svs": (lambda path: cut_short(builders.write_svs(path, PIXELS)), "cut short"),
    "cut.tif": (lambda path: cut_short(builders.write_tiff(path, PIXELS)), "cut short"),
    "cut.jpg": (lambda path: cut_short(builders.write_image(path, PIXELS)), "damaged"),
    "cut.png": (lambda path: cut_short(builders.write_image(path, PIXELS)), "damaged"),
    "pipe.svs": (os.mkfifo, "a pipe"),
    "complex.tif": (lambda path: builders.write_tiff(path, PIXELS + 0j), "complex128"),
    "moving.png": (lambda path: builders.write_image(path, PIXELS, format="gif"), "GIF format"),
    "12-bit.jpg": (
        lambda path: path.write_bytes(imagecodecs.jpeg8_encode(DEEP >> 4, bitspersample=12)),
        "12-bit JPEG",
    ),
    "radiograph.dcm": (
        lambda path: write_dicom(path, PIXELS, SOPClassUID="1.2.840.10008.5.1.4.1.1.1"),
        "no whole-slide image",
    ),
    "deflated.dcm": (lambda path: write_dicom(path, PIXELS, deflated=True), "deflated"),
    "jpeg-xl.svs": (
        lambda path: builders.write_tiff(
            path, PIXELS, tile=(64, 64), compression="jpegxl", description="Aperio"
        ),
        "Unsupported TIFF compression: 50002",
    ),
    "stack.tif": (lambda path: builders.write_tiff(path, np.stack([PIXELS] * 2)), "2 pages"),
    "fields.tif": (two_fields, "2 images"),
    "fields.ome.tif": (two_fields, "2 images"),
    "preview.vsi": (lambda path: builders.write_tiff(path, PIXELS), "data folder|extra"),
    "preview.scn": (lambda path: builders.write_tiff(path, PIXELS), "damaged"),
    "alone.mrxs": (lambda path: builders.write_image(path, format="jpeg"), "data folder"),
    "other.zarr": (lambda path: zarr.open_group(path, mode="w"), "no OME-Zarr image"),
    "result.zarr": (result, "is a wsikit result"),
    "folder": (lambda path: path.mkdir(), "is a folder"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_bad_file_is_refused_in_one_line_that_names_it(tmp_path, name):
    write, cause = REFUSED[name]
    write(tmp_path / name)
    with pytest.raises(WsikitError, match=cause) as refusal:
        open_slide(tmp_path / name)
    assert name in str(refusal.value)
    assert "\n" not in str(refusal.value)


def test_a_url_is_refused_by_name():
    with pytest.raises(UsageError, match="is a URL"):
        open_slide("ftp://bucket/a.svs")


def test_jp2_names_the_missing_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tiatoolbox.wsicore.wsireader", None)
    (tmp_path / "a.jp2").write_bytes(imagecodecs.jpeg2k_encode(PIXELS, codecformat="jp2"))
    with pytest.raises(MissingExtraError, match="'tiatoolbox' extra"):
        open_slide(tmp_path / "a.jp2")


@pytest.mark.tiatoolbox
@pytest.mark.parametrize(("stated", "mpp"), [("|MPP = 0.25", (0.25, 0.25)), ("", None)])
def test_jp2_opens_and_its_resolution_is_never_guessed(tmp_path, stated, mpp):
    pytest.importorskip("tiatoolbox")
    import glymur
    from lxml import etree

    pixels = builders.tissue_on_glass((1501, 1203))
    xml = etree.fromstring(f"<meta><description>Omnyx|AppMag = 20{stated}</description></meta>")
    image = glymur.Jp2k(tmp_path / "a.jp2", data=pixels)
    image.append(glymur.jp2box.XMLBox(etree.ElementTree(xml)))
    assert np.array_equal(whole(tmp_path / "a.jp2"), pixels)
    with open_slide(tmp_path / "a.jp2") as slide:
        assert slide.mpp == mpp
        assert difference(slide.thumbnail(300), Image.fromarray(pixels).resize((300, 240))) < 4
