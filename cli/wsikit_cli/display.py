"""Progress on standard error: bars in a terminal, and dated lines or JSON in a log."""

import json
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime, timedelta

from rich import progress as bars
from rich.console import Console

from wsikit.interface.messages import with_flags
from wsikit.interface.progress import Progress

# A log gets a line this often at first, and more rarely as the run goes on.
_LOG_FIRST_S = 5
_LOG_EVERY_S = 30


@dataclass(frozen=True)
class _Bar:
    """One task's bar, with when it began and how much was done by then."""

    task_id: bars.TaskID
    started_at: float
    done_at_start: int

    def pace(self, done: int, total: int, detail: str, now: float) -> str:
        """Return how far the task is, and how fast it goes. A task's `detail` says both."""
        seconds = now - self.started_at
        if detail:
            parts = [detail]
        elif total > 1:
            parts = [f"{done:,} of {total:,}"]
        else:
            parts = [f"{seconds:.0f} s"]
        if done > self.done_at_start and seconds > 0:
            rate = (done - self.done_at_start) / seconds
            if not detail:
                parts.append(f"{rate:,.1f}/s")
            parts.append(f"{timedelta(seconds=round((total - done) / rate))} left")
        return ", ".join(parts)


class _Display:
    def __init__(self, console: Console, live: bars.Progress) -> None:
        self._console = console
        self._live = live
        self._bars: dict[str, _Bar] = {}
        self._started_at = time.monotonic()
        self._logged_at = self._started_at

    def advance(self, task: str, done: int, total: int) -> None:
        now = time.monotonic()
        is_new = task not in self._bars
        if is_new:
            self._bars[task] = _Bar(self._live.add_task(task, pace=""), now, done)
        bar = self._bars[task]
        detail = getattr(task, "detail", "")
        pace = bar.pace(done, total, detail, now)
        self._live.update(bar.task_id, completed=done, total=total, pace=pace)

        wait_s = min(max((now - self._started_at) / 10, _LOG_FIRST_S), _LOG_EVERY_S)
        is_due = now - self._logged_at > wait_s or (is_new and detail)
        if is_due and not self._console.is_terminal and (detail or done < total):
            self._logged_at = now
            self.note(f"{task}: {pace}")
        if done >= total:
            self._live.remove_task(bar.task_id)
            del self._bars[task]

    def note(self, message: str) -> None:
        stamp = "" if self._console.is_terminal else f"{datetime.now():%Y-%m-%d %H:%M:%S} "
        self._console.print(stamp + with_flags(message), markup=False, emoji=False, soft_wrap=True)


class JsonLog:
    """Writes a line of JSON for each event and note, and now and then one for each task."""

    def __init__(self) -> None:
        self._logged_at: dict[str, float] = {}

    def advance(self, task: str, done: int, total: int) -> None:
        now = time.monotonic()
        if now - self._logged_at.setdefault(task, now) > _LOG_FIRST_S:
            self._logged_at[task] = now
            self.log_event("progress", {"task": task, "done": done, "total": total})

    def note(self, message: str) -> None:
        self.log_event("note", {"message": with_flags(message)})

    def log_event(self, name: str, facts: Mapping[str, object]) -> None:
        moment = datetime.now().astimezone().isoformat(timespec="seconds")
        line = json.dumps({"time": moment, "event": name, **facts}, ensure_ascii=False)
        sys.stderr.write(line + "\n")
        sys.stderr.flush()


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
