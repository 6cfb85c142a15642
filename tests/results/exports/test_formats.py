import json
import sys

import h5py
import numpy as np
import pandas as pd
import pytest
import shapely
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from shapely.geometry import shape

from tests.builders import glass, tissue_on_glass, write_scn
from tests.results.making import MIL, TISSUES, make_scores, write_result
from wsikit.results.corrections.file import correct_regions, exclude_regions
from wsikit.results.exports.annotation_store import open_annotation_store
from wsikit.results.exports.formats import export
from wsikit.results.flags import Flag
from wsikit.results.header import Source
from wsikit.slides.opening import open_slide
from wsikit.tiling.annotations import label_tiles, read_annotations
from wsikit.tiling.grid import TileSpec, lay_grid


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """Tile 12 is unreadable, and has stroma on every side."""
    return write_result(tmp_path_factory.mktemp("stored") / "a.zarr", unreadable=[12])


def test_the_table_has_level0_boxes_and_blanks_for_an_unreadable_tile(cli, stored, tmp_path):
    assert cli("export", stored.path, "--format", "csv", "--out", tmp_path / "t").status == 0
    table = pd.read_csv(tmp_path / "t")
    assert " ".join(table) == "minx miny width height prob_background prob_stroma prob_tumor"
    np.testing.assert_array_equal(table.iloc[:, :4], stored.grid.boxes_level0)
    np.testing.assert_allclose(table.iloc[:, 4:], stored.probabilities, atol=1e-6)


def test_attention_is_exported_under_its_own_name(cli, tmp_path):
    result = write_result(tmp_path / "a.zarr", card=MIL, kind="attention")
    cli("export", result.path, "--out", tmp_path / "t.csv")
    assert list(pd.read_csv(tmp_path / "t.csv"))[4:] == ["attention"]


def test_qupath_tiles_start_at_the_scanned_bounds_and_carry_measurements(cli, stored, tmp_path):
    cli("export", stored.path, "--out", tmp_path / "t.geojson")
    text = (tmp_path / "t.geojson").read_text()
    tiles, first = shapely.from_geojson(text).geoms, json.loads(text)["features"][0]["properties"]
    assert (len(tiles), tiles[0].bounds) == (len(stored.grid) - 1, (0, 0, 100, 100))
    assert first["classification"] == {"name": "tumor", "color": [213, 94, 0]}
    assert first["measurements"]["prob_tumor"] == pytest.approx(0.9)


def mark_two_tiles(result):
    """Call the first tile necrosis, and exclude the second."""
    first = np.array([[120, 40], [220, 40], [220, 140], [120, 140]])
    correct_regions(result, [first], "necrosis")
    exclude_regions(result, [np.add(first, (100, 0))])


def features_of(table, path, format):
    table.export(path, format, overwrite=True)
    return json.loads(path.read_text())["features"]


def test_regions_are_the_maps_outlines_with_the_stored_areas(stored, tmp_path):
    features = features_of(stored, tmp_path / "r.geojson", "geojson-regions")
    regions = {}
    for feature in features:
        properties = feature["properties"]
        name = properties["classification"]["name"], properties.get("name")
        regions[name] = shape(feature["geometry"]), properties["measurements"]
    areas = {(name, None): area for name, area in stored.areas.items()}
    areas["Ignore*", "not examined: unreadable"] = stored.header.unexamined["unreadable"]
    areas["Ignore*", "not examined: not classified"] = stored.header.unexamined["no_tile"]
    assert len(features) == len(areas)
    for name, area in areas.items():
        polygon, measurements = regions[name]
        assert polygon.is_valid
        assert polygon.area * 0.25e-6 == pytest.approx(area, rel=0.01)
        assert measurements == {"area_mm2": area}
    assert len(regions["stroma", None][0].interiors) == 1


@pytest.mark.parametrize("format", ["geojson", "geojson-regions"])
def test_every_shape_is_named_with_what_makes_it_doubtful(tmp_path, format):
    result = write_result(tmp_path / "a.zarr", flags=(Flag.UNFAMILIAR, Flag.NOT_VALIDATED))
    mark_two_tiles(result)
    features = features_of(result, tmp_path / "a.geojson", format)
    for feature in features:
        assert feature["properties"]["name"].endswith("unfamiliar, not validated, edited")
    classes = [feature["properties"]["classification"]["name"] for feature in features]
    assert {"necrosis", "Ignore*"} < set(classes)
    if format == "geojson":
        edited = [feature["properties"]["measurements"]["edited"] for feature in features]
        assert (classes[:3], edited[:3]) == (["necrosis", "Ignore*", "tumor"], [1, 1, 0])


