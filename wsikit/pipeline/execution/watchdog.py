"""End a worker process whose task hangs, so that a hang is handled as a crash is."""

import faulthandler
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

_deadlines: list[float] = []
_lock = threading.Lock()


@contextmanager
def exit_after(limit_s: float) -> Iterator[None]:
    """`faulthandler`'s timer needs no GIL, so it also ends a decoder that never releases it."""
    with _lock:
        _deadlines.append(deadline := time.monotonic() + limit_s)
        _arm()
    try:
        yield
    finally:
        with _lock:
            _deadlines.remove(deadline)
            _arm()


def _arm() -> None:
    if _deadlines:
        left_s = min(max(min(_deadlines) - time.monotonic(), 0.001), 1e6)
        faulthandler.dump_traceback_later(left_s, file=_nowhere(), exit=True)
    else:
        faulthandler.cancel_dump_traceback_later()


@cache
def _nowhere() -> int:
    return os.open(os.devnull, os.O_WRONLY)
