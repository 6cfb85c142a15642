"""The network whose features are taught on: a backbone at a scale, or another model's own."""

import math
import os
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import numpy as np

from wsikit.errors import UsageError, WsikitError, suggest
from wsikit.interface.messages import Option
from wsikit.models.card import Backbone, Preprocessing
from wsikit.models.folder import WEIGHTS_FILE
from wsikit.models.model import Model
from wsikit.planning.needs import Needs
from wsikit.planning.options import TileOptions
from wsikit.planning.plan import TilePlan
from wsikit.planning.stain_check import require_same_stain
from wsikit.planning.tiles import plan_one
from wsikit.slides.slide import MAX_UPSAMPLING, Slide
from wsikit.stain.macenko import REFERENCE

if TYPE_CHECKING:
    from wsikit.models.pretrained import Pretrained

SCALES = {"cells": 56.0, "glands": 112.0, "regions": 448.0}
"""A tile's side in µm."""
DEFAULT_BACKBONE = "dino_vit_s16"
_DEFAULT_INPUT_PX, _DEFAULT_STAGES = 96, (4, 8)
_FINEST_MPP = 0.5
_SIDES_UM = 8, 4096


@dataclass(frozen=True)
class Encoder:
    """`base` is the model that is being corrected, if there is one."""

    pretrained: "Pretrained"
    backbone: Backbone
    preprocessing: Preprocessing
    base: Model | None = None
    base_head: np.ndarray | None = None
    """Its calibrated (classes, width + 1) weights, if these features are the ones that it takes."""

    @property
    def model(self) -> Model:
        return self.pretrained.headless(self.backbone, self.preprocessing)

    def with_stain(self, method: str) -> Self:
        target = None if method == "none" else self.preprocessing.stain_target or REFERENCE
        wanted = self.preprocessing.model_dump() | {"stain": method, "stain_target": target}
        return replace(
            self, preprocessing=Preprocessing.checked(wanted, Option("stain"), UsageError)
        )

    def plan(self, slide: Slide, may_skip_stain: bool) -> tuple[Self, TilePlan]:
        """The slide's tiles, and the encoder that suits it: normalising is only for H&E."""
        seen, coarsest = self.preprocessing, max(slide.mpp or [0])
        if not self.base and coarsest > (seen.mpp or 0) * MAX_UPSAMPLING:
            raise WsikitError(
                f"{slide.path} has {coarsest:.3g} µm/px, too coarse for tiles that are read at "
                f"{seen.mpp:.3g}. Choose a larger scale, such as regions."
            )
        plan = plan_one(slide, Needs.of(self.model), TileOptions(), None)
        if not len(plan):
            raise WsikitError(f"No tissue was found in {slide.path}, so there is nothing to paint.")
        other = plan.other_stain
        if self.base:
            require_same_stain(plan, Needs.of(self.base))
        elif other and seen.stain != "none":
            if may_skip_stain:
                return self.with_stain("none").plan(slide, may_skip_stain=False)
            raise WsikitError(
                f"{slide.path} {other.value}, and this model expects H&E. Teach it on its own."
            )
        return self, replace(plan, source=plan.source.model_copy(update={"name": slide.path.name}))


def backbone_encoder(scale: str | float, backbone: str | os.PathLike[str] | None) -> Encoder:
    from wsikit.models.pretrained import find_pretrained

    side_um = _side_um(scale)
    pretrained = find_pretrained(backbone or DEFAULT_BACKBONE, pretrained=True)
    found = pretrained.resolved
    chosen, input_px = found.backbone, found.input_px
    if backbone in (None, DEFAULT_BACKBONE):
        chosen = chosen.model_copy(update={"pooling": "mean", "stages": _DEFAULT_STAGES})
        input_px = _DEFAULT_INPUT_PX
    # Whole multiples of a scanner's usual pixel, and no more of them than the network can use.
    mpp = _FINEST_MPP * 2 ** max(math.floor(math.log2(side_um / _FINEST_MPP / input_px)), 0)
    side_px = round(side_um / mpp)
    seen = Preprocessing(
        scale="physical",
        window_px=(side_px, side_px),
        mpp=side_um / side_px,
        input_px=input_px,
        mean=found.mean,
        std=found.std,
    )
    return Encoder(pretrained, chosen, seen).with_stain(found.stain)


def model_encoder(base: Model) -> Encoder:
    """A model's own features and head. An ensemble or TorchScript lends only its window."""
    from safetensors.numpy import load_file

    from wsikit.models.pretrained import find_pretrained

    if not base.classifies_tiles:
        raise UsageError(
            f"{base.name} gives tiles no classes, so it has no map to correct. Teach a new model."
        )
    if base.folder is None or not (base.folder / WEIGHTS_FILE).is_file():
        default = backbone_encoder("glands", None)
        own = {name: getattr(default.preprocessing, name) for name in ("input_px", "mean", "std")}
        return replace(default, preprocessing=base.preprocessing.model_copy(update=own), base=base)
    pretrained = find_pretrained(base, pretrained=True)
    weights = load_file(base.folder / WEIGHTS_FILE)
    head = np.column_stack([weights["head.weight"], weights["head.bias"]]).astype(np.float32)
    head /= base.card.calibration.temperature
    return Encoder(pretrained, pretrained.resolved.backbone, base.preprocessing, base, head)


def _side_um(scale: str | float) -> float:
    if isinstance(scale, str):
        if scale not in SCALES:
            raise UsageError(f"The scale cannot be '{scale}'. {suggest(scale, SCALES)}")
        return SCALES[scale]
    if not _SIDES_UM[0] <= scale <= _SIDES_UM[1]:
        raise UsageError("A scale in µm must be from {} to {:,}.".format(*_SIDES_UM))
    return scale
