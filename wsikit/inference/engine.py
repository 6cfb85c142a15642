"""Run a network over windows. Many reading threads share one engine."""

import logging
import re
import threading
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from wsikit.errors import WsikitError
from wsikit.inference.backends import choose_twin
from wsikit.inference.compute import Compute
from wsikit.inference.cuda_transfer import CudaTransfer
from wsikit.models.loading import Runnable
from wsikit.models.preprocess import Preprocessor

_MAX_CPU_LANES = 8
_KEPT_ENGINES = 4
# Where int8 leaves the two best classes nearer than this, the call is made again without it.
_CLOSE_CALL = 0.15
# MPS, cuBLAS and cuDNN run out of memory with a plain RuntimeError.
_FULL = re.compile("out of memory|STATUS_ALLOC_FAILED")

_log = logging.getLogger(__name__)
_engines: OrderedDict[tuple[str, Compute], "Engine"] = OrderedDict()
_loading = threading.Lock()


def engine_for(model: Runnable, compute: Compute) -> "Engine":
    """The engine of this process for the model, which is built on first use."""
    key = model.digest, compute
    with _loading:
        if key not in _engines:
            _engines[key] = Engine(model, compute)
            if len(_engines) > _KEPT_ENGINES:
                _engines.popitem(last=False)
        _engines.move_to_end(key)
        return _engines[key]


def close_calls(probabilities: np.ndarray) -> NDArray[np.bool_]:
    """Which of (N, classes) int8 may have given another top class."""
    ranked = np.sort(probabilities)
    return ranked[:, -1] - ranked[:, -2] < _CLOSE_CALL


class Engine:
    """Batches run on the engine's own threads, its lanes, while its callers read the next ones.

    On a CPU, batches side by side on a core each outrun one batch spread over all cores.
    """

    def __init__(self, model: Runnable, compute: Compute) -> None:
        self.compute = compute.resolved()
        assert self.compute.batch_size
        assert self.compute.threads
        self.batch_size = self.compute.batch_size
        self._name = model.name
        self._device = torch.device(self.compute.device)
        self._preprocess = Preprocessor(model.preprocessing).to(self._device)
        self._network = model.network().requires_grad_(False).to(memory_format=torch.channels_last)
        self._transfer = CudaTransfer() if self._device.type == "cuda" else None
        if self._transfer and self.compute.precision == "fp32":
            torch.backends.cudnn.allow_tf32 = False
        lanes = min(self.compute.threads, _MAX_CPU_LANES) if self._device.type == "cpu" else 1
        self.lanes = _start_lanes(lanes, self.compute.threads // lanes)
        choice = model, self._network, self.compute, compute.precision, lanes
        twin, self.precision = self.lanes.submit(choose_twin, *choice).result()
        self.backend = "openvino" if twin else "torch"
        self.rough = twin if self.precision == "int8" else None
        twin = None if self.rough else twin
        self.input_dtype = torch.float32 if twin else self.compute.dtype
        self.encode = twin or self._network.encoder.to(self._device, self.input_dtype)
        self._network.encoder = torch.nn.Identity()
        self._network.to(self._device)

    def run(
        self, windows: NDArray[np.uint8], stains: NDArray[np.float32], *, int8: bool = True
    ) -> NDArray[np.float32]:
        """(N, H, W, 3) windows, with one stain matrix or one each, give (N, outputs).

        Without `int8`, an engine that has such a first pass skips it.
        """
        infer = partial(self._infer, int8)
        pixels = torch.from_numpy(windows)
        matrices = torch.from_numpy(stains).expand(len(windows), 3, 3)
        batches = zip(pixels.split(self.batch_size), matrices.split(self.batch_size), strict=True)
        if self._transfer:
            launched = [self.lanes.submit(self._transfer.send(infer, *each)) for each in batches]
            outputs = [each.result()() for each in launched]
        else:
            # The copy back is on the lane too, because MPS is not thread-safe.
            queued = [self.lanes.submit(lambda it: infer(*it).cpu(), it) for it in batches]
            outputs = [each.result() for each in queued]
        output = np.concatenate([each.numpy() for each in outputs])
        if not np.isfinite(output).all():
            mend = (
                "Its weights are damaged."
                if self.compute.precision == "fp32"
                else "Try --precision fp32."
            )
            raise WsikitError(f"The model {self._name} returned NaN or infinity. {mend}")
        return output

    @torch.inference_mode()
    def _infer(self, int8: bool, windows: torch.Tensor, stains: torch.Tensor) -> torch.Tensor:
        if len(windows) <= self.batch_size:
            try:
                return self._forward(int8, windows.to(self._device), stains.to(self._device))
            except RuntimeError as error:
                if not (isinstance(error, torch.OutOfMemoryError) or _FULL.search(str(error))):
                    raise
                if len(windows) == 1:
                    raise WsikitError(
                        f"One window of {self._name} does not fit in the GPU's memory. "
                        "Free the GPU, or use --device cpu."
                    ) from None
            self.batch_size = len(windows) // 2
            _log.warning("The GPU ran out of memory; batches are now %d windows.", self.batch_size)
        parts = zip(windows.split(self.batch_size), stains.split(self.batch_size), strict=True)
        return torch.cat([self._infer(int8, *part) for part in parts])

    def _forward(self, int8: bool, windows: torch.Tensor, stains: torch.Tensor) -> torch.Tensor:
        images, answer = self._preprocess(windows, stains), self._network.answer
        if self.rough is None or not int8:
            return answer(self.encode(images.to(self.input_dtype)))
        probabilities = answer(self.rough(images))
        if (close := torch.from_numpy(close_calls(probabilities.numpy()))).any():
            probabilities[close] = answer(self.encode(images[close].to(self.input_dtype)))
        return probabilities


def _start_lanes(lanes: int, threads_each: int) -> ThreadPoolExecutor:
    """Torch's thread count is per thread, but the last one set is what new threads inherit."""
    callers = torch.get_num_threads()
    all_started = threading.Barrier(lanes)

    def limit(_: int) -> None:
        torch.get_num_threads()
        torch.set_num_threads(threads_each)
        all_started.wait()

    pool = ThreadPoolExecutor(lanes, "wsikit-lane")
    list(pool.map(limit, range(lanes)))
    torch.set_num_threads(callers)
    return pool
