"""What a process with a napari window in it must avoid."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def no_collecting() -> Iterator[None]:
    """A first layer imports hundreds of modules, and each collection meanwhile walks all napari."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def keep_triton_out() -> None:
    """Importing Triton kills a process in which Mesa's OpenGL has loaded its own LLVM.

    timm imports it through torch wherever it is installed, and nothing in wsikit uses it.
    """
    libraries = Path("/proc/self/maps")
    if "triton" not in sys.modules and libraries.exists() and b"libLLVM" in libraries.read_bytes():
        sys.modules["triton"] = None  # type: ignore[assignment]
