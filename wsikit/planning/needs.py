"""What the planner must know of a model, and the check that a slide suits that model."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from wsikit.cohorts.samples import Sample
from wsikit.errors import UsageError, WsikitError
from wsikit.interface.messages import Option
from wsikit.models.card import ModelCard, Preprocessing
from wsikit.models.model import Model
from wsikit.planning.options import TileOptions
from wsikit.slides.slide import Slide
from wsikit.tiling.grid import TileGrid, TileSpec

# A dense model's logits are held for the whole slide. Within these limits, a run stays under 2 GiB.
MAX_CELLS = 20_000_000
MAX_CELL_LOGITS = 140_000_000


@dataclass(frozen=True)
class Needs:
    """What the planner must know of a model: how it reads windows, and its card.

    Tiles that are for no model, such as those that `tile` writes, have no card.
    """

    preprocessing: Preprocessing
    card: ModelCard | None = None
    voters: tuple[ModelCard, ...] = ()
    """The cards of an ensemble's networks, which share a grid and may differ in stain and input."""

    @classmethod
    def of(cls, model: Model) -> Self:
        return cls(model.preprocessing, model.card, tuple(voter.card for voter in model.voters))

    @classmethod
    def plain(cls, spec: TileSpec) -> Self:
        """Return the needs of tiles that are for no model: each tile is its own window."""
        # A tile may be larger than a card allows, so this is not validated.
        preprocessing = Preprocessing.model_construct(
            scale="pixel" if spec.mpp is None else "physical",
            window_px=spec.tile_px,
            mpp=spec.mpp,
            input_px=max(spec.tile_px),
            mean=(0, 0, 0),
            std=(1, 1, 1),
            stain="none",
        )
        return cls(preprocessing)

    @property
    def name(self) -> str:
        """The name that an error gives the model."""
        return self.card.name if self.card else "the tiling"

    @property
    def is_dense(self) -> bool:
        """Whether a model will answer for the cells of each window."""
        return self.card is not None and self.card.is_dense

    @property
    def finds_nuclei(self) -> bool:
        return self.card is not None and self.card.finds_nuclei

    @property
    def cards(self) -> tuple[ModelCard, ...]:
        """The card of each network that will be fed."""
        if self.card is None:
            return ()
        return self.voters or (self.card,)

    @property
    def preprocessings(self) -> tuple[Preprocessing, ...]:
        """One for each of the plan's feeds."""
        return tuple(card.preprocessing for card in self.voters) or (self.preprocessing,)


def require_suitable(slide: Slide, sample: Sample, needs: Needs) -> None:
    """Refuse an input for which the model's answer would mean nothing."""
    preprocessing = needs.preprocessing
    if preprocessing.brightfield:
        slide.require_brightfield()
    if preprocessing.mpp is None:
        if slide.is_whole_slide and sample.region is None:
            raise WsikitError(
                f"{slide.path} is a whole slide, and {needs.name} takes single microscope images. "
                "Use a model that has a resolution: see `wsikit models`."
            )
    elif slide.mpp is None:
        raise _no_resolution(slide, needs)
    else:
        slide.require_resolution(preprocessing.mpp * _shrink_factor(preprocessing))


def require_whole_cells(options: TileOptions, needs: Needs) -> None:
    """Refuse tiles on which a dense model's cells would not make one lattice."""
    if needs.finds_nuclei and (options.tile_px or options.overlap_px or options.stain):
        raise UsageError(
            f"{needs.name} finds nuclei, and lays its own tiles. Leave out {Option('tile_px')}, "
            f"{Option('overlap_px')} and {Option('stain')}."
        )
    if needs.card is None or not needs.is_dense:
        return
    assert needs.preprocessing.window_px is not None
    window_px = needs.preprocessing.window_px[0]
    if options.tile_px not in (None, window_px):
        raise UsageError(
            f"{needs.name} is a dense model, whose map is already finer than its tiles. Leave out "
            f"{Option('tile_px')}."
        )
    least_overlap_px = window_px // math.gcd(window_px, needs.card.cells_per_side)
    if options.overlap_of(needs.preprocessing) % least_overlap_px:
        raise UsageError(
            f"The tiles of {needs.name} can overlap only by whole cells. Make "
            f"{Option('overlap_px')} a multiple of {least_overlap_px} px."
        )


def require_room_for_cells(grid: TileGrid, needs: Needs, path: Path) -> None:
    """Refuse a slide whose cells a dense model could not hold, before any of them is scored."""
    card = needs.card
    if card is None or not (card.is_dense and len(grid)):
        return
    cells_in_tile = card.cells_per_side**2
    logits = len(grid) * cells_in_tile * len(card.context_cells) * len(card.classes)
    cells_in_step = cells_in_tile * math.prod(grid.stride_level0) / math.prod(grid.tile_level0)
    spanned_rows, spanned_cols = (grid.cells.max(axis=0) - grid.cells.min(axis=0) + 1).tolist()
    spanned_cells = round(spanned_rows * spanned_cols * cells_in_step)
    if spanned_cells > MAX_CELLS or logits > MAX_CELL_LOGITS:
        raise WsikitError(
            f"{path} is too large for the dense model {card.name}. Its tissue spans "
            f"{spanned_cells:,} cells with {logits:,} scores, and the limits are {MAX_CELLS:,} and "
            f"{MAX_CELL_LOGITS:,}. Classify it in parts with {Option('region')}."
        )


def window_level0(slide: Slide, preprocessing: Preprocessing) -> tuple[float, float]:
    """Return the size on this slide of a tile model's window."""
    width, height = preprocessing.window_px or preprocessing.read_px
    if preprocessing.mpp is None:
        return width, height
    across, down = slide.require_resolution(preprocessing.mpp * _shrink_factor(preprocessing))
    return width * preprocessing.mpp / across, height * preprocessing.mpp / down


def is_loose_tile(size_level0: tuple[float, float], window: tuple[float, float]) -> bool:
    """Return whether an image is under two windows each way, so that a grid would cut slivers."""
    sides = zip(size_level0, window, strict=True)
    return all(image_side < 2 * window_side - 0.5 for image_side, window_side in sides)


def _shrink_factor(preprocessing: Preprocessing) -> float:
    """Return how many times smaller a window is read, and so how much coarser a scan may be."""
    return max(min(preprocessing.window_px or (1,)) / min(preprocessing.read_px), 1)


def _no_resolution(slide: Slide, needs: Needs) -> WsikitError:
    has_organ = needs.card and needs.card.classes and not needs.finds_nuclei
    trained = f", trained on {needs.card.organ}," if needs.card and has_organ else ""
    return WsikitError(
        f"{slide.path} states no resolution, and {needs.name}{trained} needs one. Give its µm/px "
        f"with {Option('mpp')}."
    )
