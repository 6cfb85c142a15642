import numpy as np
import pytest

import wsikit
from tests.builders import glass, tissue_on_glass, write_svs
from tests.napari_plugin.marked import write_marked
from wsikit.results.corrections.file import read_corrections
from wsikit.results.corrections.records import settled_tiles


def column(tree, index):
    return [tree.topLevelItem(row).text(index) for row in range(tree.topLevelItemCount())]


def saved(store):
    tiles = settled_tiles(read_corrections(wsikit.open_result(store)))
    return {box[:2]: each.label for box, each in tiles.items()}


def is_tinted(desk, x, y):
    across, down = desk.on_screen(x, y)
    return np.ptp(desk.screenshot()[down, across]) > 20


def test_the_result_panel_shows_the_label_the_cursor_the_threshold_and_the_gallery(desk, tmp_path):
    desk.drop(write_marked(tmp_path))
    panel = desk.panels.result
    desk.panels.show_panel(panel)
    assert panel.label.text() == "Most area: stroma; tumor area 0.045 mm²"
    assert "not a diagnosis" in panel.details.text()
    assert column(panel.legend, 1)[3] == "0.045 mm²"

    desk.viewer.cursor.position = 301, 451
    assert column(panel.legend, 2) == ["", "0.02", "0.08", "0.90"]
    desk.viewer.cursor.position = 301, 449
    assert column(panel.legend, 2) == [""] * 4

    panel.threshold.setValue(95)
    assert (is_tinted(desk, 950, 650), is_tinted(desk, 1450, 850)) == (False, True)
    desk.press("H")
    assert not is_tinted(desk, 1450, 850)
    panel.legend.setCurrentItem(panel.legend.topLevelItem(0))
    assert is_tinted(desk, 100, 700)

    panel.gallery.tiles.setCurrentRow(0)
    assert desk.viewer.scene.camera.center[-2:] == pytest.approx((825 / 2, 1425 / 2), abs=0.5)
    assert desk.panels.tile.caption.text() == "This tile: tumor 0.99, stroma 0.01"
    panel.gallery.order.setCurrentIndex(1)
    panel.gallery.tiles.setCurrentRow(0)
    assert desk.panels.tile.caption.text().startswith("This tile: stroma 0.40")


def test_one_key_reviews_a_tile_and_a_traced_line_a_region(desk, tmp_path):
    store = write_marked(tmp_path)
    desk.drop(store)
    review = desk.panels.review
    desk.panels.show_panel(desk.panels.result)
    desk.trace((950, 650))
    desk.press("A")
    assert saved(store) == {}

    desk.panels.show_panel(review)
    desk.press("2")
    assert saved(store) == {(900, 600): "stroma"}
    desk.press("N")
    desk.press("A")
    assert saved(store) == {(900, 600): "stroma", (0, 0): "stroma"}
    assert desk.panels.session.tile != 0
    desk.press("U")
    assert (saved(store), desk.panels.session.tile) == ({(900, 600): "stroma"}, 0)

    desk.viewer.reset_view()
    desk.click(review, "Draw")
    desk.trace((1180, 580), (1520, 580), (1520, 920), (1180, 920), (1180, 700))
    review.region_class.setEditText("necrosis")
    desk.click(review, "Save region")
    drawn = {(x, y): "necrosis" for x in (1200, 1350) for y in (600, 750)}
    assert saved(store) == {(900, 600): "stroma"} | drawn

    desk.panels.session.open(store)
    assert len(desk.viewer.layers["corrections"].data) == 4 * 5


