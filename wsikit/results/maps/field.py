"""Join the answers of tiles into a continuous field of probabilities.

A tile's answer is a noisy reading of the tissue in and around it. So an unsure answer leans on its
neighbours, a sure one stands, and one that was given mostly on glass counts for next to nothing.
"""

import math
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

import numpy as np
from scipy import ndimage, sparse, special

from wsikit.results.maps.cells import CellMap, inside_px
from wsikit.slides.geometry import Box
from wsikit.tiling.grid import TileGrid

SURE = 0.9
"""From this probability, a single tile is a focus."""

# An answer stands more firmly as its probability rises through this range.
_FIRMNESS_RANGE = 0.8, 0.95
_SMOOTHING_TILES = 0.8
"""The Gaussian's sigma over which unsure answers are pooled."""
_SMOOTHING_CELLS = 0.5
"""The same for a dense model's cells. More would wipe out strands that are a cell or two wide."""
_ROUNDING_CELLS = 0.3
"""The Gaussian's sigma that rounds the cells' corners. A lone sure cell survives it."""
_LEAST_PEAKS = {2: SURE, 3: 0.8}
"""A patch of fewer tiles than a key is kept only if one of its answers reaches that key's value."""

# Under these shares of tissue, a tile's glass can explain an answer of glass, one of fat, or any.
_GLASS_EXPLAINS_GLASS = 0.9
_GLASS_EXPLAINS_FAT = 0.75
_MOSTLY_GLASS = 0.5
_SLIVER_SHARE = 0.5
"""A tile counts for less as less than this share of it lies inside the image."""
_FAINT_WEIGHT = 1e-3
"""Of an answer that is used only where no neighbour has a better one."""
_FAT = re.compile(r"adi(pose|pocytes?)?|fat(ty)?", re.IGNORECASE)

_Weights: TypeAlias = sparse.csr_array | np.ndarray


class ClassRoles(NamedTuple):
    """Bool (classes,) marks of the classes that a tile's glass may explain, and of disease."""

    is_glass: np.ndarray
    is_fat: np.ndarray
    is_disease: np.ndarray

    @classmethod
    def of(
        cls, classes: Sequence[str], non_tissue: Collection[str], diseases: Collection[str]
    ) -> "ClassRoles":
        """Return the roles. No card says which class is fat, so that goes by its name."""
        words = [re.split(r"[\W_]+", name) for name in classes]
        return cls(
            is_glass=np.array([name in non_tissue for name in classes]),
            is_fat=np.array([any(map(_FAT.fullmatch, of_name)) for of_name in words]),
            is_disease=np.array([name in diseases for name in classes]),
        )


@dataclass(frozen=True, eq=False)
class Field:
    """Each class's probability at any point, held as a value for each cell of the lattice."""

    planes: np.ndarray
    """float32 (classes, rows, cols). All 0 in the cells that no answer reaches."""
    origin_level0: tuple[float, float]
    cell_level0: tuple[float, float]

    def sampled(self, box: Box, shape: tuple[int, int]) -> "SampledField":
        """Return the field at the pixels of a picture of `shape` (rows, cols) that spans `box`."""
        _, rows, cols = self.planes.shape
        down = _weights(
            box.y - self.origin_level0[1], box.height, shape[0], self.cell_level0[1], rows
        )
        across = _weights(
            box.x - self.origin_level0[0], box.width, shape[1], self.cell_level0[0], cols
        )
        return SampledField(self.planes, down, across)


@dataclass(frozen=True, eq=False)
class SampledField:
    """A field on a picture's pixels, computed for a band of rows at a time to bound the memory."""

    planes: np.ndarray
    down: _Weights
    """(picture's rows, lattice's rows): how much each cell counts at each pixel."""
    across: _Weights

    def scores(self, rows: slice) -> np.ndarray:
        """Return float32 (classes, rows, cols), in proportion to each pixel's probabilities."""
        down = self.down[rows]
        return np.stack([(self.across @ (down @ plane).T).T for plane in self.planes])


