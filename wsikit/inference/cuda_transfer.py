"""Move batches to a CUDA device and back while it computes other batches."""

import threading
from collections.abc import Callable

import torch

from wsikit.inference.gpus import is_out_of_memory

Tensors = dict[str, torch.Tensor]
Infer = Callable[[torch.Tensor, torch.Tensor], Tensors]


class CudaTransfer:
    """Each reading thread copies its own batches, from pinned memory, on a stream of its own."""

    def __init__(self) -> None:
        self._per_thread = threading.local()

    def send(
        self, infer: Infer, windows: torch.Tensor, stains: torch.Tensor
    ) -> Callable[[], Callable[[], Tensors]]:
        """Start copying a batch to the GPU, and return a function that launches it.

        Call that on the GPU's thread. It returns another function, which waits for the outputs.
        """
        if not hasattr(self._per_thread, "stream"):
            self._per_thread.stream = torch.cuda.Stream()
        with torch.cuda.stream(self._per_thread.stream):
            try:
                batch = [
                    _pinned(tensor).to("cuda", non_blocking=True) for tensor in (windows, stains)
                ]
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                batch = []  # The GPU's thread then copies it, in parts that fit.
            arrived = self._per_thread.stream.record_event()

        def launch() -> Callable[[], Tensors]:
            stream = torch.cuda.current_stream()
            stream.wait_event(arrived)
            for tensor in batch:
                tensor.record_stream(stream)
            on_gpu = infer(*(batch or (windows, stains)))
            outputs = {name: values.to("cpu", non_blocking=True) for name, values in on_gpu.items()}
            # A blocking event sleeps, and leaves the core to a thread that decodes.
            returned = stream.record_event(torch.cuda.Event(blocking=True))

            def wait() -> Tensors:
                returned.synchronize()
                return outputs

            return wait

        return launch


def _pinned(tensor: torch.Tensor) -> torch.Tensor:
    pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
    # NumPy copies on this thread alone, where torch would start a team of threads for each reader.
    pinned.numpy()[...] = tensor.numpy()
    return pinned
