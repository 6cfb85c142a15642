"""Join the strokes of an outline that the pen was lifted from."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import scipy  # Its parts load on first use, and these two are slow to load.
import shapely

from wsikit.tiling.annotation_files.outlines import Outline, polygon

# Gaps are shares of a stroke's extent, since a hand's error grows as the view is zoomed out.
_GAP_SHARE = 0.25
_FORK_GAP_SHARE = 0.05
_NEAREST_ENDS = 8

_Link = tuple[int, int]
"""Two ends. Stroke n has the ends 2n and 2n + 1."""


class Stroke(NamedTuple):
    label: str | None
    points: np.ndarray


def join_strokes(strokes: list[Stroke]) -> list[Outline]:
    """The areas that strokes enclose, in whatever order and direction they were drawn.

    Open strokes whose ends meet are one outline. A straight line closes what is left open.
    """
    lines = [it for it in strokes if len(it.points) > 1]
    is_open = [bool((it.points[0] != it.points[-1]).any()) for it in lines]
    outlines = [_alone(it) for it, opened in zip(lines, is_open, strict=True) if not opened]
    lines = [it for it, opened in zip(lines, is_open, strict=True) if opened]
    if not lines:
        return outlines
    ends = np.concatenate([it.points[[0, -1]] for it in lines])
    links = _links(lines, ends)
    groups = scipy.cluster.hierarchy.DisjointSet(range(len(lines)))
    for one, other in links:
        groups.merge(one // 2, other // 2)
    links_of = defaultdict(list)
    for link in links:
        links_of[groups[link[0] // 2]].append(link)
    for members in map(sorted, groups.subsets()):
        own = _closed(members, links_of[groups[members[0]]])
        outlines += _enclosed([lines[it] for it in members], ends[own])
    return outlines


def _links(strokes: list[Stroke], ends: np.ndarray) -> list[_Link]:
    """Pair the ends, nearest first. One that is left over may then join a pair, as a fork."""
    candidates = sorted(_near_ends(strokes, ends))
    links, free = [], set(range(len(ends)))
    for _, _, _, one, other in candidates:
        if one in free and other in free:
            links.append((one, other))
            free -= {one, other}
    for _, _, share, one, other in candidates:
        if share <= _FORK_GAP_SHARE and (one in free or other in free):
            links.append((one, other))
            free -= {one, other}
    return links


def _near_ends(
    strokes: list[Stroke], ends: np.ndarray
) -> Iterator[tuple[float, bool, float, int, int]]:
    """The gap, whether it is between two strokes, its share of the larger one, and its ends."""
    extents = [float(np.hypot(*np.ptp(it.points, axis=0))) for it in strokes]
    gaps, nearest = scipy.spatial.KDTree(ends).query(ends, min(_NEAREST_ENDS, len(ends)))
    for one in range(len(ends)):
        for gap, other in zip(gaps[one].tolist(), nearest[one].tolist(), strict=True):
            first, second = one // 2, other // 2
            share = gap / max(extents[first], extents[second])
            labels = {strokes[first].label, strokes[second].label} - {None}
            if one != other and share <= _GAP_SHARE and len(labels) < 2:
                yield gap, first != second, share, one, other


def _closed(members: list[int], links: list[_Link]) -> np.ndarray:
    """The links (N, 2) of a group of strokes, with those that its loose ends need."""
    linked = {end for link in links for end in link}
    loose = [end for it in members for end in (2 * it, 2 * it + 1) if end not in linked]
    closing = [(loose[0], loose[1])] if len(loose) == 2 else [(end, end ^ 1) for end in loose]
    return np.array(links + closing)


def _enclosed(strokes: list[Stroke], bridges: np.ndarray) -> list[Outline]:
    """`bridges` (N, 2, 2) are the straight lines over the gaps between the strokes."""
    if len(strokes) == 1:
        return [_alone(strokes[0])]
    lines, gaps = [shapely.LineString(it.points) for it in strokes], shapely.linestrings(bridges)
    own_gaps = sum(np.hypot(*(it.points[0] - it.points[-1])) for it in strokes)
    # Whole outlines that happen to end near each other are no better closed by joining them.
    are_whole = own_gaps <= shapely.length(lines).sum() / 2
    if are_whole and shapely.length(gaps).sum() > own_gaps / 2:
        return list(map(_alone, strokes))
    faces = shapely.polygonize([shapely.union_all([*lines, *gaps])])
    labels = {it.label for it in strokes} - {None}
    return [Outline(labels.pop() if len(labels) == 1 else None, shapely.union_all(faces.geoms))]


def _alone(stroke: Stroke) -> Outline:
    return Outline(stroke.label, polygon(stroke.points))
