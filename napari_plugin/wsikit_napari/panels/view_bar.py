"""Below the tabs: how strongly the map is drawn, and the magnification."""

from collections.abc import Callable
from functools import partial

from qtpy.QtCore import QSignalBlocker, Qt
from qtpy.QtWidgets import QCheckBox, QSlider, QWidget

from wsikit_napari.qt.widgets import menu_button, row, shortcut, stack, word
from wsikit_napari.scene.stage import Stage

_OBJECTIVES = 1.25, 2.5, 5, 10, 20, 40
_AT_ONE_MICRON = 10  # Scanners call 1 µm/px 10×, and 0.25 µm/px 40×.


class ViewBar(QWidget):
    def __init__(self, stage: Stage) -> None:
        super().__init__()
        self._stage = stage
        self.shown, self.outlines = QCheckBox("Map"), QCheckBox("Outlines")
        self.shown.setToolTip("H hides the map, and shows it again.")
        self.outlines.setToolTip("Draw only the borders of the classes (F).")
        self.opacity = QSlider(Qt.Orientation.Horizontal)
        self.opacity.setRange(0, 100)
        self.magnification = menu_button("", self._objectives)
        self.magnification.setFixedWidth(70)
        self.magnification.setToolTip("Magnification")
        controls = self.shown, word("Opacity"), self.opacity, self.outlines, self.magnification
        stack(self, row(*controls), margin=4)

        self.shown.toggled.connect(lambda on: stage.restyle(hidden=not on))
        self.outlines.toggled.connect(lambda on: stage.restyle(outlines=on))
        self.opacity.valueChanged.connect(lambda percent: stage.restyle(opacity=percent / 100))
        shortcut(self, "H", self.shown.toggle)
        shortcut(self, "F", self.outlines.toggle)
        stage.look_changed.connect(self._follow_look)
        stage.look_changed.connect(self._follow_camera)
        stage.camera_moved.connect(self._follow_camera)
        self._follow_look()

    def _objectives(self) -> dict[str, Callable[[], object]]:
        viewer, scene = self._stage.viewer, self._stage.scene
        powers = _OBJECTIVES if scene and scene.mpp else ()
        zoom = partial(setattr, viewer.scene.camera, "zoom")
        whole: dict[str, Callable[[], object]] = {"Whole slide": viewer.reset_view}
        return whole | {f"{it:g}×": partial(zoom, it / _AT_ONE_MICRON) for it in powers}

    def _follow_look(self) -> None:
        look = self._stage.look
        self.setEnabled(self._stage.scene is not None)
        with (
            QSignalBlocker(self.shown),
            QSignalBlocker(self.outlines),
            QSignalBlocker(self.opacity),
        ):
            self.shown.setChecked(not look.hidden)
            self.outlines.setChecked(look.outlines)
            self.opacity.setValue(round(100 * look.opacity))
        self.opacity.setEnabled(not look.outlines and not look.hidden)

    def _follow_camera(self) -> None:
        scene, zoom = self._stage.scene, self._stage.viewer.scene.camera.zoom
        power = zoom * _AT_ONE_MICRON
        words = f"{power:.0f}×" if power >= 9.95 else f"{power:.2g}×"
        self.magnification.setText("" if scene is None else words if scene.mpp else f"{zoom:.0%}")
