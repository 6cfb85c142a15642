"""Rectangles on a slide. Pairs are `(x, y)` or `(width, height)`."""

from typing import NamedTuple


class Box(NamedTuple):
    """A rectangle in level-0 pixels. Its edges need not be whole."""

    x: float
    y: float
    width: float
    height: float

    def fitted(self, max_px: float) -> tuple[int, int]:
        """Return the size of a picture of this box: at most `max_px` a side, and not enlarged."""
        scale = min(max_px / max(self.width, self.height), 1)
        return max(round(self.width * scale), 1), max(round(self.height * scale), 1)
