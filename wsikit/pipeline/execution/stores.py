"""Take inputs to their stores. The writers stay in this process, and nothing else touches them."""

import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from wsikit.cohorts.samples import Sample
from wsikit.errors import WsikitError
from wsikit.interface.progress import Progress
from wsikit.pipeline.execution.jobs import Jobs, bundles
from wsikit.pipeline.execution.scheduler import Scheduler
from wsikit.pipeline.execution.steps import Job, call
from wsikit.pipeline.execution.tally import Tally
from wsikit.pipeline.folder import earlier
from wsikit.pipeline.folder.resume import Input
from wsikit.pipeline.folder.state import Folder
from wsikit.pipeline.report import picture, summarise
from wsikit.pipeline.scores import TileScores
from wsikit.pipeline.settings import READING_VERSION, RunSettings
from wsikit.planning.blocks import changed
from wsikit.planning.plan import TilePlan
from wsikit.results.header import Header, Provenance
from wsikit.results.writer import ResultWriter
from wsikit.slides.fingerprint import fingerprint, stamp

_SUMMARY_EVERY_S = 60

Outcome = Header | WsikitError


class Stores:
    def __init__(
        self, settings: RunSettings, samples: Sequence[Sample], folder: Folder, progress: Progress
    ) -> None:
        self.jobs, self.tally = Jobs(settings, samples, will_score=True), Tally(progress)
        self._settings, self._folder, self._progress = settings, folder, progress

    def run(self, inputs: Sequence[Input], scheduler: Scheduler) -> None:
        """The folder's ledger and summary follow."""
        self.tally.inputs, summarised_at = len(inputs), time.monotonic()

        def report() -> None:
            nonlocal summarised_at
            self.tally.report(self.jobs.done, is_loaded=self.jobs.task_windows > 0)
            if time.monotonic() - summarised_at > _SUMMARY_EVERY_S + self.tally.ended / 20:
                summarise(self._folder, report=False)
                summarised_at = time.monotonic()

        scheduler.executor.poll()
        grouped = bundles([each.sample for each in inputs], scheduler.executor.workers)
        fits = self.jobs.fit_ahead([[inputs[at].sample for at in it] for it in grouped])
        for done, _ in enumerate(scheduler.run(fits), 1):
            self._progress.advance("Stains", done, len(fits))
        list(scheduler.run((self._job([inputs[at] for at in it]) for it in grouped), report))
        self.tally.close()

    def write(self, ready: Sequence[tuple[Input, TilePlan, object]]) -> Job[list[Outcome]]:
        """Score and store planned inputs, each with its file's stamp from before it was read."""
        plans, kind = [plan for _, plan, _ in ready], self._settings.kind
        self.tally.plan(len(plans), tiles := sum(map(len, plans)))
        with ExitStack() as stack:
            try:
                stores = [each.entry.store(self._folder.path) for each, _, _ in ready]
                writers = [
                    stack.enter_context(ResultWriter(store, kind, len(plan)))
                    for store, plan in zip(stores, plans, strict=True)
                ]
                sinks = [writer.add for writer in writers if kind.is_streamed]
                scored = yield from self.jobs.score(plans, sinks=sinks)
            except WsikitError:
                self.tally.plan(-len(plans), -tiles)
                raise
            # For a small image, drawing and storing the result takes longer than the network does.
            outcomes: dict[int, Outcome] = {}
            yield (
                (
                    partial(self._publish, each, scored[at], before, writers[at]),
                    partial(outcomes.__setitem__, at),
                )
                for at, (each, _, before) in enumerate(ready)
            )
        return [outcomes[at] for at in range(len(ready))]

    def _publish(
        self, each: Input, scores: TileScores, before: object, writer: ResultWriter
    ) -> Outcome:
        plan, path = scores.plan, scores.plan.sample.path
        unused = {"masked", "stain_group"} if plan.is_whole_slide else set()
        unused |= {"assumed_mpp"} if each.sample.mpp or not plan.given_mpp else set()
        settings = each.settings(self._settings, unused)
        recorded = scores.provenance.recorded | {"overwrite": each.entry.overwrite}
        recorded[earlier.READING_KEY] = READING_VERSION
        if self._settings.model.feature_digest:
            recorded["feature_digest"] = self._settings.model.feature_digest
        provenance = Provenance(model=scores.provenance.model, settings=settings, recorded=recorded)
        source = plan.source.model_copy(update={"patient": each.entry.patient})
        try:
            if (stamp(path), fingerprint(path)) != (before, source.fingerprint):
                raise changed(path)
            scores = replace(scores, plan=replace(plan, source=source), provenance=provenance)
            header = writer.finish(scores)
            if header.rule:
                picture(self._folder, each.entry.store(self._folder.path), scores)
        except WsikitError as error:
            return error
        return header

    def _job(self, inputs: Sequence[Input]) -> Job[None]:
        """Take one slide, or a bundle of small images that share tasks, to its end."""
        left = list(inputs)
        try:
            stamps = yield from call(lambda: [stamp(each.sample.path) for each in inputs])
            plans = yield from self.jobs.plan([each.sample for each in inputs])
            ready = []
            for each, plan, before in zip(inputs, plans, stamps, strict=True):
                if isinstance(plan, WsikitError):
                    left.remove(each)
                    self._end(each, plan)
                elif each.finished and (yield from call(partial(self._still_holds, each, plan))):
                    left.remove(each)
                    self.tally.plan(1, 0)
                    self._end(each, each.finished)
                else:
                    ready.append((each, plan, before))
            outcomes = yield from self.write(ready)
        except WsikitError as error:
            if len(inputs) > 1:
                for each in left:  # Alone, so that only the guilty one fails.
                    yield from self._job([each])
                return
            outcomes = [error]
        for each, outcome in zip(left, outcomes, strict=True):
            self._end(each, outcome)

    def _still_holds(self, each: Input, plan: TilePlan) -> bool:
        """Return whether an earlier release's result agrees with the plan, and remember if so."""
        assert each.finished is not None
        store = each.entry.store(self._folder.path)
        difference = earlier.difference(store, plan)
        if difference:
            self.tally.note(f"{each.sample.title} is run again, for a change in its {difference}.")
            return False
        earlier.confirm(each.finished, store, self._folder)
        return True

    def _end(self, each: Input, outcome: Outcome) -> None:
        entry = each.entry.model_copy(update={"overwrite": None})
        if isinstance(outcome, WsikitError):
            entry = entry.with_error(outcome)
        else:  # The file may have been replaced before its turn.
            entry = entry.with_error(None)
            entry = entry.model_copy(update={"fingerprint": outcome.source.fingerprint})
        self._folder.record([entry])
        self.tally.end(each.sample.title, entry.error or outcome)
