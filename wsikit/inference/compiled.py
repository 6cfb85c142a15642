"""Graphs that OpenVINO has compiled, and their cache. A cached one runs without torch."""

import hashlib
import logging
import platform
import sys
import threading
import zlib
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from filelock import FileLock

import wsikit
from wsikit.files.atomic import replacing
from wsikit.files.cache import cache_dir, cache_root, prune
from wsikit.inference.compute import Compute
from wsikit.models.outputs import Outputs

_HINTS = {"fp32": "f32", "bf16": "bf16", "fp16": "f16", "int8": "f32"}
_PRECISIONS = {"f32": "fp32", "bf16": "bf16", "f16": "fp16"}
_FOLDER = "openvino"
_KEPT_BYTES = 4 * 2**30
_CHECKSUM_BYTES = 4
# Their code decides what a graph computes.
_SOURCE_PACKAGES = "inference", "models", "stain"

_log = logging.getLogger(__name__)


def import_openvino() -> ModuleType:
    """Return the `openvino` module. Nothing else may import it.

    Importing it sends a usage event, unless its telemetry package cannot be imported.
    """
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    import openvino

    return openvino


class Graph:
    """A compiled graph from arrays to arrays by name. Several threads may call it."""

    def __init__(self, compiled: Any, weights: object = None) -> None:
        self.compiled = compiled
        self._weights = weights  # The compiled model may point into them.
        self._names = [output.any_name for output in compiled.outputs]
        self._per_thread = threading.local()
        batch = compiled.input(0).partial_shape[0]
        self.batch_size: int | None = batch.get_length() if batch.is_static else None
        """The one size of batch that it was compiled for, if any. It takes others too."""

    @property
    def precision(self) -> str:
        """That of its floats: fp32 if the processor lacks the half precision that was asked for."""
        return _PRECISIONS[self.compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name()]

    def __call__(self, *inputs: np.ndarray) -> Outputs:
        count = len(inputs[0])
        size = self.batch_size or count
        if not hasattr(self._per_thread, "request"):
            self._per_thread.request = self.compiled.create_infer_request()
        request = self._per_thread.request
        outputs: Outputs = {}
        for start in range(0, count, size):
            batch = [_padded(values[start : start + size], size) for values in inputs]
            answers = request.infer(batch, share_inputs=True, share_outputs=True).to_tuple()
            for name, values in zip(self._names, answers, strict=True):
                if name not in outputs:
                    outputs[name] = np.empty((count, *values.shape[1:]), values.dtype)
                outputs[name][start : start + size] = values[: count - start]
        return outputs


def _padded(values: np.ndarray, size: int) -> np.ndarray:
    """Return `size` rows in one block of memory, with the first ones again if there are too few."""
    if len(values) < size:
        return np.resize(values, (size, *values.shape[1:]))
    return np.ascontiguousarray(values)


Compile = Callable[[Any], Graph]
"""Compiles an OpenVINO model for this processor."""


def cached_graph(
    identity: object, build: Callable[[Compile], Graph], compute: Compute, precision: str
) -> Graph:
    """Return the graph of this `identity` from the cache, or else build it and keep it there.

    The identity's `repr` must change whenever what `build` makes would. `compute` is resolved.
    """
    openvino = import_openvino()
    core = _core()
    config = _config(compute, precision)

    def load(blob: Path) -> Graph | None:
        exported = _read(blob)
        if exported is None:
            return None
        # A stream would be copied, which takes a ViT-B over 2 GiB.
        shared = openvino.Tensor(exported, shared_memory=True)
        return Graph(core.import_model(shared, "CPU", config), exported)

    def compile_model(model: Any) -> Graph:
        return Graph(core.compile_model(model, "CPU", config))

    blob = _blob_path(identity, compute, precision)
    if graph := load(blob):
        return graph
    with ExitStack() as stack:
        with suppress(OSError):  # Saving then fails too, and says so.
            # Workers start together, and only one of them need convert the network.
            stack.enter_context(FileLock(cache_dir(_FOLDER) / f"{blob.stem}.lock"))
        if graph := load(blob):
            return graph
        graph = build(compile_model)
        try:
            _save(blob, graph.compiled.export_model().getbuffer())
        except OSError as error:
            _warn_unsaved(error.strerror)
        return graph


def is_cached(identity: object, compute: Compute, precision: str) -> bool:
    """Return whether `cached_graph` has a file for these arguments."""
    return _blob_path(identity, compute, precision).exists()


@cache
def _core() -> Any:
    return import_openvino().Core()


def _config(compute: Compute, precision: str) -> dict[str, object]:
    hint = _HINTS[precision]
    if hint == "f16" and "FP16" not in _core().get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
        hint = "f32"  # OpenVINO would take bf16, which is coarser than what was asked for.
    return {
        "INFERENCE_PRECISION_HINT": hint,
        "INFERENCE_NUM_THREADS": compute.threads,
        "NUM_STREAMS": compute.cpu_streams,
        "ENABLE_CPU_PINNING": False,
    }


def _blob_path(identity: object, compute: Compute, precision: str) -> Path:
    facts = identity, precision, _config(compute, precision), _environment()
    return cache_root() / _FOLDER / f"{hashlib.sha256(repr(facts).encode()).hexdigest()}.blob"


@cache
def _environment() -> tuple[object, ...]:
    """Return what decides a graph apart from its network: the processor and the code."""
    properties = "FULL_DEVICE_NAME", "OPTIMIZATION_CAPABILITIES"
    processor = [_core().get_property("CPU", name) for name in properties]
    versions = [version(package) for package in ("openvino", "timm", "torch", "torchvision")]
    code = 0
    for package in _SOURCE_PACKAGES:
        for source in sorted(Path(wsikit.__file__).with_name(package).rglob("*.py")):
            code = zlib.crc32(source.read_bytes(), code)
    return platform.machine(), processor, versions, wsikit.__version__, code


@cache
def _warn_unsaved(cause: str | None) -> None:
    _log.warning(
        "The compiled network cannot be saved (%s), so every run starts slowly. Set WSIKIT_CACHE "
        "to a writable folder.",
        cause,
    )


def _save(blob: Path, exported: memoryview) -> None:
    with replacing(blob) as draft, draft.open("wb") as file:
        file.writelines((zlib.crc32(exported).to_bytes(_CHECKSUM_BYTES), exported))
    prune(blob.parent, "*.blob", _KEPT_BYTES)


def _read(blob: Path) -> np.ndarray | None:
    """Return a saved graph, or `None` if it is absent or damaged, which OpenVINO would not see."""
    try:
        with blob.open("rb") as file:
            checksum = file.read(_CHECKSUM_BYTES)
            exported = np.fromfile(file, np.uint8)
    except OSError:
        return None
    with suppress(OSError):  # The cache may be read-only.
        blob.touch()
    return exported if checksum == zlib.crc32(exported.data).to_bytes(_CHECKSUM_BYTES) else None
