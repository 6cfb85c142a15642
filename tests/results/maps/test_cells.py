import numpy as np
import pytest

from wsikit.results.maps.cells import CellMap
from wsikit.slides.geometry import Box
from wsikit.tiling.grid import TileSpec, lay_grid


def painted(grid, values, size):
    """Per level-0 pixel, the number of tiles over it and the sum of their values."""
    count = np.zeros(size)
    total = np.zeros(size)
    for (x, y, width, height), value in zip(grid.boxes_level0.astype(int), values, strict=True):
        count[y : y + height, x : x + width] += 1
        total[y : y + height, x : x + width] += value
    return count, total


@pytest.fixture(params=range(12))
def scene(request):
    random = np.random.default_rng(request.param)
    tile = tuple(random.integers(6, 14, 2).tolist())
    region = Box(*random.integers(0, 9, 2).tolist(), *random.integers(5, 60, 2).tolist())
    grid = lay_grid(region, None, TileSpec(tile, request.param % 6))
    keep = random.random(len(grid)) < 0.5
    keep[0] = True
    return grid.select(keep), region, random.random(keep.sum()).astype(np.float32)


def test_a_cell_is_the_area_weighted_mean_of_the_tiles_over_it(scene):
    grid, region, values = scene
    count, total = painted(grid, values, (100, 100))
    heatmap = CellMap(grid, region).mean(values)
    across, down = map(int, grid.stride_level0)
    for (row, col), value in np.ndenumerate(heatmap):
        y, x = region.y + row * down, region.x + col * across
        cell = np.s_[y : y + down, x : x + across]
        expected = total[cell].sum() / count[cell].sum() if count[cell].any() else np.nan
        assert value == pytest.approx(expected, abs=1e-5, nan_ok=True)


def test_areas_add_up_to_the_pixels_of_the_image_that_lie_under_any_tile(scene):
    grid, (x, y, width, height), values = scene
    count, _ = painted(grid, values, (100, 100))
    areas = CellMap(grid, Box(x, y, width, height)).covered_px()
    assert areas.sum() == pytest.approx(np.count_nonzero(count[y : y + height, x : x + width]))


def test_a_stride_that_is_not_whole_adds_no_sliver_of_a_cell():
    region = Box(0, 0, 3000, 3000)
    grid = lay_grid(region, (0.499, 0.499), TileSpec((150, 150), 100, 0.495)).select([0])
    assert np.isfinite(CellMap(grid, region).mean(np.ones(1))).sum() == 9
