"""`find_nuclei` with the bundled network, on sections whose every nucleus is known."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import shapely
from scipy.spatial import KDTree

import wsikit
from tests.builders import corrupt_tile, glass, write_svs, write_tiff
from tests.drawn_nuclei import draw_nuclei
from wsikit.errors import UsageError, WsikitError
from wsikit.results.corrections.file import correct_regions, undo_correction
from wsikit.results.corrections.nuclei import (
    add_nucleus,
    exclude_nuclei,
    reclassify_nucleus,
    remove_nucleus,
)
from wsikit.results.maps.tissue_map import Mark
from wsikit.viewing.nuclei import countable_classes

SIZE = 1000, 700
HERE = {"workers": 0, "device": "cpu"}


def brown_on_the_right(x, y, rng):
    return rng.choice([1, 2, 3]) if rng.random() < (0.6 if x > 500 else 0.1) else 0


@pytest.fixture(scope="module")
def drawn():
    return draw_nuclei(SIZE, brown_on_the_right)


@pytest.fixture(scope="module")
def slide(drawn, tmp_path_factory):
    return write_tiff(tmp_path_factory.mktemp("ki67") / "ki67.tif", drawn.pixels, tile=(256, 256))


@pytest.fixture(scope="module")
def counted(slide):
    wsikit.find_nuclei(slide, slide.with_name("counted"), **HERE)
    return slide.with_name("counted")


@pytest.fixture
def out(counted, tmp_path):
    """A copy of the results that a test may change."""
    return shutil.copytree(counted, tmp_path / "counted")


def summary(out):
    return pd.read_csv(out / "summary.csv").iloc[0]


def write_outlines(path, *boxes):
    features = [
        {"type": "Feature", "geometry": shapely.box(*box).__geo_interface__, "properties": {}}
        for box in boxes
    ]
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    return path


def test_each_nucleus_is_found_once_and_whole_even_on_a_seam(counted, drawn):
    frame = wsikit.open_result(counted / "ki67.zarr").to_frame()
    distances, nearest = KDTree(drawn.centres).query(frame[["x", "y"]])
    assert sorted(nearest) == list(range(len(drawn.centres)))
    assert distances.max() < 2
    areas = frame["area_um2"] / (np.bincount(drawn.labels.ravel())[nearest + 1] / 4)
    is_on_seam = (np.abs(drawn.centres[nearest] % 448 - 224) > 220).any(axis=1)
    assert is_on_seam.sum() > 50
    assert areas[is_on_seam].mean() == pytest.approx(areas[~is_on_seam].mean(), abs=0.03)
    assert areas.between(0.7, 1.3).all()
    assert (frame["positive"] == (drawn.grades[nearest] > 0)).all()


def test_the_edge_of_an_image_makes_neither_pigment_nor_slivers(tmp_path):
    drawn = draw_nuclei((330, 330), lambda x, y, rng: rng.choice([0, 2]))
    cut = write_tiff(tmp_path / "cut.tif", drawn.pixels[37:283, 35:285])
    nuclei = wsikit.predict(cut, "nuclei_unet").nuclei
    assert nuclei.is_counted.all()
    assert nuclei.to_frame()["area_um2"].min() >= 5
    _, nearest = KDTree(drawn.centres - (35, 37)).query(nuclei.centres_level0)
    np.testing.assert_array_equal(nuclei.is_positive, drawn.grades[nearest] > 0)


@pytest.mark.parametrize("margin_px", [0, 300])
def test_a_dim_yellow_lamp_hides_no_pale_nuclei(tmp_path, margin_px):
    drawn = draw_nuclei((256, 256), lambda x, y, rng: rng.choice([0, 0, 2]), counterstain=0.05)
    pixels = np.pad(drawn.pixels, ((0, 0), (0, margin_px), (0, 0)), constant_values=245)

    def under(name, lamp):
        path = write_tiff(tmp_path / name, (pixels * lamp).astype(np.uint8))
        return wsikit.predict(path, "nuclei_unet").nuclei.to_frame()

    white = under("white.tif", 1)
    yellow = under("yellow.tif", (0.8, 0.72, 0.55))
    assert len(yellow) == len(white) == len(drawn.grades)
    np.testing.assert_allclose(np.sort(yellow["dab"]), np.sort(white["dab"]), atol=0.02)


def test_the_summary_and_the_report_give_the_index_and_its_thresholds(counted, drawn):
    line = summary(counted)
    assert (line["status"], line["nuclei"]) == ("ok", len(drawn.grades))
    assert line["nuclei_per_mm2"] == pytest.approx(len(drawn.grades) / 0.175, rel=0.03)
    assert line["positive_share"] == pytest.approx((drawn.grades > 0).mean(), abs=1e-6)
    assert line["h_score"] == pytest.approx(100 * drawn.grades.mean(), abs=2)
    assert line["hot_spot_x"] > 500
    assert line["dab_threshold_1"] == 0.2
    report = (counted / "report.html").read_text("utf-8")
    assert f"{line['positive_share']:.1%} of {line['nuclei']} nuclei are positive" in report
    assert (counted / "ki67.png").exists()


def test_workers_and_batches_do_not_change_the_nuclei(counted, slide, tmp_path):
    [row] = wsikit.find_nuclei(slide, tmp_path, workers=1, batch_size=3, device="cpu")
    expected = wsikit.open_result(counted / "ki67.zarr").to_frame()
    pd.testing.assert_frame_equal(row.open().to_frame(), expected, atol=0.01)


def test_a_folder_of_stains_is_told_apart_and_the_unsuitable_are_refused_by_name(tmp_path):
    pink = draw_nuclei((200, 150))
    trichrome = np.where(pink.labels[..., None] > 0, (190, 50, 70), (70, 120, 200))
    trichrome[:20] = 245
    write_tiff(tmp_path / "in/a-he.tif", pink.pixels)
    write_tiff(tmp_path / "in/b-negative.tif", draw_nuclei((200, 150), lambda *_: 0).pixels)
    write_tiff(tmp_path / "in/c-glass.tif", glass((200, 150)))
    write_tiff(tmp_path / "in/d-coarse.tif", pink.pixels, mpp=2)
    write_tiff(tmp_path / "in/e-trichrome.tif", trichrome.astype(np.uint8))
    write_tiff(tmp_path / "in/f-unknown.tif", pink.pixels, mpp=None)
    rows = wsikit.find_nuclei(tmp_path / "in", tmp_path / "out", **HERE)
    he, negative, blank, coarse, other, unknown = rows

    assert (he.header.totals["nuclei"], he.header.totals["positive_share"]) == (20, None)
    assert "eosin" in he.open().to_frame()
    assert (negative.header.totals["nuclei"], negative.header.totals["positive_share"]) == (20, 0)
    assert (blank.status, len(blank.open().to_frame())) == ("no_tissue", 0)
    assert "d-coarse.tif has 2 µm/px, too coarse" in coarse.error
    assert "e-trichrome.tif is red and blue, like a trichrome" in other.error
    assert "f-unknown.tif states no resolution" in unknown.error


def test_a_damaged_slide_gets_no_count_and_no_export(drawn, tmp_path):
    damaged = corrupt_tile(write_svs(tmp_path / "a.svs", drawn.pixels), (900, 600))
    [row] = wsikit.find_nuclei(damaged, tmp_path / "out", **HERE)
    assert row.status == "partial"
    assert np.isnan(summary(tmp_path / "out")["nuclei"])
    with pytest.raises(WsikitError, match="lacks the nuclei of"):
        wsikit.export(row.result, tmp_path / "a.csv")


def test_other_thresholds_need_no_new_run(out, slide, drawn, cli):
    stored = next((out / "ki67.zarr/tiles/nucleus_measures").glob("c.*"))
    written_at = stored.stat().st_mtime_ns
    cli("aggregate", out, "--thresholds", "0.4,0.7,0.7")
    assert summary(out)["positive_nuclei"] == (drawn.grades >= 2).sum()
    cli("nuclei", slide, "--out", out)
    assert summary(out)["dab_threshold_1"] == 0.4
    cli("nuclei", slide, "--out", out, "--thresholds", "0.7")
    assert summary(out)["positive_nuclei"] == (drawn.grades == 3).sum()
    assert wsikit.open_result(out / "ki67.zarr").to_frame()["positive"].sum() == sum(
        drawn.grades == 3
    )
    assert stored.stat().st_mtime_ns == written_at
    cli("nuclei", slide, "--out", out, "--overwrite")
    assert summary(out)["dab_threshold_1"] == 0.7


def test_edits_are_final_and_reach_the_summary_and_the_exports(out, slide, drawn, tmp_path):
    before = summary(out)
    result = wsikit.open_result(out / "ki67.zarr")
    first, second = drawn.centres[drawn.grades == 0][:2]
    remove_nucleus(result, *first + 3)
    reclassify_nucleus(result, *second, "positive")
    add_nucleus(result, 48, 48, "3+")
    add_nucleus(result, 80, 48, "negative")
    expected = before["nuclei"] + 1, before["positive_nuclei"] + 2
    assert tuple(summary(out)[["nuclei", "positive_nuclei"]]) == expected

    wsikit.find_nuclei(slide, out, overwrite=True, **HERE)
    assert tuple(summary(out)[["nuclei", "positive_nuclei"]]) == expected
    assert "edited" in summary(out)["flags"]
    wsikit.aggregate(out, thresholds=2)
    assert summary(out)["positive_nuclei"] == 2

    for name in ("a.csv", "a.geojson"):
        wsikit.export(result.path, tmp_path / name)
    table = pd.read_csv(tmp_path / "a.csv")
    assert (len(table), table["edited"].sum(), table["dab"].isna().sum()) == (expected[0], 3, 2)
    assert len(json.loads((tmp_path / "a.geojson").read_text())["features"]) == expected[0]
    undo_correction(wsikit.open_result(result.path))
    assert summary(out)["nuclei"] == before["nuclei"]


def test_an_excluded_outline_loses_its_nuclei_and_its_area(out, drawn):
    before = summary(out)
    exclude_nuclei(wsikit.open_result(out / "ki67.zarr"), [(0, 0), (496, 0), (496, 700), (0, 700)])
    assert summary(out)["nuclei"] == (drawn.centres[:, 0] > 496).sum()
    assert summary(out)["area_mm2"] == pytest.approx(before["area_mm2"] / 2, rel=0.03)


def test_an_edit_that_means_nothing_is_refused(out):
    result = wsikit.open_result(out / "ki67.zarr")
    with pytest.raises(UsageError, match="no nucleus at"):
        remove_nucleus(result, 48, 48)
    with pytest.raises(UsageError, match="cannot be 'tumor'"):
        add_nucleus(result, 48, 48, "tumor")
    with pytest.raises(UsageError, match="lies outside"):
        add_nucleus(result, -5, 48, "negative")
    assert not result.history.exists


def test_every_export_holds_the_same_nuclei(counted, tmp_path):
    result = wsikit.open_result(counted / "ki67.zarr")
    frame = result.to_frame()
    for suffix in ("csv", "parquet", "geojson", "png"):
        result.export(tmp_path / f"a.{suffix}")
    table = pd.read_csv(tmp_path / "a.csv")
    pd.testing.assert_frame_equal(table, frame, check_dtype=False, atol=0.006)

    parquet = pd.read_parquet(tmp_path / "a.parquet")
    pd.testing.assert_frame_equal(parquet.drop(columns="geometry"), frame)
    features = json.loads((tmp_path / "a.geojson").read_text())["features"]
    detections = [shapely.geometry.shape(feature["geometry"]) for feature in features]
    assert shapely.equals_exact(detections, shapely.from_wkb(parquet["geometry"]), 0.02).all()
    assert shapely.is_valid(detections).all()
    np.testing.assert_allclose(shapely.area(detections) / 4, frame["area_um2"], rtol=0.1)
    properties = pd.json_normalize([feature["properties"] for feature in features])
    assert set(properties["objectType"]) == {"detection"}
    assert ((properties["classification.name"] != "Negative") == frame["positive"]).all()


@pytest.mark.anndata
def test_anndata_has_a_row_for_each_nucleus(counted, tmp_path):
    anndata = pytest.importorskip("anndata")
    wsikit.export(counted / "ki67.zarr", tmp_path / "a.h5ad")
    cells = anndata.read_h5ad(tmp_path / "a.h5ad")
    frame = wsikit.open_result(counted / "ki67.zarr").to_frame()
    np.testing.assert_array_equal(cells.obsm["spatial"], frame[["x", "y"]])
    np.testing.assert_array_equal(cells.to_df()["dab"], frame["dab"])
    assert cells.obs["positive"].sum() == frame["positive"].sum()


def test_a_region_counts_each_nucleus_by_its_centre(counted, slide, drawn, tmp_path):
    box = 400, 112, 880, 496
    outlines = write_outlines(tmp_path / "a.geojson", box)
    is_inside = shapely.contains_xy(shapely.box(*box), *drawn.centres.T)
    expected = is_inside.sum(), (drawn.grades[is_inside] > 0).sum()

    wsikit.find_nuclei(slide, tmp_path / "region", region=outlines, **HERE)
    assert tuple(summary(tmp_path / "region")[["nuclei", "positive_nuclei"]]) == expected
    [line] = wsikit.measure(counted, region=outlines).itertuples()
    assert (line.nuclei, line.positive_nuclei) == expected
    assert line.area_mm2 == pytest.approx(480 * 384 / 4e6, rel=0.02)
    field = wsikit.predict(slide, "nuclei_unet", region=(400, 112, 480, 384), device="cpu")
    assert field.nuclei.counts().nuclei == expected[0]


def test_nuclei_are_counted_within_and_by_the_classes_of_a_map(tiny_model, tmp_path, cli):
    drawn = draw_nuclei((640, 512))
    slide = write_tiff(tmp_path / "a.tif", drawn.pixels, tile=(256, 256))
    maps = tmp_path / "ma:ps"
    mapped = map_as_tumor(slide, tiny_model, maps, (0, 0, 208, 512))
    in_tumor = (drawn.centres[:, 0] < 208).sum()

    other = write_tiff(tmp_path / "b.tif", drawn.pixels[::-1])
    within = {"within": f"{maps}:Tumor", **HERE}
    row, unmapped = wsikit.find_nuclei([slide, other], tmp_path / "within", **within)
    assert row.header.totals["nuclei"] == in_tumor
    assert "of any cell type" in row.notes[0]
    assert "b.tif has no map in the results" in unmapped.error
    with pytest.raises(UsageError, match="other settings"):
        wsikit.find_nuclei(slide, tmp_path / "within", **HERE)
    with pytest.raises(UsageError, match="maps no class 'tumr'"):
        wsikit.find_nuclei(slide, tmp_path / "none", within=(maps, "tumr"))

    wsikit.find_nuclei(slide, tmp_path / "all", **HERE)
    cli("measure", tmp_path / "all", "--map", maps, "--out", tmp_path / "table.csv")
    line = pd.read_csv(tmp_path / "table.csv").iloc[0]
    assert (line["nuclei_tumor"], line["nuclei_stroma"]) == (in_tumor, len(drawn.grades) - in_tumor)
    assert line["share_of_nuclei_in_tumor"] == pytest.approx(in_tumor / len(drawn.grades))
    assert line["nuclei_per_mm2_tumor"] == pytest.approx(in_tumor / (208 * 512 / 4e6), rel=0.03)

    correct_regions(mapped.open(), [shapely.box(0, 0, 400, 512).exterior.coords], "tumor")
    [row] = wsikit.find_nuclei(slide, tmp_path / "within", **within)
    assert row.header.totals["nuclei"] == (drawn.centres[:, 0] < 400).sum()


def map_as_tumor(slide, model, out, box, **options):
    """Map a slide as stroma, with tumour in a box."""
    [mapped] = wsikit.classify(slide, model, out, device="cpu", **options)
    correct_regions(mapped.open(), [shapely.box(0, 0, 9000, 9000).exterior.coords], "stroma")
    correct_regions(mapped.open(), [shapely.box(*box).exterior.coords], "tumor")
    return mapped


def test_a_map_of_a_region_gives_no_share_of_what_it_does_not_cover(tiny_model, tmp_path):
    slide = write_tiff(tmp_path / "a.tif", draw_nuclei((640, 320)).pixels, tile=(256, 256))
    maps = tmp_path / "maps"
    map_as_tumor(slide, tiny_model, maps, (0, 0, 640, 320), region=(0, 0, 320, 320))
    wsikit.find_nuclei(slide, tmp_path / "all", **HERE)
    whole = wsikit.measure(tmp_path / "all", map=maps)
    assert whole["share_of_nuclei_in_tumor"].isna().all()

    outlines = write_outlines(tmp_path / "a.geojson", (16, 16, 304, 304), (208, 16, 496, 304))
    parts = wsikit.measure(tmp_path / "all", map=maps, region=outlines)
    np.testing.assert_array_equal(parts["share_of_nuclei_in_tumor"], [1, np.nan])
    assert parts["nuclei"].tolist() == [81, 81]


def test_an_edit_does_not_count_once_its_place_has_left_the_tumor(tiny_model, tmp_path):
    drawn = draw_nuclei((320, 320))
    slide = write_tiff(tmp_path / "a.tif", drawn.pixels, tile=(256, 256))
    mapped = map_as_tumor(slide, tiny_model, tmp_path / "maps", (0, 0, 320, 320))
    within = {"within": (tmp_path / "maps", "tumor"), **HERE}
    [row] = wsikit.find_nuclei(slide, tmp_path / "out", **within)
    reclassify_nucleus(row.open(), *drawn.centres[-1], "nucleus")
    add_nucleus(row.open(), 240, 240)
    add_nucleus(row.open(), 48, 48)

    correct_regions(mapped.open(), [shapely.box(144, 0, 320, 320).exterior.coords], "stroma")
    [row] = wsikit.find_nuclei(slide, tmp_path / "out", **within)
    assert row.header.totals["nuclei"] == (drawn.centres[:, 0] < 144).sum() + 1
    with pytest.raises(UsageError, match="lies outside"):
        add_nucleus(row.open(), 208, 208)


def test_the_viewer_counts_within_a_map_that_lies_in_no_results_folder(tiny_model, tmp_path):
    drawn = draw_nuclei((320, 320))
    slide = write_tiff(tmp_path / "a.tif", drawn.pixels, tile=(256, 256))
    mapped = wsikit.predict(slide, tiny_model, device="cpu").save(tmp_path / "map.zarr")
    correct_regions(mapped, [shapely.box(0, 0, 320, 320).exterior.coords], "tumor")
    within = countable_classes(mapped)["tumor"]
    [row] = wsikit.find_nuclei(slide, tmp_path / "out", within=within, **HERE)
    assert row.header.totals["nuclei"] == len(drawn.centres)


def test_an_added_nucleus_that_a_new_run_finds_counts_once(counted, drawn):
    added = Mark(shapely.Point(drawn.centres[10] + (5, 0)).buffer(1), "positive")
    marked = wsikit.open_result(counted / "ki67.zarr").nuclei.with_marks([added])
    assert (marked.counts().nuclei, marked.is_edited.sum()) == (len(drawn.centres), 1)


def test_edits_outlast_a_corrected_resolution(tmp_path):
    drawn = draw_nuclei((320, 160))
    slide = write_tiff(tmp_path / "a.tif", drawn.pixels, mpp=None)
    [row] = wsikit.find_nuclei(slide, tmp_path / "out", mpp=0.4, **HERE)
    add_nucleus(row.open(), 48, 48)
    [row] = wsikit.find_nuclei(slide, tmp_path / "out", mpp=0.5, overwrite=True, **HERE)
    assert row.header.totals["nuclei"] == len(drawn.centres) + 1


def test_pixels_that_are_not_square_give_the_same_nuclei(tmp_path):
    drawn = draw_nuclei((560, 500))
    slide = write_tiff(tmp_path / "a.tif", drawn.pixels.repeat(2, axis=1), mpp=(0.25, 0.5))
    [row] = wsikit.find_nuclei(slide, tmp_path / "out", **HERE)
    frame = row.open().to_frame()
    _, nearest = KDTree(drawn.centres).query(frame[["x", "y"]] / (2, 1))
    assert sorted(nearest) == list(range(len(drawn.centres)))
    assert frame["area_um2"].sum() == pytest.approx(np.count_nonzero(drawn.labels) / 4, rel=0.15)
    outlined_um2 = shapely.area(shapely.polygons(row.open().nuclei.outlines_level0)) / 8
    np.testing.assert_allclose(outlined_um2, frame["area_um2"], rtol=0.1)
    assert row.header.totals["area_mm2"] == pytest.approx(0.07, rel=0.02)


def test_each_core_of_an_array_gets_its_own_index(tmp_path):
    pixels = glass((2100, 1340))
    rows, cols = np.ogrid[:480, :480]
    is_core = np.hypot(rows - 240, cols - 240) < 236
    expected = []
    for index, (row, col) in enumerate(np.ndindex(2, 3)):
        core = draw_nuclei((480, 480), lambda x, y, rng, at=index: 3 * (rng.random() < at / 8), 0.8)
        top, left = 50 + 760 * row, 50 + 760 * col
        pixels[top : top + 480, left : left + 480][is_core] = 0.9 * core.pixels[is_core]
        expected.append(np.mean(core.grades[np.hypot(*(core.centres - 240).T) < 236] > 0))
    wsikit.find_nuclei(write_svs(tmp_path / "a.svs", pixels, mpp=0.7), tmp_path / "out", **HERE)
    table = wsikit.measure(tmp_path / "out", cores=True)
    assert table["region"].tolist() == ["A1", "A2", "A3", "B1", "B2", "B3"]
    np.testing.assert_allclose(table["positive_share"], expected, atol=0.06)
    assert table["nuclei"].sum() == summary(tmp_path / "out")["nuclei"]


def test_a_patients_index_comes_from_the_sums_of_their_slides(tmp_path):
    write_tiff(tmp_path / "a.tif", draw_nuclei((200, 150), lambda x, y, rng: 3 * (x > 100)).pixels)
    write_tiff(tmp_path / "b.tif", draw_nuclei((360, 150), lambda *_: 0).pixels)
    (tmp_path / "slides.csv").write_text("path,patient\na.tif,007\nb.tif,007\n")
    wsikit.find_nuclei(tmp_path / "slides.csv", tmp_path / "out", **HERE)
    [patient] = wsikit.measure(tmp_path / "out", level="patient").itertuples()
    assert (patient.patient, patient.nuclei, patient.positive_nuclei) == ("007", 60, 8)
    assert patient.positive_share == pytest.approx(8 / 60)

    wsikit.aggregate(tmp_path / "out/a.zarr", thresholds=0.3)
    table = wsikit.measure(tmp_path / "out")
    np.testing.assert_array_equal(table["positive_share"], [0.4, 0, np.nan])
    np.testing.assert_array_equal(table["dab_threshold_1"], [0.3, 0.2, np.nan])


def test_a_classifier_is_no_model_of_nuclei_nor_the_reverse(tiny_model, tmp_path):
    with pytest.raises(UsageError, match="does not find nuclei"):
        wsikit.find_nuclei(tmp_path / "a.svs", model=tiny_model)
    with pytest.raises(UsageError, match="Use `wsikit nuclei`"):
        wsikit.classify(tmp_path / "a.svs", "nuclei_unet")


def test_real_slides_are_told_apart_and_a_ki67_slide_gets_a_likely_index(real_data, tmp_path):
    slides = real_data / "slides"
    inputs = slides / "OS-2-ndpi.ome.tif", slides / "OS-1-detail.ome.tif"
    ki67, pink = (row.header.totals for row in wsikit.find_nuclei(inputs, tmp_path, **HERE))
    assert 0.08 < ki67["positive_share"] < 0.25
    assert pink["positive_share"] is None
    assert pink["nuclei_per_mm2"] > 2000
