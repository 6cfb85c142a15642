"""The tasks that decode or infer. They run on workers, and write nothing."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from importlib import import_module
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

import numpy as np

import wsikit
from wsikit.cohorts.samples import Sample
from wsikit.errors import WsikitError
from wsikit.models.ensemble import mean_vote
from wsikit.pipeline.execution.runtime import Runtime
from wsikit.planning.blocks import MAX_BLOCK_PIXELS, Block
from wsikit.planning.plan import TilePlan
from wsikit.planning.planner import plan_samples
from wsikit.planning.stains import Stains, fit_group
from wsikit.results.table import Explanation
from wsikit.slides.geometry import Box

if TYPE_CHECKING:
    from wsikit.inference.engine import Engine

Outputs = tuple[np.ndarray, np.ndarray]
"""A block's float32 (tiles, outputs), and a bool (tiles,) of which could be read."""


def fit_stains(runtime: Runtime, samples: Sequence[Sample]) -> Stains:
    return fit_group(samples, runtime.settings.model, runtime.settings.options)


def plan(
    runtime: Runtime, samples: Sequence[Sample], group_stains: Sequence[Stains | None], shown: bool
) -> list[TilePlan | WsikitError]:
    settings = runtime.settings
    return plan_samples(samples, settings.model, settings.options, group_stains, shown=shown)


def import_networks(_runtime: Runtime) -> None:
    """Torch and timm take seconds to import, which can pass while a large slide is planned."""
    with suppress(Exception):  # Loading the model will say what is wrong.
        import_module("wsikit.inference.engine")


def batch_size(runtime: Runtime) -> int:
    """Loads the model, since the batch size depends on the device."""
    return runtime.engines()[0].full_batch_size


def predict(
    runtime: Runtime, blocks: Sequence[Sequence[Block]]
) -> tuple[list[Outputs], dict[str, Any]]:
    """`blocks` holds the same tiles for each network. Also says how they were computed."""
    engines, model = runtime.engines(), runtime.settings.model
    votes = [_infer(runtime, *each) for each in zip(engines, blocks, strict=True)]
    outputs = [
        (mean_vote(model, [values for values, _ in block]), np.all([ok for _, ok in block], 0))
        for block in zip(*votes, strict=True)
    ]
    return outputs, {
        "backend": "+".join(sorted({engine.backend for engine in engines})),
        "device": engines[0].compute.device,
        "precision": "+".join(sorted({engine.precision for engine in engines})),
        "batch_size": engines[0].batch_size,
        "versions": _versions(),
    }


def pool(runtime: Runtime, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The slide-level head's last step: the tiles' map, and the slide's probabilities."""
    from wsikit.models.slide_head import pool_slide

    return pool_slide(outputs, runtime.settings.model.card)


def explain(runtime: Runtime, block: Block) -> Explanation | None:
    """For the one window of a whole image, if the network's layers can be inspected."""
    with runtime.watch(1):
        windows = block.read_whole(runtime.slides)
    try:
        method, maps = runtime.engines()[0].explain(windows, block.stain.matrix)
    except WsikitError:
        return None
    return Explanation(method, maps[0], Box(*block.windows_level0[0, 0]))


def _infer(runtime: Runtime, engine: "Engine", blocks: Sequence[Block]) -> list[Outputs]:
    """Small blocks share batches. A tile is its windows' mean, or NaN if one is unreadable."""
    outputs, readable = [], []
    windows: list[np.ndarray] = []
    stains: list[np.ndarray] = []

    def flush() -> None:
        if windows:
            pixels = windows[0] if len(windows) == 1 else np.concatenate(windows)
            outputs.append(engine.run(pixels, np.concatenate(stains)))
            windows.clear()
            stains.clear()

    for block in blocks:
        for part, could_read in runtime.read(block):
            windows.append(part)
            stains.append(np.broadcast_to(block.stain.matrix, (len(part), 3, 3)))
            readable.append(could_read)
            if sum(each[..., 0].size for each in windows) > MAX_BLOCK_PIXELS // 2:
                flush()
    flush()
    ends = np.cumsum([block.window_count for block in blocks])[:-1]
    by_block = (np.split(np.concatenate(each), ends) for each in (outputs, readable))
    return [_by_tile(*each) for each in zip(blocks, *by_block, strict=True)]


def _by_tile(block: Block, outputs: np.ndarray, readable: np.ndarray) -> Outputs:
    shape = block.windows_level0.shape[:2]
    values, whole = outputs.reshape(*shape, -1).mean(1), np.asarray(readable.reshape(shape).all(1))
    values[~whole] = np.nan
    return values, whole


@cache
def _versions() -> dict[str, str]:
    return {"wsikit": wsikit.__version__, "torch": version("torch"), "timm": version("timm")}
