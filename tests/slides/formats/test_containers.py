"""The same tissue reads the same, whatever holds it."""

import imagecodecs
import numpy as np
import openslide
import pytest
import tifffile
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps
from scipy import ndimage

from tests import builders
from tests.slides.making import (
    dataset,
    padded,
    reduced,
    write_dicom_level,
    write_pages,
    write_zarr_image,
)
from wsikit.errors import WsikitError
from wsikit.slides.geometry import Box
from wsikit.slides.opening import open_slide
from wsikit.slides.synthetic import tissue_pixels
from wsikit.tiling.grid import TileSpec, lay_grid
from wsikit.tiling.tissue import find_tissue, keep_tissue

SIZE = 600, 420
PIXELS = builders.tissue_on_glass(SIZE, (128, 128, 384, 256))
LABEL = np.full((700, 700, 3), (0, 255, 0), np.uint8)
TILED = {"tile": (128, 128)}
HALF_MICRON = {"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5}
quickly = settings(max_examples=25, derandomize=True, database=None, deadline=None)


def read(path, by=1):
    with open_slide(path) as slide:
        assert slide.colour == "rgb"
        return slide.read_box(Box(0, 0, *SIZE), (SIZE[0] // by, SIZE[1] // by))


def difference(a, b):
    return np.abs(a.astype(int) - b).mean()


def tiles(path):
    with open_slide(path, mpp=0.5) as slide:
        grid = lay_grid(slide.bounds, slide.mpp, TileSpec((128, 128), 0, 0.5))
        return keep_tissue(grid, find_tissue(slide)).cells.tolist()


SIX_TILES = [[row, col] for row in (1, 2) for col in (1, 2, 3)]


def channel_pages(path, pixels, names=None, **metadata):
    metadata |= {"axes": "CYX"} | ({"Channel": {"Name": names}} if names else {})
    planes = np.moveaxis(pixels, 2, 0)
    tifffile.imwrite(path, planes, ome=True, photometric="minisblack", metadata=metadata)


def deep_dicom(path, pixels, bits):
    write_dicom_level(path / "a.dcm", [pixels], bits=bits or 8 * pixels.itemsize)


DEEP = {
    "strips": lambda path, pixels, _: builders.write_tiff(path, pixels, byteorder=">"),
    "tiles": lambda path, pixels, _: builders.write_tiff(path, pixels, compression="zlib", **TILED),
    "zarr": lambda path, pixels, _: write_zarr_image(path, [pixels]),
    "ome": lambda path, pixels, bits: channel_pages(path, pixels, SignificantBits=bits or 16),
    "png": lambda path, pixels, _: path.write_bytes(imagecodecs.png_encode(pixels, level=1)),
    "dicom": deep_dicom,
}


@quickly
@given(
    st.sampled_from(list(DEEP)),
    st.integers(8, 16),
    st.sampled_from(["u2", "u2", "i4", "f4"]),
    st.booleans(),
    st.booleans(),
)
def test_any_bit_depth_gives_the_same_tiles(tmp_path_factory, name, bits, dtype, stated, stretched):
    dtype = "u2" if name in ("png", "dicom") else dtype
    deep = PIXELS * ((2**bits - 1) / 255 if stretched else 2.0 ** (bits - 8))
    deep = deep.round().astype(dtype)
    if dtype == "f4" and stated:
        deep = PIXELS / np.float32(255)
    DEEP[name](path := tmp_path_factory.mktemp("deep") / "a", deep, bits * stated)
    assert difference(read(path), PIXELS) < 1
    assert tiles(path) == SIX_TILES


def test_hot_pixels_white_padding_and_a_wrong_header_do_not_set_the_depth(tmp_path):
    twelve = PIXELS.astype(np.uint16) << 4
    twelve[:8], twelve[200:203, 200, 0] = 65535, 40_000
    builders.write_tiff(tmp_path / "hot.tif", twelve)
    channel_pages(tmp_path / "stretched.tif", PIXELS.astype(np.uint16) * 257, SignificantBits=12)
    builders.write_tiff(tmp_path / "packed.tif", twelve.clip(0, 4095), compression="jpeg2000")
    for path in tmp_path.iterdir():
        assert difference(read(path), PIXELS) < 1, path


def density(mpp):
    return {"resolution": (1e4 / mpp,) * 2, "resolutionunit": "CENTIMETER"}


def padded_tiff(path, levels, factors, tile, *, stated):
    pages = [
        (pixels, density(0.5 * (by if stated else 1)) | {"subfiletype": int(by > 1)})
        for pixels, by in zip(levels, factors, strict=True)
    ]
    write_pages(path, pages, tile=(tile, tile))


def padded_ome(path, levels, _, tile):
    first = levels[0], {"subifds": len(levels) - 1, "metadata": HALF_MICRON}
    pages = [first, *((pixels, {"subfiletype": 1}) for pixels in levels[1:])]
    write_pages(path, pages, ome=True, tile=(tile, tile))


def padded_dicom(path, levels, factors, tile):
    for pixels, by in zip(levels, factors, strict=True):
        write_dicom_level(path / f"{by}.dcm", [pixels], mpp=0.5 * by, tile=tile)


PADDED = {
    "stated": lambda *given: padded_tiff(*given, stated=True),
    "unstated": lambda *given: padded_tiff(*given, stated=False),
    "ome": padded_ome,
    "dicom": padded_dicom,
    "zarr": lambda path, levels, by, _: write_zarr_image(path, levels, mpps=np.multiply(by, 0.5)),
}


@quickly
@given(
    st.sampled_from(list(PADDED)),
    st.sampled_from([(1, 2, 4), (1, 4), (1, 2, 6), (1, 3, 6, 12)]),
    st.sampled_from([64, 128, 256]),
    st.booleans(),
)
def test_padded_levels_show_the_tissue_in_its_place(
    tmp_path_factory, name, factors, tile, all_padded
):
    levels = [padded(reduced(PIXELS, by), tile if by > 1 or all_padded else 1) for by in factors]
    PADDED[name](path := tmp_path_factory.mktemp("padded") / "a", levels, factors, tile)
    with open_slide(path) as slide:
        assert set(slide.downsamples) <= set(factors)
        assert name not in ("dicom", "zarr") or slide.downsamples == factors
    for by in factors:
        assert difference(read(path, by), reduced(PIXELS, by)) < 2.5
    assert tiles(path) == SIX_TILES


@pytest.mark.parametrize(("side", "tile", "to"), [(512, 256, 256), (768, 256, 256), (600, 64, 256)])
def test_padding_that_looks_like_another_factor_is_found_out(tmp_path, side, tile, to):
    pixels = builders.tissue_on_glass((side, side))
    levels = [pixels, padded(reduced(pixels, 4), to)]
    padded_tiff(tmp_path / "a.tif", levels, (1, 4), tile, stated=False)
    assert difference(open_slide(tmp_path / "a.tif").thumbnail(side // 4), reduced(pixels, 4)) < 1


def test_a_philips_tiff_follows_its_stated_spacings(tmp_path):
    def attribute(name, kind, value):
        return f'<Attribute Name="{name}" PMSVR="{kind}">{value}</Attribute>'

    def listed(name, kind, contents):
        objects = "".join(
            f'<DataObject ObjectType="{kind}">{content}</DataObject>' for content in contents
        )
        return attribute(name, "IDataObjectArray", f"<Array>{objects}</Array>")

    spacings = [
        attribute("DICOM_PIXEL_SPACING", "IDoubleArray", f'"{by / 2000}" "{by / 2000}"')
        for by in (1, 2, 4)
    ]
    scan = attribute("PIM_DP_IMAGE_TYPE", "IString", "WSI") + spacings[0]
    scan += listed("PIIM_PIXEL_DATA_REPRESENTATION_SEQUENCE", "PixelDataRepresentation", spacings)
    images = listed("PIM_DP_SCANNED_IMAGES", "DPScannedImage", [scan])
    xml = f'<?xml version="1.0"?><DataObject ObjectType="DPUfsImport">{images}</DataObject>'
    pages = [(padded(reduced(PIXELS, by), 128), {"subfiletype": int(by > 1)}) for by in (1, 2, 4)]
    write_pages(tmp_path / "a.tif", pages, description=xml, software="Philips DP v1.0", **TILED)
    with open_slide(tmp_path / "a.tif") as slide:
        assert (slide.format, slide.downsamples) == ("philips", (1, 2, 4))
    assert difference(read(tmp_path / "a.tif", 4), reduced(PIXELS, 4)) < 1


def test_a_padded_tiff_that_states_nothing_keeps_its_pyramid(tmp_path):
    levels = [padded(reduced(PIXELS, by), 32) for by in (1, 2, 4, 8)]
    padded_tiff(tmp_path / "a.tif", levels, (1, 2, 4, 8), 32, stated=False)
    assert open_slide(tmp_path / "a.tif").downsamples == (1, 2, 4, 8)


@pytest.mark.parametrize("mpps", [(0.5, 0.5), (0.5, 1.0), (0.5, 0.125)])
def test_a_spacing_that_the_sizes_rule_out_is_ignored(tmp_path, mpps):
    write_zarr_image(tmp_path / "a", [PIXELS, reduced(PIXELS, 4)], mpps=mpps)
    assert open_slide(tmp_path / "a").downsamples == (1, 4)


def test_a_pyramid_whose_every_description_mentions_a_label_is_kept(tmp_path):
    text = "<image><name>slide-associated-images</name><value>label, macro</value></image>"
    pages = [(reduced(PIXELS, by), {"subfiletype": int(by > 1)}) for by in (1, 2, 4)]
    write_pages(tmp_path / "a.tif", pages, description=text, **TILED)
    assert open_slide(tmp_path / "a.tif").downsamples == (1, 2, 4)


@quickly
@given(
    st.permutations(range(4)),
    st.sampled_from([None, 0, 1, 255]),
    st.sampled_from(["Red Green Blue Alpha", "r g b x", "BF_R BF_G BF_B BF_A"]),
    st.sampled_from(["ome", "zarr", "zarr by colour"]),
)
def test_channels_are_the_colours_they_are_named_for(tmp_path_factory, order, spare, names, kind):
    order = [index for index in order if index < 3 or spare is not None]
    pixels = np.dstack([PIXELS, np.full(SIZE[::-1], spare or 0, np.uint8)])[..., order]
    path = tmp_path_factory.mktemp("channels") / "a"
    names = [names.split()[index] for index in order]
    if kind == "ome":
        channel_pages(path, pixels, names)
    else:
        colours = [{"color": ("FF0000", "00FF00", "0000FF", "FFFFFF")[index]} for index in order]
        channels = [{"label": name} for name in names] if kind == "zarr" else colours
        write_zarr_image(path, [pixels], channels=channels)
    assert np.array_equal(read(path), PIXELS)


@pytest.mark.parametrize("tagged", ["unspecified", "unassalpha"])
@pytest.mark.parametrize("planar", ["contig", "separate"])
def test_a_spare_sample_of_zeros_is_ignored(tmp_path, tagged, planar):
    pixels = np.dstack([PIXELS, np.zeros(SIZE[::-1], np.uint8)])
    pixels = pixels if planar == "contig" else np.moveaxis(pixels, 2, 0)
    builders.write_tiff(tmp_path / "a.tif", pixels, extrasamples=[tagged], planarconfig=planar)
    assert np.array_equal(read(tmp_path / "a.tif"), PIXELS)


@quickly
@given(st.permutations(range(3)), st.booleans(), st.booleans(), st.booleans())
def test_the_slide_is_found_at_any_place_among_its_extras(
    tmp_path_factory, order, named, ome, known
):
    label = LABEL if named or known else LABEL[:200, :200]
    series = [(PIXELS, "20x_01", 0.5 if known else None), (label, "label" * named, None)]
    series.append((label[::2], "macro image" * named, 20))
    path = tmp_path_factory.mktemp("series") / "a"
    series = [series[index] for index in order]
    if ome:
        pages = [
            (
                pixels,
                {"metadata": {"Name": name} | (dict.fromkeys(HALF_MICRON, mpp) if mpp else {})},
            )
            for pixels, name, mpp in series
        ]
        write_pages(path, pages, ome=True)
    else:
        root = zarr.open_group(path, mode="w", attributes={"bioformats2raw.layout": 3})
        for index, (pixels, name, mpp) in enumerate(series):
            write_zarr_image(root.create_group(str(index)), [pixels], name=name, mpps=[mpp])
    assert np.array_equal(read(path), PIXELS)


def aperio_stack(path, planes, compression="jpeg"):
    tiled = TILED | {"compression": compression}
    pages = [(reduced(plane, by), tiled) for plane in planes for by in (1, 4)]
    pages.insert(1, (reduced(planes[0], 6), {}))
    write_pages(path, pages, description="Aperio\n|MPP = 0.5")


def dicom_files(path, planes):
    for z, plane in enumerate(planes):
        origin = [dataset(ZOffsetInSlideCoordinateSystem=z)]
        write_dicom_level(path / f"{9 - z}.dcm", [plane], TotalPixelMatrixOriginSequence=origin)


def ome_stack(path, stack, axes):
    photometric = "rgb" if "S" in axes else "minisblack"
    tifffile.imwrite(path, stack, ome=True, photometric=photometric, metadata={"axes": axes})


STACKS = {
    "svs": aperio_stack,
    "jpeg 2000 svs": lambda path, planes: aperio_stack(path, planes, 33005),
    "ome": lambda path, planes: ome_stack(path, np.stack(planes), "ZYXS"),
    "imagej": lambda path, planes: tifffile.imwrite(
        path, np.stack(planes), imagej=True, metadata={"axes": "ZYXS"}
    ),
    "ome by channel": lambda path, planes: ome_stack(path, np.moveaxis(planes, 3, 0), "CZYX"),
    "ome by plane": lambda path, planes: ome_stack(path, np.moveaxis(planes, 3, 1), "ZCYX"),
    "zarr": lambda path, planes: write_zarr_image(path, [np.stack(planes)], axes="zyxc"),
    "dicom": lambda path, planes: write_dicom_level(path / "a.dcm", planes, codec="jpeg"),
    "dicom placed": lambda path, planes: write_dicom_level(
        path / "a.dcm", planes, codec="jpeg2k", placed=True
    ),
    "dicom files": dicom_files,
}


@pytest.mark.parametrize("name", STACKS)
@pytest.mark.parametrize("blurs", [(0, 1, 3), (8, 4, 0, 1)])
def test_the_sharpest_focal_plane_is_read(tmp_path, name, blurs):
    planes = [ndimage.gaussian_filter(PIXELS, (blur, blur, 0)) for blur in blurs]
    STACKS[name](tmp_path / "a", planes)
    assert open_slide(tmp_path / "a").focal_plane == blurs.index(0)
    for by in 1, 4:
        assert difference(read(tmp_path / "a", by), reduced(PIXELS, by)) < 2.5


def test_other_pictures_are_no_focal_stack_and_one_plane_has_no_number(tmp_path):
    fields = [tissue_pixels(SIZE, seed=seed) for seed in range(2)]
    ome_stack(tmp_path / "a", np.stack(fields), "ZYXS")
    with pytest.raises(WsikitError, match="different pictures"):
        open_slide(tmp_path / "a")
    assert open_slide(builders.write_svs(tmp_path / "a.svs", PIXELS)).focal_plane is None


def test_a_sparse_tiff_has_openslides_bounds(tmp_path):
    stored = (
        padded(PIXELS[y : y + 128, x : x + 128], 128).tobytes()
        if x >= 256 and 128 <= y < 384
        else b""
        for y in range(0, SIZE[1], 128)
        for x in range(0, SIZE[0], 128)
    )
    path = builders.write_tiff(tmp_path / "a.tif", stored, shape=PIXELS.shape, dtype="u1", **TILED)
    theirs = openslide.OpenSlide(path).properties
    expected = tuple(int(theirs[f"openslide.bounds-{side}"]) for side in Box._fields)
    assert open_slide(path).bounds == expected == (256, 128, 344, 256)


@pytest.mark.parametrize("radius", [200, 90, 40])
@pytest.mark.parametrize("surround", [0, 12, 40])
def test_a_round_field_of_dark_tissue_is_brightfield(tmp_path, radius, surround):
    rows, cols = np.ogrid[: SIZE[1], : SIZE[0]]
    light = np.clip((radius - np.hypot(cols - 300, rows - 210)) / (radius / 5), 0, 1)[..., None]
    field = tissue_pixels(SIZE, strength=1.5) * 0.8 * light + surround * (1 - light)
    assert open_slide(builders.write_image(tmp_path / "a.jpg", field.astype("u1"))).colour == "rgb"


@pytest.mark.parametrize("offset", [0, 100, 400])
def test_dim_fluorescence_is_not_stretched_into_brightfield(tmp_path, offset):
    glow = np.random.default_rng(0).normal(offset + 10, 3, PIXELS.shape)
    glow[tissue_pixels(SIZE, "stroma")[..., 0] < 110] += 60, 90, 500
    channel_pages(tmp_path / "a.tif", glow.clip(0).astype(np.uint16))
    assert open_slide(tmp_path / "a.tif").colour == "fluorescence"


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", ["png", "jpg", "tif"])
def test_every_exif_orientation_is_undone(tmp_path, orientation, suffix):
    exif = Image.Exif()
    exif[274] = orientation
    path = builders.write_image(tmp_path / f"a.{suffix}", PIXELS[100:200, 90:240], exif=exif)
    with path.open("rb") as file:
        expected = np.asarray(ImageOps.exif_transpose(Image.open(file)))
    assert np.array_equal(open_slide(path).thumbnail(), expected)
