import csv

import numpy as np
import pytest

import wsikit
from tests.builders import tissue_on_glass, write_svs
from tests.viewing.marked import write_marked
from wsikit.results.header import read_header

# The left half of the tumour, which spans 600 × 300 px from (900, 600), with glass round it.
LEFT_HALF = (850, 550), (1200, 550), (1200, 950), (850, 950)


def areas(desk):
    legend = desk.panels.result.legend
    return dict(zip(desk.column(legend, 0), desk.column(legend, 1), strict=True))


def choose(desk, name):
    from qtpy.QtTest import QTest

    classes = desk.panels.result.marking.classes
    classes.setCurrentIndex(0)
    QTest.keyClicks(classes, name[0])
    assert classes.currentText() == name


def test_an_outline_changes_the_map_and_the_figures_and_can_be_undone(desk, tmp_path):
    desk.drop(write_marked(tmp_path))
    panel = desk.panels.result
    title, before = panel.label.text(), areas(desk)
    stroma = desk.panels.stage.result.classes.index("stroma")
    choose(desk, "stroma")
    desk.click(panel.marking, "Outline")
    assert not panel.marking.undo_button.isEnabled()
    picture, zoom = desk.screenshot(), desk.viewer.scene.camera.zoom
    desk.trace(*LEFT_HALF)

    result = desk.panels.stage.result
    assert result.areas["tumor"] == pytest.approx(300 * 300 * 0.25e-6, rel=0.03)
    assert areas(desk)["tumor"] in ("0.022 mm²", "0.023 mm²")
    assert panel.label.text().endswith("(edited)")
    assert desk.viewer.scene.camera.zoom == zoom
    assert (desk.colour_at(1050, 750) != desk.colour_at(1050, 750, picture)).any()
    assert (desk.colour_at(1350, 750) == desk.colour_at(1350, 750, picture)).all()
    desk.viewer.cursor.position = 750 / 2, 1050 / 2
    assert desk.column(panel.legend, 3)[1 + stroma] == "1.00"
    desk.click_row(panel.legend, "tumor")
    assert np.ptp(desk.colour_at(1050, 750)) < 5 < np.ptp(desk.colour_at(1350, 750))

    desk.press("Ctrl+Z")
    assert (panel.label.text(), areas(desk)) == (title, before)
    assert np.ptp(desk.colour_at(1050, 750)) > 5
    desk.click(panel.marking, "Redo")
    assert desk.panels.stage.result.areas == result.areas


def test_the_exclude_brush_the_eraser_and_a_stroke_on_glass(desk, tmp_path):
    desk.drop(write_marked(tmp_path))
    before = areas(desk)
    desk.click(desk.panels.result.marking, "Exclude")
    desk.trace((1000, 750), (1400, 750))
    assert areas(desk)["tumor"] != before["tumor"]
    assert desk.panels.stage.result.header.unexamined["excluded"] > 0
    assert "excluded by hand" in areas(desk)
    desk.trace((1800, 200), (1900, 200))
    assert "no tissue" in desk.notice()
    desk.press("E")
    desk.trace((1000, 750), (1400, 750))
    assert areas(desk) == before

    desk.panels.show_panel(desk.panels.classify)
    assert desk.panels.pointer.tool == "move"
    desk.panels.result.marking.exclude.setChecked(False)


def test_the_folders_list_and_files_follow_the_marks(desk, tmp_path, tiny_model):
    from qtpy.QtTest import QTest

    slide = write_svs(tmp_path / "a.svs", tissue_on_glass((640, 640), (0, 0, 640, 640)))
    [row] = wsikit.classify(slide, tiny_model, tmp_path / "out", rule="focus:tumor")
    desk.drop(row.result)
    choose(desk, "tumor")
    desk.click(desk.panels.result.marking, "Brush")
    desk.trace((300, 300))
    assert desk.panels.result.label.text().startswith("Marked by hand: tumor")
    listed = desk.panels.cohort.table
    assert (desk.column(listed, 1), "edited" in desk.column(listed, 3)[0]) == (["tumor"], True)

    def flags():
        summary = (tmp_path / "out" / "summary.csv").read_text("utf-8-sig")
        return next(csv.DictReader(summary.splitlines()))["flags"]

    QTest.qWait(2000)
    desk.settle()
    assert "edited" in flags()
    assert read_header(row.result) == desk.panels.stage.result.header

    # What is still under way when the program ends is not lost.
    desk.panels.result.marking.undo_button.click()
    desk.panels.result.marking.queue.finish()
    assert "edited" not in flags()
