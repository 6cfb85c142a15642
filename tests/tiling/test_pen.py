import numpy as np
import pytest
import shapely
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.tiling.drawing import square
from wsikit.tiling.annotation_files.pen import Stroke, join_strokes


def joined(*lines, labels=None):
    labels = labels or [None] * len(lines)
    strokes = [
        Stroke(label, np.array(line, float)) for label, line in zip(labels, lines, strict=True)
    ]
    return [outline for outline in join_strokes(strokes) if outline.shape.area]


def area(*lines):
    return shapely.union_all([outline.shape for outline in joined(*lines)]).area


def lobed(random, centre):
    """600 points around a shape that is far from convex."""
    angles = np.linspace(0, 2 * np.pi, 600, endpoint=False)
    radii = 1000 + 300 * np.sin(random.integers(2, 6) * angles + random.uniform(0, 6))
    return centre + radii[:, None] * np.column_stack([np.cos(angles), np.sin(angles)])


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 2**32), st.lists(st.integers(1, 12), min_size=1, max_size=3))
def test_strokes_give_their_outlines_in_any_order_with_gaps_and_overlaps(seed, counts):
    random = np.random.default_rng(seed)
    rings = [lobed(random, (2700 * number, 0)) for number in range(len(counts))]
    lines = []
    for ring, count in zip(rings, counts, strict=True):
        cuts = np.sort(random.choice(30, count, replace=False)) * 20
        for start, stop in zip(cuts, [*cuts[1:], cuts[0] + 600], strict=True):
            line = ring[np.arange(start, stop + random.integers(-2, 4)) % 600]
            lines.append(line[:: random.choice([1, -1])] + random.uniform(-5, 5, 2))
    random.shuffle(lines)
    drawn = shapely.union_all([outline.shape for outline in joined(*lines)])
    meant = shapely.union_all([shapely.Polygon(ring) for ring in rings])
    assert (drawn ^ meant).area < 0.02 * meant.area


def test_strokes_that_leave_one_side_open_are_closed_as_one():
    assert area([(0, 0), (100, 0)], [(100, 100), (100, 0)], [(100, 100), (0, 100)]) == 100**2
    assert area([(0, 0), (0, 20)], [(0, 20), (100, 20)], [(100, 20), (100, 0)]) == 2000


def test_two_outlines_may_share_a_stroke_or_a_corner():
    left, right = [(0, 0), (-90, 0), (-90, 100), (0, 100)], [(1, 1), (90, 0), (90, 100), (2, 99)]
    border = [(0, 1), (40, 50), (1, 100)]
    assert area(left, border, right) == pytest.approx(180 * 100, rel=0.02)
    first = square(0, 0, 100)
    other = square(0, 0, -100)
    assert area(first[:3], other[2:], first[2:], other[:3]) == 2 * 100**2


def test_whole_outlines_that_end_near_each_other_stay_apart():
    """Scripts do not repeat a polygon's first point."""
    assert area(square(0, 0, 100)[:4], square(0, 110, 100)[:4]) == 2 * 100**2
    assert area(square(0, 0, 100)[:4], [(0, 100), (0, 200), (-100, 200), (-100, 100)]) == 2 * 100**2


def test_one_strokes_text_names_its_outline_and_two_texts_are_two_outlines():
    ring = square(0, 0, 100)
    [whole] = joined(ring[:3], ring[2:], labels=[None, "T"])
    assert (whole.label, whole.shape.area) == ("T", 100**2)
    halves = joined(ring[:3], ring[2:], labels=["S", "T"])
    assert [half.label for half in halves] == ["S", "T"]
