"""Read, normalise and infer the tiles of blocks."""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from wsikit.errors import WsikitError
from wsikit.inference.compute import Compute
from wsikit.models.loading import Runnable
from wsikit.pipeline.blocks import MAX_BLOCK_PIXELS, Block, release_slides
from wsikit.pipeline.planning import Plan
from wsikit.progress import SILENT, Progress

_MAX_READERS = 12


def windows_per_block(compute: Compute) -> int:
    """For a resolved `compute`: enough to fill its lanes, yet few enough to show progress."""
    return max(64, compute.batch_size or 0)


def reading_threads(compute: Compute) -> int:
    """For a resolved `compute`: how many blocks to work on at once."""
    threads = compute.threads or 1
    return min(2 + threads // 4 if compute.device == "cpu" else max(threads, 2), _MAX_READERS)


def predict_blocks(
    blocks: Sequence[Block], model: Runnable, compute: Compute
) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each block, float32 (N, outputs) and a bool (N,) of the tiles that could be read.

    A tile's output is the mean over its windows, and NaN if any of them is unreadable. Small
    blocks share batches. Call it from several threads, and reading overlaps with compute.
    """
    from wsikit.inference.engine import engine_for

    run = engine_for(model, compute).run
    outputs, readable = [], []
    windows: list[np.ndarray] = []
    stains: list[np.ndarray] = []

    def flush() -> None:
        if windows:
            pixels = windows[0] if len(windows) == 1 else np.concatenate(windows)
            outputs.append(run(pixels, np.concatenate(stains)))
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


def predict_plans(
    plans: Sequence[Plan], model: Runnable, compute: Compute, progress: Progress = SILENT
) -> Iterator[np.ndarray]:
    """Each plan's (tiles, outputs) in turn, in this process. An unreadable tile is an error.

    A plan with no tiles gives an array of shape (0, 0).
    """
    answers = _answers(plans, model, compute, progress)
    for plan in plans:
        values, filled = np.empty((0, 0), np.float32), 0
        while filled < len(plan.grid):
            block, (outputs, readable) = next(answers)
            if not readable.all():
                raise WsikitError(
                    f"{block.path} has damaged tiles. Copy it again, or leave it out."
                )
            if not filled:
                values = np.empty((len(plan.grid), outputs.shape[1]), np.float32)
            values[block.indices] = outputs
            filled += len(outputs)
        yield values


def _by_tile(
    block: Block, outputs: np.ndarray, readable: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    shape = block.windows_level0.shape[:2]
    values, whole = outputs.reshape(*shape, -1).mean(1), np.asarray(readable.reshape(shape).all(1))
    values[~whole] = np.nan
    return values, whole


def _answers(
    plans: Sequence[Plan], model: Runnable, compute: Compute, progress: Progress
) -> Iterator[tuple[Block, tuple[np.ndarray, np.ndarray]]]:
    resolved = compute.resolved()
    readers = reading_threads(resolved)
    bundles = _bundles(plans, windows_per_block(resolved))
    done, total = 0, sum(len(plan.grid) for plan in plans)
    flight: deque[tuple[list[Block], Future]] = deque()
    try:
        with ThreadPoolExecutor(readers, "wsikit-reader") as pool:
            while done < total:
                while len(flight) < readers and (bundle := next(bundles, None)):
                    flight.append((bundle, pool.submit(predict_blocks, bundle, model, compute)))
                bundle, future = flight.popleft()
                answers = future.result()
                done += sum(len(block.indices) for block in bundle)
                progress.advance("Tiles", done, total)
                yield from zip(bundle, answers, strict=True)
    finally:
        release_slides()


def _bundles(plans: Sequence[Plan], max_windows: int) -> Iterator[list[Block]]:
    bundle: list[Block] = []
    windows = 0
    for plan in plans:
        for indices in plan.block_indices(max_windows):
            bundle.append(plan.block(indices))
            windows += bundle[-1].window_count
            if windows >= max_windows:
                yield bundle
                bundle, windows = [], 0
    if bundle:
        yield bundle
