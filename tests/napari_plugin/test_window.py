import os
import sys

import pytest

import wsikit
from tests.builders import write_svs
from tests.viewing.marked import write_marked
from wsikit_napari import window


@pytest.mark.skipif(sys.platform != "linux", reason="Other systems always have a display.")
def test_view_says_what_to_do_with_no_display(cli, monkeypatch):
    monkeypatch.setattr(window, "find_spec", lambda name: True)
    monkeypatch.setattr(os, "environ", {})
    call = cli("view")
    assert (call.status, "ssh -X" in call.err) == (2, True)


def test_view_names_the_missing_extra(cli, monkeypatch):
    monkeypatch.setattr(window, "find_spec", lambda name: None)
    assert "pip install '.[napari]'" in cli("view").err


def test_view_opens_a_window_on_the_result(desk, cli, tmp_path, monkeypatch):
    monkeypatch.setattr("napari.Viewer", lambda **_: desk.viewer)
    monkeypatch.setattr("napari.run", desk.settle)
    assert cli("view", write_marked(tmp_path)).status == 0
    assert desk.panels.slide_bar.title.text() == "marked.tif"
    desk.panels.stage.finish_placing()
    names = [name.split()[0] for name in desk.layers()]
    assert names == ["marked.tif", "tissue", "background", "stroma", "tumor", "predicted"]


def test_ctrl_o_opens_a_slide_with_no_question_about_readers(desk, tmp_path, monkeypatch):
    desk.drop(write_marked(tmp_path))
    other = str(write_svs(tmp_path / "other.svs"))
    monkeypatch.setattr("qtpy.QtWidgets.QFileDialog.getOpenFileName", lambda *_: (other, ""))
    desk.press("Ctrl+O")
    assert desk.layers() == ["other.svs"]
    assert desk.panels.classify.isVisible()


def test_a_small_screen_is_mostly_slide_and_nothing_scrolls_or_is_cut(desk, tmp_path):
    from qtpy.QtWidgets import QPushButton, QScrollBar

    (row,) = wsikit.classify(write_svs(tmp_path / "a.svs"), "resnet18", tmp_path / "out")
    desk.viewer.window.resize(1366, 768)
    desk.drop(row.result)
    panels = desk.panels
    for panel in (panels.classify, panels.result, panels.teach, panels.nuclei, panels.cohort):
        panels.show_panel(panel)
        desk.settle()
        assert (panels.window().width(), panels.window().height()) == (1366, 768)
        assert desk.canvas.width() > 0.6 * 1366
        assert not any(bar.isVisible() for bar in panels.findChildren(QScrollBar))
        for button in panel.findChildren(QPushButton):
            if button.isVisible() and button.text():
                assert button.width() >= button.sizeHint().width(), button.text()
