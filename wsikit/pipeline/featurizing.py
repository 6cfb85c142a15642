"""Choose the backbone and the window that features are taken with."""

from typing import Any

from wsikit.errors import UsageError
from wsikit.models.card import Preprocessing
from wsikit.models.loading import Featurizer
from wsikit.stain.macenko import REFERENCE

DEFAULT_TILE_PX = 224
DEFAULT_MPP = 0.5


def featurizer_for(
    name: str,
    *,
    tile_px: int | None = None,
    target_mpp: float | None = None,
    input_px: int | None = None,
    stain: str | None = None,
) -> Featurizer:
    """`name` is a backbone, or a model that stands for its backbone.

    By default it sees 224 px at 0.5 µm/px. A pathology encoder sees them as scanned, and any other
    backbone normalised by Macenko to the customary reference.
    """
    from wsikit.models.pretrained import find_start

    start = find_start(name, pretrained=True)
    resolved = start.resolved
    stain = stain or resolved.stain
    side = DEFAULT_TILE_PX if tile_px is None else tile_px
    wanted: dict[str, Any] = {
        "scale": "physical",
        "window_px": (side, side),
        "mpp": DEFAULT_MPP if target_mpp is None else target_mpp,
        "input_px": input_px or resolved.input_px,
        "mean": resolved.mean,
        "std": resolved.std,
        "stain": stain,
        "stain_target": None if stain == "none" else REFERENCE,
    }
    preprocessing = Preprocessing.checked(wanted, "The window to embed", UsageError)
    return start.featurizer(resolved.backbone, preprocessing)
