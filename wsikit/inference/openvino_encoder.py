"""Run an encoder through OpenVINO, where that is installed and was measured to be faster."""

import hashlib
import logging
import platform
import sys
import threading
import time
import warnings
import zlib
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock

import wsikit
from wsikit.errors import WsikitError, missing_extra
from wsikit.files.atomic import replacing
from wsikit.files.cache import cache_dir, prune
from wsikit.inference.compute import Compute, cpu_has_bf16
from wsikit.inference.quantising import quantised, sample_images
from wsikit.models.model import Model

Encode = Callable[[torch.Tensor], torch.Tensor]

_PRECISIONS = {"fp32": "f32", "bf16": "bf16", "fp16": "f16", "int8": "f32"}
_TAKEN = {"f32": "fp32", "bf16": "bf16", "f16": "fp16"}
_TOLERANCES = {"fp32": 1e-4, "bf16": 0.1, "fp16": 0.1, "int8": 0.2}
# Only at a fixed batch size does OpenVINO drop the transposes around 8-bit layers.
_INT8_WINDOWS = 4
_KEPT_BYTES = 4 * 2**30
_CHECKSUM_BYTES = 4

_log = logging.getLogger(__name__)


class Compiled:
    """An encoder that OpenVINO has compiled. Several threads may call it: each has a request."""

    def __init__(self, compiled: Any, precision: str, weights: object = None) -> None:
        self.model = compiled
        self._weights = weights  # The compiled model may point into them.
        # Where the processor lacks the half precision that was asked for, it runs in fp32.
        taken = compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name()
        self.precision = "int8" if precision == "int8" else _TAKEN[taken]
        self._per_thread = threading.local()
        batch = compiled.input().partial_shape[0]
        self._fixed_size = batch.get_length() if batch.is_static else None

    def __call__(self, images: torch.Tensor) -> torch.Tensor:
        if not hasattr(self._per_thread, "request"):
            self._per_thread.request = self.model.create_infer_request()
        request = self._per_thread.request
        pixels = images.float().permute(0, 2, 3, 1).numpy()
        size = self._fixed_size or len(images)
        outputs = []
        for start in range(0, len(pixels), size):
            part = pixels[start : start + size]
            if len(part) < size:
                part = np.resize(part, (size, *part.shape[1:]))
            outputs.append(request.infer(np.ascontiguousarray(part), share_inputs=True)[0])
        return torch.from_numpy(np.concatenate(outputs)[: len(pixels)])


class _ChannelsLast(torch.nn.Module):
    def __init__(self, encoder: torch.nn.Module) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.encoder(pixels.permute(0, 3, 1, 2))


def openvino_encoder(
    model: Model, encoder: torch.nn.Module, compute: Compute, streams: int, baseline: Encode | None
) -> Compiled | None:
    """Return a float32 `encoder` compiled in `compute`'s precision, if it outruns `baseline`.

    With no baseline it is demanded, and a failure is an error. The first use converts, checks and
    times it. The compiled model, or the verdict against it, is cached. Call this on one of the
    engine's threads, so that the timing is fair.
    """
    if find_spec("openvino") is None:
        if baseline is None:
            raise missing_extra("openvino", "The OpenVINO backend, or int8,")
        return None
    try:
        return _cached(model, encoder, compute, streams, baseline)
    except Exception as error:  # Conversion fails in many ways, and torch can always run.
        cause = f"OpenVINO cannot run {model.name} in {compute.precision}: {error}"
        if baseline is None:
            raise WsikitError(cause) from error
        if isinstance(error, OSError):
            _log.warning("%s. It runs more slowly: set WSIKIT_CACHE to a writable folder.", cause)
        else:
            _log.info("%s", cause)
        return None


