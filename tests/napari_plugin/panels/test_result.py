import json
from unittest.mock import patch

import numpy as np
import pytest

import wsikit
from tests.builders import tissue_on_glass, write_svs
from tests.viewing.marked import write_marked
from wsikit.results.header import read_header, write_header
from wsikit.results.wording import headline
from wsikit.stain.group import GroupStain


def is_tinted(desk, x, y):
    return np.ptp(desk.colour_at(x, y)) > 20


def test_the_label_the_areas_the_cursor_the_threshold_and_the_gallery(desk, tmp_path):
    desk.drop(write_marked(tmp_path))
    panel = desk.panels.result
    assert panel.isVisible()
    assert panel.label.text() == headline(desk.panels.stage.result.header, "tumor")
    assert "not a diagnosis" in panel.details.text()
    assert desk.column(panel.legend, 1)[3] == "0.045 mm²"
    assert desk.column(panel.legend, 2) == ["", "", "79%", "21%"]

    desk.viewer.cursor.position = 301, 451
    assert desk.column(panel.legend, 3) == ["", "0.00", "0.08", "0.91"]
    desk.viewer.cursor.position = 301, 449
    assert desk.column(panel.legend, 3) == [""] * 4

    panel.threshold.setValue(95)
    assert (is_tinted(desk, 950, 650), is_tinted(desk, 1450, 850)) == (False, True)
    desk.press("H")
    assert not is_tinted(desk, 1450, 850)
    panel.threshold.setValue(50)
    desk.click_row(panel.legend, "All classes")
    picture = desk.screenshot()
    # A lone unsure tile follows its sure neighbours.
    sure, lone = (np.ptp(desk.colour_at(75, y, picture)) for y in (700, 75))
    assert 0 < lone == sure

    desk.click(panel.gallery.tiles[0])
    assert desk.viewer.scene.camera.center[-2:] == pytest.approx((825 / 2, 1425 / 2), abs=0.5)
    assert panel.tile.caption.text() == "This tile: tumor 0.99, stroma 0.01"
    panel.order.setCurrentIndex(1)
    desk.click(panel.gallery.tiles[0])
    assert panel.tile.caption.text().startswith("This tile: stroma 0.40")
    panel.order.setCurrentIndex(0)


def test_a_clicked_tile_is_shown_as_the_model_saw_it(desk, tmp_path, tiny_model):
    slide = write_svs(tmp_path / "a.svs", tissue_on_glass((640, 640), (0, 0, 640, 640)))
    desk.drop(wsikit.classify(slide, tiny_model, tmp_path / "out")[0].result)
    tile = desk.panels.result.tile
    desk.trace((300, 300))
    assert desk.panels.stage.chosen == (256, 256, 128, 128)
    tile.show_normalised.click()
    tile.show_attention.click()
    desk.settle()
    frames = tile.scanned, tile.normalised, tile.attention
    pictures = [frame.pixmap().toImage() for frame in frames]
    assert not any(picture.isNull() for picture in pictures)
    assert pictures[1] != pictures[0] != pictures[2]
    assert tile.show_attention.text() == "Grad-CAM"
    tile.show_attention.click()

    result, moments = desk.panels.stage.result, ((60, 20, -10), (10, 8, 6))
    result.header = result.header.model_copy(update={"stain": GroupStain(lab=moments)})
    with patch("wsikit.stain.group.apply_reinhard", lambda windows, _: windows // 2):
        desk.trace((100, 300))
    assert tile.normalised.pixmap().toImage() != tile.scanned.pixmap().toImage()
    assert tile.normalised.text() == ""
    tile.show_normalised.click()
    desk.press("Esc")
    assert not tile.isVisible()


def test_unfamiliar_tissue_gets_a_faint_map_and_no_tumour_figure(desk, tmp_path):
    store = write_marked(tmp_path)
    panel = desk.panels.result
    desk.drop(store)
    assert panel.label.text().startswith("Assuming ")
    familiar = np.ptp(desk.colour_at(1000, 700))
    flags = {"flags": ["unfamiliar tissue", "blur"]}
    write_header(store, read_header(store).model_copy(update=flags))
    desk.drop(store)
    assert panel.label.text().endswith("uncertain (unfamiliar tissue)")
    assert "out of focus" in panel.warning.text()
    assert panel.warning.text().endswith("teach a model under Teach.")
    assert all(map(panel.legend.isColumnHidden, (1, 2, 3)))
    assert (panel.gallery.isVisible(), desk.panels.stage.style.channel) == (False, None)
    assert 0 < np.ptp(desk.colour_at(1000, 700)) < familiar / 2
    desk.click_row(panel.legend, "tumor")
    assert 0 < np.ptp(desk.colour_at(1000, 700)) < familiar / 2
    desk.click(panel, "Teach a model for this tissue")
    assert desk.panels.teach.setup.isVisible()


def test_the_organ_can_be_assumed_and_the_result_keeps_a_flag(desk, tmp_path):
    store = write_marked(tmp_path)
    label = read_header(store).label
    write_header(store, read_header(store).model_copy(update={"flags": ["unfamiliar tissue"]}))
    wsikit.aggregate(store)
    assert read_header(store).label == "uncertain"
    panel = desk.panels.result
    desk.drop(store)
    desk.click(panel, "Assume the organ")
    assert panel.label.text().endswith("(organ assumed despite unfamiliar tissue)")
    assert not panel.legend.isColumnHidden(1)
    assert read_header(store).label == label


def test_the_map_is_exported_for_qupath(desk, tmp_path, monkeypatch):
    desk.drop(write_marked(tmp_path))
    out = tmp_path / "map.geojson"
    monkeypatch.setattr("qtpy.QtWidgets.QFileDialog.getSaveFileName", lambda *_: (str(out), ""))
    desk.click(desk.panels.result, "Export for QuPath…")
    features = json.loads(out.read_text())["features"]
    names = {feature["properties"]["classification"]["name"] for feature in features}
    assert names == {"stroma", "tumor"}


def test_clusters_and_a_users_own_values_are_shown_as_what_they_are(desk, tmp_path, tiny_model):
    slide = write_svs(tmp_path / "a.svs", tissue_on_glass((640, 640), (0, 0, 640, 640)))
    wsikit.embed(slide, tiny_model.folder, tmp_path / "features", tile_px=128)
    desk.drop(wsikit.cluster(tmp_path / "features", 2, tmp_path / "clusters")[0].result)
    panel = desk.panels.result
    assert "none of which is a diagnosis" in panel.label.text()
    desk.click_row(panel.legend, "cluster 2")
    assert desk.visible_layers() == ["a.svs", "clusters"]
    desk.trace((300, 300))
    assert panel.tile.caption.text().startswith("This tile: cluster")

    scores = wsikit.predict(slide, tiny_model)
    depth = -scores.boxes_level0[:, :1]
    scores.with_values(depth, names=["depth"]).save(tmp_path / "depth.zarr")
    desk.drop(tmp_path / "depth.zarr")
    picture = desk.screenshot()
    assert desk.colour_at(60, 300, picture)[1] > desk.colour_at(580, 300, picture)[1] + 20
    assert desk.column(panel.legend, 0) == ["depth"]
