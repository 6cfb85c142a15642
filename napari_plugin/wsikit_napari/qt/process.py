"""What a process with a napari window in it must avoid."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def no_collecting() -> Iterator[None]:
    """Pause garbage collection.

    A first layer imports hundreds of modules, and each collection meanwhile walks all of napari.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def keep_triton_out() -> None:
    """Make importing Triton fail, where Mesa's OpenGL has loaded an LLVM of its own.

    The import would kill the process. timm makes it through torch wherever Triton is installed,
    and nothing in wsikit uses it.
    """
    libraries = Path("/proc/self/maps")
    if "triton" not in sys.modules and libraries.exists() and b"libLLVM" in libraries.read_bytes():
        sys.modules["triton"] = None  # type: ignore[assignment]
