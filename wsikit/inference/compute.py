"""Choose the device, the precision and the batch size."""

import os
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from wsikit.errors import UsageError, suggest

if TYPE_CHECKING:
    import torch

_DEVICES = ("auto", "cpu", "cuda", "mps")
_PRECISIONS = ("auto", "fp32", "bf16", "fp16", "int8")
_BACKENDS = ("auto", "torch", "openvino")
# Small batches stay in a CPU's cache; a GPU needs large ones to be filled.
_BATCH_SIZES = {"cpu": 16, "mps": 64, "cuda": 256}


@dataclass(frozen=True)
class Compute:
    """How the work is run. None of it changes the answer beyond rounding."""

    device: str = "auto"
    precision: str = "auto"
    batch_size: int | None = None
    threads: int | None = None
    """The cores that this process may use; by default, all that it is allowed."""
    backend: str = field(default_factory=lambda: os.environ.get("WSIKIT_BACKEND") or "auto")
    top_class_only: bool = False
    """Whether the answer rests on one model's top classes alone. Only then may `auto` be int8."""

    def __post_init__(self) -> None:
        for option, value, known in (
            ("--device", self.device, _DEVICES),
            ("--precision", self.precision, _PRECISIONS),
            ("WSIKIT_BACKEND", self.backend, _BACKENDS),
        ):
            if value not in known:
                raise UsageError(f"{option} cannot be '{value}'. {suggest(value, known)}")
        if self.batch_size is not None and self.batch_size < 1:
            raise UsageError("--batch-size must be at least 1.")

    def resolved(self) -> "Compute":
        """The same, with every choice made for the machine that this process runs on.

        Its precision is that of all but an engine's first pass, which alone may be int8.
        """
        from dask.system import cpu_count

        device = _pick_device(self.device)
        chooses = self.precision in ("auto", "int8")
        return replace(
            self,
            device=device,
            precision=_fastest_precision(device) if chooses else self.precision,
            batch_size=self.batch_size or _BATCH_SIZES[device],
            threads=self.threads or cpu_count(),
        )

    @property
    def dtype(self) -> "torch.dtype":
        import torch

        return {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[
            self.precision
        ]


def cpu_has_bf16() -> bool:
    """Whether the processor multiplies bf16 itself. Emulated, it is slower than fp32."""
    import torch

    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


def _pick_device(wanted: str) -> str:
    import torch

    if wanted == "cpu":
        return wanted
    found = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
    if wanted == "auto":
        return next((device for device, present in found.items() if present), "cpu")
    if not found[wanted]:
        raise UsageError(f"--device {wanted}: torch finds no such device here. Use --device cpu.")
    return wanted


def _fastest_precision(device: str) -> str:
    import torch

    if device == "cuda":
        # fp16 is as fast as bf16 on tensor cores, and rounds eight times more finely.
        return "fp16" if torch.cuda.get_device_capability() >= (7, 0) else "fp32"
    return "bf16" if device == "cpu" and cpu_has_bf16() else "fp32"
