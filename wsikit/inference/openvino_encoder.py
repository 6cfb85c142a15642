"""Run an encoder through OpenVINO, where that is installed and was measured to be faster."""

import hashlib
import io
import logging
import platform
import sys
import threading
import time
import warnings
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch
from filelock import FileLock

from wsikit.atomic import replacing
from wsikit.cache import cache_dir, prune
from wsikit.errors import WsikitError, missing_extra
from wsikit.inference.compute import Compute, cpu_has_bf16
from wsikit.models.loading import Runnable

Encode = Callable[[torch.Tensor], torch.Tensor]

_PRECISIONS = {"fp32": "f32", "bf16": "bf16", "fp16": "f16"}
_TOLERANCES = {"fp32": 1e-4, "bf16": 0.1, "fp16": 0.1}
_TRIAL_WINDOWS = 4
_KEPT_BYTES = 4 * 2**30

_log = logging.getLogger(__name__)


class _Compiled:
    """Callable from several threads: each has a request of its own."""

    def __init__(self, compiled: Any) -> None:
        self._compiled = compiled
        self._own = threading.local()

    def __call__(self, images: torch.Tensor) -> torch.Tensor:
        if not hasattr(self._own, "request"):
            self._own.request = self._compiled.create_infer_request()
        pixels = images.float().permute(0, 2, 3, 1).contiguous().numpy()
        return torch.from_numpy(self._own.request.infer(pixels, share_inputs=True)[0])


class _ChannelsLast(torch.nn.Module):
    def __init__(self, encoder: torch.nn.Module) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.encoder(pixels.permute(0, 3, 1, 2))


def openvino_encoder(
    model: Runnable, encoder: torch.nn.Module, compute: Compute, lanes: int
) -> Encode | None:
    """The compiled twin of a float32 `encoder`, or `None` where torch should run it.

    The first use converts it, checks its answer and races it against torch. The compiled model,
    or the verdict against it, is cached. Call this on a lane, so that the race is fair.
    """
    demanded = compute.backend == "openvino"
    if compute.device != "cpu" or compute.backend == "torch":
        return None
    if find_spec("openvino") is None:
        if demanded:
            raise missing_extra("openvino", "The OpenVINO backend")
        return None
    try:
        return _cached(model, encoder, compute, lanes)
    except Exception as error:  # Conversion fails in many ways, and torch can always run.
        if demanded:
            raise WsikitError(f"OpenVINO cannot run {model.name}: {error}") from error
        _log.info("OpenVINO cannot run %s, so torch does: %s", model.name, error)
        return None


def _cached(
    model: Runnable, encoder: torch.nn.Module, compute: Compute, lanes: int
) -> Encode | None:
    # Importing OpenVINO sends a usage event, unless its telemetry package cannot be imported.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    import openvino

    core = openvino.Core()
    config = {
        "INFERENCE_PRECISION_HINT": _PRECISIONS[compute.precision],
        "INFERENCE_NUM_THREADS": compute.threads,
        "NUM_STREAMS": lanes,
        "ENABLE_CPU_PINNING": False,
    }
    processor = platform.machine(), core.get_property("CPU", "FULL_DEVICE_NAME"), cpu_has_bf16()
    facts = model.digest, openvino.__version__, processor, config, compute.backend
    blob = cache_dir("openvino") / f"{hashlib.sha256(repr(facts).encode()).hexdigest()}.blob"
    slower = blob.with_suffix(".slower")
    with FileLock(blob.with_name("lock")):
        if slower.exists():
            return None
        if blob.exists():
            blob.touch()
            return _Compiled(core.import_model(io.BytesIO(blob.read_bytes()), "CPU", config))
        side = model.preprocessing.input_px
        noise = torch.Generator().manual_seed(0)
        pixels = torch.randn(_TRIAL_WINDOWS, side, side, 3, generator=noise)
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            graph = openvino.convert_model(
                _ChannelsLast(encoder).eval(), example_input=pixels[:2], input=[-1, side, side, 3]
            )
        compiled = core.compile_model(graph, "CPU", config)
        twin = _Compiled(compiled)
        if not _wins(twin, encoder, pixels.permute(0, 3, 1, 2), compute):
            slower.touch()
            return None
        with replacing(blob) as draft:
            draft.write_bytes(compiled.export_model().getbuffer())
        prune(blob.parent, "*.blob", _KEPT_BYTES)
        return twin


@torch.no_grad()
def _wins(twin: Encode, encoder: torch.nn.Module, images: torch.Tensor, compute: Compute) -> bool:
    expected = encoder(images)
    if not (twin(images) - expected).norm() <= _TOLERANCES[compute.precision] * expected.norm():
        raise ValueError("its answer differs from torch's")
    if compute.backend == "openvino":
        return True
    with torch.autocast("cpu", compute.dtype, enabled=compute.precision != "fp32"):
        return _seconds(twin, images) < _seconds(encoder, images)


def _seconds(encode: Encode, images: torch.Tensor) -> float:
    """Processor time, which other programs on the machine do not disturb."""
    times = []
    for _ in range(2):
        start = time.process_time()
        encode(images)
        times.append(time.process_time() - start)
    return min(times)
