"""The two jobs that every command is made of: plan some samples, and score their tiles."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from wsikit.cohorts.samples import Sample
from wsikit.errors import StorageError, WsikitError
from wsikit.models.outputs import ANSWER, Outputs
from wsikit.pipeline.execution import tasks
from wsikit.pipeline.execution.runtime import FatalError, Task
from wsikit.pipeline.execution.steps import Job, Step, call
from wsikit.pipeline.execution.tasks import BlockOutputs
from wsikit.pipeline.scores import TileScores
from wsikit.pipeline.settings import RunSettings
from wsikit.planning.plan import TilePlan
from wsikit.planning.stains import Stains, stain_groups
from wsikit.results.header import Provenance

_STAIN_FIT_TRIES = 4
# Enough to fill the engine's streams and to spare the driver, yet few enough to show progress.
_TASK_BATCHES, _MIN_TASK_WINDOWS, _GPU_TASK_WINDOWS = 4, 64, 2560
_MAX_BLOCK_WINDOWS = 256
# Planning a slide with no pyramid reads all of it.
_PLANNING_BYTES_PER_TIMEOUT = 2**30
_BUNDLE_FILES, _BUNDLE_BYTES = 32, 2**21
_LOOSE_IMAGE_BYTES = 2**24

Part = tuple[int, np.ndarray]
"""Which of a job's plans, and which of its tiles."""
Sink = Callable[[np.ndarray, np.ndarray], None]
"""Takes some tiles' indices and their values."""


class _Gathered:
    """The outputs of one plan's tiles, as its tasks come back. With a sink, none are held."""

    def __init__(self, plan: TilePlan, sink: Sink | None) -> None:
        self.plan = plan
        self.outputs: Outputs = {}
        self.readable = np.ones(len(plan), bool)
        self.facts: list[dict[str, Any]] = []
        """Each different way in which its tasks were computed."""
        self._sink = sink

    def add(self, tiles: np.ndarray, block: BlockOutputs, facts: dict[str, Any]) -> None:
        self.readable[tiles] = block.readable
        if facts not in self.facts:
            self.facts.append(facts)
        if self._sink is not None:
            self._sink(tiles, block.outputs[ANSWER])
            return
        for name, rows in block.outputs.items():
            if name not in self.outputs:
                self.outputs[name] = np.full((len(self.plan), *rows.shape[1:]), np.nan, rows.dtype)
            self.outputs[name][tiles] = rows


