"""Read, normalise and infer the tiles of blocks."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from wsikit.planning.blocks import MAX_BLOCK_PIXELS, Block

if TYPE_CHECKING:
    from wsikit.inference.engine import Engine


def predict_blocks(
    blocks: Sequence[Block], engine: "Engine"
) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each block, float32 (N, outputs) and a bool (N,) of the tiles that could be read.

    A tile's output is the mean over its windows, and NaN if any of them is unreadable. Small
    blocks share batches. Call it from several threads, and reading overlaps with compute.
    """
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
        for pixels, could_read in block.read():
            windows.append(pixels)
            stains.append(np.broadcast_to(block.stain_matrix, (len(pixels), 3, 3)))
            readable.append(could_read)
            if sum(each[..., 0].size for each in windows) > MAX_BLOCK_PIXELS // 2:
                flush()
    flush()
    ends = np.cumsum([block.window_count for block in blocks])[:-1]
    parts = (np.split(np.concatenate(each), ends) for each in (outputs, readable))
    return [_by_tile(*each) for each in zip(blocks, *parts, strict=True)]


def _by_tile(
    block: Block, outputs: np.ndarray, readable: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    shape = block.windows_level0.shape[:2]
    values, whole = outputs.reshape(*shape, -1).mean(1), np.asarray(readable.reshape(shape).all(1))
    values[~whole] = np.nan
    return values, whole