@pytest.mark.parametrize("format", ["geojson", "geojson-regions"])
def test_outlines_exported_and_imported_again_land_on_the_same_pixels(cli, tmp_path, format):
    with open_slide(write_scn(tmp_path / "a.scn", tissue_on_glass((770, 600)))) as slide:
        result = write_result(tmp_path / "a.zarr", source=Source.of(slide, "a.scn", "0"))
        cli("export", result.path, "--format", format, "--out", tmp_path / "a.geojson")
        annotations = read_annotations(tmp_path / "a.geojson", slide)
    tumour = annotations.areas["tumor"]
    if format == "geojson":
        assert tumour.equals(shapely.box(512, 256, 812, 456))
    else:
        np.testing.assert_array_equal(result.map.raster.inside(tumour), result.map.mask("tumor"))
    assert annotations.outlined.bounds == (512, 256, 512 + 770, 256 + 600)
    predicted = [result.classes[index] for index in result.probabilities.argmax(axis=1)]
    assert label_tiles(result.grid, annotations) == predicted


@settings(derandomize=True, deadline=None, database=None, max_examples=8)
@given(
    classes=arrays(int, 100, elements=st.integers(-1, 2), fill=st.nothing()),
    corner=st.sampled_from([(0, 0), (512, 256), (333, 77)]),
    mpp=st.floats(0.5, 0.9),
)
def test_any_map_survives_export_and_import(tmp_path_factory, classes, corner, mpp):
    """Strides are not whole pixels, and -1 is off tissue."""
    folder = tmp_path_factory.mktemp("map")
    with open_slide(write_scn(folder / "a.scn", glass((600, 500)), corner=corner)) as slide:
        grid = lay_grid(slide.bounds, slide.mpp, TileSpec((64, 64), mpp=mpp))
        edges = grid.boxes_level0[:, :2] + grid.boxes_level0[:, 2:]
        whole = (edges <= np.add(slide.bounds[:2], slide.bounds[2:])).all(axis=1)
        classes = np.r_[2, classes][: len(grid)]
        grid = grid.select(whole & (classes >= 0))
        classes = classes[whole & (classes >= 0)]
        source = Source.of(slide, "a.scn", "0")
        result = make_scores(source, grid, np.eye(3)[classes]).save(folder / "a.zarr")
        export(result.path, folder / "tiles.geojson")
        tiles = read_annotations(folder / "tiles.geojson", slide)
        assert label_tiles(grid, tiles) == [TISSUES.classes[index] for index in classes]
        tumour = np.sum(classes == 2) * np.prod(grid.tile_level0)
        assert tiles.areas["tumor"].area == pytest.approx(tumour, rel=1e-4)

        export(result.path, folder / "regions.geojson", "geojson-regions")
        for name, area in read_annotations(folder / "regions.geojson", slide).areas.items():
            np.testing.assert_array_equal(result.map.raster.inside(area), result.map.mask(name))


def test_the_ome_tiff_is_a_pyramid_of_named_channels_at_the_slides_scale(cli, stored, tmp_path):
    cli("export", stored.path, "--out", tmp_path / "h.ome.tif")
    with tifffile.TiffFile(tmp_path / "h.ome.tif") as file:
        levels = [level.asarray() for level in file.series[0].levels]
        pixels = tifffile.xml2dict(file.ome_metadata)["OME"]["Image"]["Pixels"]
    assert [channel["Name"] for channel in pixels["Channel"]] == stored.classes
    assert pixels["PhysicalSizeX"] * pixels["SizeX"] == pytest.approx(400)
    assert (pixels["Plane"][0]["PositionX"], pixels["Plane"][0]["PositionY"]) == (60, 20)
    assert len(levels) > 1
    on_the_map = levels[0][:, ::8, ::8]
    np.testing.assert_array_equal(on_the_map[2], stored.map.probability("tumor"))
    top = np.where(np.isnan(on_the_map[0]), -1, on_the_map.argmax(axis=0))
    np.testing.assert_array_equal(top, stored.map.labels)
    np.testing.assert_array_equal(levels[-1][:, ::2, ::2], on_the_map)


def test_the_ome_tiff_says_that_it_was_edited_and_why_to_doubt_it(tmp_path):
    result = write_result(tmp_path / "a.zarr", flags=[Flag.NOT_H_AND_E])
    exclude_regions(result, [[(150, 50), (300, 50), (300, 200)]])
    result.export(tmp_path / "a.tif")
    with tifffile.TiffFile(tmp_path / "a.tif") as file:
        description = tifffile.xml2dict(file.ome_metadata)["OME"]["Image"]["Description"]
    assert "edited by hand" in description
    assert "does not look like H&E" in description


