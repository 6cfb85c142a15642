import numpy as np
import pytest

import wsikit
from tests.builders import glass, tissue_on_glass, write_svs


def test_the_cohort_is_sorted_and_stepped_through_by_key(desk, tmp_path, tiny_model):
    write_svs(tmp_path / "in/a.svs", tissue_on_glass((900, 700), kind="tumor"))
    write_svs(tmp_path / "in/b.svs", tissue_on_glass((1300, 600), kind="lymphocytes"), mpp=0.4)
    write_svs(tmp_path / "in/c.svs", glass((600, 600)))
    (tmp_path / "in/d.svs").write_text("no slide")
    wsikit.classify(tmp_path / "in", tiny_model, tmp_path / "out", workers=0, stain="none")
    desk.drop(tmp_path / "out")
    table, stage = desk.panels.cohort.table, desk.panels.stage
    assert table.isVisible()
    assert desk.column(table, 0) == ["a.svs", "b.svs", "c.svs", "d.svs"]
    assert desk.column(table, 1)[2:] == ["No tissue", "Failed"]

    stage.restyle(channel="stroma")
    desk.press("PgDown")
    tissue_map = stage.result.map
    assert desk.visible_layers() == ["b.svs", "stroma probability"]
    layer = desk.viewer.layers["stroma probability"]
    np.testing.assert_array_equal(layer.data, tissue_map.probability("stroma"))
    assert layer.scale * layer.data.shape == pytest.approx([600 * 0.4, 1300 * 0.4])

    table.sortByColumn(0, table.header().sortIndicatorOrder().DescendingOrder)
    desk.press("PgUp")
    assert stage.scene.name.endswith("c.svs")
    desk.click_row(table, "d.svs")
    assert "d.svs is not a slide" in desk.notice()
    assert desk.panels.cohort.label.text() == "d.svs has no result to show"
    table.sortByColumn(0, table.header().sortIndicatorOrder().AscendingOrder)
    assert list(desk.viewer.layers) == []


def test_a_damaged_first_result_does_not_shut_its_folder(desk, tmp_path, tiny_model):
    for name in "ab":
        write_svs(tmp_path / f"in/{name}.svs", tissue_on_glass((600, 600)))
    wsikit.classify(tmp_path / "in", tiny_model, tmp_path / "out", workers=0, stain="none")
    (tmp_path / "out/a.zarr/zarr.json").write_text("{")
    desk.drop(tmp_path / "out")
    assert desk.panels.stage.result.path.name == "b.zarr"
    assert desk.column(desk.panels.cohort.table, 1)[0] == "Failed"


def test_a_share_of_area_is_not_called_confidence(desk, tmp_path, tiny_model):
    write_svs(tmp_path / "in/a.svs", tissue_on_glass((600, 600)))
    wsikit.classify(tmp_path / "in", tiny_model, tmp_path / "out", workers=0, rule="largest-area")
    desk.drop(tmp_path / "out")
    table = desk.panels.cohort.table
    assert (table.headerItem().text(2), desk.column(table, 2)[0][-1]) == ("Share", "%")
