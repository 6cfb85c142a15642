"""Look for foci of disease in a slide's map, and ask whether false alarms could explain them.

False alarms come in lumps, as when a model mistakes one kind of healthy tissue. So a focus is not
taken as proof for being connected: it is weighed against all the false alarms that the slide's
tissue should raise. The constants were chosen on mosaics, like those of benchmarks/foci.py.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import ndimage, special

from wsikit.models.card import ModelCard
from wsikit.models.history import ModelFigures
from wsikit.results.maps.cells import CellMap
from wsikit.results.maps.tissue_map import TissueMap
from wsikit.results.rules import choose_rule
from wsikit.slides.geometry import Box
from wsikit.slides.reader import Mpp
from wsikit.tiling.grid import TileGrid

# Probabilities: of a tile itself, of its 3 × 3 neighbourhood, and of each tile in a strand.
_SURE_ALONE = 0.9
_SURE_TOGETHER = 0.6
_LIKELY_TOGETHER = 0.55
_IN_STRAND = 0.7
_SURE_STRAND_TILES = 10
_LIKELY_STRAND_TILES = 3
# The share of a healthy slide that false alarms may take: its limits, and where none was measured.
_ALLOWANCE = 0.06, 0.2
_UNKNOWN_ALLOWANCE = 0.1
# That allowance is for a bad slide, which has this many times the usual false alarms.
_BAD_SLIDE = 3
# Just wide enough that 3 tiles of 9 exceed the unknown allowance.
_CHANCE = 0.06
# A disc of 2 mm, the size from which a metastasis in a node counts as a macrometastasis.
_LARGE_MM2 = 3.14
_LARGE_TILES = 10
# No slide is called healthy with this many sure tiles together, or with these shares.
_ALWAYS_A_FOCUS = 4
_NOTABLE_SHARE = 0.1
_NOTABLE_POSITIVE = 0.3
# In how many ways two tiles can touch, and three.
_WAYS_TO_TOUCH = {2: 2, 3: 6}
# The share of all false alarms that lie together, and so pass for likely tiles.
_CLUMPED_SHARE = 2 / 3
# An image may have this many times the area of those in training, and still be like them.
_TRAINING_SIZE_SLACK = 1.1


@dataclass(frozen=True)
class Foci:
    """Sizes are areas, counted in tiles, so that neither overlap nor a sliver adds to them."""

    tissue: float
    positive: float
    """The tiles whose top class is disease."""
    sure: float
    largest: float
    """The largest patch of sure tiles that touch along their sides."""
    strand: int
    """The largest such patch of tiles that are only fairly sure."""
    likely: float
    """The sure tiles, and the positive ones by a mostly positive area or in a short strand."""
    tile_mm2: float | None
    allowance: float

    @property
    def share(self) -> float:
        return min(self.likely / self.tissue, 1.0)

    @property
    def beyond_false_alarms(self) -> bool:
        """Whether one focus outweighs a usual slide's false alarms, or all foci a bad slide's."""
        usual = max(self.allowance / _BAD_SLIDE * self.tissue, _LARGE_TILES)
        if self.largest > usual and self.largest * (self.tile_mm2 or 0) >= _LARGE_MM2:
            return True
        is_strewn = self._exceeds(self.positive, _BAD_SLIDE * self.allowance)
        return is_strewn or self._exceeds(self.likely, self.allowance)

    @property
    def is_suspicious(self) -> bool:
        """Whether there is too much for the slide to be called healthy."""
        return (
            self._has_focus()
            or self.strand >= max(2, self.positive / 2)  # It stands out on a clean slide.
            or self.share >= _NOTABLE_SHARE
            or self.positive >= _NOTABLE_POSITIVE * self.tissue
            or self._exceeds(self.positive, 2 * self.allowance)
        )

    def _exceeds(self, tiles: float, rate: float) -> bool:
        """Return whether false alarms at this rate would seldom make so many tiles.

        It is the binomial's upper tail, for counts that need not be whole.
        """
        rest = max(self.tissue - tiles, 0)
        return tiles > 0 and bool(special.betainc(tiles, rest + 1, rate) < _CHANCE)

    def _has_focus(self) -> bool:
        """Return whether the largest patch is more than scattered tiles that met by chance."""
        size = round(self.largest)
        if size >= _ALWAYS_A_FOCUS:
            return True
        scattered = (self.sure - self.largest) / self.tissue
        return size >= 2 and self.tissue * _WAYS_TO_TOUCH[size] * scattered**size < _CHANCE


def find_foci(
    card: ModelCard,
    sought: np.ndarray,
    probabilities: np.ndarray,
    grid: TileGrid,
    region: Box,
    mpp: Mpp | None,
) -> Foci | None:
    """Return the sizes of a slide's foci, or `None` if no tile is of a tissue class.

    `sought` (classes,) marks the classes of disease, which count as one.
    """
    cells = CellMap(grid, region)
    disease = probabilities[:, sought].sum(axis=1)
    top = cells.top_class(np.column_stack([disease, probabilities[:, ~sought]]))
    other_classes = np.array(card.classes)[~sought]
    is_tissue_class = np.append(True, ~np.isin(other_classes, card.non_tissue_classes))
    is_tissue = is_tissue_class[top] & (top >= 0)
    # Tiles that are smaller than the model's window see the same pixels, and count as one.
    tile_level0 = np.maximum(grid.tile_level0, _window_level0(card, mpp))
    sizes = cells.covered_px() * is_tissue / tile_level0.prod()
    if not sizes.any():
        return None

    chance = np.nan_to_num(cells.mean(disease))
    neighbourhood = 2 * np.round(tile_level0 / grid.stride_level0).astype(int)[::-1] + 1
    disease_around = ndimage.uniform_filter(chance * sizes, neighbourhood, mode="constant")
    tissue_around = ndimage.uniform_filter(sizes, neighbourhood, mode="constant")
    strand_tiles = _strand_tiles(chance, sizes)

    is_positive = top == 0
    is_sure = is_positive & (
        (chance >= _SURE_ALONE - 1e-6)
        | (disease_around >= _SURE_TOGETHER * tissue_around)
        | (strand_tiles >= _SURE_STRAND_TILES)
    )
    is_amid_disease = is_positive & (disease_around >= _LIKELY_TOGETHER * tissue_around)
    is_beside_disease = ndimage.maximum_filter(is_amid_disease, neighbourhood)
    is_in_strand = strand_tiles >= _LIKELY_STRAND_TILES
    is_likely = is_sure | (is_positive & (is_beside_disease | is_in_strand))
    patch_numbers, _ = ndimage.label(is_sure)
    patch_sizes = np.bincount(patch_numbers.ravel(), sizes.ravel())[1:]
    return Foci(
        tissue=float(sizes.sum()),
        positive=float(sizes[is_positive].sum()),
        sure=float(patch_sizes.sum()),
        largest=float(patch_sizes.max(initial=0)),
        strand=int(strand_tiles.max()),
        likely=float(sizes[is_likely].sum()),
        tile_mm2=float(np.prod(tile_level0 * mpp)) / 1e6 if mpp else None,
        allowance=_allowance(card),
    )


def with_sure_cells(
    foci: Foci, tissue_map: TissueMap, sought: Sequence[str], tile_px: float
) -> Foci:
    """Return the foci with what a dense model's map is sure of, if that is more than its tiles are.

    A tile has the mean of its cells, so strands that fill under half of each would not show.
    """
    chance = sum(tissue_map.probability(name) for name in sought)
    patch_numbers, _ = ndimage.label(chance >= _SURE_ALONE)
    patch_sizes = np.bincount(patch_numbers.ravel())[1:] * tissue_map.pixel_px / tile_px
    sure = float(patch_sizes.sum())
    return replace(
        foci,
        positive=max(foci.positive, sure),
        sure=max(foci.sure, sure),
        largest=max(foci.largest, float(patch_sizes.max(initial=0))),
        likely=max(foci.likely, sure),
    )


def _strand_tiles(chance: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Return for each cell the size of the strand of fairly sure cells that it lies in, or 0.

    A thin strand of tumour has no positive neighbourhood, and is known by its length.
    """
    numbers, _ = ndimage.label(chance >= _IN_STRAND)
    strand_sizes = np.bincount(numbers.ravel(), sizes.ravel()).round()
    return np.where(numbers > 0, strand_sizes[numbers], 0)


