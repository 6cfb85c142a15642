import json

import numpy as np
import pytest
import shapely
import tifffile
import zarr

import wsikit
from tests import builders
from tests.slides.making import reduced, write_zarr_image
from wsikit.errors import WsikitError
from wsikit.tiling.annotations import read_annotations

FIRST = builders.tissue_on_glass((900, 700))
SECOND = builders.tissue_on_glass((500, 600), kind="stroma")


def write_series(path, *images):
    with tifffile.TiffWriter(path) as tiff:
        for name, pixels, mpp in images:
            facts = {"Name": name, "PhysicalSizeX": mpp, "PhysicalSizeY": mpp}
            tiff.write(pixels, tile=(128, 128), metadata=facts)
    return path


def two_in_tiff(folder):
    images = ("one", FIRST, 0.5), ("label", FIRST * 0, 0.5), ("two", SECOND, 0.5)
    return write_series(folder / "a.ome.tif", *images)


def two_in_zarr(folder):
    root = zarr.open_group(folder / "a.zarr", mode="w", zarr_format=2)
    root.attrs["bioformats2raw.layout"] = 3
    write_zarr_image(root.create_group("0"), [FIRST, reduced(FIRST, 4)], mpps=(0.5, 2))
    write_zarr_image(root.create_group("1"), [SECOND])
    return folder / "a.zarr"


@pytest.mark.parametrize("write", [two_in_tiff, two_in_zarr])
def test_several_regions_are_one_slide_with_the_tiles_of_each(tmp_path, write):
    slide = wsikit.open_slide(path := write(tmp_path))
    assert wsikit.info(path)[path]["Region 2"] == "500 × 600 px from (2048, 0)"
    for box, pixels in zip(slide.regions, (FIRST, SECOND), strict=True):
        assert np.array_equal(slide.read_box(box, box[2:]), pixels)
        small = slide.read_box(box, (box.width // 4, box.height // 4))
        assert np.abs(small - reduced(pixels, 4).astype(int)).mean() < 3
    alone = [
        builders.write_tiff(tmp_path / f"{number}.tif", pixels)
        for number, pixels in enumerate((FIRST, SECOND))
    ]
    counts = [len(wsikit.plan_tiles(file, tile_px=128)) for file in (path, *alone)]
    assert counts[0] == pytest.approx(counts[1] + counts[2], abs=2)


def test_a_coarser_region_is_brought_to_the_scale_of_the_others(tmp_path):
    path = write_series(tmp_path / "a.ome.tif", ("one", FIRST, 0.5), ("two", SECOND, 0.6))
    assert wsikit.open_slide(path).regions[1][2:] == (600, 720)


def test_a_level_that_claims_the_full_resolution_is_no_region(tmp_path):
    path = write_series(tmp_path / "a.ome.tif", ("", FIRST, 0.5), ("", reduced(FIRST, 2), 0.5))
    slide = wsikit.open_slide(path)
    assert (slide.regions, slide.downsamples, slide.mpp) == ((), (1, 2), (0.5, 0.5))
    assert np.array_equal(slide.read_box(slide.bounds, (450, 350)), reduced(FIRST, 2))
    assert "1 repeat another" in slide.notes[0]


@pytest.mark.parametrize("format", ["geojson", "geojson-regions"])
def test_an_export_for_qupath_fits_one_region_or_is_refused(tmp_path, format):
    path = write_series(tmp_path / "a.ome.tif", ("one", FIRST, 0.5), ("two", SECOND, 0.6))
    alone = builders.write_tiff(tmp_path / "alone.tif", SECOND, mpp=0.6)

    def exported_bounds(slide, name, region=None):
        wsikit.classify(slide, "colorectal_fast", out=tmp_path / name, region=region)
        [store] = (tmp_path / name).glob("*.zarr")
        wsikit.export(store, tmp_path / f"{name}.geojson", format)
        return shapely.from_geojson((tmp_path / f"{name}.geojson").read_text()).bounds

    second = exported_bounds(path, "second", wsikit.open_slide(path).regions[1])
    # The two masks have pixels of different sizes, and an outline follows its mask.
    assert second == pytest.approx(exported_bounds(alone, "alone"), abs=5)
    with pytest.raises(WsikitError, match="tiles on 2 scanned regions"):
        exported_bounds(path, "both")


def test_outlines_are_refused_since_they_name_no_region(tmp_path):
    ring = [[0, 0], [99, 0], [99, 99], [0, 0]]
    (file := tmp_path / "a.geojson").write_text(
        json.dumps({"type": "Polygon", "coordinates": [ring]})
    )
    with pytest.raises(WsikitError, match="2 scanned regions"):
        read_annotations(file, wsikit.open_slide(two_in_tiff(tmp_path)))


@pytest.mark.parametrize("has_unit", [True, False])
@pytest.mark.parametrize("is_draft", [True, False])
def test_ome_zarr_0_6_is_measured_in_the_system_that_its_levels_name(tmp_path, has_unit, is_draft):
    def system(name, unit):
        axes = [{"name": axis, "type": "space"} | ({"unit": unit} if unit else {}) for axis in "yx"]
        return {"name": name, "axes": [{"name": "c", "type": "channel"}, *axes]}

    def step(start, end, by):
        ends = {"input": start, "output": {"name": end}}
        ends = {key: next(iter(end.values())) for key, end in ends.items()} if is_draft else ends
        kind = {"type": "identity"} if by == 1 else {"type": "scale", "scale": [1, by, by]}
        return [kind | ends]

    root = zarr.open_group(tmp_path / "a.zarr", mode="w")
    pixel = 0.25 if has_unit else 1
    for by in (1, 2):
        root.create_array(
            f"s{by}", data=reduced(FIRST, by).transpose(2, 0, 1), chunks=(3, 256, 256)
        )
    multiscale = {
        "coordinateSystems": [
            system("stage", "millimeter"),
            system("own", has_unit and "micrometer"),
        ],
        "datasets": [
            {
                "path": name,
                "coordinateTransformations": step({"path": name}, "own", pixel * int(name[1])),
            }
            for name in ("s1", "s2")
        ],
        "coordinateTransformations": step({"name": "own"}, "stage", 0.00025 / pixel),
    }
    root.attrs["ome"] = {"version": "0.6", "multiscales": [multiscale]}
    slide = wsikit.open_slide(tmp_path / "a.zarr")
    assert (slide.mpp, slide.downsamples) == (pytest.approx((0.25, 0.25)), (1, 2))
    assert np.array_equal(slide.read_box(slide.bounds, slide.size_level0), FIRST)
