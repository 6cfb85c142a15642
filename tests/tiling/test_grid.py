import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from wsikit.errors import UsageError, WsikitError
from wsikit.slides.geometry import Box
from wsikit.tiling.grid import TileSpec, blocks, lay_grid, single_tile
from wsikit.tiling.windows import window_boxes

seeded = settings(max_examples=60, derandomize=True, deadline=None, database=None)
bounds = st.builds(Box, *[st.integers(0, 9000)] * 2, *[st.integers(1, 4000)] * 2)
resolutions = st.tuples(st.floats(0.2, 1), st.floats(0.2, 1))
specs = st.builds(
    TileSpec, st.tuples(*[st.integers(100, 500)] * 2), st.integers(0, 60), st.just(0.5)
)


@seeded
@given(bounds, resolutions, specs)
def test_tiles_cover_the_bounds_with_no_row_or_column_to_spare(box, mpp, spec):
    grid = lay_grid(box, mpp, spec)
    boxes = grid.boxes_level0
    spare = boxes[-1, :2] + boxes[-1, 2:] - np.add(box[:2], box[2:])
    assert tuple(boxes[0, :2]) == box[:2]
    assert (spare > -0.501).all()
    assert ((spare < grid.stride_level0) | (np.array(grid.shape[::-1]) == 1)).all()
    assert np.allclose(boxes[:, 2:] * mpp, np.array(spec.tile_px) * spec.mpp)


@seeded
@given(bounds, resolutions, specs)
def test_corners_lead_back_to_their_cells(box, mpp, spec):
    grid = lay_grid(box, mpp, spec)
    steps = (grid.boxes_level0[:, :2] - grid.origin_level0) / grid.stride_level0
    assert np.allclose(steps[:, ::-1], grid.cells)


@seeded
@given(bounds, resolutions, specs, st.integers(1, 300))
def test_blocks_hold_every_tile_once(box, mpp, spec, size):
    grid = lay_grid(box, mpp, spec).select(slice(None, None, 3))
    parts = blocks(grid, size)
    assert max(map(len, parts)) <= size
    assert sorted(np.concatenate(parts)) == list(range(len(grid)))


def test_a_block_is_a_square_of_neighbours():
    grid = lay_grid(Box(0, 0, 6400, 6400), None, TileSpec((100, 100)))
    assert {tuple(np.ptp(grid.cells[part], axis=0)) for part in blocks(grid, 256)} == {(15, 15)}
    assert blocks(grid.select([])) == []


def test_a_stride_that_is_not_whole_does_not_drift():
    grid = lay_grid(Box(0, 0, 200_000, 400), (0.2527, 0.2527), TileSpec((224, 224), 0, 0.5))
    assert grid.boxes_level0[-1, 0] == pytest.approx(451 * 112 / 0.2527, abs=1e-6)


def test_an_image_smaller_than_a_tile_has_one():
    assert len(lay_grid(Box(0, 0, 50, 50), None, TileSpec((224, 224), 200))) == 1
    assert single_tile(Box(1, 2, 3, 4)).boxes_level0.tolist() == [[1, 2, 3, 4]]


def test_too_many_tiles_are_refused_with_the_limit():
    with pytest.raises(WsikitError, match="limit is 20,000,000"):
        lay_grid(Box(0, 0, 200_000, 100_000), None, TileSpec((224, 224), 210))


@pytest.mark.parametrize(
    "spec", [((0, 8),), ((8, 8), 8), ((150, 150), 141), ((8, 8), -1), ((8, 8), 0, 0.0)]
)
def test_impossible_tiles_are_a_wrong_call(spec):
    with pytest.raises(UsageError):
        TileSpec(*spec)


@pytest.mark.parametrize(
    ("side", "starts"),
    [(150, [0]), (100, [-25]), (200, [0, 50]), (300, [0, 150]), (400, [0, 125, 250])],
)
def test_windows_cover_a_large_tile_and_centre_on_a_small_one(side, starts):
    windows = window_boxes(np.array([[1000, 2000, side, 150]]), (150, 150))
    assert windows.tolist() == [[[1000 + start, 2000, 150, 150] for start in starts]]
