"""The teacher's answers, which are the slow part of distilling and so are cached."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from wsikit.files.atomic import replacing
from wsikit.files.cache import cache_dir, prune
from wsikit.inference.compute import Compute
from wsikit.interface.progress import Progress
from wsikit.models.model import Model
from wsikit.pipeline.predict import score_plans
from wsikit.planning.plan import TilePlan

# The teacher is loaded again for each chunk, and a kill loses one.
CHUNK_WINDOWS = 4096
_KEPT_BYTES = 2**30


@dataclass(frozen=True)
class _Within:
    """Shows one chunk's progress as part of the whole."""

    whole: Progress
    before: int
    total: int

    def advance(self, task: str, done: int, total: int) -> None:
        self.whole.advance("Teacher", self.before + done, self.total)

    def note(self, message: str) -> None:
        self.whole.note(message)


def teacher_answers(
    teacher: Model, plans: Sequence[TilePlan], compute: Compute, progress: Progress
) -> tuple[np.ndarray, np.ndarray]:
    """Each window's probabilities (N, classes), and its tissue check's score (N,), or else 0."""
    parts, done, total = [], 0, sum(map(len, plans))
    for chunk in _chunks(plans):
        path = cache_dir("teachers") / f"{_key(teacher, chunk, compute)}.npy"
        if not path.exists():
            rows = []
            for each in score_plans(chunk, teacher, compute, _Within(progress, done, total)):
                check = (
                    np.zeros(len(each.plan)) if each.unfamiliarity is None else each.unfamiliarity
                )
                rows.append(np.column_stack([each.values, check]).astype(np.float32))
            with replacing(path) as draft, draft.open("wb") as file:
                np.save(file, np.concatenate(rows))
        parts.append(np.load(path))
        done += len(parts[-1])
    prune(cache_dir("teachers"), "[!.]*.npy", _KEPT_BYTES)
    answers = np.concatenate(parts)
    return answers[:, :-1], answers[:, -1]


def _chunks(plans: Sequence[TilePlan]) -> Iterator[list[TilePlan]]:
    chunk: list[TilePlan] = []
    room = CHUNK_WINDOWS
    for plan in plans:
        while len(plan) > room:
            yield [*chunk, plan.select(slice(room))] if room else chunk
            plan, chunk, room = plan.select(slice(room, None)), [], CHUNK_WINDOWS
        chunk.append(plan)
        room -= len(plan)
    yield chunk


def _key(teacher: Model, plans: Sequence[TilePlan], compute: Compute) -> str:
    key = hashlib.sha256(f"{teacher.digest} {compute.precision}".encode())
    for plan in plans:
        stains = [feed.stain.model_dump_json() for feed in plan.feeds]
        key.update(f"{plan.source.fingerprint} {plan.window_level0} {stains}".encode())
        key.update(plan.boxes_level0.tobytes())
    return key.hexdigest()
