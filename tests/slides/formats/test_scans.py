"""Whatever images a file holds, each piece of tissue is read once, named or refused."""

import numpy as np
import openslide
import pytest
import tifffile
import zarr
from PIL import Image

import wsikit
from tests import builders
from tests.slides.making import reduced, write_pages, write_zarr_image
from wsikit.errors import WsikitError
from wsikit.slides.geometry import Box
from wsikit.slides.synthetic import tissue_pixels


def on_glass(size, margin, seed):
    pixels = builders.glass(size).copy()
    inner = size[0] - 2 * margin, size[1] - 2 * margin
    pixels[margin:-margin, margin:-margin] = tissue_pixels(inner, seed=seed)
    return pixels


def doubled(pixels):
    return np.asarray(Image.fromarray(pixels).resize(np.multiply(pixels.shape[1::-1], 2).tolist()))


SECTION = on_glass((1100, 800), 100, seed=1)
OTHER = on_glass((500, 500), 60, seed=2)


def in_tiff(folder, *images):
    with tifffile.TiffWriter(folder / "a.ome.tif") as tiff:
        for name, pixels, mpp in images:
            sizes = {"PhysicalSizeX": mpp, "PhysicalSizeY": mpp} if mpp else {}
            tiff.write(pixels, tile=(128, 128), metadata={"Name": name, **sizes})
    return folder / "a.ome.tif"


def in_zarr(folder, *images):
    root = zarr.open_group(folder / "a.zarr", mode="w", zarr_format=2)
    root.attrs["bioformats2raw.layout"] = 3
    for index, (name, pixels, mpp) in enumerate(images):
        write_zarr_image(root.create_group(str(index)), [pixels], name=name, mpps=[mpp])
    return folder / "a.zarr"


def tissue_px(pixels):
    return np.count_nonzero(pixels[..., 1] < 200)


in_each_container = pytest.mark.parametrize("write", [in_tiff, in_zarr])


@in_each_container
def test_a_section_is_read_beside_a_detail_from_a_stronger_objective(tmp_path, write):
    path = write(tmp_path, ("Jane Doe 40x", doubled(OTHER), 0.25), ("20x", SECTION, 0.5))
    slide = wsikit.open_slide(path)
    detail, section = slide.regions
    assert (slide.mpp, detail[2:]) == ((0.5, 0.5), (500, 500))
    assert np.array_equal(slide.read_box(section, section[2:]), SECTION)
    assert "1 came from a stronger objective" in slide.notes[0]
    assert "Jane" not in " ".join(slide.notes)
    with pytest.raises(WsikitError, match="too coarse"):
        slide.require_resolution(0.2)


@pytest.mark.parametrize(
    ("again", "mpp"),
    [(doubled(SECTION[203:590, 311:700]), 0.25), (SECTION[21:, 35:], 0.5), (SECTION, 0.5)],
    ids=["detail", "second scan", "same image"],
)
def test_tissue_that_was_scanned_twice_is_read_once(tmp_path, again, mpp):
    slide = wsikit.open_slide(in_tiff(tmp_path, ("a", SECTION, 0.5), ("b", again, mpp)))
    assert np.array_equal(slide.read_box(slide.bounds, slide.size_level0), SECTION)
    assert "counted once" in slide.notes[0]


def test_a_coarser_scan_that_adds_no_tissue_gives_way_to_the_finer(tmp_path):
    finer = SECTION[40:-10, 70:]
    slide = wsikit.open_slide(
        in_tiff(tmp_path, ("a", reduced(SECTION, 2), 0.9), ("b", finer, 0.45))
    )
    assert (slide.mpp, slide.size_level0) == ((0.45, 0.45), (1030, 750))


def test_the_overlap_of_two_scans_is_read_once(tmp_path):
    halves = ("a", SECTION[:, :750], 0.5), ("b", SECTION[:, 450:], 0.5)
    slide = wsikit.open_slide(in_tiff(tmp_path, *halves))
    whole = slide.read_box(slide.bounds, slide.size_level0)
    assert tissue_px(whole) == pytest.approx(tissue_px(SECTION), rel=0.03)


@in_each_container
@pytest.mark.parametrize("mpps", [(0.5, None), (None, None), (0.25, 1.0)])
def test_a_scan_with_no_true_resolution_is_not_passed_over(tmp_path, write, mpps):
    path = write(tmp_path, ("a", OTHER, mpps[0]), ("b", SECTION, mpps[1]))
    with pytest.raises(WsikitError, match="2 images of tissue"):
        wsikit.open_slide(path, mpp=0.5)