def join_answers(
    probabilities: np.ndarray,
    grid: TileGrid,
    region: Box,
    tissue_shares: np.ndarray,
    roles: ClassRoles,
    smoothing_tiles: float = _SMOOTHING_TILES,
) -> Field:
    """Return the field that the tiles' answers make.

    Parameters
    ----------
    probabilities : numpy.ndarray
        (tiles, classes), of the readable tiles.
    grid : TileGrid
        Those tiles.
    region : Box
        The part of the slide that was tiled.
    tissue_shares : numpy.ndarray
        (tiles,): how much of each tile is tissue.
    roles : ClassRoles
    smoothing_tiles : float
        The sigma over which unsure answers are pooled.
    """
    answers, weights = _on_tissue(probabilities, tissue_shares, roles)
    inside_shares = inside_px(grid.boxes_level0, region) / math.prod(grid.tile_level0)
    weights *= np.clip(inside_shares / _SLIVER_SHARE, _FAINT_WEIGHT, 1)
    if len(grid) == 1:  # It has no neighbours, and a folder of loose tiles has very many such maps.
        return Field(answers.reshape(-1, 1, 1), grid.origin_level0, grid.stride_level0)
    cells = CellMap(grid, region)
    cell_weights = np.nan_to_num(cells.mean(weights))
    weighted = np.stack([np.nan_to_num(cells.mean(column * weights)) for column in answers.T])
    tile_cells = np.divide(grid.tile_level0, grid.stride_level0)[::-1]
    # Weights count against the best nearby, so a core that fills no tile keeps its own answers.
    best_nearby = ndimage.maximum_filter(cell_weights, 2 * np.ceil(tile_cells).astype(int) + 1)
    best_nearby[best_nearby == 0] = 1
    cell_weights /= best_nearby
    weighted /= best_nearby
    sigma = smoothing_tiles * tile_cells
    planes = _pooled(weighted, cell_weights, sigma, roles)
    is_stray = _stray_cells(planes, weighted, cell_weights, float(tile_cells.prod()), roles)
    if is_stray.any():
        doubt = np.where(is_stray, _FAINT_WEIGHT, 1).astype(np.float32)
        planes = _pooled(weighted * doubt, cell_weights * doubt, sigma, roles)
    return Field(planes, grid.origin_level0, grid.stride_level0)


def join_cells(
    probabilities: np.ndarray,
    grid: TileGrid,
    region: Box,
    tissue_shares: np.ndarray,
    roles: ClassRoles,
) -> Field:
    """Return the field of a dense model's cells, which are the tiles of `grid`.

    A cell of bare glass says nothing, however sure it is. Tissue that is further from any answer
    than the smoothing reaches, as slivers beside the model's tiles are, takes the nearest.
    """
    on_tissue = tissue_shares > 0
    field = join_answers(
        probabilities[on_tissue],
        grid.select(on_tissue),
        region,
        tissue_shares[on_tissue],
        roles,
        _SMOOTHING_CELLS,
    )
    is_empty = ~field.planes.any(axis=0)
    if is_empty.all() or not is_empty.any():
        return field
    rows, cols = ndimage.distance_transform_edt(
        is_empty, return_distances=False, return_indices=True
    )
    return replace(field, planes=np.ascontiguousarray(field.planes[:, rows, cols]))


