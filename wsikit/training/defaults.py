"""What `train` does when no backbone is named. docs/accuracy.md has its figures."""

from statistics import median_high
from typing import Any

from wsikit.cohorts.cohort import Cohort
from wsikit.models.card import Preprocessing
from wsikit.training.settings import Augmentation, Settings

DEFAULT_BACKBONE = "dino_vit_s16"

_STAGES = 4, 8, 12
_PATCH_PX = 16
_NATIVE_PX = 224
_LEAST_INPUT_PX = 96
_SMALL_TILE_ZOOM = 1.5
_VIEWS = 2
_AUGMENTATION = Augmentation(flip=True, turn=True, zoom=0.2, stain=1, blur=1, colour=0.1)


def default_probe(settings: Settings, cohort: Cohort, seen: Preprocessing) -> Settings:
    """Fill in what was not given, to suit the window. Each choice costs less than ViT-B/16."""
    sides = [seen.window_px] if seen.window_px else [each.size_px for each in cohort.facts]
    side = median_high(map(max, sides))
    is_large = side >= 2 * _NATIVE_PX
    quarters = settings.quarters
    if quarters is None:
        quarters = min(side, settings.input_size or side) >= _NATIVE_PX
    # A small tile is enlarged, because a patch of the ViT would otherwise hold several nuclei.
    most, step = (2 * _NATIVE_PX, 2 * _PATCH_PX) if quarters else (_NATIVE_PX, _PATCH_PX)
    wanted = side if quarters else side * _SMALL_TILE_ZOOM
    input_px = min(max(round(wanted / step) * step, _LEAST_INPUT_PX), most)
    chosen: dict[str, Any] = {"quarters": quarters, "input_size": input_px}
    if not settings.pooling:
        chosen["stages"] = (_STAGES,)
    if is_large or seen.mpp is None:
        chosen["stain"] = "none"  # A fit to one field follows its cells, and erases the evidence.
    if input_px <= _NATIVE_PX * _SMALL_TILE_ZOOM and str(settings.augmentation) != "none":
        chosen["views"] = _VIEWS
    if chosen.get("views", settings.views) and not settings.photographs:
        chosen["augment"] = _AUGMENTATION
    given = settings.model_dump(exclude_unset=True, exclude_none=True)
    return settings.model_copy(update={k: v for k, v in chosen.items() if k not in given})
