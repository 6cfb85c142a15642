"""Count a run's tiles and inputs, and tell the caller how it goes."""

import time

from wsikit.interface.messages import template_of, with_flags
from wsikit.interface.progress import Progress, tell_event
from wsikit.results.flags import Flag
from wsikit.results.header import Header

_REPEAT_S = 1


class Tally:
    """The counts of one run.

    Jobs only count. They never call `progress`, so that no job catches its error.
    """

    def __init__(self, progress: Progress) -> None:
        self.inputs = 0
        self.ended = 0
        self._progress = progress
        self._planned_inputs = 0
        self._planned_tiles = 0
        self._failed = 0
        self._notes: list[str] = []
        self._events: list[dict[str, object]] = []
        self._unfitted: list[tuple[str, str]] = []
        """The titles of the inputs whose stain was not fitted, each with the cause."""
        self._phase = ""
        self._told_tiles = (0, 0)
        self._told_ended = 0
        self._told_at = 0.0

    def plan(self, inputs: int, tiles: int) -> None:
        """Count planned inputs and their tiles. Negative numbers take them back."""
        self._planned_inputs += inputs
        self._planned_tiles += tiles

    def note(self, message: str) -> None:
        """Keep a note for the next report."""
        self._notes.append(message)

    def end(self, title: str, outcome: object) -> None:
        """Count an input that has ended. `outcome` is its header, or why it failed."""
        self.ended += 1
        if isinstance(outcome, Header):
            facts = {"status": outcome.status, "label": outcome.label, "error": None}
        else:
            facts = {"status": "failed", "label": None, "error": with_flags(outcome)}
        self._events.append({"slide": title, **facts})
        if not isinstance(outcome, Header):
            self._failed += 1
            self.note(f"Failed: {template_of(outcome)}")
        elif outcome.unreadable_tiles:
            self.note(f"Partial: {title} has {outcome.unreadable_tiles:,} unreadable tiles.")
        elif Flag.STAIN_NOT_FITTED in outcome.flags and outcome.stain:
            self._unfitted.append((title, str(outcome.stain.unfitted_because)))

    def tell_ends(self) -> None:
        """Tell the notes, and the inputs that have ended."""
        while self._notes:
            self._progress.note(self._notes.pop(0))
        while self._events:
            tell_event(self._progress, "slide", **self._events.pop(0))

    def report(self, scored_tiles: int, is_loaded: bool) -> None:
        """Tell what is new. The rest is said again every second, so that no phase is silent."""
        self.tell_ends()
        is_due = time.monotonic() - self._told_at > _REPEAT_S
        if is_due:
            self._told_at = time.monotonic()

        if is_loaded:
            phase = ""
        elif self._planned_tiles:
            phase = "Loading the model"
        else:
            phase = "Finding tissue"
        if is_due or phase != self._phase:
            self._enter(phase)

        total = self._expected_tiles()
        is_news = (scored_tiles, total) != self._told_tiles or (is_due and scored_tiles < total)
        if is_loaded and self._planned_tiles and is_news:
            self._told_tiles = scored_tiles, total
            self._progress.advance("Tiles", scored_tiles, total)
        if self.inputs > 1 and self.ended != self._told_ended:
            self._told_ended = self.ended
            self._progress.advance("Slides", self.ended, self.inputs)

    def close(self) -> None:
        """Finish the progress bars, and say which stains could not be fitted."""
        self.tell_ends()
        self._enter("")
        done, total = self._told_tiles
        if done != total:
            self._progress.advance("Tiles", done, done)
        if self._unfitted:
            title, cause = self._unfitted[0]
            more = len(self._unfitted) - 1
            others = f" and {more:,} more" if more else ""
            self._progress.note(
                f"The stain of {title}{others} was not fitted or normalised: {cause}."
            )

    def _expected_tiles(self) -> int:
        """Return the run's tiles, taking the unplanned inputs to be like the planned ones."""
        unplanned_inputs = self.inputs - self._failed - self._planned_inputs
        unplanned_tiles = unplanned_inputs * self._planned_tiles / max(self._planned_inputs, 1)
        return self._planned_tiles + max(round(unplanned_tiles), 0)

    def _enter(self, phase: str) -> None:
        """Show a phase that has no count, and end the one before it. "" is no phase."""
        if self._phase not in ("", phase):
            self._progress.advance(self._phase, 1, 1)
        self._phase = phase
        if phase:
            self._progress.advance(phase, 0, 1)
