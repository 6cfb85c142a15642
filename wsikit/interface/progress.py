"""How the library tells its caller what it is doing. It never prints."""

from typing import Protocol


class Progress(Protocol):
    """Receives progress and notes. A method may raise to cancel the work."""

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
