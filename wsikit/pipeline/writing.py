"""The writer of one input: its blocks go in as they come, and its result appears at the end."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from wsikit.pipeline import tasks
from wsikit.pipeline.resume import Input
from wsikit.pipeline.tasks import Planned
from wsikit.pipeline.work import Work
from wsikit.pipeline.workers import Task, Workers
from wsikit.results.header import Header, Provenance
from wsikit.results.writer import ResultWriter


class Writing:
    """Close it, whether or not `finish` was reached."""

    def __init__(
        self, each: Input, planned: Planned, work: Work, out: Path, recorded: dict[str, Any]
    ) -> None:
        self.input, self.plans, self._planned, self._work = each, planned.plans, planned, work
        self.grid = planned.plans[0].grid
        self._held: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []
        self._unreadable = False
        unused = {"masked", "stain_group"} if self.plans[0].is_whole_slide else set()
        unused |= set() if planned.assumed_mpp else {"assumed_mpp"}
        settings = {key: value for key, value in each.settings(work).items() if key not in unused}
        self._writer = ResultWriter(
            each.entry.store(out),
            planned.source.model_copy(update={"patient": each.entry.patient}),
            self.grid,
            Provenance(model=work.name, settings=settings, recorded=recorded),
            kind=work.kind,
            card=work.card,
            rule=work.rule,
        )

    def close(self) -> None:
        self._writer.close()

    def add(self, indices: np.ndarray, values: np.ndarray, readable: np.ndarray) -> None:
        self._unreadable |= not readable.all()
        if self._work.kind == "attention":  # A tile's share is known only once all are.
            self._held.append((indices, values, readable))
        else:
            self._writer.add(indices, values, readable)

    def finish(self, workers: Workers) -> Header:
        planned, plan = self._planned, self.plans[0]
        slide_probabilities = self._pool(workers) if self._held else None
        explanation = None
        if self._work.explains and len(self.grid) and not self._unreadable:
            block = plan.block(np.arange(1))
            explanation = workers.call(Task(tasks.explain, (block,), [block.path], infers=True))
        target = plan.stain_target and asdict(plan.stain_target)
        return self._writer.finish(
            tissue=planned.tissue,
            thumbnail=planned.thumbnail,
            stain=asdict(plan.stain) | {"target": target},
            quality=planned.quality,
            flags=planned.flags + ["unreadable tiles"] * self._unreadable,
            slide_probabilities=slide_probabilities,
            explanation=explanation,
        )

    def _pool(self, workers: Workers) -> np.ndarray | None:
        indices, values, readable = map(np.concatenate, zip(*self._held, strict=True))
        attention, probabilities = np.zeros(len(indices), np.float32), None
        if readable.any():
            task = Task(tasks.pool, (values[readable],), [self.input.sample.path], infers=True)
            attention[readable], probabilities = workers.call(task)
        self._writer.add(indices, attention, readable)
        return probabilities