@pytest.mark.parametrize(("name", "mpp"), [("overview", 0.5), ("", 8), ("", None)])
def test_an_overview_is_left_out_and_named(tmp_path, name, mpp):
    overview = builders.glass((900, 300))
    slide = wsikit.open_slide(in_tiff(tmp_path, (name, overview, mpp), ("scan", SECTION, 0.5)))
    assert slide.size_level0 == (1100, 800)
    assert "1 image of 900 × 300 px is left out" in slide.notes[0]


@in_each_container
@pytest.mark.parametrize("mpps", [(0.5, 0.5, 0.5), (0.5, 1, 2), (0.5, None, None)])
def test_levels_that_were_written_as_images_are_a_pyramid(tmp_path, write, mpps):
    images = [("", reduced(SECTION, 2**level), mpp) for level, mpp in enumerate(mpps)]
    slide = wsikit.open_slide(write(tmp_path, *images[::-1]))
    assert (slide.mpp, slide.downsamples, slide.regions) == ((0.5, 0.5), (1, 2, 4), ())
    assert np.array_equal(slide.read_box(slide.bounds, (275, 200)), reduced(SECTION, 4))


@pytest.mark.parametrize(
    "size", [(550, 400), (500, 450), (384, 256)], ids=["a level's", "another", "whole tiles"]
)
def test_a_second_section_in_a_plain_tiff_is_not_taken_for_a_level(tmp_path, size):
    pages = [(SECTION, {}), (on_glass(size, 50, seed=3), {})]
    write_pages(tmp_path / "a.tif", pages, tile=(128, 128))
    with pytest.raises(WsikitError, match="2 images"):
        wsikit.open_slide(tmp_path / "a.tif")


def test_a_png_of_several_frames_is_refused(tmp_path):
    frames = [Image.fromarray(pixels) for pixels in (OTHER, OTHER[::-1])]
    frames[0].save(tmp_path / "a.png", save_all=True, append_images=frames[1:])
    with pytest.raises(WsikitError, match="2 frames"):
        wsikit.open_slide(tmp_path / "a.png")


@pytest.mark.parametrize("orientation", [3, 4, 6])
def test_a_tiled_tiff_is_read_in_its_stored_order_as_openslide_does(tmp_path, orientation):
    tag = {"extratags": [(274, "H", 1, orientation, True)]}
    pages = [(SECTION, tag), (reduced(SECTION, 4), tag | {"subfiletype": 1})]
    write_pages(tmp_path / "a.tif", pages, tile=(128, 128), compression="jpeg")
    slide = wsikit.open_slide(tmp_path / "a.tif")
    theirs = openslide.OpenSlide(tmp_path / "a.tif").read_region((0, 0), 0, (1100, 800))
    ours = slide.read_box(Box(0, 0, 1100, 800), (1100, 800))
    assert np.abs(ours.astype(int) - np.asarray(theirs)[..., :3]).mean() < 1
    assert (slide.downsamples, "stored order" in slide.notes[0]) == ((1, 4), True)


def test_outlines_on_a_photograph_that_its_tag_turns_are_refused(tmp_path):
    exif = Image.Exif()
    exif[274] = 3
    builders.write_image(tmp_path / "a.jpg", OTHER, exif=exif)
    (tmp_path / "a.geojson").write_text(
        '{"type": "Polygon", "coordinates": [[[0, 0], [300, 0], [300, 300], [0, 0]]]}'
    )
    (tmp_path / "a.csv").write_text("path,annotation,label\na.jpg,a.geojson,tumor\n")
    [tiled] = wsikit.tile(tmp_path / "a.csv", tmp_path / "out", workers=0)
    assert "turns or mirrors" in tiled.error


def test_a_low_power_section_is_not_dropped_for_a_detail_of_other_tissue(tmp_path):
    path = in_tiff(tmp_path, ("5x", reduced(SECTION, 4), 2), ("40x", doubled(OTHER), 0.25))
    slide = wsikit.open_slide(path)
    assert (len(slide.regions), slide.mpp) == (2, (2, 2))
    section = slide.read_region((0, 0), (275, 200), mpp=2)
    assert tissue_px(section) == pytest.approx(tissue_px(reduced(SECTION, 4)), rel=0.05)


def test_a_low_power_image_of_tissue_that_was_scanned_is_left_out(tmp_path):
    overview = np.pad(reduced(SECTION, 4), ((20, 0), (200, 0), (0, 0)), mode="edge")
    slide = wsikit.open_slide(in_tiff(tmp_path, ("5x", overview, 2), ("20x", SECTION, 0.5)))
    assert (slide.size_level0, slide.mpp) == ((1100, 800), (0.5, 0.5))
