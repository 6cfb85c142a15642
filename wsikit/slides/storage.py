"""Ask storage about many files, when some of it may be slow or away."""

import queue
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from wsikit.errors import NoAnswerError, WsikitError
from wsikit.interface.messages import Option
from wsikit.interface.progress import Progress
from wsikit.slides.remote.paths import RemotePath

T = TypeVar("T")

_THREADS = 4
_THREAD_NAME = "wsikit-asking"
_POLL_S = 0.25
_SILENCES_WHEN_DOWN = 4


class Outages:
    """The servers and local folders that have stopped answering during one run.

    One is down once several of its files have had no answer, and no other has had one meanwhile.
    So a few bad files among good ones never count as an outage.
    """

    def __init__(self) -> None:
        self._answered_at: dict[str, float] = {}
        self._silences: Counter[str] = Counter()

    def record(self, path: Path, outcome: object, asked_at: float) -> None:
        """Count how a request for a file has ended. `asked_at` is from `time.monotonic`."""
        home = _home_of(path)
        if self._is_down(home):
            return
        if not isinstance(outcome, NoAnswerError):
            self._answered_at[home] = time.monotonic()
            self._silences[home] = 0
        elif self._answered_at.get(home, asked_at) <= asked_at:
            self._silences[home] += 1

    def error_for(self, path: Path) -> NoAnswerError | None:
        """Return why a file is not to be asked for, if its storage is down."""
        if not self._silences or not self._is_down(_home_of(path)):
            return None
        return NoAnswerError(
            f"{path} was not tried, because {_home_of(path)} does not answer. Run it again later."
        )

    def _is_down(self, home: str) -> bool:
        return self._silences[home] >= _SILENCES_WHEN_DOWN


def ask_each(
    question: Callable[[Path], T],
    paths: Sequence[Path],
    timeout_s: float,
    progress: Progress,
    task: str,
) -> dict[Path, T | WsikitError]:
    """Return `question(path)` for each path, or the error that it raised.

    The caller's thread only waits, so it reports progress and heeds a signal at once. A question
    that takes longer than `timeout_s`, or whose storage is down, is left behind.
    """
    waiting = deque(dict.fromkeys(paths))
    total = len(waiting)
    answers: dict[Path, T | WsikitError] = {}
    asked_at: dict[Path, float] = {}
    outages = Outages()
    arrived: queue.SimpleQueue[tuple[Path, T | Exception]] = queue.SimpleQueue()

    def ask(path: Path) -> None:
        try:
            arrived.put((path, question(path)))
        except Exception as error:
            arrived.put((path, error))

    def settle(path: Path, answer: T | Exception) -> None:
        if isinstance(answer, Exception) and not isinstance(answer, WsikitError):
            raise answer
        answers[path] = answer
        outages.record(path, answer, asked_at.pop(path))

    while len(answers) < total:
        while waiting and len(asked_at) < _THREADS:
            path = waiting.popleft()
            outage = outages.error_for(path)
            if outage:
                answers[path] = outage
            else:
                asked_at[path] = time.monotonic()
                # A daemon, since nothing can interrupt a read from a mount that hangs.
                threading.Thread(target=ask, args=(path,), name=_THREAD_NAME, daemon=True).start()
        try:
            path, answer = arrived.get(timeout=_POLL_S if asked_at else 0)
        except queue.Empty:
            pass
        else:
            if path in asked_at:
                settle(path, answer)
        for path, since in list(asked_at.items()):
            outage = outages.error_for(path)
            if outage:
                settle(path, outage)
            elif time.monotonic() - since > timeout_s and arrived.empty():
                settle(path, _too_slow(path, timeout_s))
        progress.advance(task, len(answers), total)
    return answers


def has_unanswered_questions() -> bool:
    """Return whether a question that was left behind still waits, and may hold up the exit."""
    return any(thread.name == _THREAD_NAME for thread in threading.enumerate())


def _too_slow(path: Path, timeout_s: float) -> NoAnswerError:
    return NoAnswerError(
        f"{path} gave no answer in {timeout_s:g} s. Run it again later, or raise "
        f"{Option('timeout_s')}."
    )


def _home_of(path: Path) -> str:
    """Return the server or bucket of a URL, or the folder of a local file."""
    return "//".join(path.parts[:2]) if isinstance(path, RemotePath) else str(path.parent)