class Jobs:
    """`samples` are all of the call's, since loose tiles share a stain fit with finished ones."""

    def __init__(
        self, settings: RunSettings, samples: Sequence[Sample] = (), *, will_score: bool = False
    ) -> None:
        self.done = 0
        """The tiles that have been scored."""
        self._settings, self._imports_early = settings, will_score
        groups = stain_groups(samples, settings.needs, settings.options)
        self._groups = {group[0].stain_group: group for group in groups}
        self._stains: dict[object, Stains] = {}
        self.task_windows = 0
        """How many windows a task takes, once the model has been loaded."""

    def fit_ahead(self, bundled: Sequence[Sequence[Sample]]) -> list[Job[None]]:
        """A job for each group of small images that several bundles would else each fit at once."""

        def fit(key: tuple[str, str] | None) -> Job[None]:
            with suppress(WsikitError):  # It fails its inputs when they are planned.
                yield from self._group_stains(key)

        spans = Counter(key for it in bundled for key in {each.stain_group for each in it})
        return [
            fit(key)
            for key, members in self._groups.items()
            if spans[key] > 1 and _size_of(members[0].path) < _LOOSE_IMAGE_BYTES
        ]

    def plan(
        self, samples: Sequence[Sample], shown: bool = True
    ) -> Job[list[TilePlan | WsikitError]]:
        """One slide, or a bundle of small images that share a task."""
        files = list(dict.fromkeys(sample.path for sample in samples))
        size = sum(map(_size_of, files))
        patience = 1 + size / _PLANNING_BYTES_PER_TIMEOUT
        try:
            stains = []
            for sample in samples:
                stains.append((yield from self._group_stains(sample.stain_group)))
            task = Task(tasks.plan, (samples, stains, shown), files, patience=patience)
            planned: list[TilePlan | WsikitError] = []
            steps: list[Step] = [(task, planned.extend)]
            if self._imports_early and size > _LOOSE_IMAGE_BYTES:
                self._imports_early = False
                steps.append((Task(tasks.import_networks, infers=True), bool))
            yield steps
            return planned
        except WsikitError as error:
            if len(files) == 1:
                return [error] * len(samples)
        answers = []
        for sample in samples:  # Alone, so that only the guilty one fails.
            answers += yield from self.plan([sample], shown)
        return answers

    def score(
        self, plans: Sequence[TilePlan], *, explains: bool = True, sinks: Sequence[Sink] = ()
    ) -> Job[list[TileScores]]:
        """Return each plan's scores. With `sinks`, its answers go to its own as they come.

        With `explains`, a whole-image model also shows where it looked, since it has no heatmap.
        """
        gathered = [_Gathered(plan, sink) for plan, sink in zip_longest(plans, sinks)]
        scored_tiles = 0

        def take(parts: Sequence[Part], answer: tuple[list[BlockOutputs], dict[str, Any]]) -> None:
            nonlocal scored_tiles
            blocks, facts = answer
            for (index, tiles), block in zip(parts, blocks, strict=True):
                gathered[index].add(tiles, block, facts)
                scored_tiles += len(tiles)
                self.done += len(tiles)

        def step(parts: Sequence[Part]) -> Step:
            blocks = [
                [plans[index].block(tiles, member) for index, tiles in parts]
                for member in range(len(self._settings.model.members))
            ]
            files = list(dict.fromkeys(block.path for block in blocks[0]))
            return Task(tasks.predict, (blocks,), files, infers=True), partial(take, parts)

        scored = []
        try:
            if any(map(len, plans)):
                task_windows = yield from self.block_windows()
                yield map(step, batches(plans, task_windows))
            for slide in gathered:
                scored.append((yield from self._scores(slide, explains)))
        except WsikitError:
            self.done -= scored_tiles
            raise
        return scored

    def block_windows(self) -> Job[int]:
        """Find `task_windows`. A model that loads nowhere ends the run here."""
        if not self.task_windows:
            try:
                batch_size = yield from call(Task(tasks.batch_size, infers=True))
            except WsikitError as error:
                raise FatalError(error) from error
            is_gpu_sized = batch_size >= _MAX_BLOCK_WINDOWS
            wanted = _GPU_TASK_WINDOWS if is_gpu_sized else _TASK_BATCHES * batch_size
            self.task_windows = max(wanted, batch_size, _MIN_TASK_WINDOWS)
        return self.task_windows

    def _scores(self, gathered: _Gathered, explains: bool) -> Job[TileScores]:
        """Finish a plan whose tiles have all come back."""
        settings = self._settings
        model = settings.model
        plan = gathered.plan
        recorded = {"model_folder": model.folder and str(model.folder), **_joined(gathered.facts)}
        if plan.focal_plane is not None:
            recorded["focal_plane"] = plan.focal_plane
        provenance = Provenance(model=model.name, settings=settings.shared, recorded=recorded)
        scores = TileScores.from_outputs(
            plan, gathered.outputs, gathered.readable, model.card, settings.rule, provenance
        )
        is_whole_image = not (model.voters or model.preprocessing.window_px)
        if explains and is_whole_image and settings.kind.is_explained and scores.readable.any():
            block = plan.block(np.arange(1))
            task = Task(tasks.explain, (block,), [plan.sample.path], infers=True)
            scores.explanation = yield from call(task)
        return scores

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
            except WsikitError as error:
                if not tries_left or isinstance(error, StorageError):
                    raise
                # A file that kills its worker fails alone, and takes no part in the fit.
                suspects, members = members, []
                for sample in suspects:
                    with suppress(WsikitError):
                        yield from fit([sample])
                        members.append(sample)
        return self._stains.get(key)


def bundles(
    samples: Sequence[Sample], workers: int = 1, whole_files: bool = False
) -> list[list[int]]:
    """The samples' indices in groups for one job each.

    Small files, and regions of one slide, share tasks: a task costs as much as a few tiles. With
    `whole_files`, all the regions of a slide stay together, and its stain is fitted once.
    """
    most = min(_BUNDLE_FILES, max(len(samples) // (2 * (workers + 2)), 1))
    by_file: dict[Path, list[int]] = {}
    for index, sample in enumerate(samples):
        by_file.setdefault(sample.path, []).append(index)
    found: list[list[int]] = []
    size = 0.0
    for path, own in by_file.items():
        more = _size_of(path)
        step = len(own) if whole_files else most
        for start in range(0, len(own), step):
            part = own[start : start + step]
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


def batches(plans: Sequence[TilePlan], max_windows: int) -> Iterator[list[Part]]:
    """A task's worth of tiles at a time. Small images fill a task together.

    A GPU's task is several blocks, which are read in turn.
    """
    parts: list[Part] = []
    windows, block_windows = 0, max_windows
    if max_windows % _MAX_BLOCK_WINDOWS == 0:
        block_windows = _MAX_BLOCK_WINDOWS
    for at, plan in enumerate(plans):
        per_tile = plan.windows_per_tile
        for tiles in plan.block_indices(block_windows):
            is_second = bool(parts) and parts[-1][0] == at and max_windows == block_windows
            if is_second or (parts and windows + len(tiles) * per_tile > max_windows):
                yield parts
                parts, windows = [], 0
            parts.append((at, tiles))
            windows += len(tiles) * per_tile
    if parts:
        yield parts


def _joined(facts: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """What all of a slide's workers had in common, and elsewhere each value, as `cpu+cuda`."""
    joined: dict[str, Any] = {}
    for key, first in facts[0].items() if facts else ():
        values = [each[key] for each in facts]
        if isinstance(first, dict):
            joined[key] = _joined(values)
        elif len(set(values)) > 1:
            joined[key] = "+".join(sorted({it for each in values for it in str(each).split("+")}))
        else:
            joined[key] = first
    return joined
