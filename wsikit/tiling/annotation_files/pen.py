"""Join the strokes of an outline that the pen was lifted from."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import scipy  # Its parts load on first use, and these two are slow to load.
import shapely

from wsikit.tiling.annotation_files.outlines import AnnotationFile, Kind, Outline, polygon

# Gaps are shares of a stroke's extent, since a hand's error grows as the view is zoomed out.
_GAP_SHARE = 0.25
_FORK_GAP_SHARE = 0.05
_NEAREST_ENDS = 8
# A line, unlike a stroke of an outline, may be meant to stay open, so its ends must be nearer.
_LOOP_GAP_SHARE = 0.1

_Link = tuple[int, int]
"""Two ends. Stroke n has the ends 2n and 2n + 1."""


class Stroke(NamedTuple):
    label: str | None
    points: np.ndarray


class _Chain(NamedTuple):
    """Strokes whose ends meet, and the straight lines (N, 2, 2) that close them."""

    strokes: list[Stroke]
    bridges: np.ndarray


def join_strokes(strokes: list[Stroke]) -> list[Outline]:
    """The areas that strokes enclose, in whatever order and direction they were drawn.

    Open strokes whose ends meet are one outline. A straight line closes what is left open.
    """
    outlines = []
    for chain in _chains(strokes):
        outlines += _enclosed(chain.strokes, chain.bridges)
    return outlines


def add_lines(file: AnnotationFile, lines: list[Stroke]) -> None:
    """Add the lines that form loops as outlines, and count the others as left out."""
    file.left_out[Kind.FLAT] += sum(len(line.points) < 2 for line in lines)
    for chain in _chains(lines):
        areas = _enclosed(chain.strokes, chain.bridges)
        vertex_count = sum(len(line.points) for line in chain.strokes)
        is_straight = vertex_count == 2 * len(chain.strokes)
        # Two rulers that lie side by side have ends that meet, and are no loop.
        if _is_loop(chain) and (len(chain.strokes) > 2 or not is_straight):
            file.outlines += areas
            continue
        file.left_out[Kind.RULER if is_straight else Kind.OPEN_LINE] += len(chain.strokes)
        if is_straight and len(chain.strokes) < 3:
            continue
        for label, area in areas:
            file.add_doubt(Kind.OPEN_LINE, label, area)
        for label, points in chain.strokes:
            if label is not None:
                file.add_doubt(Kind.OPEN_LINE, label, shapely.LineString(points))


def _is_loop(chain: _Chain) -> bool:
    points = np.concatenate([stroke.points for stroke in chain.strokes])
    extent = np.hypot(*np.ptp(points, axis=0))
    gaps = np.linalg.norm(chain.bridges[:, 0] - chain.bridges[:, 1], axis=1)
    return bool((gaps <= _LOOP_GAP_SHARE * extent).all())


def _chains(strokes: list[Stroke]) -> Iterator[_Chain]:
    """Group the strokes whose ends meet. A closed stroke is alone."""
    lines = []
    for stroke in strokes:
        if len(stroke.points) < 2:
            continue
        if (stroke.points[0] == stroke.points[-1]).all():
            yield _Chain([stroke], np.empty((0, 2, 2)))
        else:
            lines.append(stroke)
    if not lines:
        return
    ends = np.concatenate([line.points[[0, -1]] for line in lines])
    links = _links(lines, ends)
    groups = scipy.cluster.hierarchy.DisjointSet(range(len(lines)))
    for first, second in links:
        groups.merge(first // 2, second // 2)
    links_of = defaultdict(list)
    for link in links:
        links_of[groups[link[0] // 2]].append(link)
    for members in map(sorted, groups.subsets()):
        closing = _closed(members, links_of[groups[members[0]]])
        yield _Chain([lines[index] for index in members], ends[closing])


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