def is_like_training(card: ModelCard, region: Box, mpp: Mpp | None) -> bool:
    """Return whether an image is no larger than those of several tiles that scored the model."""
    return _windows(card, region, mpp) <= _TRAINING_SIZE_SLACK * (card.figures.image_windows or 0)


def held_out_figures(
    card: ModelCard,
    images: Sequence[tuple[TileGrid, Box, Mpp | None]],
    probabilities: np.ndarray,
    labels: np.ndarray,
) -> ModelFigures:
    """Return what the rule needs in a card's `figures`, from a training run's held-out answers."""
    fields = [_windows(card, box, mpp) for grid, box, mpp in images if len(grid) > 1]
    if len(fields) > len(images) / 2:  # A stray large image among tiles excuses no slide.
        return ModelFigures(image_windows=round(max(fields), 2))
    sought = np.isin(card.classes, choose_rule(card).sought(card.classes))
    healthy = probabilities[~sought[labels]]
    if not len(healthy):
        return ModelFigures()
    return ModelFigures(
        false_alarms=float(sought[healthy.argmax(axis=1)].mean()),
        sure_false_alarms=float(np.mean(healthy[:, sought].sum(axis=1) >= _SURE_ALONE)),
    )


def joint_figures(cards: Sequence[ModelCard]) -> ModelFigures:
    """Return an ensemble's figures: the most cautious of each that all of its members have."""
    most_cautious = {"false_alarms": max, "sure_false_alarms": max, "image_windows": min}
    joint = {}
    for name, choose in most_cautious.items():
        values = [getattr(card.figures, name) for card in cards]
        if None not in values:
            joint[name] = choose(values)
    return ModelFigures(**joint)


def _allowance(card: ModelCard) -> float:
    """Return the share of a bad but healthy slide that may be likely tiles.

    Every sure false alarm is a likely tile. Of the others, the scattered ones are not.
    """
    figures = card.figures
    if figures.false_alarms is None:
        least = _UNKNOWN_ALLOWANCE
        # The mean error of two classes stands in for that of the healthy one.
        accuracy = figures.balanced_accuracy if len(card.classes) == 2 else None
        false_alarms = 1 - (accuracy or 1)
    else:
        least = _BAD_SLIDE * (figures.sure_false_alarms or 0)
        false_alarms = figures.false_alarms
    return float(np.clip(max(least, _CLUMPED_SHARE * false_alarms), *_ALLOWANCE))


def _windows(card: ModelCard, region: Box, mpp: Mpp | None) -> float:
    """Return a region's area, counted in the model's windows."""
    return region.width * region.height / float(_window_level0(card, mpp).prod())


def _window_level0(card: ModelCard, mpp: Mpp | None) -> np.ndarray:
    preprocessing = card.preprocessing
    window_px = np.array(preprocessing.window_px or preprocessing.read_px)
    if preprocessing.mpp and mpp:
        return window_px * np.divide(preprocessing.mpp, mpp)
    return window_px
