"""Keep other stains from a model of H&E, whatever its resolution and its stain step."""

from collections.abc import Sequence

import numpy as np

from wsikit.errors import WsikitError
from wsikit.models.card import ModelCard
from wsikit.planning.needs import Needs
from wsikit.planning.patches import seeded_sample
from wsikit.planning.plan import TilePlan
from wsikit.slides.slide import Slide
from wsikit.stain.hues import OtherStain, has_eosin, other_stain
from wsikit.stain.tint import remove_tint
from wsikit.tiling.windows import moved_inside, read_boxes

_PATCHES = 48
_PATCH_PX = 64
_PATCH_UM = 128
# So few tiles are each read whole, at up to this size, and cut into cells.
_FEW_TILES = 4
_FIELD_PX = 256
_CELLS_A_SIDE = 4
# A single tile of H&E may be all ink or dirt. A cohort in another stain has far more than this.
_MOST_STRAY_TILES = 0.01


def find_other_stain(
    slide: Slide,
    boxes_level0: np.ndarray,
    glass: tuple[float, float, float] | None,
    *,
    is_section: bool,
    is_photograph: bool,
) -> OtherStain | None:
    """Return the stain in a seeded sample of (N, 4) tiles, or `None` if it may be H&E."""
    if len(boxes_level0) == 0:
        return None
    if len(boxes_level0) <= _FEW_TILES:
        patches = _cells_of_tiles(slide, boxes_level0)
    else:
        patches = _centres_of_tiles(slide, boxes_level0)
    if len(patches) == 0:
        return None
    if glass and not is_photograph:
        patches = remove_tint(patches, glass)
    return other_stain(patches, is_section=is_section, is_photograph=is_photograph)


def refuses(card: ModelCard, stain: OtherStain | None) -> bool:
    """Return whether a model learnt only from H&E, and so can say nothing of this stain.

    A card that does not state that is judged by its stain target. A backbone refuses nothing.
    """
    if stain is None or not card.classes or card.finds_nuclei:
        return False
    if card.training.only_h_and_e is not None:
        return card.training.only_h_and_e
    # The red of a trichrome gives a target that looks like eosin, so that proves nothing.
    target = card.preprocessing.stain_target
    return target is not None and has_eosin(target) and stain is not OtherStain.RED_AND_BLUE


def require_same_stain(plan: TilePlan, needs: Needs) -> None:
    """Refuse a plan whose stain one of the model's networks does not know."""
    for card in needs.cards:
        if plan.other_stain and refuses(card, plan.other_stain):
            raise WsikitError(
                f"{plan.sample.path} {plan.other_stain.value}, and {card.name} expects H&E. "
                "Use a model that was trained or taught on this stain."
            )


def require_same_stain_in_cohort(plans: Sequence[TilePlan], needs: Needs) -> list[TilePlan]:
    """Refuse a cohort with another stain. Return its plans, with a note on each stray tile."""
    checked = []
    may_be_strays = _are_strays(plans)
    for plan in plans:
        if not may_be_strays:
            require_same_stain(plan, needs)
        elif any(refuses(card, plan.other_stain) for card in needs.cards):
            plan = plan.with_notes("This tile does not have the colours of H&E.")
        checked.append(plan)
    return checked


def is_only_h_and_e(plans: Sequence[TilePlan]) -> bool | None:
    """Return whether the plans that a model learns from are all H&E, or None if there are none."""
    return _are_strays(plans) if plans else None


def _are_strays(plans: Sequence[TilePlan]) -> bool:
    """Return whether all that is not H&E is a few single tiles."""
    others = [plan for plan in plans if plan.other_stain]
    if any(len(plan) > 1 for plan in others):
        return False
    return len(others) <= _MOST_STRAY_TILES * len(plans)


def _cells_of_tiles(slide: Slide, boxes: np.ndarray) -> np.ndarray:
    """Read a few tiles whole, and cut each into 16 patches."""
    cell_px = max(int(min(*boxes[0, 2:], _FIELD_PX)) // _CELLS_A_SIDE, 1)
    side_px = cell_px * _CELLS_A_SIDE
    pixels, readable = read_boxes(slide, moved_inside(boxes, slide.bounds), (side_px, side_px))
    cells = pixels[readable].reshape(-1, _CELLS_A_SIDE, cell_px, _CELLS_A_SIDE, cell_px, 3)
    return cells.swapaxes(2, 3).reshape(-1, cell_px, cell_px, 3)


def _centres_of_tiles(slide: Slide, boxes: np.ndarray) -> np.ndarray:
    """Read the middle of some of the tiles, finely enough to tell nuclei from what is between."""
    chosen = seeded_sample(len(boxes), _PATCHES)
    corners = boxes[chosen, :2]
    sizes = boxes[chosen, 2:]
    patch_sizes = sizes
    if slide.mpp:
        widest = np.maximum(_PATCH_UM / np.array(slide.mpp), _PATCH_PX)
        patch_sizes = np.minimum(sizes, widest)
    patches = np.hstack([corners + (sizes - patch_sizes) / 2, patch_sizes])
    pixels, readable = read_boxes(slide, moved_inside(patches, slide.bounds), (_PATCH_PX,) * 2)
    return pixels[readable]
