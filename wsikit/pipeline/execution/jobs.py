"""The two jobs that every command is made of: plan some samples, and score their tiles."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from wsikit.cohorts.samples import Sample
from wsikit.errors import WsikitError
from wsikit.pipeline.execution import tasks
from wsikit.pipeline.execution.runtime import FatalError, Task
from wsikit.pipeline.execution.steps import Job, Step, call
from wsikit.pipeline.execution.tasks import Answers, Planned, Stains
from wsikit.pipeline.settings import Work
from wsikit.planning.planner import Plan

_STAIN_FIT_TRIES = 4
# Enough to fill the engine's lanes, yet few enough to show progress.
_MIN_BLOCK_WINDOWS = 64
# Planning a slide with no pyramid reads all of it.
_PLANNING_BYTES_PER_TIMEOUT = 2**30
_BUNDLE_FILES, _BUNDLE_BYTES = 32, 2**21

Part = tuple[int, np.ndarray]
"""Which of a job's inputs, and which of its tiles."""
Sink = Callable[[int, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]], None]
"""Takes a part, its tiles' outputs, which were readable, and how they were computed."""


class Jobs:
    """`samples` are all of the call's, since loose tiles share a stain fit with finished ones."""

    def __init__(self, work: Work, samples: Sequence[Sample] = ()) -> None:
        self._groups = {group[0].stain_group: group for group in work.stain_groups(samples)}
        self._stains: dict[object, Stains] = {}
        self._block_windows = 0

    def plan(self, samples: Sequence[Sample]) -> Job[list[Planned | WsikitError]]:
        """One slide, or a bundle of small images that share a task."""
        files = list(dict.fromkeys(sample.path for sample in samples))
        patience = 1 + sum(map(_size_of, files)) / _PLANNING_BYTES_PER_TIMEOUT
        try:
            stains = []
            for sample in samples:
                stains.append((yield from self._group_stains(sample.stain_group)))
            task = Task(tasks.plan_inputs, (samples, stains), files, patience=patience)
            return (yield from call(task))
        except WsikitError as error:
            if len(files) == 1:
                return [error] * len(samples)
        answers = []
        for sample in samples:  # Alone, so that only the guilty one fails.
            answers += yield from self.plan([sample])
        return answers

    def score(self, inputs: Sequence[Sequence[Plan]], sink: Sink) -> Job[None]:
        """Each input has a plan for each of the work's models."""

        def take(parts: Sequence[Part], answer: tuple[Answers, dict[str, Any]]) -> None:
            for part, outputs in zip(parts, answer[0], strict=True):
                sink(*part, *outputs, answer[1])

        def step(parts: Sequence[Part]) -> Step:
            by_part = [[plan.block(tiles) for plan in inputs[at]] for at, tiles in parts]
            files = list(dict.fromkeys(blocks[0].path for blocks in by_part))
            blocks = list(zip(*by_part, strict=True))
            return Task(tasks.predict, (blocks,), files, infers=True), partial(take, parts)

        if any(len(plans[0].grid) for plans in inputs):
            windows = yield from self.block_windows()
            yield map(step, _batches([plans[0] for plans in inputs], windows))

    def block_windows(self) -> Job[int]:
        """How many windows a task takes. A model that loads nowhere ends the run here."""
        if not self._block_windows:
            try:
                batch_size = yield from call(Task(tasks.batch_size, infers=True))
            except WsikitError as error:
                raise FatalError(error) from error
            self._block_windows = max(batch_size, _MIN_BLOCK_WINDOWS)
        return self._block_windows

    def _group_stains(self, key: tuple[str, str] | None) -> Job[Stains | None]:
        def fit(samples: Sequence[Sample]) -> Job[Stains]:
            files = list(dict.fromkeys(sample.path for sample in samples))
            return call(Task(tasks.fit_stains, (samples,), files))

        members = self._groups.get(key)
        for tries_left in reversed(range(_STAIN_FIT_TRIES)):
            if members is None or key in self._stains:
                break
            try:
                self._stains[key] = yield from fit(members)
            except WsikitError:
                if not tries_left:
                    raise
                # A file that kills its worker fails alone, and takes no part in the fit.
                suspects, members = members, []
                for sample in suspects:
                    with suppress(WsikitError):
                        yield from fit([sample])
                        members.append(sample)
        return self._stains.get(key)


def bundles(samples: Sequence[Sample], workers: int) -> list[list[int]]:
    """The samples' indices in groups for one job each.

    Small files, and regions of one slide, share tasks: a task costs as much as a few tiles.
    """
    most = min(_BUNDLE_FILES, max(len(samples) // (2 * (workers + 2)), 1))
    by_file: dict[Path, list[int]] = {}
    for index, sample in enumerate(samples):
        by_file.setdefault(sample.path, []).append(index)
    found: list[list[int]] = []
    size = 0.0
    for path, own in by_file.items():
        more = _size_of(path)
        for start in range(0, len(own), most):
            part = own[start : start + most]
            if not found or len(found[-1]) + len(part) > most or size + more > _BUNDLE_BYTES:
                found.append([])
                size = 0
            found[-1] += part
            size += more
    return found


def _size_of(path: Path) -> float:
    """In bytes. A slide of many files counts as a large one."""
    try:
        many = path.is_dir() or path.suffix.lower() in (".mrxs", ".vms", ".vmu", ".dcm")
        return _PLANNING_BYTES_PER_TIMEOUT if many else path.stat().st_size
    except OSError:
        return 0


def _batches(plans: Sequence[Plan], max_windows: int) -> Iterator[list[Part]]:
    """A task's worth of tiles at a time. Small images fill a task together."""
    parts: list[Part] = []
    windows = 0
    for at, plan in enumerate(plans):
        per_tile = plan.windows_per_tile
        for tiles in plan.block_indices(max_windows):
            if parts and (parts[-1][0] == at or windows + len(tiles) * per_tile > max_windows):
                yield parts
                parts, windows = [], 0
            parts.append((at, tiles))
            windows += len(tiles) * per_tile
    if parts:
        yield parts
