"""Move batches to a CUDA device and back while it computes other batches."""

import threading
from collections.abc import Callable

import torch

from wsikit.inference.gpus import is_out_of_memory

Infer = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


class CudaTransfer:
    """Each reading thread copies its own batches, from pinned memory, on a stream of its own."""

    def __init__(self) -> None:
        self._own = threading.local()

    def send(
        self, infer: Infer, windows: torch.Tensor, stains: torch.Tensor
    ) -> Callable[[], Callable[[], torch.Tensor]]:
        """Start the copy. Call the result on the GPU's thread, and its result for the output."""
        if not hasattr(self._own, "stream"):
            self._own.stream = torch.cuda.Stream()
        with torch.cuda.stream(self._own.stream):
            try:
                batch = [_pinned(each).to("cuda", non_blocking=True) for each in (windows, stains)]
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                batch = []  # The GPU's thread then copies it, in parts that fit.
            arrived = self._own.stream.record_event()

        def launch() -> Callable[[], torch.Tensor]:
            stream = torch.cuda.current_stream()
            stream.wait_event(arrived)
            for each in batch:
                each.record_stream(stream)
            output = infer(*(batch or (windows, stains))).to("cpu", non_blocking=True)
            # A blocking event sleeps, and leaves the core to a thread that decodes.
            returned = stream.record_event(torch.cuda.Event(blocking=True))

            def wait() -> torch.Tensor:
                returned.synchronize()
                return output

            return wait

        return launch


def _pinned(tensor: torch.Tensor) -> torch.Tensor:
    pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
    # NumPy copies on this thread alone, where torch would start a team of threads for each reader.
    pinned.numpy()[...] = tensor.numpy()
    return pinned
