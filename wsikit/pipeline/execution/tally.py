"""Count a run's tiles and inputs, and tell the caller how it goes."""

import time

from wsikit.interface.progress import Progress
from wsikit.results.flags import Flag
from wsikit.results.header import Header

_REPEAT_S = 1


class Tally:
    """Jobs only count. `report` alone calls `progress`, so that no job catches its error."""

    def __init__(self, progress: Progress) -> None:
        self.inputs = self.ended = 0
        self._progress = progress
        self._planned_inputs = self._planned = self._failed = 0
        self._notes: list[str] = []
        self._unfitted: list[tuple[str, str]] = []
        self._told_tiles, self._told_inputs = (0, 0), 0
        self._phase, self._told_at = "", 0.0

    def plan(self, inputs: int, tiles: int) -> None:
        self._planned_inputs += inputs
        self._planned += tiles

    def note(self, message: str) -> None:
        """Keep a note for the next report."""
        self._notes.append(message)

    def end(self, title: str, outcome: object) -> None:
        """`outcome` is the input's header, or why it failed."""
        self.ended += 1
        if not isinstance(outcome, Header):
            self._failed += 1
            self._notes.append(f"Failed: {outcome}")
        elif unreadable := outcome.unreadable_tiles:
            self._notes.append(f"Partial: {title} has {unreadable:,} unreadable tiles.")
        elif Flag.STAIN_NOT_FITTED in outcome.flags and outcome.stain:
            self._unfitted.append((title, str(outcome.stain.unfitted_because)))

    def report(self, done: int, is_loaded: bool) -> None:
        """What has not changed is said again every second, so that no phase is silent."""
        while self._notes:
            self._progress.note(self._notes.pop(0))
        if is_due := time.monotonic() - self._told_at > _REPEAT_S:
            self._told_at = time.monotonic()
        phase = "" if is_loaded else "Loading the model" if self._planned else "Finding tissue"
        if is_due or phase != self._phase:
            self._enter(phase)
        # Inputs that are not yet planned are taken to be like those that are.
        unplanned = self.inputs - self._failed - self._planned_inputs
        ahead = max(round(unplanned * self._planned / max(self._planned_inputs, 1)), 0)
        tiles = done, self._planned + ahead
        is_news = tiles != self._told_tiles or (is_due and done < tiles[1])
        if is_loaded and self._planned and is_news:
            self._told_tiles = tiles
            self._progress.advance("Tiles", *tiles)
        if self.inputs > 1 and self.ended != self._told_inputs:
            self._told_inputs = self.ended
            self._progress.advance("Slides", self.ended, self.inputs)

    def _enter(self, phase: str) -> None:
        if self._phase not in ("", phase):
            self._progress.advance(self._phase, 1, 1)
        self._phase = phase
        if phase:
            self._progress.advance(phase, 0, 1)

    def close(self) -> None:
        self._enter("")
        done, total = self._told_tiles
        if done != total:
            self._progress.advance("Tiles", done, done)
        if self._unfitted:
            (title, cause), *more = self._unfitted
            others = f" and {len(more):,} more" if more else ""
            self._progress.note(
                f"The stain of {title}{others} was not fitted or normalised: {cause}."
            )
