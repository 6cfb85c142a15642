"""Work off the UI thread, and the bar that shows its progress in a panel."""

import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from napari.utils.notifications import notification_manager
from qtpy.QtCore import QObject, Signal
from qtpy.QtWidgets import QProgressBar, QWidget

from wsikit.errors import WsikitError
from wsikit.interface.progress import Progress
from wsikit_napari.qt.notice import in_panel_words, tell
from wsikit_napari.qt.widgets import button, row, stack, text

# Any repaint sends the whole window through OpenGL. In software that takes a core from the job,
# so the bar is never animated, and it moves only this often.
_REPAINT_S = 1.0
_ROUNDED_TO_S = 5
_MOST_SECONDS = 55
_MOST_MINUTES = 120


class _Cancelled(BaseException):
    """Stops a job. Like Ctrl-C, it passes the handlers that turn an error into a failed row."""


class BackgroundJob(QObject):
    """Runs `work(progress)` on a thread. The signals arrive on the UI thread."""

    advanced = Signal(str, int, int)
    noted = Signal(str)
    returned = Signal(object)
    failed = Signal(str)
    ended = Signal()
    _finished = Signal(object, object)

    def __init__(self, work: Callable[[Progress], Any]) -> None:
        super().__init__()
        self._cancelled = threading.Event()
        self._thread = threading.Thread(target=self._run, args=(work,), name="wsikit-job")
        self._finished.connect(self._deliver)

    def start(self) -> None:
        _running.add(self)
        self._thread.start()

    def cancel(self) -> None:
        """Stop the work at its next report of progress. No signal comes after this but `ended`."""
        self._cancelled.set()

    def wait(self) -> None:
        """Block until the work has ended. Its signals still need the UI thread to be free."""
        self._thread.join()

    @property
    def cancelled(self) -> bool:
        return self._cancelled.is_set()

    def advance(self, task: str, done: int, total: int) -> None:
        self._stop_if_unwanted()
        self.advanced.emit(task, done, total)

    def note(self, message: str) -> None:
        self._stop_if_unwanted()
        self.noted.emit(in_panel_words(message))

    def _stop_if_unwanted(self) -> None:
        if self.cancelled or not threading.main_thread().is_alive():
            raise _Cancelled

    def _run(self, work: Callable[[Progress], Any]) -> None:
        answer = None
        failure = None
        try:
            answer = work(self)
        except (Exception, _Cancelled) as error:
            failure = error
        if threading.main_thread().is_alive():
            self._finished.emit(answer, failure)

    def _deliver(self, answer: object, failure: BaseException | None) -> None:
        _running.discard(self)
        self.ended.emit()
        if self.cancelled:
            return
        if failure is None:
            self.returned.emit(answer)
            return
        self.failed.emit(in_panel_words(failure))
        if not isinstance(failure, WsikitError | OSError):
            notification_manager.receive_error(type(failure), failure, failure.__traceback__)


# A job outlives the panel that started it, until its answer has been delivered.
_running: set[BackgroundJob] = set()


def time_left(seconds: float | None) -> str:
    """Return words such as ", about 3 min left" to end a line of progress, if the time is known."""
    if seconds is None:
        return ""
    if seconds < _MOST_SECONDS:
        rounded = _ROUNDED_TO_S * max(1, round(seconds / _ROUNDED_TO_S))
        return f", about {rounded} s left"
    minutes = round(seconds / 60)
    if minutes < _MOST_MINUTES:
        return f", about {minutes} min left"
    return f", about {minutes / 60:.1f} h left"


class _FirstReport(NamedTuple):
    time: float
    done: int


class JobBar(QWidget):
    """Runs one job at a time, with its progress, its last note and a way to cancel."""

    busy = Signal(bool)

    def __init__(self) -> None:
        super().__init__()
        self.job: BackgroundJob | None = None
        self.bar = QProgressBar()
        self.note = text()
        self._painted_at = 0.0
        self._first_reports: dict[str, _FirstReport] = {}
        self._progress_row = row(self.bar, button("Cancel", self.cancel))
        self._progress_row.hide()
        stack(self, self._progress_row, self.note, margin=0)

    def run(
        self, work: Callable[[Progress], Any], then: Callable[[Any], None], doing: str = "Starting…"
    ) -> None:
        """Start `work`, and give its answer to `then`. The bar says `doing` until it reports."""
        self.job = BackgroundJob(work)
        self.job.advanced.connect(self._advance)
        self.job.noted.connect(self._note)
        self.job.ended.connect(self._end)
        self.job.returned.connect(then)
        self.job.failed.connect(self._fail)
        self.destroyed.connect(self.job.cancel)
        self._first_reports.clear()
        self.bar.setRange(0, 1)
        self.bar.setValue(0)
        self.bar.setFormat(doing)
        self.note.clear()
        self._progress_row.show()
        self.busy.emit(True)
        self.job.start()

    def cancel(self) -> None:
        if self.job is not None:
            self.job.cancel()
            self.note.setText("Cancelling…")

    def _advance(self, task: str, done: int, total: int) -> None:
        if task == "Slides":
            self.note.setText(f"{done:,} of {total:,} slides are done.")
            return
        now = time.monotonic()
        # The clock starts at the first finished tiles, since the network loads before them.
        if done:
            self._first_reports.setdefault(task, _FirstReport(now, done))
        if now - self._painted_at < _REPAINT_S:
            return
        self._painted_at = now
        first = self._first_reports.get(task)
        seconds_left = None
        if first is not None and done > first.done:
            seconds_left = (now - first.time) * (total - done) / (done - first.done)
        self.bar.setRange(0, max(total, 1))
        self.bar.setValue(done)
        self.bar.setFormat(f"{task}: {done:,} of {total:,}{time_left(seconds_left)}")

    def _note(self, message: str) -> None:
        self.note.setText(message)

    def _fail(self, message: str) -> None:
        tell(self, message)

    def _end(self) -> None:
        self.note.setText("Cancelled." if self.job and self.job.cancelled else "")
        self.job = None
        self._progress_row.hide()
        self.busy.emit(False)