def test_the_cohort_is_sorted_and_stepped_through_by_key(desk, tmp_path, tiny_model):
    write_svs(tmp_path / "in/a.svs", tissue_on_glass((900, 700), kind="tumor"))
    write_svs(tmp_path / "in/b.svs", tissue_on_glass((1300, 600), kind="lymphocytes"), mpp=0.4)
    write_svs(tmp_path / "in/c.svs", glass((600, 600)))
    (tmp_path / "in/d.svs").write_text("no slide")
    wsikit.classify(tmp_path / "in", tiny_model, tmp_path / "out", workers=0, stain="none")
    desk.drop(tmp_path / "out")
    table, session = desk.panels.cohort.table, desk.panels.session
    assert table.isVisible()
    assert column(table, 0) == ["a.svs", "b.svs", "c.svs", "d.svs"]
    assert column(table, 3)[2:] == ["no_tissue", "failed"]

    session.show_channel("stroma")
    desk.press("PgDown")
    heatmap = session.result.heatmap("stroma")
    assert [it.name for it in desk.viewer.layers if it.visible] == ["b.svs", "stroma probability"]
    np.testing.assert_array_equal(desk.viewer.layers["stroma probability"].data, heatmap.values)
    assert desk.viewer.layers["stroma probability"].scale == pytest.approx([64, 64])

    table.sortByColumn(3, table.header().sortIndicatorOrder().DescendingOrder)
    table.setCurrentItem(table.topLevelItem(column(table, 3).index("failed")))
    assert desk.panels.cohort.error.isVisible()
    assert "d.svs" in desk.panels.cohort.error.text()
    assert list(desk.viewer.layers) == []


def test_a_damaged_first_result_does_not_shut_its_folder(desk, tmp_path, tiny_model):
    for name in "ab":
        write_svs(tmp_path / f"in/{name}.svs", tissue_on_glass((600, 600)))
    wsikit.classify(tmp_path / "in", tiny_model, tmp_path / "out", workers=0, stain="none")
    (tmp_path / "out/a.zarr/zarr.json").write_text("{")
    desk.drop(tmp_path / "out")
    assert desk.panels.session.result.path.name == "b.zarr"
    assert column(desk.panels.cohort.table, 3)[0] == "failed"


def test_classifying_keeps_to_a_drawn_shape_and_explains_a_tile(desk, tmp_path, tiny_model):
    desk.drop(write_svs(tmp_path / "a.svs", tissue_on_glass((1536, 1024), (0, 0, 1536, 1024))))
    panel, tile = desk.panels.classify, desk.panels.tile
    panel.use_model(tiny_model.folder)
    desk.click(panel, "Classify the drawn region")
    assert desk.notices.pop().message.startswith("Draw a region first")
    desk.click(panel, "Draw")
    desk.viewer.layers["drawn region"].add_ellipses([[256, 384], [128, 256]])
    desk.click(panel, "Classify the drawn region")
    boxes = desk.panels.session.result.grid.boxes_level0
    x, y = (boxes[:, :2] + 64).T
    assert len(boxes) > 20
    assert (((x - 768) / 512) ** 2 + ((y - 512) / 256) ** 2 < 1.05).all()

    desk.panels.result.gallery.tiles.setCurrentRow(0)
    tile.show_normalised.click()
    tile.show_attention.click()
    desk.settle()
    pictures = [it.pixmap().toImage() for it in (tile.scanned, tile.normalised, tile.attention)]
    assert not any(picture.isNull() for picture in pictures)
    assert pictures[1] != pictures[0] != pictures[2]
    assert tile.show_attention.text() == "Grad-CAM"
    tile.show_normalised.click()
    tile.show_attention.click()


def test_an_error_is_a_plain_notice_and_a_cancelled_run_leaves_nothing(desk, tmp_path, tiny_model):
    from napari.utils.notifications import ErrorNotification

    desk.drop(write_svs(tmp_path / "a.svs", mpp=None))
    panel = desk.panels.classify
    panel.use_model(tiny_model.folder)
    desk.click(panel, "Classify the whole slide")
    notice = desk.notices.pop()
    assert "states no resolution" in notice.message
    assert not isinstance(notice, ErrorNotification)
    assert panel.job.note.text() == notice.message

    panel.mpp.setValue(0.5)
    panel.run_slide.click()
    assert not panel.run_slide.isEnabled()
    advance = panel.job.job.advance

    def cancel_at_the_first_tile(task, done, total):
        if task == "Tiles":
            panel.job.job.cancel()
        advance(task, done, total)

    panel.job.job.advance = cancel_at_the_first_tile
    desk.settle()
    assert panel.job.note.text() == "Cancelled."
    assert panel.run_slide.isEnabled()
    assert desk.panels.session.result is None
    assert not list(tmp_path.rglob("*.wsikit-draft"))
