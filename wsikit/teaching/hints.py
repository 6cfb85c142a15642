"""What to paint next: doubtful tiles, tiles like a chosen one, and clusters that need a name."""

from typing import TYPE_CHECKING

import numpy as np

from wsikit.errors import UsageError
from wsikit.results.maps.cells import inside_px
from wsikit.results.pictures.palette import palette
from wsikit.results.table import Placed
from wsikit.teaching.clusters.centres import cluster_names, fit_centres
from wsikit.teaching.head import standardised
from wsikit.teaching.slide import TaughtSlide, Tile

if TYPE_CHECKING:
    from wsikit.teaching.session import Session

_CANDIDATES_PER_TILE = 4
# A named cluster lends tiles from its inner half, since its rim is shared with other tissue.
_NAMED_TILES = 48


def least_sure(session: "Session", count: int) -> list[Tile]:
    margins = {}
    for slide in session.slides:
        if (values := slide.probabilities()) is not None:
            second, first = np.sort(values, axis=1)[:, -2:].T
            margins[slide] = np.where(slide.labels() < 0, first - second, np.nan)
    doubtful = _lowest(margins, count * _CANDIDATES_PER_TILE)
    if len(doubtful) <= count or not all(it.slide.features.known[it.index] for it in doubtful):
        return doubtful[:count]
    rows = np.array([each.slide.features.values[each.index] for each in doubtful])
    rows, chosen = standardised(rows, session.sample()), [0]
    while len(chosen) < count:
        likeness = (rows @ rows[chosen].T).max(1)
        likeness[chosen] = np.inf
        chosen.append(int(likeness.argmin()))
    return [doubtful[at] for at in sorted(chosen)]


def most_like(session: "Session", tile: Tile, count: int) -> list[Tile]:
    distances = {slide: -slide.likeness(tile) for slide in session.slides}
    return [each for each in _lowest(distances, count + 1) if each != tile][:count]


class TileClusters:
    """Clusters of a session's tiles, the largest first. They are looks, and not diagnoses.

    Attributes
    ----------
    names, colours, shares : list
        For each cluster: `cluster 1` and so on, its RGB, and its share of the tiles.
    """

    def __init__(self, session: "Session", count: int) -> None:
        self.names, self.colours = cluster_names(count), palette(count)
        self._session = session
        self._centres = fit_centres(session.sample(), count)
        self._found: dict[TaughtSlide, tuple[np.ndarray, np.ndarray]] = {}
        members = np.concatenate([self._members(slide)[0] for slide in session.slides])
        self._sizes = np.bincount(members[members >= 0], minlength=count)
        self.shares: list[float] = (self._sizes / self._sizes.sum()).tolist()

    def map(self, slide: TaughtSlide) -> Placed:
        """Each cell's cluster, and -1 off tissue or where features are still to come."""
        return slide.as_map(self._members(slide)[0], -1)

    def typical(self, cluster: int, count: int = 8) -> list[Tile]:
        """The tiles that lie nearest to the cluster's centre."""
        if not 0 <= cluster < len(self.names):
            raise UsageError(f"Clusters are numbered from 0 to {len(self.names) - 1}.")
        found = {slide: self._members(slide) for slide in self._session.slides}
        own = {it: np.where(of == cluster, away, np.nan) for it, (of, away) in found.items()}
        return _lowest(own, count)

    def name(self, cluster: int, label: str) -> int:
        """Make some of the cluster's tiles examples of `label`. Painted tiles keep their class."""
        labels = {slide: slide.labels() for slide in self._session.slides}
        inner = self.typical(cluster, 1) and self.typical(cluster, self._sizes[cluster] // 2 + 1)
        free = [each for each in inner if labels[each.slide][each.index] < 0]
        chosen = free[:: len(free) // _NAMED_TILES + 1]
        for slide in labels:
            if tiles := [each.index for each in chosen if each.slide is slide]:
                slide.label_tiles(tiles, label)
        return len(chosen)

    def _members(self, slide: TaughtSlide) -> tuple[np.ndarray, np.ndarray]:
        size = len(slide.plan)
        members, away = self._found.setdefault(slide, (np.full(size, -1), np.full(size, np.nan)))
        if (new := slide.features.known & (members < 0)).any():
            members[new], away[new] = self._centres.nearest(slide.features.values[new])
        return members, away


def _lowest(keys: dict[TaughtSlide, np.ndarray], count: int) -> list[Tile]:
    """NaN is left out, and so are slivers at an image's edge, which hold too little to judge."""
    found = []
    for slide, values in keys.items():
        inside = inside_px(slide.tile_index.boxes, slide.plan.source.region)
        tiles = np.flatnonzero(np.isfinite(values) & (inside >= inside.max() / 2))
        best = tiles[np.argsort(values[tiles], kind="stable")[: max(count, 0)]]
        found += [(values[tile], Tile(slide, int(tile))) for tile in best]
    return [tile for _, tile in sorted(found, key=lambda it: it[0])[:count]]
