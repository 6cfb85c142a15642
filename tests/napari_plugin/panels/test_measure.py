"""The slide has 0.5 µm/px, with tumour in its first 300 × 200 px and stroma round it."""

from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest

from tests.builders import glass, tissue_on_glass, write_image, write_svs
from tests.results.making import make_scores, make_source, write_result
from tests.results.measures.arrays import Microarray
from wsikit.results.flags import Flag
from wsikit.slides.geometry import Box
from wsikit.tiling.grid import TileSpec, lay_grid
from wsikit.tiling.tissue import TissueMask, keep_tissue

SOURCE = make_source(Box(0, 0, 800, 600))


def measuring(desk, path):
    desk.drop(path)
    desk.panels.show_panel(desk.panels.measure)
    desk.settle()
    return desk.panels.measure


def captions(desk):
    return [gauge.caption for gauge in desk.panels.gauges.gauges]


def number_in(caption):
    return float(caption.split()[-2].replace(",", ""))


def saving_to(path):
    return patch("qtpy.QtWidgets.QFileDialog.getSaveFileName", return_value=(str(path), ""))


def test_the_ruler_and_an_outline_show_their_sizes_while_they_are_drawn(desk, tmp_path):
    from qtpy.QtCore import QPoint, Qt
    from qtpy.QtTest import QTest

    panel = measuring(desk, write_svs(tmp_path / "a.svs", mpp=2))
    assert panel.remark.text() == "Classify the slide to measure its tissue too."
    desk.click(panel, "Ruler")
    QTest.mousePress(desk.canvas, Qt.MouseButton.LeftButton, pos=QPoint(*desk.on_screen(100, 100)))
    for point, length_mm in (((900, 100), 1.6), ((400, 500), 1)):
        QTest.mouseMove(desk.canvas, QPoint(*desk.on_screen(*point)))
        live = desk.panels.gauges.live_caption()
        assert (number_in(live), live[-3:]) == (pytest.approx(length_mm, rel=0.01), " mm")
    end = QPoint(*desk.on_screen(400, 500))
    QTest.mouseRelease(desk.canvas, Qt.MouseButton.LeftButton, pos=end)
    assert captions(desk) == [live]

    desk.press("O")
    desk.trace((200, 200), (700, 200), (700, 600), (200, 600))
    outline = captions(desk)[0]
    assert (number_in(outline), outline[-3:]) == (pytest.approx(0.8, rel=0.02), "mm²")
    desk.press("Ctrl+Z")
    assert captions(desk) == [live]

    desk.panels.show_panel(desk.panels.classify)
    assert (desk.panels.pointer.tool, desk.panels.gauges.isVisible()) == ("move", False)
    desk.panels.stage.show(None)
    measuring(desk, write_image(tmp_path / "b.png", tissue_on_glass(seed=1)))
    assert captions(desk) == []
    desk.press("R")
    desk.trace((100, 100), (400, 500))
    [length] = captions(desk)
    assert (number_in(length), length[-2:]) == (pytest.approx(500, rel=0.01), "px")


