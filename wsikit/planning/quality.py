"""Measures of a slide that make its answer doubtful, and the flags that they raise."""

import numpy as np

from wsikit.planning.plan import TilePlan
from wsikit.slides.slide import Slide
from wsikit.stain.macenko import StainFit
from wsikit.tiling.strokes import shows_a_line
from wsikit.tiling.windows import read_boxes

UNFITTED = "stain not fitted"

_PATCHES, _PATCH_PX, _PATCH_MPP = 32, 128, 0.5
_COARSEST_MPP = 0.6
_WIDE_STEP_PX = 8
_MIN_CONTRAST = 4
# Sharp H&E scores 0.26 to 0.41, and under 0.19 once blurred by a Gaussian of 1 µm.
_MIN_SHARPNESS = 0.19
_LIMITS: dict[str, dict[str, float]] = {
    "blur": {"blurred_fraction": 0.3},
    "pen": {"pen_fraction": 0.02},
    "stain far from target": {"stain_angle_degrees": 20, "stain_strength_ratio": 3},
}

Quality = dict[str, float | None]


def assess(slide: Slide, plan: TilePlan) -> tuple[Quality, list[str]]:
    """A measure that does not apply to this input is `None`."""
    angle, ratio = _stain_distance(plan.stain.fit, plan.stain.target)
    quality = {
        "blurred_fraction": _blurred_fraction(slide, plan),
        "pen_fraction": plan.tissue.pen_fraction if plan.tissue else None,
        "stain_angle_degrees": angle,
        "stain_strength_ratio": ratio,
    }
    flags = [
        flag
        for flag, limits in _LIMITS.items()
        if any((quality[name] or 0) > limit for name, limit in limits.items())
    ]
    if plan.tissue and "pen" not in flags:
        length_um = slide.mpp and max(np.multiply(plan.tissue.box[2:], slide.mpp))
        flags += ["pen"] * shows_a_line(plan.tissue.thumbnail, plan.tissue.mask, length_um)
    if len(plan.grid) and plan.stain.unfitted_because:
        flags.append(UNFITTED)
    if plan.other_stain:
        flags.append("not H&E")
    return quality, flags


def sharpness(patches: np.ndarray) -> np.ndarray:
    """For uint8 (N, H, W, 3), the mean change over one pixel against that over eight.

    The ratio does not follow the stain's strength. It is NaN where there is nothing to focus on.
    """
    grey = patches.mean(-1, dtype=np.float32)
    near, far = (
        np.abs(grey[:, step:] - grey[:, :-step]).mean((1, 2)) / 2
        + np.abs(grey[:, :, step:] - grey[:, :, :-step]).mean((1, 2)) / 2
        for step in (1, _WIDE_STEP_PX)
    )
    return near / np.where(far > _MIN_CONTRAST, far, np.nan)


def _blurred_fraction(slide: Slide, plan: TilePlan) -> float | None:
    """On a seeded sample of the tiles of an image that is fine enough to show it."""
    if len(plan.grid) < 2 or slide.mpp is None or max(slide.mpp) > _COARSEST_MPP:
        return None
    chosen = np.sort(np.random.default_rng(0).permutation(len(plan.grid))[:_PATCHES])
    boxes = plan.grid.select(chosen).boxes_level0
    size = _PATCH_PX * _PATCH_MPP / np.array(slide.mpp)
    boxes[:, :2], boxes[:, 2:] = (boxes[:, :2] + (boxes[:, 2:] - size) / 2).round(), size
    patches, readable = read_boxes(slide, boxes, (_PATCH_PX, _PATCH_PX))
    scores = sharpness(patches[readable])
    scores = scores[~np.isnan(scores)]
    return float(np.mean(scores < _MIN_SHARPNESS)) if len(scores) else None


def _stain_distance(
    fit: StainFit | None, target: StainFit | None
) -> tuple[float | None, float | None]:
    """For the worse of the two stains: the angle to the target's, and the ratio of strengths."""
    if fit is None or target is None:
        return None, None
    cosine = (fit.basis[:2] * target.basis[:2]).sum(1).min().clip(-1, 1)
    ratio = np.exp(np.abs(np.log(np.divide(fit.strengths, target.strengths))).max())
    return float(np.degrees(np.arccos(cosine))), float(ratio)
