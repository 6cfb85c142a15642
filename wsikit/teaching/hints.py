"""What to paint next: doubtful tiles, tiles like a chosen one, and clusters that need a name."""

from typing import NamedTuple

import numpy as np

from wsikit.errors import UsageError
from wsikit.results.colours import palette
from wsikit.results.maps.cells import inside_px
from wsikit.results.maps.raster import Placed
from wsikit.teaching.clusters.centres import cluster_names, fit_centres
from wsikit.teaching.head import standardised
from wsikit.teaching.lesson import Lesson
from wsikit.teaching.slide import ROWS_AT_ONCE, TaughtSlide, Tile

_CANDIDATES_PER_TILE = 4
_MAX_NAMED_TILES = 48


def least_sure(lesson: Lesson[TaughtSlide], count: int) -> list[Tile]:
    """Return unmarked tiles whose two most probable classes are closest, and that look unalike."""
    margins = {}
    for slide in lesson.slides:
        probabilities = slide.probabilities()
        if probabilities is not None:
            second, first = np.sort(probabilities, axis=1)[:, -2:].T
            unmarked_margins = np.where(slide.labels() < 0, first - second, np.nan)
            margins[slide] = slide.features.lowest_apart(unmarked_margins)
    doubtful = _lowest_tiles(margins, count * _CANDIDATES_PER_TILE)
    ready = {slide: slide.features.ready for slide in margins}
    have_features = all(ready[tile.slide][tile.index] for tile in doubtful)
    if len(doubtful) <= count or not have_features:
        return doubtful[:count]

    features = np.array([tile.features() for tile in doubtful])
    rows = standardised(features, lesson.sample())
    # Start with the most doubtful tile, and keep adding the one least like those chosen.
    chosen = [0]
    while len(chosen) < count:
        likeness = (rows @ rows[chosen].T).max(axis=1)
        likeness[chosen] = np.inf
        chosen.append(int(likeness.argmin()))
    return [doubtful[index] for index in sorted(chosen)]


def most_like(lesson: Lesson[TaughtSlide], tile: Tile, count: int) -> list[Tile]:
    """Return the tiles of all the slides that look most like `tile`, the closest first."""
    distances = {
        slide: slide.features.lowest_apart(-slide.likeness(tile)) for slide in lesson.slides
    }
    closest = _lowest_tiles(distances, count + 1)
    return [other for other in closest if other != tile][:count]


class _Membership(NamedTuple):
    """Each tile's cluster and its distance from that centre, or -1 and NaN with no features."""

    clusters: np.ndarray
    distances: np.ndarray


class TileClusters:
    """Clusters of a session's tiles, the largest first. They are looks, and not diagnoses.

    Attributes
    ----------
    names, colours, shares : list
        For each cluster: `cluster 1` and so on, its RGB, and its share of the tiles.
    """

    def __init__(self, lesson: Lesson[TaughtSlide], count: int) -> None:
        self.names = cluster_names(count)
        self.colours = palette(count)
        self._lesson = lesson
        self._centres = fit_centres(lesson.sample(), count)
        self._memberships: dict[TaughtSlide, _Membership] = {}
        clusters = np.concatenate([self._membership(slide).clusters for slide in lesson.slides])
        self._sizes = np.bincount(clusters[clusters >= 0], minlength=count)
        self.shares: list[float] = (self._sizes / self._sizes.sum()).tolist()

    def map(self, slide: TaughtSlide) -> Placed:
        """Return each cell's cluster, and -1 off tissue or where features are still to come."""
        return slide.as_map(self._membership(slide).clusters, -1)

    def typical(self, cluster: int, count: int = 8) -> list[Tile]:
        """Return the tiles that lie nearest to the cluster's centre."""
        self._require_cluster(cluster)
        member_distances = {}
        for slide in self._lesson.slides:
            clusters, distances = self._membership(slide)
            member_distances[slide] = np.where(clusters == cluster, distances, np.nan)
        return _lowest_tiles(member_distances, count)

    def name(self, cluster: int, label: str) -> int:
        """Make some of the cluster's tiles examples of `label`, and return how many.

        They come from the cluster's inner half, since its rim is shared with other tissue. Painted
        tiles keep their class.
        """
        self._require_cluster(cluster)
        labels = {slide: slide.labels() for slide in self._lesson.slides}
        inner = self.typical(cluster, self._sizes[cluster] // 2 + 1)
        unmarked = [tile for tile in inner if labels[tile.slide][tile.index] < 0]
        step = len(unmarked) // _MAX_NAMED_TILES + 1
        chosen = unmarked[::step]
        with self._lesson.one_step(f"name {self.names[cluster]}"):
            for slide in labels:
                tiles = [tile.index for tile in chosen if tile.slide is slide]
                if tiles:
                    slide.label_tiles(tiles, label)
        return len(chosen)

    def _require_cluster(self, cluster: int) -> None:
        if not 0 <= cluster < len(self.names):
            raise UsageError(f"Clusters are numbered from 0 to {len(self.names) - 1}.")

    def _membership(self, slide: TaughtSlide) -> _Membership:
        """Return a slide's clusters, after assigning the tiles whose features have come since."""
        if slide not in self._memberships:
            size = len(slide.plan)
            self._memberships[slide] = _Membership(np.full(size, -1), np.full(size, np.nan))
        clusters, distances = self._memberships[slide]
        new = np.flatnonzero(slide.features.ready & (clusters < 0))
        for start in range(0, len(new), ROWS_AT_ONCE):
            some = new[start : start + ROWS_AT_ONCE]
            clusters[some], distances[some] = self._centres.nearest(slide.features.looks(some))
        return self._memberships[slide]


def _lowest_tiles(values_by_slide: dict[TaughtSlide, np.ndarray], count: int) -> list[Tile]:
    """Return the tiles with the lowest values on any slide, the lowest first.

    NaN is left out, and so are slivers at an image's edge, which hold too little to judge.
    """
    candidates = {}
    for slide, values in values_by_slide.items():
        inside = inside_px(slide.tile_index.boxes, slide.plan.source.region)
        tiles = np.flatnonzero(np.isfinite(values) & (inside >= inside.max() / 2))
        ranked = tiles[np.argsort(values[tiles], kind="stable")]
        for index in ranked[: max(count, 0)]:
            candidates[Tile(slide, int(index))] = values[index]
    return sorted(candidates, key=lambda tile: candidates[tile])[:count]
