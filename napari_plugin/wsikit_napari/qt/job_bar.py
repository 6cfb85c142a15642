"""A running job's progress, in a panel."""

from collections.abc import Callable
from typing import Any

from qtpy.QtCore import Signal
from qtpy.QtWidgets import QProgressBar, QWidget

from wsikit.progress import Progress
from wsikit_napari.qt.jobs import Job
from wsikit_napari.qt.widgets import button, row, stack, text


class JobBar(QWidget):
    """Runs one job at a time, with its progress, its last note and a way to cancel."""

    busy = Signal(bool)

    def __init__(self) -> None:
        super().__init__()
        self.job: Job | None = None
        self.bar, self.note = QProgressBar(), text()
        self.cancel_button = button("Cancel", self.cancel)
        self._running = row(self.bar, self.cancel_button)
        self._running.hide()
        stack(self, self._running, self.note, margin=0)

    def run(self, work: Callable[[Progress], Any], then: Callable[[Any], None]) -> None:
        self.job = Job(work)
        self.job.advanced.connect(self._advance)
        self.job.noted.connect(self.note.setText)
        self.job.ended.connect(self._end)
        self.job.returned.connect(then)
        self.job.failed.connect(self.note.setText)  # napari's notice is cut short, and fades.
        self.destroyed.connect(self.job.cancel)
        self.bar.setRange(0, 0)
        self.note.setText("Starting…")
        self._running.show()
        self.busy.emit(True)
        self.job.start()

    def cancel(self) -> None:
        if self.job is not None:
            self.job.cancel()
            self.note.setText("Cancelling…")

    def _advance(self, task: str, done: int, total: int) -> None:
        self.bar.setRange(0, total)
        self.bar.setValue(done)
        self.bar.setFormat(f"{task}: %v of %m")

    def _end(self) -> None:
        self.note.setText("Cancelled." if self.job and self.job.cancelled else "")
        self.job = None
        self._running.hide()
        self.busy.emit(False)
