"""The bare forward pass: the engine's encoder on its own streams, with its input already there."""

import time

import torch

from wsikit.inference.engine import Engine


def bare_rate(engine: Engine, input_px: int, windows: int) -> float:
    shape = engine.batch_size, 3, input_px, input_px
    images = torch.randn(shape, device=engine.compute.device)
    images = images.contiguous(memory_format=torch.channels_last)

    @torch.inference_mode()
    def forward(_):
        return engine.forward.encode(images)

    def seconds(batches):
        start = time.perf_counter()
        list(engine.pool.map(forward, range(batches)))[-1].cpu()
        return time.perf_counter() - start

    streams = engine.compute.threads
    seconds(streams)
    batches = max(round(windows / engine.batch_size / streams), 1) * streams
    return batches * engine.batch_size / seconds(batches)
