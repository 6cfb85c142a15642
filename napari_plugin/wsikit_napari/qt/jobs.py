"""Work off the UI thread."""

import threading
from collections.abc import Callable
from typing import Any

from napari.utils.notifications import notification_manager
from qtpy.QtCore import QObject, Signal

from wsikit.errors import WsikitError
from wsikit.interface.progress import Progress
from wsikit_napari.qt.notice import in_panel_words


class _Cancelled(BaseException):
    """Like Ctrl-C, it must pass the handlers that turn a slide's error into a failed row."""


class Job(QObject):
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
        """The work stops at its next report of progress, and nothing more is heard but `ended`."""
        self._cancelled.set()

    @property
    def cancelled(self) -> bool:
        return self._cancelled.is_set()

    def advance(self, task: str, done: int, total: int) -> None:
        self._check()
        self.advanced.emit(task, done, total)

    def note(self, message: str) -> None:
        self._check()
        self.noted.emit(in_panel_words(message))

    def _check(self) -> None:
        if self.cancelled or not threading.main_thread().is_alive():
            raise _Cancelled

    def _run(self, work: Callable[[Progress], Any]) -> None:
        answer, failure = None, None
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
_running: set[Job] = set()
