"""A job is a generator that takes some inputs from start to end.

It yields a stage, which is steps that may run side by side, and goes on once all are done. If one
fails, its error is raised in the job. Jobs and their callbacks run on the caller's thread, so they
need no lock.
"""

from collections.abc import Callable, Generator, Iterable
from typing import Any, TypeAlias

from wsikit.pipeline.execution.runtime import T, Task

Action: TypeAlias = Task[T] | Callable[[], T]
"""A task goes to the executor. A plain callable runs on a thread of this process."""
Step = tuple[Action, Callable[[Any], object]]
"""An action, and what takes its answer."""
Job = Generator[Iterable[Step], None, T]


def call(action: Action[T]) -> Job[T]:
    """A stage of one step, for `answer = yield from call(action)`."""
    answers: list[T] = []
    yield [(action, answers.append)]
    return answers[0]
