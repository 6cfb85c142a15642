"""Run a network over windows. Many reading threads share one engine."""

import threading
from functools import cache
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import NDArray

from wsikit.errors import WsikitError
from wsikit.inference.compute import Compute
from wsikit.inference.openvino_backend import OpenVinoBackend, openvino_backend, refusal_of_int8
from wsikit.models.model import Model
from wsikit.models.outputs import ANSWER, Outputs

if TYPE_CHECKING:
    from wsikit.inference.explaining import Explainer
    from wsikit.inference.torch_backend import TorchBackend
    from wsikit.models.network import Network

# A small input leaves each layer too little work to pay for its call, so its batches are larger.
_CPU_BATCH_PIXELS = 16 * 144**2
_CPU_BATCH_STEP = 16
_MAX_CPU_BATCH = 64


class Engine:
    """Runs one network over windows, in batches. Close it, or use it in a `with` block.

    Batches run on threads of its own, called streams, while its callers read the next windows. A
    CPU has several streams, since one batch on each core is faster than one batch spread over all
    of them. A GPU has one stream, which all engines share.
    """

    def __init__(self, model: Model, compute: Compute) -> None:
        self.compute = compute.resolved()
        assert self.compute.batch_size
        batch_size = self.compute.batch_size
        if compute.batch_size is None and self.compute.device == "cpu":
            batch_size = max(_cpu_batch_size(model.preprocessing.input_px), batch_size)
            if model.card.finds_nuclei:
                batch_size = 1  # One of its windows already fills a core's cache.
        self.batch_size = batch_size
        self.full_batch_size = batch_size
        """What `batch_size` grows back to, after a full GPU has halved it."""
        self._model = model
        self._explainer: Explainer | None = None
        self._making_explainer = threading.Lock()
        runner = _start(model, self.compute, batch_size)
        self._runner: OpenVinoBackend | TorchBackend | None = runner
        self.backend = runner.name
        self.precision = runner.precision
        """What has run so far. On a GPU, `auto` is settled only by the first tissue."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Drop the batches that wait, stop the streams and free the network."""
        if self._runner is not None:
            self._runner.close()
            self._runner = None
        if self._explainer is not None:
            self._explainer.close()

    @property
    def runner(self) -> "OpenVinoBackend | TorchBackend":
        """The backend that runs the batches."""
        if self._runner is None:
            raise RuntimeError(f"The engine of {self._model.name} is closed.")
        return self._runner

    @property
    def explain(self) -> "Explainer":
        """Shows where the network looked. That always takes torch."""
        from wsikit.inference.explaining import Explainer

        with self._making_explainer:
            if self._explainer is None:
                self._explainer = Explainer(self._model, self.compute.device)
        return self._explainer

    def run(self, windows: NDArray[np.uint8], stains: NDArray[np.float32]) -> NDArray[np.float32]:
        """Return the network's answer alone, as (N, columns). `outputs` has the arguments."""
        return self.outputs(windows, stains)[ANSWER]

    def outputs(self, windows: NDArray[np.uint8], stains: NDArray[np.float32]) -> Outputs:
        """Return every output for (N, H, W, 3) windows, with one stain matrix or one each."""
        runner = self.runner
        stains = np.broadcast_to(stains, (len(windows), 3, 3))
        outputs = runner.run(windows, stains)
        # fp16 can overflow on any window, long after the first ones were checked.
        if not _are_finite(outputs):
            runner.give_up_half()
            outputs = runner.run(windows, stains)
            if not _are_finite(outputs):
                raise WsikitError(
                    f"The model {self._model.name} returned NaN or infinity. Check its weights."
                )
        self.precision = runner.precision
        self.batch_size = runner.batch_size
        return outputs


def _start(model: Model, compute: Compute, batch_size: int) -> "OpenVinoBackend | TorchBackend":
    """Return the fastest backend that can run the model. `compute` is resolved."""

    @cache
    def network() -> "Network":
        import torch

        with torch.random.fork_rng([]):  # Layers start random, from the caller's generator.
            return model.network().requires_grad_(False)

    if compute.may_use_openvino and compute.precision in ("fp32", "int8"):
        backend = openvino_backend(model, network, compute, batch_size)
        if backend is not None:
            return backend
    if compute.precision == "int8":
        raise refusal_of_int8()
    from wsikit.inference.torch_backend import TorchBackend

    return TorchBackend(model, network(), compute, batch_size)


def _cpu_batch_size(input_px: int) -> int:
    fitting = _CPU_BATCH_PIXELS // input_px**2
    return min(fitting - fitting % _CPU_BATCH_STEP, _MAX_CPU_BATCH)


def _are_finite(outputs: Outputs) -> bool:
    return all(np.isfinite(values).all() for values in outputs.values())
