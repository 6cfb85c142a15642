"""Take inputs to their stores. The writers stay in this process, and nothing else touches them."""

import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np

from wsikit.cohorts.samples import Sample
from wsikit.errors import WsikitError
from wsikit.models.loading import Model
from wsikit.pipeline.execution import tasks
from wsikit.pipeline.execution.jobs import Jobs, bundles
from wsikit.pipeline.execution.runtime import Task
from wsikit.pipeline.execution.scheduler import Scheduler
from wsikit.pipeline.execution.steps import Job, call
from wsikit.pipeline.execution.tally import Tally
from wsikit.pipeline.execution.tasks import Planned
from wsikit.pipeline.folder.resume import Input
from wsikit.pipeline.folder.state import Folder
from wsikit.pipeline.report import picture, summarise
from wsikit.pipeline.settings import Work
from wsikit.progress import Progress
from wsikit.results.header import Header, Provenance
from wsikit.results.store import Explanation
from wsikit.results.writer import ResultWriter
from wsikit.slides.fingerprint import fingerprint, stamp

_SUMMARY_EVERY_S = 60

Outcome = Header | WsikitError


class Stores:
    def __init__(
        self, work: Work, samples: Sequence[Sample], folder: Folder, progress: Progress
    ) -> None:
        self.jobs, self.tally = Jobs(work, samples), Tally(progress)
        self._work, self._folder = work, folder

    def run(self, inputs: Sequence[Input], scheduler: Scheduler) -> None:
        """The folder's ledger and summary follow."""
        self.tally.inputs, summarised_at = len(inputs), time.monotonic()

        def report() -> None:
            nonlocal summarised_at
            self.tally.report()
            if time.monotonic() - summarised_at > _SUMMARY_EVERY_S + self.tally.ended / 20:
                summarise(self._folder, report=False)
                summarised_at = time.monotonic()

        scheduler.executor.poll()
        grouped = bundles([each.sample for each in inputs], scheduler.executor.workers)
        list(scheduler.run((self._job([inputs[at] for at in it]) for it in grouped), report))
        self.tally.close()

    def write(self, ready: Sequence[tuple[Input, Planned, object]]) -> Job[list[Outcome]]:
        """Infer and store planned inputs, each with its file's stamp from before it was read."""
        tiles, done = sum(len(planned.plans[0].grid) for _, planned, _ in ready), 0

        def add(at: int, indices: np.ndarray, *answer: Any) -> None:
            nonlocal done
            writers[at].add(indices, *answer)
            done += len(indices)
            self.tally.done += len(indices)

        self.tally.plan(len(ready), tiles)
        with ExitStack() as stack:
            try:
                writers = []
                for each, planned, before in ready:
                    writers.append(_Writer(each, planned, before, self._work, self._folder))
                    stack.callback(writers[-1].close)
                yield from self.jobs.score([planned.plans for _, planned, _ in ready], add)
                for writer in writers:
                    yield from writer.infer_whole()
            except WsikitError:
                self.tally.plan(-len(ready), done - tiles)
                raise
            # For a small image, drawing and storing the result takes longer than the network does.
            outcomes: dict[int, Outcome] = {}
            yield [(it.finish, partial(outcomes.__setitem__, at)) for at, it in enumerate(writers)]
        return [outcomes[at] for at in range(len(ready))]

    def _job(self, inputs: Sequence[Input]) -> Job[None]:
        """Take one slide, or a bundle of small images that share tasks, to its end."""
        left = list(inputs)
        try:
            stamps = yield from call(lambda: [stamp(each.sample.path) for each in inputs])
            plans = yield from self.jobs.plan([each.sample for each in inputs])
            ready = []
            for each, planned, before in zip(inputs, plans, stamps, strict=True):
                if isinstance(planned, WsikitError):
                    left.remove(each)
                    self._end(each, planned)
                else:
                    ready.append((each, planned, before))
            outcomes = yield from self.write(ready)
        except WsikitError as error:
            if len(inputs) > 1:
                for each in left:  # Alone, so that only the guilty one fails.
                    yield from self._job([each])
                return
            outcomes = [error]
        for each, outcome in zip(left, outcomes, strict=True):
            self._end(each, outcome)

    def _end(self, each: Input, outcome: Outcome) -> None:
        entry = each.entry.model_copy(update={"overwrite": None})
        if isinstance(outcome, WsikitError):
            entry = entry.with_error(outcome)
        else:  # The file may have been replaced before its turn.
            entry = entry.with_error(None)
            entry = entry.model_copy(update={"fingerprint": outcome.source.fingerprint})
        self._folder.record([entry])
        self.tally.end(each.sample.title, entry.error or outcome)