def _on_tissue(
    probabilities: np.ndarray, tissue_shares: np.ndarray, roles: ClassRoles
) -> tuple[np.ndarray, np.ndarray]:
    """Return what each tile says of its tissue (tiles, classes), and its weight from 0 to 1."""
    is_struck = np.outer(tissue_shares < _GLASS_EXPLAINS_GLASS, roles.is_glass)
    is_struck |= np.outer(tissue_shares < _GLASS_EXPLAINS_FAT, roles.is_fat)
    # What little is left of an answer that was nearly all struck out is no sign of disease.
    is_void = (probabilities * is_struck).sum(axis=1) > SURE
    is_struck |= np.outer(is_void, roles.is_disease)
    is_struck[is_struck.all(axis=1)] = False
    # The floor leaves an answer to a tile that was wholly sure of a class that is struck out.
    kept = np.where(is_struck, 0, np.maximum(probabilities, 1e-12)).astype(np.float32)
    kept_share = kept.sum(axis=1)

    weights = kept_share * np.minimum(tissue_shares / _GLASS_EXPLAINS_GLASS, 1)
    is_mostly_glass = tissue_shares < _MOSTLY_GLASS
    weights[~is_mostly_glass & (kept.max(axis=1) >= SURE)] = 1
    weights = np.maximum(weights, _FAINT_WEIGHT)
    weights[is_mostly_glass | is_void] *= _FAINT_WEIGHT
    weights[kept[:, roles.is_disease].sum(axis=1) >= SURE] = 1
    return kept / kept_share[:, None], weights.astype(np.float32)


def _pooled(
    weighted: np.ndarray, weights: np.ndarray, sigma: np.ndarray, roles: ClassRoles
) -> np.ndarray:
    """Return each cell's own answer, moved towards its neighbours' as far as it is unsure.

    `weighted` is (classes, rows, cols), each cell's probabilities times its weight.
    """
    around = ndimage.gaussian_filter(weighted, sigma, mode="constant", axes=(1, 2))
    own_answers = weighted / np.maximum(weights, np.finfo(np.float32).tiny)
    # Glass nearby is no reason to call tissue glass.
    around[roles.is_glass] *= own_answers[roles.is_glass]
    around /= np.maximum(around.sum(axis=0), np.finfo(np.float32).tiny)
    firmness = np.interp(own_answers.max(axis=0), _FIRMNESS_RANGE, (0, 1)).astype(np.float32)
    firmness *= weights
    return around + firmness * (own_answers - around)


def _stray_cells(
    planes: np.ndarray,
    weighted: np.ndarray,
    weights: np.ndarray,
    cells_in_tile: float,
    roles: ClassRoles,
) -> np.ndarray:
    """Mark the patches of disease that are only a tile or two, with no sure answer among them.

    If no class is known to be the disease, any may be.
    """
    top = np.where(weights > _FAINT_WEIGHT, planes.argmax(axis=0), -1)
    is_stray = np.zeros(top.shape, bool)
    for label, plane in enumerate(weighted):
        if roles.is_disease.any() and not roles.is_disease[label]:
            continue
        patches, _ = ndimage.label(top == label)
        sizes = np.bincount(patches.ravel())
        is_small_and_unsure = np.zeros(len(sizes), bool)
        for tiles, least_peak in _LEAST_PEAKS.items():
            peaks = np.bincount(patches[plane >= least_peak - 1e-6], minlength=len(sizes))
            is_small_and_unsure |= (sizes < tiles * cells_in_tile) & (peaks == 0)
        is_small_and_unsure[0] = False
        is_stray |= is_small_and_unsure[patches]
    return is_stray


def _weights(start: float, length: float, pixels: int, cell: float, cells: int) -> _Weights:
    """Return (pixels, cells): the share of a Gaussian about each pixel that lies in each cell.

    The pixels divide `length` evenly, and begin `start` from the first cell's edge.
    """
    if cells == 1:
        return np.ones((pixels, 1), np.float32)
    pixel_cells = length / pixels / cell
    centres = start / cell + (np.arange(pixels) + 0.5) * pixel_cells
    sigma = _ROUNDING_CELLS * max(1, pixel_cells)
    reach = math.ceil(3 * sigma)
    nearby = np.floor(centres).astype(int)[:, None] + np.arange(-reach, reach + 1)
    edges = nearby - centres[:, None]
    shares = special.ndtr((edges + 1) / sigma) - special.ndtr(edges / sigma)
    # Beyond the lattice, its outermost cells go on.
    columns = nearby.clip(0, cells - 1)
    rows = np.broadcast_to(np.arange(pixels)[:, None], columns.shape)
    entries = shares.astype(np.float32).ravel(), (rows.ravel(), columns.ravel())
    return sparse.csr_array(entries, shape=(pixels, cells))
