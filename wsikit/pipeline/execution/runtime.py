"""What one process holds for one run, and the tasks that use it."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np

from wsikit.errors import WsikitError
from wsikit.inference.gpus import device_failed, is_device_fault
from wsikit.interface.messages import Option
from wsikit.pipeline.settings import RunSettings
from wsikit.planning.blocks import Block, OpenSlides

if TYPE_CHECKING:
    from wsikit.inference.engine import Engine

# A band of blocks and a little more: see `tiling.grid.blocks`.
_CHUNK_BYTES = 96 * 2**20

T = TypeVar("T")

Watch = Callable[[float], AbstractContextManager[None]]
"""Entered around decoding, which has hung if it outlasts this many timeouts."""


class FatalError(Exception):
    """Carries an error that no input is to blame for, past the handlers of an input's."""


class UnfitWorkerError(FatalError):
    """This process cannot run the model, though another may."""


class DeviceFaultError(FatalError):
    """The GPU has failed, and would fail every later slide of this process."""


class Runtime:
    """The engines are built by the first task that needs them, and go when the run ends."""

    def __init__(self, settings: RunSettings, watch: Watch) -> None:
        self.settings, self.watch, self.slides = settings, watch, OpenSlides(_CHUNK_BYTES)
        self._loading = threading.Lock()
        self._engines: list[Engine] = []
        self._fault: WsikitError | None = None

    def engines(self) -> list["Engine"]:
        with self._loading:
            if not (self._engines or self._fault):
                try:
                    self._load()
                except WsikitError as error:
                    self._fault = error
                except Exception as error:
                    cause = f"{type(error).__name__}: {error}"
                    self._fault = WsikitError(f"The model could not be loaded: {cause}")
        if self._fault:
            raise UnfitWorkerError(self._fault)
        return self._engines

    def read(self, block: Block) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """`block.read`, watched only while it decodes: what the caller does between is no hang."""
        parts = block.read(self.slides)
        while True:
            with self.watch(1):
                if (part := next(parts, None)) is None:
                    return
            yield part

    def close(self) -> None:
        for engine in self._engines:
            engine.close()
        self.slides.close()

    def _load(self) -> None:
        from wsikit.inference.engine import Engine

        for model in self.settings.model.members:
            self._engines.append(engine := Engine(model, self.settings.compute))
            # A device that cannot run the network shows it here, and does not fail every slide.
            width, height = model.preprocessing.read_px
            engine.run(np.full((1, height, width, 3), 128, np.uint8), np.eye(3, dtype=np.float32))


@dataclass(frozen=True)
class Task(Generic[T]):
    """`function(runtime, *arguments)`, wherever the executor runs it."""

    function: Callable[..., T]
    arguments: tuple[Any, ...] = ()
    files: Sequence[Path] = ()
    """What it decodes. A task on several files is not tried again; its job splits it."""
    infers: bool = False
    """A slow network is no hang, so such a function watches its own decoding."""
    patience: float = 1
    """How many timeouts its decoding may take."""

    def run(self, runtime: Runtime) -> T:
        """Any other fault is the input's own, so it is worded and does not end the run."""
        try:
            with nullcontext() if self.infers else runtime.watch(self.patience):
                return self.function(runtime, *self.arguments)
        except (WsikitError, FatalError):
            raise
        except Exception as error:
            if self.infers and is_device_fault(error):
                raise DeviceFaultError(device_failed(error)) from error
            raise self.failure(f"{type(error).__name__}: {error}") from error

    def failure(self, cause: str) -> WsikitError:
        subject, *more = dict.fromkeys(self.files) or ["The model could not be loaded"]
        others = f", or one of the {len(more)} files read with it" if more else ""
        return WsikitError(f"{subject}{others}: {cause}")

    def hang(self, timeout_s: float) -> WsikitError:
        return self.failure(
            f"reading it hung for {self.patience * timeout_s:.0f} s. Copy it again, or raise "
            f"{Option('timeout_s')}."
        )
