import numpy as np
import openslide
import pytest

from wsikit.slides.discovery import find_slides
from wsikit.slides.geometry import Box
from wsikit.slides.opening import open_slide
from wsikit.tiling.tissue import find_tissue


def test_every_real_slide_opens_with_its_resolution_and_colour(real_data):
    facts = {}
    for path in find_slides(real_data / "slides"):
        with open_slide(path) as slide:
            facts[path.name] = slide.mpp and round(slide.mpp[0], 3), slide.colour
    assert facts == {
        "CMU-1-Small-Region.ome.zarr": (0.499, "rgb"),
        "CMU-1-Small-Region.svs": (0.499, "rgb"),
        "OS-1-detail.ome.tif": (0.227, "rgb"),
        "OS-2-ndpi.ome.tif": (0.227, "rgb"),
        "TCGA-A1-A0SB-low-power.jpg": (None, "rgb"),
        "breast-frozen-section.jpg": (None, "rgb"),
        "jpeg.dicom": (16.783, "rgb"),
        "sm_image.dcm": (0.499, "rgb"),
        "tcga-cr-7395-01a-01-ts1.svs": (None, "rgb"),
        "tcga-green-pen.png": (None, "rgb"),
        "test3-DAPI-2-(387).ndpi": (0.228, "fluorescence"),
    }


def test_aperio_jpeg_matches_openslide(real_data):
    path = real_data / "slides/CMU-1-Small-Region.svs"
    box = Box(800, 1600, 1024, 1024)
    with open_slide(path) as slide, openslide.OpenSlide(path) as peer:
        theirs = peer.read_region(box[:2], 0, box[2:]).convert("RGB")
        assert np.array_equal(slide.read_box(box, box[2:]), theirs)
        for by in 2, 4, 8:
            ours = slide.read_box(box, (1024 // by, 1024 // by))
            assert np.abs(ours - np.asarray(theirs.reduce(by), int)).mean() < 1


def test_the_zarr_and_the_svs_give_the_same_pixels_and_mask(real_data):
    stem = real_data / "slides/CMU-1-Small-Region"
    with open_slide(f"{stem}.svs") as svs, open_slide(f"{stem}.ome.zarr") as ome:
        regions = [slide.read_region((700.3, 900.6), (600, 600), 0.495) for slide in (svs, ome)]
        masks = [find_tissue(slide).mask for slide in (svs, ome)]
    # Its second level states a scale of 2, at which it would cover half of the slide.
    assert ome.downsamples == pytest.approx((1, 3.865), abs=0.001)
    assert np.array_equal(*regions)
    assert np.array_equal(*masks)


def test_a_dicom_slide_opens_by_its_folder(real_data):
    with open_slide(real_data / "slides/dicom-b") as slide:
        assert (slide.format, slide.size_level0) == ("dicom", (50, 50))


@pytest.mark.parametrize(
    ("name", "kept", "dropped"),
    [
        ("CMU-1-Small-Region.svs", [(0.5, 0.5), (0.75, 0.85)], [(0.15, 0.7), (0.94, 0.2)]),
        ("OS-1-detail.ome.tif", [(0.02, 0.02), (0.5, 0.5), (0.98, 0.98)], []),
        ("tcga-cr-7395-01a-01-ts1.svs", [(0.3, 0.5)], [(0.66, 0.05), (0.33, 0.92)]),
        ("tcga-green-pen.png", [(0.8, 0.5), (0.08, 0.55)], [(0.52, 0.1), (0.33, 0.85)]),
    ],
)
def test_real_masks_keep_tissue_and_drop_glass_blocks_and_pen(real_data, name, kept, dropped):
    with open_slide(real_data / "slides" / name) as slide:
        mask = find_tissue(slide).mask
    height, width = mask.shape
    is_tissue = [mask[int(y * height), int(x * width)] for x, y in kept + dropped]
    assert is_tissue == [True] * len(kept) + [False] * len(dropped)


@pytest.mark.parametrize(
    ("folder", "mpp", "low", "high"),
    [
        ("colorectal/adipose", 0.495, 0.9, 1),
        ("colorectal/lymphocytes", 0.495, 1, 1),
        ("colorectal/background", 0.495, 0, 0.1),
        ("oral", None, 0.98, 1),
    ],
)
def test_real_fat_and_fields_are_kept_and_real_glass_is_not(real_data, folder, mpp, low, high):
    paths = find_slides(real_data / folder)
    slides = [open_slide(path, mpp=mpp) for path in paths[:: len(paths) // 50]]
    assert all(slide.is_brightfield_rgb for slide in slides)
    assert low <= np.mean([find_tissue(slide).mask.mean() > 0.1 for slide in slides]) <= high
