"""Give a row and a column to points that lie roughly on a grid, as the cores of an array do.

The grid may be turned, skewed and bent. So no one formula places all of it: it is followed from
point to point, and each point is placed by those nearest to it.
"""

from dataclasses import dataclass

import numpy as np
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

_NEIGHBOURS = 8
_GUIDES = 4
"""How many placed points say where another lies."""
# Tolerances are in steps of the grid.
_SAME_STEP = 0.2
_ON_GRID = 0.36
_DISPLACED = 0.45
_MOST_USUAL_ERROR = 0.22
"""Four points in five lie this near to their places, or there is no grid."""
_LEAST_SUPPORT = 0.4
"""A step is a candidate if it occurs this often, as a share of the commonest step."""
_LEAST_ANGLE_SINE = 0.5
_MOST_SKEW_DEGREES = 22
_LEAST_BLOCK = 4
"""So many points that are off the grid together, and on a grid of their own, are a block of it."""


@dataclass(frozen=True)
class Lattice:
    """Points with their places on a grid. Pairs are (x, y), and so a place is (column, row)."""

    steps: np.ndarray
    """(2, 2): the step to the next column, and that to the next row."""
    points: np.ndarray
    places: np.ndarray
    strays: np.ndarray
    """The points that have no place."""

    @property
    def pitch(self) -> float:
        """The shorter of the two steps."""
        return float(np.linalg.norm(self.steps, axis=1).min())

    def point_at(self, place: np.ndarray) -> np.ndarray:
        """Return the point at a place, or where its neighbours say that it would lie."""
        offsets = place - self.places
        nearest = np.argsort(np.linalg.norm(offsets, axis=1), kind="stable")[:_GUIDES]
        if not offsets[nearest[0]].any():
            return self.points[nearest[0]]
        return np.mean(self.points[nearest] + offsets[nearest] @ self.steps, axis=0)


def fit_lattice(points: np.ndarray) -> Lattice | None:
    """Return the grid of (N, 2) points, or None if they form no rows and columns."""
    steps = _steps(points)
    if steps is None:
        return None
    in_steps = points @ np.linalg.inv(steps)
    blocks = _blocks(in_steps)
    places, errors = _follow(in_steps, blocks)
    _take_in_displaced(in_steps, places)
    is_placed = ~np.isnan(places[:, 0])
    if not errors or np.quantile(errors, 0.8) > _MOST_USUAL_ERROR:
        return None
    return Lattice(steps, points[is_placed], places[is_placed].astype(int), points[~is_placed])


def _steps(points: np.ndarray) -> np.ndarray | None:
    """Return the two shortest steps that often lead from a point to another: across, then down."""
    _, nearest = KDTree(points).query(points, min(_NEIGHBOURS + 1, len(points)))
    offsets = (points[nearest[:, 1:]] - points[:, None]).reshape(-1, 2)
    lengths = np.linalg.norm(offsets, axis=1)
    tree = KDTree(offsets)
    support = tree.query_ball_point(offsets, _SAME_STEP * np.median(lengths), return_length=True)

    def shortest_common(is_allowed: np.ndarray) -> np.ndarray:
        is_common = is_allowed & (support >= _LEAST_SUPPORT * support[is_allowed].max())
        shortest = offsets[is_common][lengths[is_common].argmin()]
        # The shortest of a cluster lies at its rim, and the best supported in its middle.
        cluster = np.array(tree.query_ball_point(shortest, np.linalg.norm(shortest) / 2))
        middle = offsets[cluster[support[cluster].argmax()]]
        alike = tree.query_ball_point(middle, 1.5 * _SAME_STEP * np.linalg.norm(middle))
        return offsets[alike].mean(axis=0)

    first = shortest_common(np.ones(len(offsets), bool))
    sines = np.abs(offsets @ (first[1], -first[0])) / lengths / np.linalg.norm(first)
    if not (sines > _LEAST_ANGLE_SINE).any():
        return None
    second = shortest_common(sines > _LEAST_ANGLE_SINE)
    steps = np.array([first, second])
    directions = steps / np.linalg.norm(steps, axis=1, keepdims=True)
    if abs(directions[0] @ directions[1]) > np.sin(np.radians(_MOST_SKEW_DEGREES)):
        return None
    if abs(directions[0, 0]) < abs(directions[1, 0]):
        steps = steps[::-1]
    return steps * np.sign(steps.diagonal())[:, None]


def _blocks(in_steps: np.ndarray) -> np.ndarray:
    """Number the groups of points that are joined by single steps along rows and columns."""
    offsets = in_steps[:, None] - in_steps
    whole = offsets.round()
    is_step = np.abs(whole).sum(axis=2) == 1
    is_step &= np.abs(offsets - whole).max(axis=2) < _SAME_STEP
    _, numbers = connected_components(is_step, directed=False)
    return numbers


def _follow(in_steps: np.ndarray, blocks: np.ndarray) -> tuple[np.ndarray, list[float]]:
    """Return each point's place or NaN, and how far off the grid each that was tried lay.

    It starts in the largest block, and always goes on to the point nearest to a placed one.
    """
    sizes = np.bincount(blocks)[blocks]
    places = np.full(in_steps.shape, np.nan)
    start = int(sizes.argmax())
    places[start] = 0
    taken = {(0.0, 0.0)}
    errors = []
    is_waiting = np.arange(len(in_steps)) != start
    gaps = np.linalg.norm(in_steps - in_steps[start], axis=1)
    while is_waiting.any():
        index = int(np.where(is_waiting, gaps, np.inf).argmin())
        is_waiting[index] = False
        guides = np.flatnonzero(~np.isnan(places[:, 0]))
        in_block = guides[blocks[guides] == blocks[index]]
        if len(in_block):
            guides = in_block
        place, error = _nearest_place(in_steps[index], in_steps[guides], places[guides])
        errors.append(error)
        opens_block = not len(in_block) and sizes[index] >= _LEAST_BLOCK
        if (error < _ON_GRID or opens_block) and tuple(place) not in taken:
            places[index] = place
            taken.add(tuple(place))
            gaps = np.minimum(gaps, np.linalg.norm(in_steps - in_steps[index], axis=1))
    return places, errors


def _take_in_displaced(in_steps: np.ndarray, places: np.ndarray) -> None:
    """Give a place to each point that has drifted from an empty one inside the grid."""
    is_placed = ~np.isnan(places[:, 0])
    known = places[is_placed]
    for index in np.flatnonzero(~is_placed):
        place, error = _nearest_place(in_steps[index], in_steps[is_placed], known)
        is_inside = (known.min(axis=0) <= place).all() and (place <= known.max(axis=0)).all()
        if error < _DISPLACED and is_inside and not (places == place).all(axis=1).any():
            places[index] = place


def _nearest_place(
    point: np.ndarray, guides: np.ndarray, their_places: np.ndarray
) -> tuple[np.ndarray, float]:
    """Return the place that the nearest guides give a point, and how far off it the point lies."""
    offsets = point - guides
    distances = np.linalg.norm(offsets, axis=1)
    nearest = np.argsort(distances, kind="stable")[:_GUIDES]
    estimates = their_places[nearest] + offsets[nearest]
    estimate = np.average(estimates, axis=0, weights=distances[nearest] ** -2)
    place = estimate.round()
    return place, float(np.abs(estimate - place).max())