def test_the_ome_tiff_of_attention_holds_the_tiles_own_values(tmp_path):
    result = write_result(tmp_path / "a.zarr", card=MIL, kind="attention")
    result.export(tmp_path / "a.tif")
    values = tifffile.imread(tmp_path / "a.tif")[::128, ::128]
    np.testing.assert_array_equal(values, result.heatmap("attention").values)


def test_hdf5_pairs_features_with_corners_and_leaves_out_unreadable_tiles(cli, tmp_path):
    result = write_result(tmp_path / "a.zarr", kind="features", unreadable=[1])
    assert cli("export", result.path, "--out", tmp_path / "f.h5").status == 0
    with h5py.File(tmp_path / "f.h5") as file:
        np.testing.assert_array_equal(file["features"], np.delete(result.features[:], 1, 0))
        assert file["coords"][:2].tolist() == [[120, 40], [320, 40]]
        assert file["coords"].attrs["patch_size_level0"] == 100
    assert "holds features" in cli("export", result.path, "--out", tmp_path / "t.csv").err


@pytest.mark.tiatoolbox
def test_tiatoolbox_finds_a_tile_by_its_place(cli, stored, tmp_path):
    pytest.importorskip("tiatoolbox")
    assert cli("export", stored.path, "--out", tmp_path / "a.db").status == 0
    store = open_annotation_store(tmp_path / "a.db")
    (tile,) = store.query((130, 50, 140, 60)).values()
    assert (len(store), tile.geometry.bounds) == (len(stored.grid) - 1, (120, 40, 220, 140))
    assert tile.properties["type"] == "tumor"
    assert tile.properties["prob_tumor"] == pytest.approx(0.9)


@pytest.mark.tiatoolbox
def test_a_tiles_type_for_tiatoolbox_is_what_the_map_has_there(tmp_path):
    pytest.importorskip("tiatoolbox")
    result = write_result(tmp_path / "a.zarr")
    mark_two_tiles(result)
    result.export(tmp_path / "a.db")
    store = open_annotation_store(tmp_path / "a.db")
    tiles = [tile for x in (150, 250, 350) for tile in store.query((x, 50, x + 1, 51)).values()]
    assert [tile.properties["type"] for tile in tiles] == ["necrosis", "not examined", "tumor"]
    assert [tile.properties["edited"] for tile in tiles] == [1, 1, 0]


def test_a_missing_extra_is_named(cli, stored, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tiatoolbox.annotation.storage", None)
    call = cli("export", stored.path, "--out", tmp_path / "a.db")
    assert (call.status, list(tmp_path.iterdir())) == (2, [])
    assert ".[tiatoolbox]" in call.err


@pytest.mark.parametrize("format", ["csv", "geojson", "geojson-regions", "ome-tiff"])
def test_blank_glass_exports(cli, tmp_path, format):
    result = write_result(tmp_path / "a.zarr", keep=[])
    assert cli("export", result.path, "--format", format, "--out", tmp_path / "x").status == 0


def test_a_users_file_is_replaced_only_on_request(cli, stored, tmp_path):
    out = tmp_path / "outlines.geojson"
    out.write_text("a week of drawing")
    assert cli("export", stored.path, "--out", out).status == 2
    assert out.read_text() == "a week of drawing"
    assert cli("export", stored.path, "--out", out, "--overwrite").status == 0
    assert cli("export", stored.path, "--out", out).status == 0


def test_a_folder_or_an_unsuited_format_gets_what_would_work(cli, tmp_path):
    store, out = write_result(tmp_path / "a.zarr", card=MIL, kind="attention").path, tmp_path / "x"
    call = cli("export", store, "--format", "geojson-regions", "--out", out)
    assert (call.status, "Choose from: csv, geojson," in call.err) == (2, True)
    call = cli("export", tmp_path, "--out", tmp_path / "all.geojson")
    assert (call.status, f"such as {store}" in call.err) == (2, True)


def test_a_wrong_call_says_what_to_do(cli, stored, tmp_path):
    assert "Did you mean 'csv'" in cli("export", stored.path, "--format", "cvs", "--out", "x").err
    assert "needs a --format" in cli("export", stored.path, "--out", tmp_path / "x").err
    assert "not a wsikit result" in cli("export", tmp_path, "--out", tmp_path / "x.csv").err
