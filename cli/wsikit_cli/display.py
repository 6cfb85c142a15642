"""Progress on standard error: bars in a terminal, and plain dated lines in a log."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, timedelta

from rich import progress as bars
from rich.console import Console

from wsikit.interface.messages import with_flags
from wsikit.interface.progress import Progress

# A log gets a line this often at first, and more rarely as the run goes on.
_LOG_FIRST_S, _LOG_EVERY_S = 5, 30


class _Display:
    def __init__(self, console: Console, live: bars.Progress) -> None:
        self._console = console
        self._live = live
        self._tasks: dict[str, tuple[bars.TaskID, float, int]] = {}
        self._started_at = self._logged_at = time.monotonic()

    def advance(self, task: str, done: int, total: int) -> None:
        now = time.monotonic()
        if is_new := task not in self._tasks:
            self._tasks[task] = self._live.add_task(task, pace=""), now, done
        bar, started_at, done_at_start = self._tasks[task]
        detail = getattr(task, "detail", "")
        pace = detail or (f"{done:,} of {total:,}" if total > 1 else f"{now - started_at:.0f} s")
        if done > done_at_start and now > started_at:
            rate = (done - done_at_start) / (now - started_at)
            pace += "" if detail else f", {rate:,.1f}/s"
            pace += f", {timedelta(seconds=round((total - done) / rate))} left"
        self._live.update(bar, completed=done, total=total, pace=pace)
        wait_s = min(max((now - self._started_at) / 10, _LOG_FIRST_S), _LOG_EVERY_S)
        is_due = now - self._logged_at > wait_s or (is_new and detail)
        if is_due and not self._console.is_terminal and (detail or done < total):
            self._logged_at = now
            self.note(f"{task}: {pace}")
        if done >= total:
            self._live.remove_task(self._tasks.pop(task)[0])

    def note(self, message: str) -> None:
        stamp = "" if self._console.is_terminal else f"{datetime.now():%Y-%m-%d %H:%M:%S} "
        self._console.print(stamp + with_flags(message), markup=False, emoji=False, soft_wrap=True)


@contextmanager
def progress_display() -> Iterator[Progress]:
    console = Console(stderr=True, highlight=False)
    live = bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.TextColumn("{task.fields[pace]}", markup=False),
        console=console,
        transient=True,
        disable=not console.is_terminal,
    )
    with live:
        yield _Display(console, live)
