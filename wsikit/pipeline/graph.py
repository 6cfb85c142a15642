"""The one graph: plan an input, infer its blocks, and stream them into its store.

Dask's threaded scheduler walks it here. `Workers` decide where the planning and the blocks run;
the writers stay in this process, so that nothing else touches the results folder.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from dask.local import get_async
from dask.system import cpu_count

from wsikit.errors import WsikitError
from wsikit.inference.compute import Compute
from wsikit.pipeline import tasks
from wsikit.pipeline.folder import Folder
from wsikit.pipeline.predicting import windows_per_block
from wsikit.pipeline.report import picture
from wsikit.pipeline.resume import Group, Input
from wsikit.pipeline.tasks import Planned, Request, Stains
from wsikit.pipeline.work import Work
from wsikit.pipeline.workers import StoppedError, Task, Workers
from wsikit.pipeline.writing import Writing
from wsikit.results.header import Header

_MAX_BLOCKS_AT_ONCE = 512
_MAX_FINISHERS = 8
_STAIN_FIT_TRIES = 4
# Planning a slide with no pyramid reads all of it.
_PLANNING_BYTES_PER_TIMEOUT = 2**30

Ending = Callable[[Input, Header | WsikitError], None]
Answers = list[tuple[np.ndarray, np.ndarray]]


@dataclass(frozen=True)
class Counted:
    """More tiles were planned or inferred."""

    planned: int = 0
    done: int = 0
    inputs: int = 0


@dataclass(frozen=True)
class Ended:
    input: Input
    outcome: Header | WsikitError


Part = tuple[Writing, np.ndarray]


class Graph:
    """Many threads call `run` at once, and each tells its news to `tell`."""

    def __init__(
        self, work: Work, workers: Workers, folder: Folder, tell: Callable[[Counted | Ended], None]
    ) -> None:
        self._work, self._workers, self._folder, self.tell = work, workers, folder, tell
        self._pool = ThreadPoolExecutor(_MAX_BLOCKS_AT_ONCE, "wsikit-block")
        # For a small image, drawing and storing the result takes longer than the network does.
        self._finishers = ThreadPoolExecutor(min(cpu_count(), _MAX_FINISHERS), "wsikit-finish")
        self._stains: dict[Group, Stains] = {}
        self._fitting: dict[Group, threading.Lock] = {}
        self._loading = threading.Lock()
        self._described: tuple[Compute, dict[str, Any]] | ModelError | None = None

    def close(self) -> None:
        self._pool.shutdown()
        self._finishers.shutdown()

    def run(self, inputs: Sequence[Input]) -> None:
        """Take one slide, or a bundle of small images that share tasks, to its end."""
        waiting = list(inputs)

        def end(each: Input, outcome: Header | WsikitError) -> None:
            waiting.remove(each)
            self.tell(Ended(each, outcome))

        try:
            self._run_together(inputs, end)
        except WsikitError as error:
            if len(inputs) == 1:
                end(inputs[0], error)
            for each in waiting:  # Alone, so that only the guilty one fails.
                self.run([each])

    def plan(self, inputs: Sequence[Input]) -> list[Planned | WsikitError]:
        requests = [
            Request(
                each.sample,
                each.entry.fingerprint or "",
                grouped=each.group is not None,
                group_stains=self._stains.get(each.group) if each.group else None,
            )
            for each in inputs
        ]
        files = [each.sample.path for each in inputs]
        patience = 1 + sum(map(size_of, set(files))) / _PLANNING_BYTES_PER_TIMEOUT
        answers = self._workers.call(Task(tasks.plan_inputs, (requests,), files, patience=patience))
        unfitted = [each for each, answer in zip(inputs, answers, strict=True) if answer is None]
        for each in unfitted:
            assert each.group is not None
            self._fit(each.group)
        later = iter(self.plan(unfitted) if unfitted else ())
        return [answer or next(later) for answer in answers]

    def describe_worker(self) -> tuple[Compute, dict[str, Any]]:
        """Load the model on one worker, once, so that its faults are told once."""
        with self._loading:
            if self._described is None:
                try:
                    self._described = self._workers.call(Task(tasks.describe_worker, patience=None))
                except WsikitError as error:
                    self._described = ModelError(error)
        if isinstance(self._described, ModelError):
            raise self._described
        return self._described

    def _run_together(self, inputs: Sequence[Input], end: Ending) -> None:
        ready = []
        for each, planned in zip(inputs, self.plan(inputs), strict=True):
            if isinstance(planned, WsikitError):
                end(each, planned)
            else:
                ready.append((each, planned))
        self.write(ready, end)

    def write(self, ready: Sequence[tuple[Input, Planned]], end: Ending) -> None:
        """Infer and store inputs that are planned."""
        tiles = sum(len(planned.plans[0].grid) for _, planned in ready)
        compute, recorded = self.describe_worker() if tiles else (None, {})
        with ExitStack() as stack:
            opened = []
            for each, planned in ready:
                opened.append(Writing(each, planned, self._work, self._folder.path, recorded))
                stack.callback(opened[-1].close)
            self.tell(Counted(planned=tiles, inputs=len(ready)))
            if compute is not None:
                self._infer(opened, compute, tiles)
            finishing = [self._finishers.submit(self._finish, slide) for slide in opened]
            wait(finishing)
        for slide, future in zip(opened, finishing, strict=True):
            error = future.exception()
            end(slide.input, error if isinstance(error, WsikitError) else future.result())

    def _finish(self, slide: Writing) -> Header:
        if self._workers.stop.is_set():
            raise StoppedError
        header = slide.finish(self._workers)
        if self._work.card:
            picture(self._folder, slide.input.entry.store(self._folder.path))
        return header

    def _infer(self, opened: Sequence[Writing], compute: Compute, tiles: int) -> None:
        writing, started, done = threading.Lock(), set(), 0

        def store(parts: Sequence[Part], answers: Answers) -> None:
            nonlocal done
            with writing:
                for (slide, indices), (values, readable) in zip(parts, answers, strict=True):
                    slide.add(indices, values, readable)
                    done += len(indices)
            self.tell(Counted(done=sum(len(indices) for _, indices in parts)))

        def submit(*call: Any) -> Future:
            started.add(future := self._pool.submit(*call))
            future.add_done_callback(started.discard)
            return future

        graph: dict[tuple[str, int], tuple] = {}
        for number, parts in enumerate(_batches(opened, windows_per_block(compute))):
            graph["predict", number] = (partial(self._predict, parts),)
            graph["store", number] = (partial(store, parts), ("predict", number))
        stores = [key for key in graph if key[0] == "store"]
        try:
            get_async(submit, self._workers.blocks_at_once(compute), graph, stores, chunksize=1)
        except BaseException:
            wait(started.copy())
            self.tell(Counted(planned=done - tiles, inputs=-len(opened)))
            raise

    def _predict(self, parts: Sequence[Part]) -> Answers:
        blocks = [
            [slide.plans[member].block(indices) for slide, indices in parts]
            for member in range(len(self._work.models))
        ]
        files = [slide.input.sample.path for slide, _ in parts]
        return self._workers.call(Task(tasks.predict, (blocks,), files, infers=True))

    def _fit(self, group: Group) -> None:
        def fit(samples: Sequence) -> Stains:
            files = [sample.path for sample in samples]
            return self._workers.call(Task(tasks.fit_stains, (samples,), files))

        with self._fitting.setdefault(group, threading.Lock()):
            if group in self._stains:
                return
            samples = group.samples
            for tries_left in reversed(range(_STAIN_FIT_TRIES)):
                try:
                    self._stains[group] = fit(samples)
                    return
                except WsikitError:
                    if not tries_left:
                        raise
                    # A file that kills its worker fails alone, and takes no part in the fit.
                    harmless = []
                    for sample in samples:
                        with suppress(WsikitError):
                            fit([sample])
                            harmless.append(sample)
                    samples = tuple(harmless)


class ModelError(Exception):
    """Carries an error that every input would meet past the handlers of a single input's."""


def size_of(path: Path) -> float:
    """In bytes. A slide of many files counts as a large one."""
    try:
        many = path.is_dir() or path.suffix.lower() in (".mrxs", ".vms", ".vmu", ".dcm")
        return _PLANNING_BYTES_PER_TIMEOUT if many else path.stat().st_size
    except OSError:
        return 0


def _batches(opened: Sequence[Writing], max_windows: int) -> Iterator[list[Part]]:
    """A task's worth of tiles at a time. Small images fill a task together."""
    parts: list[Part] = []
    windows = 0
    for slide in opened:
        plan = slide.plans[0]
        per_tile = plan.windows_per_tile
        for indices in plan.block_indices(max_windows):
            if parts and (parts[-1][0] is slide or windows + len(indices) * per_tile > max_windows):
                yield parts
                parts, windows = [], 0
            parts.append((slide, indices))
            windows += len(indices) * per_tile
    if parts:
        yield parts
