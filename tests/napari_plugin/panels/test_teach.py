"""Teaching and correcting, with the mouse and the keys alone."""

import json

import numpy as np
import pytest

import wsikit
from tests.builders import write_svs
from tests.tiny_models import write_dense_model
from wsikit.slides.synthetic import tissue_pixels

KINDS = "stroma", "tumor", "lymphocytes"


def write_section(path, seed=0):
    """The three kinds side by side, in strips of 3 × 4 tiles of 112 px."""
    strips = [tissue_pixels((336, 448), kind, seed=seed) for kind in KINDS]
    return write_svs(path, np.hstack(strips))


@pytest.fixture
def teach(desk, tmp_path, tiny_model):
    """The Teach panel, started on a raw slide."""
    panel = desk.panels.teach
    desk.drop(write_section(tmp_path / "a.svs"))
    panel.setup.scale.setCurrentIndex(panel.setup.scale.findData("cells"))
    panel.setup.backbone.setEditText(str(tiny_model.folder))
    panel.parts.setCurrentIndex(0)
    panel.setup.name.setText("My model")
    desk.click(panel, "Start teaching")
    panel.state.session.wait()
    return panel


def paint_all(desk, panel):
    desk.viewer.reset_view()
    for strip, name in enumerate(KINDS):
        desk.type(panel.classes.name, name)
        desk.trace((336 * strip + 56, 168), (336 * strip + 280, 168))


def examples(desk, panel):
    table = panel.classes.table
    return dict(zip(desk.column(table, 0), desk.column(table, 2), strict=True))


def accuracy(classes):
    strips = np.arange(classes.shape[1]) * 3 // classes.shape[1]
    return (classes == strips).mean()


def test_three_strokes_give_a_map_and_a_model_that_classifies_another_slide(desk, teach, tmp_path):
    desk.press("B")
    desk.trace((56, 168))
    assert desk.notice().startswith("Add a class")
    paint_all(desk, teach)
    assert examples(desk, teach) == dict.fromkeys(KINDS, "3")
    assert accuracy(teach.state.map.cells.values) > 0.85
    assert all(share.endswith("%") for share in desk.column(teach.classes.table, 3))
    desk.panels.view_bar.opacity.setValue(100)
    colours = teach.state.session.colours
    assert len(set(colours.values())) == 3
    np.testing.assert_allclose(desk.colour_at(504, 168), colours["tumor"], atol=2)
    assert desk.colour_at(504, 113, desk.marks())[:3].tolist() == list(colours["tumor"])

    teach.parts.setCurrentWidget(teach.model)
    desk.click(teach, "Save the model")
    assert teach.model.score.text().startswith("Not validated")
    desk.drop(write_section(tmp_path / "b.svs", seed=1))
    desk.click(desk.panels.classify, "Classify the whole slide")
    assert desk.panels.stage.result.header.provenance.model == "my-model"
    assert accuracy(desk.panels.stage.result.map.labels) > 0.85
    assert "not validated" in desk.panels.result.warning.text()
    assert desk.visible_layers() == ["b.svs", "predicted classes"]
    assert teach.state.session.project.results == [desk.panels.stage.result.path]


def test_strokes_are_undone_redone_erased_and_found_again(desk, teach):
    paint_all(desk, teach)
    desk.press("Ctrl+Z")
    assert examples(desk, teach)["lymphocytes"] == "0"
    assert 2 not in teach.state.map.cells.values
    desk.press("Ctrl+Shift+Z")
    assert examples(desk, teach)["lymphocytes"] == "3"
    desk.press("E")
    desk.trace((56, 168))
    desk.press("Ctrl+Z")
    desk.press("Ctrl+Y")
    before = examples(desk, teach)
    assert (before["stroma"], desk.viewer.dims.ndisplay) == ("2", 2)

    desk.click(teach, "Close project")
    assert desk.visible_layers() == ["a.svs"]
    desk.click(teach, "Go on with it")
    assert examples(desk, teach) == before

    desk.click(teach, "Close project")
    teach.setup.name.setText("my MODEL")
    desk.click(teach, "Start teaching")
    assert "There is a project" in desk.notice()
    teach.setup.name.setText("Another study")
    desk.click(teach, "Start teaching")
    assert examples(desk, teach) == {}


