"""Count a run's tiles and inputs, and tell the caller how it goes."""

from wsikit.planning.quality import UNFITTED
from wsikit.progress import Progress
from wsikit.results.header import Header


class Tally:
    """Jobs only count. `report` alone calls `progress`, so that no job catches its error."""

    def __init__(self, progress: Progress) -> None:
        self.inputs = self.ended = 0
        self._progress = progress
        self._planned_inputs = self._planned = self._failed = 0
        self._notes: list[str] = []
        self._unfitted: list[tuple[str, str]] = []
        self._told_tiles, self._told_inputs = (0, 0), 0

    def plan(self, inputs: int, tiles: int) -> None:
        self._planned_inputs += inputs
        self._planned += tiles

    def end(self, title: str, outcome: object) -> None:
        """`outcome` is the input's header, or why it failed."""
        self.ended += 1
        if not isinstance(outcome, Header):
            self._failed += 1
            self._notes.append(f"Failed: {outcome}")
        elif unreadable := outcome.unreadable_tiles:
            self._notes.append(f"Partial: {title} has {unreadable:,} unreadable tiles.")
        elif UNFITTED in outcome.flags and outcome.stain:
            self._unfitted.append((title, str(outcome.stain.unfitted_because)))

    def report(self, done: int) -> None:
        while self._notes:
            self._progress.note(self._notes.pop(0))
        # Inputs that are not yet planned are taken to be like those that are.
        unplanned = self.inputs - self._failed - self._planned_inputs
        ahead = max(round(unplanned * self._planned / max(self._planned_inputs, 1)), 0)
        if self._planned and (tiles := (done, self._planned + ahead)) != self._told_tiles:
            self._told_tiles = tiles
            self._progress.advance("Tiles", *tiles)
        if self.inputs > 1 and self.ended != self._told_inputs:
            self._told_inputs = self.ended
            self._progress.advance("Slides", self.ended, self.inputs)

    def close(self) -> None:
        done, total = self._told_tiles
        if done != total:
            self._progress.advance("Tiles", done, done)
        if self._unfitted:
            (title, cause), *more = self._unfitted
            others = f" and {len(more):,} more" if more else ""
            self._progress.note(
                f"The stain of {title}{others} was not fitted or normalised: {cause}."
            )