class _Writer:
    """One input's: its blocks go in as they come, and its result appears at the end."""

    def __init__(
        self, each: Input, planned: Planned, before: object, work: Work, folder: Folder
    ) -> None:
        self._planned, self._stamp, self._work, self._folder = planned, before, work, folder
        self._plan, self._store = planned.plans[0], each.entry.store(folder.path)
        self._held: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []
        self._unreadable = False
        self._facts: list[dict[str, Any]] = []
        self._slide_probabilities: np.ndarray | None = None
        self._explanation: Explanation | None = None
        unused = {"masked", "stain_group"} if self._plan.is_whole_slide else set()
        unused |= set() if planned.assumed_mpp else {"assumed_mpp"}
        settings = {key: value for key, value in each.settings(work).items() if key not in unused}
        [model, *others] = work.models
        recorded = {
            "model_folder": str(model.folder) if isinstance(model, Model) and not others else None,
            "overwrite": each.entry.overwrite,
        }
        self._writer = ResultWriter(
            self._store,
            planned.source.model_copy(update={"patient": each.entry.patient}),
            self._plan.grid,
            Provenance(model=work.name, settings=settings, recorded=recorded),
            kind=work.kind,
            card=work.card,
            rule=work.rule,
        )

    def close(self) -> None:
        self._writer.close()

    def add(
        self, indices: np.ndarray, values: np.ndarray, readable: np.ndarray, facts: dict[str, Any]
    ) -> None:
        self._unreadable |= not readable.all()
        if facts not in self._facts:
            self._facts.append(facts)
        if self._work.kind == "attention":  # A tile's share is known only once all are.
            self._held.append((indices, values, readable))
        else:
            self._writer.add(indices, values, readable)

    def infer_whole(self) -> Job[None]:
        """What needs every tile: a slide-level head's attention, or a whole image's explanation."""
        files = [self._plan.sample.path]
        if self._held:
            indices, values, readable = map(np.concatenate, zip(*self._held, strict=True))
            attention = np.zeros(len(indices), np.float32)
            if readable.any():
                task = Task(tasks.pool, (values[readable],), files, infers=True)
                attention[readable], self._slide_probabilities = yield from call(task)
            self._writer.add(indices, attention, readable)
        if self._work.explains and len(self._plan.grid) and not self._unreadable:
            block = self._plan.block(np.arange(1))
            self._explanation = yield from call(Task(tasks.explain, (block,), files, infers=True))

    def finish(self) -> Outcome:
        planned, plan, path = self._planned, self._plan, self._plan.sample.path
        target = plan.stain_target and asdict(plan.stain_target)
        try:
            if (stamp(path), fingerprint(path)) != (self._stamp, planned.source.fingerprint):
                raise WsikitError(
                    f"{path} was changed or replaced while it was read, so nothing was stored. "
                    "Run the command again."
                )
            header = self._writer.finish(
                tissue=planned.tissue,
                thumbnail=planned.thumbnail,
                stain=asdict(plan.stain) | {"target": target},
                quality=planned.quality,
                flags=planned.flags + ["unreadable tiles"] * self._unreadable,
                slide_probabilities=self._slide_probabilities,
                explanation=self._explanation,
                recorded=_joined(self._facts),
            )
            if self._work.card:
                picture(self._folder, self._store)
        except WsikitError as error:
            return error
        return header


def _joined(facts: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """What all of a slide's workers had in common, and elsewhere each value, as `cpu+cuda`."""
    joined = {}
    for key, first in facts[0].items() if facts else ():
        values = [each[key] for each in facts]
        if isinstance(first, dict):
            joined[key] = _joined(values)
        elif len(set(values)) > 1:
            joined[key] = "+".join(sorted({it for each in values for it in str(each).split("+")}))
        else:
            joined[key] = first
    return joined