def choose(desk, button, words):
    button.menu().aboutToShow.emit()
    [action] = [action for action in button.menu().actions() if action.text() == words]
    action.trigger()
    desk.settle()


def test_a_removed_class_and_a_slide_left_out_come_back_with_undo(desk, teach):
    paint_all(desk, teach)
    desk.click_row(teach.classes.table, "stroma")
    choose(desk, teach.classes.change, "Remove stroma")
    assert list(examples(desk, teach)) == ["tumor", "lymphocytes"]
    desk.press("Ctrl+Z")
    assert examples(desk, teach) == dict.fromkeys(KINDS, "3")
    assert teach.project.note.text() == "Undone: remove the class stroma."

    teach.parts.setCurrentWidget(teach.slides)
    desk.click(teach, "Leave this slide out")
    assert desk.panels.stage.taught is None
    desk.click(teach, "Undo")
    assert accuracy(teach.state.map.cells.values) > 0.85


def test_the_viewer_reopens_where_it_was_left(desk, teach, cli, monkeypatch):
    paint_all(desk, teach)
    teach.parts.setCurrentWidget(teach.model)
    desk.click(teach, "Save the model")
    stage = desk.panels.stage
    stage.centre_on((700, 100))
    desk.viewer.scene.camera.zoom = 3
    desk.panels.show_panel(desk.panels.result)
    desk.panels.show_panel(teach)
    left = teach.state.map.cells.values, stage.viewport.box

    stage.show(None)
    teach.state.begin(None)
    desk.panels.show_panel(desk.panels.classify)
    desk.panels.classify.model.setCurrentIndex(-1)
    monkeypatch.setattr("napari.Viewer", lambda **_: desk.viewer)
    monkeypatch.setattr("napari.run", desk.settle)
    monkeypatch.setattr("wsikit_napari.window.take_over_window", lambda _: None)
    assert cli("view").status == 0
    assert (teach.isVisible(), teach.project.title.text()) == (True, "My model")
    np.testing.assert_array_equal(teach.state.map.cells.values, left[0])
    np.testing.assert_allclose(stage.viewport.box, left[1])
    assert desk.panels.classify.model.currentText() == "my-model (yours)"


def test_after_an_outline_a_class_does_not_label_the_tile_chosen_before(desk, teach):
    paint_all(desk, teach)
    desk.press("M")
    desk.trace((56, 392))
    tile = teach.state.tile
    desk.press("O")
    desk.trace((790, 340), (1000, 340), (1000, 444), (790, 444))
    desk.click_row(teach.classes.table, "tumor")
    desk.press("2")
    assert teach.state.slide.labels()[tile] == -1
    assert examples(desk, teach) == {"stroma": "3", "tumor": "3", "lymphocytes": "5"}


def test_the_least_sure_tiles_are_labelled_by_key_and_similar_ones_found(desk, teach):
    paint_all(desk, teach)
    desk.press("N")
    first = teach.state.tile
    desk.press("2")
    second = teach.state.tile
    desk.press("A")
    labels = teach.state.slide.labels()
    assert (labels[first], labels[second] >= 0, (labels >= 0).sum()) == (1, True, 11)

    desk.viewer.reset_view()
    desk.trace((840, 280))
    desk.click(teach, "More like it")
    desk.click(teach.suggestions.gallery.tiles[0])
    assert desk.panels.stage.chosen.x >= 672


