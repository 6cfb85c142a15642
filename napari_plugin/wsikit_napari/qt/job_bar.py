"""A running job's progress, in a panel."""

import time
from collections.abc import Callable
from typing import Any

from qtpy.QtCore import Signal
from qtpy.QtWidgets import QProgressBar, QWidget

from wsikit.interface.progress import Progress
from wsikit_napari.qt.jobs import Job
from wsikit_napari.qt.notice import tell
from wsikit_napari.qt.widgets import button, row, stack, text

# Any repaint sends the whole window through OpenGL. In software that takes a core from the job,
# so the bar is never animated, and it moves only this often.
_REPAINT_S = 1.0


def time_left(seconds: float | None) -> str:
    if seconds is None:
        return ""
    if seconds < 55:
        return f", about {max(5, 5 * round(seconds / 5))} s left"
    minutes = round(seconds / 60)
    return f", about {minutes} min left" if minutes < 120 else f", about {minutes / 60:.1f} h left"


class JobBar(QWidget):
    """Runs one job at a time, with its progress, its last note and a way to cancel."""

    busy = Signal(bool)

    def __init__(self) -> None:
        super().__init__()
        self.job: Job | None = None
        self.bar, self.note = QProgressBar(), text()
        self._painted_at = 0.0
        self._first: dict[str, tuple[float, int]] = {}
        self._running = row(self.bar, button("Cancel", self.cancel))
        self._running.hide()
        stack(self, self._running, self.note, margin=0)

    def run(
        self, work: Callable[[Progress], Any], then: Callable[[Any], None], doing: str = "Starting…"
    ) -> None:
        self.job = Job(work)
        self.job.advanced.connect(self._advance)
        self.job.noted.connect(self._note)
        self.job.ended.connect(self._end)
        self.job.returned.connect(then)
        self.job.failed.connect(self._fail)
        self.destroyed.connect(self.job.cancel)
        self._first.clear()
        self.bar.setRange(0, 1)
        self.bar.setValue(0)
        self.bar.setFormat(doing)
        self.note.clear()
        self._running.show()
        self.busy.emit(True)
        self.job.start()

    def cancel(self) -> None:
        if self.job is not None:
            self.job.cancel()
            self.note.setText("Cancelling…")

    def _advance(self, task: str, done: int, total: int) -> None:
        now = time.monotonic()
        if task == "Slides":
            self.note.setText(f"{done:,} of {total:,} slides are done.")
            return
        # The clock starts at the first finished tiles, since the network loads before them.
        since, before = self._first.setdefault(task, (now, done)) if done else (now, 0)
        if now - self._painted_at < _REPAINT_S:
            return
        self._painted_at = now
        left = (now - since) * (total - done) / (done - before) if done > before else None
        self.bar.setRange(0, max(total, 1))
        self.bar.setValue(done)
        self.bar.setFormat(f"{task}: {done:,} of {total:,}{time_left(left)}")

    def _note(self, message: str) -> None:
        self.note.setText(message)

    def _fail(self, message: str) -> None:
        tell(self, message)

    def _end(self) -> None:
        self.note.setText("Cancelled." if self.job and self.job.cancelled else "")
        self.job = None
        self._running.hide()
        self.busy.emit(False)
