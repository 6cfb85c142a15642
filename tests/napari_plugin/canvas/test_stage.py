import numpy as np
import pytest

from tests.builders import write_svs
from tests.viewing.marked import write_marked


def take_unit_warnings(desk):
    desk.settle()
    desk.notices[:] = [note for note in desk.notices if "Inconsistent units" not in note.message]


def test_a_slide_from_naparis_own_reader_never_lies_under_the_last_map(desk, tmp_path):
    desk.drop(write_marked(tmp_path))
    desk.viewer.open(write_svs(tmp_path / "other.svs"), plugin="napari")
    desk.settle()
    assert (desk.panels.stage.scene.name, desk.panels.stage.result) == ("other.svs", None)
    assert desk.layers() == ["other.svs"]
    take_unit_warnings(desk)


def test_an_image_that_is_no_slide_takes_the_last_map_away(desk, tmp_path):
    desk.drop(write_marked(tmp_path))
    np.save(tmp_path / "array.npy", np.eye(50))
    desk.viewer.open(tmp_path / "array.npy", plugin="napari")
    desk.settle()
    assert (desk.panels.stage.scene, desk.layers()) == (None, ["array"])
    desk.drop(tmp_path / "marked.zarr")
    assert not desk.viewer.layers.pop("array").visible
    take_unit_warnings(desk)


def test_the_opacity_slider_fades_the_map_and_not_the_slide(desk, tmp_path):
    desk.drop(write_marked(tmp_path))
    seen = []
    for percent in (0, 40, 100):
        desk.panels.view_bar.opacity.setValue(percent)
        picture = desk.screenshot()
        seen.append(np.ptp(desk.colour_at(1000, 700, picture)))
        assert desk.colour_at(1800, 1200, picture).tolist() == [235] * 3
    assert 0 == seen[0] < seen[1] < seen[2]
    assert desk.viewer.layers.selection.active.name == "tumor probability"


def test_outline_mode_draws_the_border_and_leaves_the_tissue_bare(desk, tmp_path):
    desk.drop(write_marked(tmp_path, mpp=(0.25, 0.4)))
    desk.press("F")
    assert np.ptp(desk.colour_at(1000, 700)) == 0
    rows, columns = np.nonzero(desk.marks()[60:, :, 3])
    drawn = columns.min(), rows.min() + 60, columns.max() + 1, rows.max() + 61
    np.testing.assert_allclose(
        drawn, (*desk.on_screen(900, 600), *desk.on_screen(1500, 900)), atol=1
    )
    assert len(rows) < 4 * 2 * (np.ptp(rows) + np.ptp(columns))


def test_the_magnification_is_set_and_the_overview_moves_the_view(desk, tmp_path):
    desk.drop(write_marked(tmp_path))
    overview, power = desk.panels.overview, desk.panels.view_bar.magnification
    assert not overview.isVisible()
    power.menu().aboutToShow.emit()
    next(action for action in power.menu().actions() if action.text() == "20×").trigger()
    assert power.text() == "20×"
    assert desk.on_screen(1100, 700)[0] - desk.on_screen(1000, 700)[0] == 100
    desk.panels.stage.centre_on((0, 0))
    desk.click(overview)
    assert desk.viewer.scene.camera.center[-2:] == pytest.approx((1501 / 4, 2103 / 4), abs=8)