def test_the_slide_and_an_outline_have_ratios_and_hot_spots(desk, tmp_path):
    result = write_result(tmp_path / "a.zarr", source=SOURCE, keep=np.ones(48, bool))
    panel = measuring(desk, result.path)
    assert panel.label.currentText() == "tumor"
    assert "Try a smaller hot spot" in panel.remark.text()
    assert desk.column(panel.classes, 0) == ["stroma", "tumor"]
    assert desk.column(panel.classes, 3) == ["1", "1"]
    ratio = result.areas["tumor"] / result.areas["stroma"]
    assert desk.column(panel.ratios, 1) == [f"{ratio:.2f}"]

    desk.type(panel.hot_spot_mm, "0.1")
    assert captions(desk)[0].startswith("hot spot:")
    desk.click(panel, "Outline")
    desk.trace((400, 50), (750, 50), (750, 300), (400, 300))
    assert desk.column(panel.regions, 0) == ["Whole slide", "outline 1"]
    assert desk.column(panel.regions, 2)[1] == "0%"
    assert desk.column(panel.classes, 0) == ["stroma"]

    with saving_to(tmp_path / "m.csv"):
        desk.click(panel, "Save table…")
    table = pd.read_csv(tmp_path / "m.csv")
    assert list(table.level) == ["slide", "region"]
    assert table.ratio_tumor_to_stroma[0] == pytest.approx(ratio)
    assert table.area_mm2_stroma[1] == pytest.approx(0.175 * 0.125, rel=0.05)

    with saving_to(tmp_path / "a.geojson"):
        desk.click(panel, "Save outlines…")
    [drawn] = panel.parts
    desk.click(panel, "Clear")
    chosen = str(tmp_path / "a.geojson"), ""
    with patch("qtpy.QtWidgets.QFileDialog.getOpenFileName", return_value=chosen):
        desk.click(panel, "Open outlines…")
    assert panel.parts[0].shape.equals(drawn.shape)

    desk.click(panel, "Go to the hot spot")
    view = desk.panels.stage.viewport.box
    assert (view.x + view.width / 2 < 300, view.y + view.height / 2 < 200) == (True, True)
    desk.click(panel, "Find cores")
    assert "does not look like a tissue microarray" in desk.notice()
    desk.type(panel.hot_spot_mm, "1")
    desk.click(panel, "Clear")


def test_cores_are_named_and_a_click_chooses_one(desk, tmp_path):
    array = Microarray(3, 4, missing={"A2"})
    mask = array.mask(0.01)
    source = make_source(Box(0, 0, *np.multiply(mask.shape[::-1], 5).tolist()), mpp=(2, 2))
    tissue = TissueMask(mask, source.region, glass(mask.shape[::-1]), 0.0)
    grid = keep_tissue(lay_grid(source.region, None, TileSpec((50, 50))), tissue)
    centre = array.centres["B3"] * 500
    is_tumor = np.linalg.norm(grid.boxes_level0[:, :2] + 25 - centre, axis=1) < 220
    scores = make_scores(source, grid, np.eye(3)[1 + is_tumor], tissue=tissue)
    panel = measuring(desk, scores.save(tmp_path / "tma.zarr").path)
    desk.click(panel, "Find cores")
    assert desk.column(panel.regions, 0)[1:] == array.names
    assert desk.column(panel.regions, 1)[2] == "missing"
    desk.trace(centre)
    assert (panel.title.text(), desk.column(panel.classes, 0)) == ("B3", ["tumor"])
    desk.click(panel, "Clear")


def test_unfamiliar_tissue_gets_no_figures(desk, tmp_path):
    result = write_result(tmp_path / "a.zarr", source=SOURCE, flags=[Flag.UNFAMILIAR])
    panel = measuring(desk, result.path)
    assert "does not know this tissue" in panel.remark.text()
    assert not panel.regions.isVisible()
    assert not panel.classes.isVisible()


def test_the_figures_follow_what_is_excluded_under_result(desk, tmp_path):
    result = write_result(tmp_path / "a.zarr", source=SOURCE, keep=np.ones(48, bool))
    panel = measuring(desk, result.path)
    desk.press("R")
    desk.trace((100, 100), (400, 500))
    desk.panels.show_panel(desk.panels.result)
    desk.press("O")
    desk.press("X")
    desk.trace((1, 1), (390, 1), (390, 290), (1, 290))
    desk.press("X")
    desk.panels.show_panel(panel)
    desk.settle()
    assert desk.panels.stage.result.header.is_edited
    assert desk.column(panel.classes, 0)[-1] == "not examined"
    assert desk.column(panel.regions, 2) == ["0%"]
    assert len(captions(desk)) == 1
    desk.click(panel, "Clear")
