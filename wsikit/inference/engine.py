"""Run a network over windows. Many reading threads share one engine."""

import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray

from wsikit.errors import WsikitError
from wsikit.inference.compute import Compute
from wsikit.inference.cuda_transfer import CudaTransfer, Tensors
from wsikit.inference.explaining import Explainer
from wsikit.inference.forward import Forward
from wsikit.inference.gpus import GPU_THREAD, is_out_of_memory, on_device, wording_gpu_errors
from wsikit.interface.messages import Option
from wsikit.models.model import Model
from wsikit.models.opaque import OwnModule
from wsikit.models.outputs import ANSWER, Outputs, join_outputs

_MAX_CPU_STREAMS = 8
# A small input leaves each layer too little work to pay for its call, so its batches are larger.
_CPU_BATCH_PIXELS = 16 * 144**2
_CPU_BATCH_STEP = 16
_MAX_CPU_BATCH = 64
# Batches that fit before a halved size is doubled again. Each failure doubles the wait.
_GROW_AFTER = 16

_log = logging.getLogger(__name__)


class Engine:
    """Runs one network over windows, in batches. Close it, or use it in a `with` block.

    Batches run on threads of its own, called streams, while its callers read the next windows. A
    CPU has several streams, since one batch on each core is faster than one batch spread over all
    of them. A GPU has one stream, which all engines share.
    """

    def __init__(self, model: Model, compute: Compute) -> None:
        self.compute = compute.resolved()
        assert self.compute.batch_size
        assert self.compute.threads
        self.batch_size = self.compute.batch_size
        if compute.batch_size is None and self.compute.device == "cpu":
            self.batch_size = max(_cpu_batch_size(model.preprocessing.input_px), self.batch_size)
        self.full_batch_size = self.batch_size
        """What `batch_size` grows back to, after a full GPU has halved it."""
        self._smallest_batch_size = self.batch_size
        self._batches_before_growing = _GROW_AFTER
        self._batches_that_fitted = 0
        self._name = model.name
        self._transfer = CudaTransfer() if self.compute.device == "cuda" else None
        self.explain = Explainer(model, self.compute.device)
        with torch.random.fork_rng([]):  # Layers start random, from the caller's generator.
            network = model.network()
        streams = 1
        self.pool = GPU_THREAD
        if self.compute.device == "cpu":
            if not isinstance(network.encoder, OwnModule):
                streams = min(self.compute.threads, _MAX_CPU_STREAMS)
            self.pool = _start_streams(streams, self.compute.threads // streams)
        self._forward: Forward | None = None
        try:
            with wording_gpu_errors():
                building = self.pool.submit(Forward, model, network, self.compute, streams)
                self._forward = building.result()
        except Exception:
            self.close()
            raise
        self.backend = self._forward.backend
        self.precision = self._forward.precision
        """What has run so far. On a GPU, `auto` is settled only by the first tissue."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Drop the batches that wait, stop the streams and free the network."""

        def free() -> None:
            self._forward = None
            self.explain.close()

        if self.pool is not GPU_THREAD:
            self.pool.shutdown(cancel_futures=True)
        on_device(self.compute.device, free)

    @property
    def forward(self) -> Forward:
        if self._forward is None:
            raise RuntimeError(f"The engine of {self._name} is closed.")
        return self._forward

    def run(self, windows: NDArray[np.uint8], stains: NDArray[np.float32]) -> NDArray[np.float32]:
        """Return the network's answer alone, as (N, columns). `outputs` has the arguments."""
        return self.outputs(windows, stains)[ANSWER]

    def outputs(self, windows: NDArray[np.uint8], stains: NDArray[np.float32]) -> Outputs:
        """Return every output for (N, H, W, 3) windows, with one stain matrix or one each."""
        outputs = self._run(windows, stains)
        # fp16 can overflow on any window, long after the first ones were checked.
        if not _are_finite(outputs):
            self.pool.submit(self.forward.give_up_half).result()
            outputs = self._run(windows, stains)
        self.precision = self.forward.precision
        if not _are_finite(outputs):
            raise WsikitError(
                f"The model {self._name} returned NaN or infinity. Check its weights."
            )
        return outputs

    def _run(self, windows: NDArray[np.uint8], stains: NDArray[np.float32]) -> Outputs:
        pixels = torch.from_numpy(windows)
        matrices = torch.from_numpy(stains).expand(len(windows), 3, 3)
        batches = zip(pixels.split(self.batch_size), matrices.split(self.batch_size), strict=True)
        if self._transfer:
            send = self._transfer.send
            launched = [self.pool.submit(send(self._infer, *batch)) for batch in batches]
            # Each future gives a function, which waits for its batch to come back from the GPU.
            receivers = (future.result() for future in launched)
            answered = [receive() for receive in receivers]
        else:
            queued = [self.pool.submit(self._infer_to_cpu, *batch) for batch in batches]
            answered = [future.result() for future in queued]
        return join_outputs([_as_arrays(tensors) for tensors in answered])

    def _infer_to_cpu(self, windows: torch.Tensor, stains: torch.Tensor) -> Tensors:
        """Infer, and copy back on the same thread, because MPS is not thread-safe."""
        return {name: values.cpu() for name, values in self._infer(windows, stains).items()}

    @torch.inference_mode()
    def _infer(self, windows: torch.Tensor, stains: torch.Tensor) -> Tensors:
        """Run one batch, in parts if the GPU has no room for all of it."""
        if len(windows) <= self.batch_size:
            try:
                outputs = self.forward(windows, stains)
                self._grow()
                return outputs
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                if len(windows) == 1:
                    raise WsikitError(
                        f"One window of {self._name} does not fit in the GPU's memory. Free the "
                        f"GPU, or use {Option('device', 'cpu')}."
                    ) from None
            self._shrink(len(windows) // 2)
        parts = zip(windows.split(self.batch_size), stains.split(self.batch_size), strict=True)
        answered = [self._infer(*part) for part in parts]
        return {name: torch.cat([part[name] for part in answered]) for name in answered[0]}

    def _shrink(self, size: int) -> None:
        if size < self._smallest_batch_size:
            self._smallest_batch_size = size
            _log.warning("The GPU ran out of memory; batches are now %d windows.", size)
        else:  # It grew back too soon.
            self._batches_before_growing *= 2
        self.batch_size = size
        self._batches_that_fitted = 0

    def _grow(self) -> None:
        """Double a halved batch size again, since another program may have freed the memory."""
        self._batches_that_fitted += 1
        has_waited = self._batches_that_fitted >= self._batches_before_growing
        if has_waited and self.batch_size < self.full_batch_size:
            self.batch_size = min(2 * self.batch_size, self.full_batch_size)
            self._batches_that_fitted = 0


def _cpu_batch_size(input_px: int) -> int:
    fitting = _CPU_BATCH_PIXELS // input_px**2
    return min(fitting - fitting % _CPU_BATCH_STEP, _MAX_CPU_BATCH)


def _as_arrays(tensors: Tensors) -> Outputs:
    return {name: values.numpy() for name, values in tensors.items()}


def _are_finite(outputs: Outputs) -> bool:
    return all(np.isfinite(values).all() for values in outputs.values())


def _start_streams(streams: int, threads_each: int) -> ThreadPoolExecutor:
    """Return a pool of started threads, in each of which torch uses `threads_each` cores.

    Torch's thread count is per thread, but the last one set is what new threads inherit.
    """
    callers_threads = torch.get_num_threads()
    all_started = threading.Barrier(streams)

    def limit(_: int) -> None:
        torch.get_num_threads()
        torch.set_num_threads(threads_each)
        all_started.wait()

    pool = ThreadPoolExecutor(streams, "wsikit-stream")
    list(pool.map(limit, range(streams)))
    torch.set_num_threads(callers_threads)
    return pool
