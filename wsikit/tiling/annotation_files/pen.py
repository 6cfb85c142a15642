"""Join the strokes of an outline that the pen was lifted from."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import scipy  # Its parts load on first use, and these two are slow to load.
import shapely

from wsikit.tiling.annotation_files.outlines import AnnotationFile, Outline, ShapeKind, polygon

# Gaps are shares of a stroke's extent, since a hand's error grows as the view is zoomed out.
_GAP_SHARE = 0.25
_FORK_GAP_SHARE = 0.05
_NEAREST_ENDS = 8
# A line, unlike a stroke of an outline, may be meant to stay open, so its ends must be nearer.
_LOOP_GAP_SHARE = 0.1

_Link = tuple[int, int]
"""Two ends. Stroke n has the ends 2n and 2n + 1."""


class Stroke(NamedTuple):
    """A line of (N, 2) points that was drawn without lifting the pen."""

    label: str | None
    points: np.ndarray
    name: str | None = None


class _Chain(NamedTuple):
    """Strokes whose ends meet, and the straight lines (N, 2, 2) that close them."""

    strokes: list[Stroke]
    bridges: np.ndarray


class _Gap(NamedTuple):
    """Two ends that lie near each other. Gaps sort in the order in which they are closed."""

    length: float
    joins_two_strokes: bool
    share: float
    """The length as a share of the larger stroke's extent."""
    end: int
    other_end: int


def join_strokes(strokes: list[Stroke]) -> list[Outline]:
    """Return the areas that strokes enclose, in whatever order and direction they were drawn.

    Open strokes whose ends meet are one outline. A straight line closes what is left open.
    """
    outlines = []
    for chain in _chains(strokes):
        outlines += _enclosed(chain.strokes, chain.bridges)
    return outlines


def add_lines(file: AnnotationFile, lines: list[Stroke]) -> None:
    """Add the lines that form loops as outlines, and count the others as left out."""
    file.left_out[ShapeKind.FLAT] += sum(len(line.points) < 2 for line in lines)
    for chain in _chains(lines):
        areas = _enclosed(chain.strokes, chain.bridges)
        vertex_count = sum(len(line.points) for line in chain.strokes)
        is_straight = vertex_count == 2 * len(chain.strokes)
        # Two rulers that lie side by side have ends that meet, and are no loop.
        if _is_loop(chain) and (len(chain.strokes) > 2 or not is_straight):
            file.outlines += areas
            continue
        file.left_out[ShapeKind.RULER if is_straight else ShapeKind.OPEN_LINE] += len(chain.strokes)
        if is_straight and len(chain.strokes) < 3:
            continue
        for area in areas:
            file.add_doubt(ShapeKind.OPEN_LINE, area.label, area.shape)
        for line in chain.strokes:
            if line.label is not None:
                file.add_doubt(ShapeKind.OPEN_LINE, line.label, shapely.LineString(line.points))


def _is_loop(chain: _Chain) -> bool:
    points = np.concatenate([stroke.points for stroke in chain.strokes])
    gaps = np.linalg.norm(chain.bridges[:, 0] - chain.bridges[:, 1], axis=1)
    return bool((gaps <= _LOOP_GAP_SHARE * _extent(points)).all())


def _extent(points: np.ndarray) -> float:
    """Return the diagonal of the box round (N, 2) points."""
    return float(np.hypot(*np.ptp(points, axis=0)))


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
    gaps = sorted(_gaps(strokes, ends))
    links = []
    free = set(range(len(ends)))
    for gap in gaps:
        if gap.end in free and gap.other_end in free:
            links.append((gap.end, gap.other_end))
            free -= {gap.end, gap.other_end}
    for gap in gaps:
        if gap.share <= _FORK_GAP_SHARE and (gap.end in free or gap.other_end in free):
            links.append((gap.end, gap.other_end))
            free -= {gap.end, gap.other_end}
    return links


def _gaps(strokes: list[Stroke], ends: np.ndarray) -> Iterator[_Gap]:
    """Yield the gaps that are small enough to close, between strokes whose classes agree."""
    extents = [_extent(stroke.points) for stroke in strokes]
    lengths, nearest = scipy.spatial.KDTree(ends).query(ends, min(_NEAREST_ENDS, len(ends)))
    for end in range(len(ends)):
        for length, other_end in zip(lengths[end].tolist(), nearest[end].tolist(), strict=True):
            first = end // 2
            second = other_end // 2
            share = length / max(extents[first], extents[second])
            labels = {strokes[first].label, strokes[second].label} - {None}
            if end != other_end and share <= _GAP_SHARE and len(labels) < 2:
                yield _Gap(length, first != second, share, end, other_end)


def _closed(members: list[int], links: list[_Link]) -> np.ndarray:
    """Return the (N, 2) links of a group of strokes, with those that its loose ends need."""
    linked = {end for link in links for end in link}
    ends = [end for stroke in members for end in (2 * stroke, 2 * stroke + 1)]
    loose = [end for end in ends if end not in linked]
    if len(loose) == 2:
        return np.array([*links, (loose[0], loose[1])])
    return np.array(links + [(end, _far_end(end)) for end in loose])


def _far_end(end: int) -> int:
    """Return the other end of the same stroke."""
    return end - 1 if end % 2 else end + 1


def _enclosed(strokes: list[Stroke], bridges: np.ndarray) -> list[Outline]:
    """Return what strokes enclose, with the (N, 2, 2) straight `bridges` over their gaps."""
    if len(strokes) == 1:
        return [_alone(strokes[0])]
    lines = [shapely.LineString(stroke.points) for stroke in strokes]
    bridge_lines = shapely.linestrings(bridges)
    own_gaps = sum(np.hypot(*(stroke.points[0] - stroke.points[-1])) for stroke in strokes)
    # Whole outlines that happen to end near each other are no better closed by joining them.
    are_whole = own_gaps <= shapely.length(lines).sum() / 2
    if are_whole and shapely.length(bridge_lines).sum() > own_gaps / 2:
        return [_alone(stroke) for stroke in strokes]
    faces = shapely.polygonize([shapely.union_all([*lines, *bridge_lines])])
    labels = {stroke.label for stroke in strokes} - {None}
    label = labels.pop() if len(labels) == 1 else None
    name = next((stroke.name for stroke in strokes if stroke.name), None)
    return [Outline(label, shapely.union_all(faces.geoms), name)]


def _alone(stroke: Stroke) -> Outline:
    return Outline(stroke.label, polygon(stroke.points), stroke.name)