def test_clusters_only_need_names(desk, teach):
    teach.parts.setCurrentWidget(teach.clusters)
    teach.clusters.count.setValue(3)
    desk.click(teach, "Find clusters")
    assert len(desk.panels.stage.taught.map.colours) == 3
    for name in "abc":
        desk.type(teach.clusters.name, name)
    teach.parts.setCurrentWidget(teach.suggestions)
    shown = desk.panels.stage.taught.map
    assert list(shown.colours) == ["a", "b", "c"]
    assert len({np.median(strip) for strip in np.split(shown.cells.values, 3, axis=1)}) == 3


def test_a_second_patient_gives_a_score_beside_the_last_rounds(desk, teach, tmp_path, monkeypatch):
    paint_all(desk, teach)
    teach.parts.setCurrentWidget(teach.slides)
    desk.type(teach.slides.patient, "A")
    desk.drop(write_section(tmp_path / "b.svs", seed=1))
    assert (desk.panels.stage.taught, desk.panels.pointer.tool) == (None, "move")
    desk.click(teach, "Teach with this slide too")
    desk.type(teach.slides.patient, "B")

    def outline(strip, name):
        ring = np.array([[0, 0], [336, 0], [336, 112], [0, 112], [0, 0]]) + np.array(
            [336 * strip, 0]
        )
        shape = {"type": "Polygon", "coordinates": [ring.tolist()]}
        return {
            "type": "Feature",
            "geometry": shape,
            "properties": {"classification": {"name": name}},
        }

    drawn = tmp_path / "b.geojson"
    drawn.write_text(json.dumps([outline(strip, name) for strip, name in enumerate(KINDS)]))
    monkeypatch.setattr("qtpy.QtWidgets.QFileDialog.getOpenFileName", lambda *_: (str(drawn), ""))
    desk.click(teach, "Import outlines…")
    assert desk.column(teach.slides.table, 2) == ["9", "9"]
    desk.click_row(teach.slides.table, "a.svs")
    assert (desk.panels.stage.scene.name, teach.slides.patient.text()) == ("a.svs", "A")

    teach.parts.setCurrentWidget(teach.model)
    desk.click(teach, "Save the model")
    assert "2 patients" in teach.model.score.text()
    desk.click(teach, "Save the model")
    assert "last round" in teach.model.score.text()

    desk.click(teach, "Close project")
    desk.panels.stage.show(None)
    choose(desk, teach.setup.projects, "My model")
    assert desk.column(teach.slides.table, 1) == ["A", "B"]


def test_a_second_round_of_corrections_keeps_the_firsts(desk, tmp_path, tiny_model):
    panels, teach = desk.panels, desk.panels.teach
    slide = write_section(tmp_path / "a.svs")
    desk.drop(wsikit.classify(slide, tiny_model, tmp_path / "out", stain="none")[0].result)
    desk.click(panels.result, "Correct this map")
    assert list(examples(desk, teach)) == list(tiny_model.card.classes)
    desk.type(teach.classes.name, "follicle")
    desk.trace((832, 64), (832, 320))
    teach.parts.setCurrentWidget(teach.model)
    desk.click(teach, "Save the model")

    desk.click(panels.classify, "Classify the whole slide")
    assert panels.stage.result.areas["follicle"] > 0
    desk.click(panels.result, "Correct this map")
    assert examples(desk, teach)["follicle"] == "3"


def test_a_project_of_cells_shows_its_shares_and_a_cell_among_its_neighbours(desk, tmp_path):
    dense_model = write_dense_model(tmp_path / "model")
    teach = desk.panels.teach
    slide = write_section(tmp_path / "a.svs")
    desk.drop(wsikit.classify(slide, dense_model, tmp_path / "out")[0].result)
    desk.click(desk.panels.result, "Correct this map")
    teach.state.session.wait()
    teach.state.edited()
    desk.settle()
    assert any(share.endswith("%") for share in desk.column(teach.classes.table, 3))
    desk.press("N")
    stage = desk.panels.stage
    assert stage.viewport.box.height > 10 * stage.chosen.height
