"""The bare forward pass: the engine's encoder on its own streams, with its input already there."""

import time

import torch

from wsikit.inference.engine import Engine
from wsikit.inference.openvino_backend import OpenVinoBackend


def bare_rate(engine: Engine, input_px: int, windows: int) -> float:
    runner = engine.runner
    shape = engine.batch_size, 3, input_px, input_px
    images = torch.randn(shape, device=engine.compute.device)
    is_compiled = isinstance(runner, OpenVinoBackend)
    if not is_compiled:
        images = images.contiguous(memory_format=torch.channels_last)

    @torch.inference_mode()
    def forward(_):
        return runner.network(images.numpy()) if is_compiled else runner.forward.encode(images)

    def seconds(batches):
        start = time.perf_counter()
        *_, last = runner.pool.map(forward, range(batches))
        if not is_compiled:
            last.cpu()  # Waits for a GPU.
        return time.perf_counter() - start

    streams = engine.compute.threads
    seconds(streams)
    batches = max(round(windows / engine.batch_size / streams), 1) * streams
    return batches * engine.batch_size / seconds(batches)
