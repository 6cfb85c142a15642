"""Turn a crash in a decoder's C code into a message and exit status 1."""

import ctypes
import os
import signal
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

_LAST_WORDS_S = 5


@contextmanager
def wording_crashes() -> Iterator[None]:
    """Handle fatal signals in C. Python's own handlers run later, which a crash never reaches."""
    if os.name != "posix":
        yield
        return
    handle = ctypes.CDLL(None).signal
    handle.argtypes = ctypes.c_int, ctypes.c_void_p
    handle.restype = ctypes.c_void_p
    fatal = signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGFPE
    before = {number: handle(number, _last_words) for number in fatal}
    try:
        yield
    finally:
        for number, handler in before.items():
            handle(number, handler)


@ctypes.CFUNCTYPE(None, ctypes.c_int)
def _last_words(number: int) -> None:
    signal.alarm(_LAST_WORDS_S)  # The crash may have left a lock held.
    name = signal.Signals(number).name
    path = _being_read()
    if path:
        cause = f"{path} crashed its decoder ({name}). Copy it again, or convert it."
    else:
        cause = f"A library that wsikit uses crashed ({name})."
    os.write(2, f"\nError: {cause} Finished work is kept.\n".encode(errors="replace"))
    os._exit(1)


def _being_read() -> os.PathLike[str] | None:
    """Return the slide that the innermost of wsikit's calls on the crashed thread was given."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__", "").startswith("wsikit."):
            for name in ("path", "slide"):
                held = frame.f_locals.get(name)
                path = getattr(held, "path", held)
                if isinstance(path, os.PathLike):
                    return path
    return None