def _cached(
    model: Model, encoder: torch.nn.Module, compute: Compute, streams: int, baseline: Encode | None
) -> Compiled | None:
    # Importing OpenVINO sends a usage event, unless its telemetry package cannot be imported.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    import openvino

    core = openvino.Core()
    hint = _PRECISIONS[compute.precision]
    if hint == "f16" and "FP16" not in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
        hint = "f32"  # OpenVINO would take bf16, which is coarser than what was asked for.
    config = {
        "INFERENCE_PRECISION_HINT": hint,
        "INFERENCE_NUM_THREADS": compute.threads,
        "NUM_STREAMS": streams,
        "ENABLE_CPU_PINNING": False,
    }
    processor = platform.machine(), core.get_property("CPU", "FULL_DEVICE_NAME"), cpu_has_bf16()
    versions = wsikit.__version__, openvino.__version__
    # The digest names a backbone's revision, and does not show that this copy of it is sound.
    weights = [zlib.crc32(tensor.contiguous().numpy()) for tensor in encoder.state_dict().values()]
    facts = model.digest, weights, versions, processor, config, compute.precision, baseline is None
    blob = cache_dir("openvino") / f"{hashlib.sha256(repr(facts).encode()).hexdigest()}.blob"
    slower = blob.with_suffix(".slower")
    with FileLock(blob.with_name("lock")):
        if slower.exists():
            return None
        exported = _load(blob)
        if exported is not None:
            # A stream would be copied, which takes a ViT-B over 2 GiB.
            shared = openvino.Tensor(exported, shared_memory=True)
            return Compiled(core.import_model(shared, "CPU", config), compute.precision, exported)
        images = sample_images(model.preprocessing, ("stroma", "tumor"), seed=1)
        graph = _converted(model, encoder, images, compute.precision == "int8")
        compiled = Compiled(core.compile_model(graph, "CPU", config), compute.precision)
        del graph
        if not _wins(compiled, encoder, baseline, images, compute.precision):
            slower.touch()
            return None
        _save(blob, compiled.model.export_model().getbuffer())
        return compiled


def _save(blob: Path, exported: memoryview) -> None:
    with replacing(blob) as draft, draft.open("wb") as file:
        file.writelines((zlib.crc32(exported).to_bytes(_CHECKSUM_BYTES), exported))
    prune(blob.parent, "*.blob", _KEPT_BYTES)


def _load(blob: Path) -> np.ndarray | None:
    """Return a saved model, or `None` if it is absent or damaged, which OpenVINO would not see."""
    if not blob.exists():
        return None
    blob.touch()
    with blob.open("rb") as file:
        checksum = file.read(_CHECKSUM_BYTES)
        exported = np.fromfile(file, np.uint8)
    return exported if checksum == zlib.crc32(exported.data).to_bytes(_CHECKSUM_BYTES) else None


@torch.no_grad()
def _converted(model: Model, encoder: torch.nn.Module, images: torch.Tensor, int8: bool) -> Any:
    import openvino

    pixels = images[:_INT8_WINDOWS].permute(0, 2, 3, 1).contiguous()
    if int8:
        encoder = quantised(encoder, sample_images(model.preprocessing))
    shape = [len(pixels) if int8 else -1, *pixels.shape[1:]]
    with warnings.catch_warnings(action="ignore"):
        return openvino.convert_model(
            _ChannelsLast(encoder).eval(), example_input=pixels, input=shape
        )


@torch.no_grad()
def _wins(
    compiled: Encode, exact: Encode, baseline: Encode | None, images: torch.Tensor, precision: str
) -> bool:
    """Return whether the compiled encoder agrees with `exact`, and outruns any `baseline`."""
    expected = exact(images)
    if not (compiled(images) - expected).norm() <= _TOLERANCES[precision] * expected.norm():
        if baseline is None:
            raise ValueError("its answer differs from torch's")
        return False
    if baseline is None:
        return True
    # Planning may start or end on another thread meanwhile. In this order that favours neither.
    compiled_first_s = _seconds(compiled, images)
    baseline_s = min(_seconds(baseline, images), _seconds(baseline, images))
    compiled_last_s = _seconds(compiled, images)
    return min(compiled_first_s, compiled_last_s) < baseline_s


def _seconds(encode: Encode, images: torch.Tensor) -> float:
    """Return one call's processor time, which other programs on the machine do not disturb."""
    start = time.process_time()
    encode(images)
    return time.process_time() - start
