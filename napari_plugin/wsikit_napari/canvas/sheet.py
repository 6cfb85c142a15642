"""A clear sheet over the canvas, on which to draw in screen pixels."""

from qtpy.QtCore import QEvent, QObject, Qt
from qtpy.QtWidgets import QWidget

from wsikit_napari.canvas.pointer import Pointer
from wsikit_napari.canvas.stage import Stage
from wsikit_napari.canvas.world import canvas_of


class Sheet(QWidget):
    """It keeps the canvas's size, lets the mouse through, and follows the camera and the stroke."""

    def __init__(self, stage: Stage, pointer: Pointer) -> None:
        canvas = canvas_of(stage.viewer)
        super().__init__(canvas)
        self._stage = stage
        self._pointer = pointer
        self.setAttribute(Qt.WidgetAttribute.WA_TransparentForMouseEvents)
        self.setStyleSheet("background: transparent; color: #AAA")
        self.resize(canvas.size())
        canvas.installEventFilter(self)
        stage.camera_moved.connect(self.update)
        pointer.stroke_changed.connect(self.update)

    def eventFilter(self, watched: QObject, event: QEvent) -> bool:
        if event.type() == QEvent.Type.Resize:
            self.resize(event.size())
        return False
