"""Choose the device, the precision and the batch size."""

import logging
import os
import sys
from dataclasses import dataclass, field, replace
from functools import cache
from typing import TYPE_CHECKING

from wsikit.errors import UsageError, suggest
from wsikit.inference import gpus
from wsikit.interface.messages import Option

if TYPE_CHECKING:
    import torch

_DEVICES = ("auto", "cpu", "cuda", "mps")
_PRECISIONS = ("auto", "fp32", "bf16", "fp16", "int8")
_BACKENDS = ("auto", "torch", "openvino")
# Small batches stay in a CPU's cache; a GPU needs large ones to be filled.
_BATCH_SIZES = {"cpu": 16, "mps": 64, "cuda": 256}
_MAX_CPU_STREAMS = 8

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Compute:
    """How the work is run. None of it changes the answer beyond rounding."""

    device: str = "auto"
    precision: str = "auto"
    batch_size: int | None = None
    threads: int | None = None
    """The cores that this process may use; by default, all that it is allowed."""
    backend: str = field(default_factory=lambda: os.environ.get("WSIKIT_BACKEND") or "auto")

    def __post_init__(self) -> None:
        if self.device == "gpu":  # The nearest known name would be "cpu".
            raise UsageError(
                f"{Option('device')} cannot be 'gpu'. Give 'cuda' for NVIDIA, or 'mps' for Apple."
            )
        for option, value, known in (
            (Option("device"), self.device, _DEVICES),
            (Option("precision"), self.precision, _PRECISIONS),
            ("WSIKIT_BACKEND", self.backend, _BACKENDS),
        ):
            if value not in known:
                raise UsageError(f"{option} cannot be '{value}'. {suggest(value, known)}")
        if self.batch_size is not None and self.batch_size < 1:
            raise UsageError(f"{Option('batch_size')} must be at least 1.")

    def resolved(self) -> "Compute":
        """Return the same, with every choice made for the machine that this process runs on.

        Only on a GPU with tensor cores does the precision stay `auto`: there an engine tries half
        precision. A CPU takes fp32, since bf16 moves a few probabilities by 0.04 or more.
        """
        from dask.system import cpu_count

        device = _pick_device(self.device)
        takes_fp32 = self.precision == "auto" and not _has_tensor_cores(device)
        return replace(
            self,
            device=device,
            precision="fp32" if takes_fp32 else self.precision,
            batch_size=self.batch_size or _BATCH_SIZES[device],
            threads=self.threads or cpu_count(),
        )

    def for_gradients(self) -> "Compute":
        """Return it resolved for training. Gradients need range, so `auto` prefers bf16."""
        import torch

        if self.precision == "int8":
            raise UsageError(f"{Option('precision', 'int8')} cannot train a network. Leave it out.")
        resolved = self.resolved()
        if resolved.precision == "auto":
            has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
            return replace(resolved, precision="bf16" if has_bf16 else "fp16")
        if self.precision == "auto" and resolved.device == "cpu" and cpu_has_bf16():
            return replace(resolved, precision="bf16")
        return resolved

    @property
    def dtype(self) -> "torch.dtype":
        return dtype_of(self.precision)

    @property
    def may_use_openvino(self) -> bool:
        return self.device == "cpu" and self.backend != "torch"

    @property
    def demands_openvino(self) -> bool:
        return self.backend == "openvino" or self.precision == "int8"

    @property
    def cpu_streams(self) -> int:
        """How many batches a CPU runs side by side, once the threads are resolved."""
        assert self.threads
        return min(self.threads, _MAX_CPU_STREAMS)


def dtype_of(precision: str) -> "torch.dtype":
    import torch

    return {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[precision]


def cpu_has_bf16() -> bool:
    """Return whether the processor multiplies bf16 itself. Emulated, it is slower than fp32."""
    import torch

    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


def _pick_device(wanted: str) -> str:
    if wanted == "cpu":
        return wanted
    # Asking torch would take seconds, and OpenVINO may not need it.
    if wanted == "auto" and "torch" not in sys.modules and not gpus.may_have_gpu():
        return "cpu"
    import torch

    usable, note = gpus.survey_gpus() if wanted != "mps" else ([], None)
    if usable and 0 not in usable:
        note = f"{note} To use the next GPU, set CUDA_VISIBLE_DEVICES={usable[0]}."
    found = {"cuda": 0 in usable, "mps": torch.backends.mps.is_available()}
    if wanted != "auto":
        if not found[wanted]:
            raise gpus.no_such_device(wanted, note)
        return wanted
    device = next((device for device, present in found.items() if present), "cpu")
    if note and device == "cpu":
        _warn_once(f"Running on the CPU. {note}")
    return device


@cache
def _warn_once(message: str) -> None:
    _log.warning("%s", message)


def _has_tensor_cores(device: str) -> bool:
    if device != "cuda":
        return False
    import torch

    return torch.cuda.get_device_capability() >= (7, 0)
