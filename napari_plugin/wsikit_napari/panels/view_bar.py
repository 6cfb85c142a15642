"""Below the tabs: how strongly the map is drawn, and the magnification."""

from functools import partial

from qtpy.QtCore import QSignalBlocker, Qt
from qtpy.QtWidgets import QCheckBox, QSlider, QWidget

from wsikit_napari.canvas.stage import Stage
from wsikit_napari.qt.widgets import MenuEntries, menu_button, row, short_label, shortcut, stack

_OBJECTIVES = 1.25, 2.5, 5, 10, 20, 40
_POWER_AT_ONE_MICRON = 10  # Scanners call 1 µm/px 10×, and 0.25 µm/px 40×.


class ViewBar(QWidget):
    def __init__(self, stage: Stage) -> None:
        super().__init__()
        self._stage = stage
        self.shown = QCheckBox("Map")
        self.shown.setToolTip("H hides the map, and shows it again.")
        self.outlines = QCheckBox("Outlines")
        self.outlines.setToolTip("Draw only the borders of the classes (F).")
        self.opacity = QSlider(Qt.Orientation.Horizontal)
        self.opacity.setRange(0, 100)
        self.magnification = menu_button("", self._magnifications)
        self.magnification.setFixedWidth(70)
        self.magnification.setToolTip("Magnification")
        controls = row(
            self.shown, short_label("Opacity"), self.opacity, self.outlines, self.magnification
        )
        stack(self, controls, margin=4)

        self.shown.toggled.connect(lambda is_on: stage.restyle(hidden=not is_on))
        self.outlines.toggled.connect(lambda is_on: stage.restyle(outlines=is_on))
        self.opacity.valueChanged.connect(lambda percent: stage.restyle(opacity=percent / 100))
        shortcut(self, "H", self.shown.toggle)
        shortcut(self, "F", self.outlines.toggle)
        stage.style_changed.connect(self._follow_style)
        stage.style_changed.connect(self._follow_camera)
        stage.camera_moved.connect(self._follow_camera)
        self._follow_style()

    def _magnifications(self) -> MenuEntries:
        entries: MenuEntries = {"Whole slide": self._stage.viewer.reset_view}
        if self._stage.scene and self._stage.scene.mpp:
            for power in _OBJECTIVES:
                entries[f"{power:g}×"] = partial(self._magnify, power)
        return entries

    def _magnify(self, power: float) -> None:
        self._stage.viewer.scene.camera.zoom = power / _POWER_AT_ONE_MICRON

    def _follow_style(self) -> None:
        style = self._stage.style
        self.setEnabled(self._stage.scene is not None)
        with (
            QSignalBlocker(self.shown),
            QSignalBlocker(self.outlines),
            QSignalBlocker(self.opacity),
        ):
            self.shown.setChecked(not style.hidden)
            self.outlines.setChecked(style.outlines)
            self.opacity.setValue(round(100 * style.opacity))
        self.opacity.setEnabled(not style.outlines and not style.hidden)

    def _follow_camera(self) -> None:
        scene = self._stage.scene
        zoom = self._stage.viewer.scene.camera.zoom
        if scene is None:
            self.magnification.setText("")
        elif scene.mpp:
            self.magnification.setText(_format_power(zoom * _POWER_AT_ONE_MICRON))
        else:
            self.magnification.setText(f"{zoom:.0%}")


def _format_power(power: float) -> str:
    """Print a magnification as a whole number, or to two digits under 10×."""
    return f"{power:.0f}×" if round(power, 1) >= 10 else f"{power:.2g}×"
