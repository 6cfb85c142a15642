"""Turn stored samples of any bit depth into 8-bit RGB."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from wsikit.errors import WsikitError

WHITE = 255
# A few hot pixels must not set the scale.
_BRIGHTEST_SHARE = 0.9995
# Resizing and sharpening leave floats a little over white.
_FLOAT_OVERSHOOT = 1.25
# A dim picture may leave this many of the bits that its header states unused.
_MOST_UNUSED_BITS = 2


@dataclass(frozen=True)
class Depth:
    """How samples are scaled: `white` is a full one, and `alpha` says the last is opacity."""

    white: float = WHITE
    alpha: bool = False

    def to_rgb(self, samples: np.ndarray) -> np.ndarray:
        """Return (H, W, C) samples as uint8 RGB: the first three channels, over white."""
        if samples.dtype.kind == "f" or self.white < WHITE:
            scaled = np.nan_to_num(samples * np.float32(WHITE / self.white), nan=WHITE)
            samples = scaled.round().clip(0, WHITE).astype(np.uint8)
        elif samples.dtype != np.uint8:
            shift = int(self.white).bit_length() - 8
            samples = (samples >> shift).clip(0, WHITE).astype(np.uint8)
        if self.alpha:
            opacity = samples[..., -1:]
            samples = samples[..., :-1]
            if opacity.min() < WHITE:
                ink = (WHITE - samples).astype(np.uint16) * opacity
                samples = (WHITE - (ink + WHITE // 2) // WHITE).astype(np.uint8)
        if samples.shape[2] < 3:
            return samples[..., :1].repeat(3, axis=2)
        return samples[..., :3]


def check_samples(path: Path, dtype: np.dtype | None) -> None:
    """Refuse samples of a type that cannot be shown as colours."""
    if dtype is None or dtype.kind not in "uif" or dtype == np.int8:
        raise WsikitError(f"{path} holds {dtype} values. Save it as 8-bit or 16-bit RGB.")


def measure_white(samples: np.ndarray, stated_bits: int = 0) -> float:
    """Return the top of the smallest range that holds (N, C) samples.

    Cameras put 10 to 14 bits in 16, and a header may not say so, or say 12 of values that were
    stretched. Brightfield comes near white, so the pixels tell.
    """
    if samples.dtype == np.uint8:
        return 2**stated_bits - 1 if 0 < stated_bits < 8 else WHITE
    is_float = samples.dtype.kind == "f"
    top = math.inf if is_float else np.iinfo(samples.dtype).max
    # A converter's white padding says nothing of the camera.
    is_scanned = samples.min(axis=1) < top
    values = samples.max(axis=1)[is_scanned]
    values = values[(values > 0) & np.isfinite(values)]
    if not len(values):
        return 1.0 if is_float else top
    brightest = float(np.quantile(values, _BRIGHTEST_SHARE, method="lower"))
    if is_float:
        if brightest < 2:  # They run from 0 to 1.
            return 1.0
        brightest /= _FLOAT_OVERSHOOT
    bits = max(int(brightest).bit_length(), 8)
    if bits < stated_bits <= bits + _MOST_UNUSED_BITS and stated_bits < 8 * samples.itemsize:
        bits = stated_bits
    return 2**bits - 1
