"""How the library tells its caller what it is doing. It never prints."""

from typing import Protocol


class Progress(Protocol):
    """Receives progress and notes. A method may raise to cancel the work.

    One that also has a method `log_event(name, facts)` is told a run's events, for a monitor.
    """

    def advance(self, task: str, done: int, total: int) -> None:
        """`done` of `total` units of the named task are finished."""

    def note(self, message: str) -> None:
        """A line that the user should read."""


class _Silent:
    def advance(self, task: str, done: int, total: int) -> None:
        pass

    def note(self, message: str) -> None:
        pass


SILENT: Progress = _Silent()


def tell_event(progress: Progress, name: str, **facts: object) -> None:
    """Give an event to a `Progress` that takes them. The facts are values that JSON can hold."""
    listener = getattr(progress, "log_event", None)
    if callable(listener):
        listener(name, facts)
