"""Apply stain matrices to batches, on whichever device holds them."""

import logging
from typing import Literal

import numpy as np
import torch
from numpy.typing import ArrayLike

from wsikit.errors import UsageError
from wsikit.interface.keywords import public
from wsikit.stain.macenko import REFERENCE, StainFit, UnfittableError, fit_macenko, stain_matrix
from wsikit.stain.vahadane import fit_vahadane

_FITTED_PIXELS = 300_000
_PIXELS_AT_ONCE = 4_000_000


@public
def normalize_stain(
    pixels: "ArrayLike",
    *,
    stain: Literal["macenko", "vahadane"] = "macenko",
    target: "StainFit | ArrayLike | None" = None,
) -> np.ndarray:
    """Fit the two stains of H&E pixels, and give them the colours of a target.

    For a slide's tiles use `plan_tiles`, which fits the whole slide: a tile's own fit follows its
    cells as well as its stain.

    Parameters
    ----------
    pixels : array_like
        uint8 RGB, (H, W, 3) or (N, H, W, 3). Several images share one fit.
    stain : {"macenko", "vahadane"}
        The method of Macenko et al., ISBI 2009, or of Vahadane et al., IEEE TMI 2016.
    target : array_like or StainFit, optional
        An image, or a model's `preprocessing.stain_target`. By default, that of `plan_tiles`.

    Returns
    -------
    numpy.ndarray
        uint8, of the same shape. Pixels that do not show two stains, such as bare glass, come back
        as they were, with a logged warning.

    Examples
    --------
    >>> pixels = wsikit.open_slide("slide.svs").read_region((500, 400), (256, 256), mpp=0.5)
    >>> wsikit.normalize_stain(pixels).shape
    (256, 256, 3)
    """

    def fit(image: np.ndarray) -> StainFit:
        colours = image.reshape(-1, 3)
        if len(colours) > _FITTED_PIXELS:
            colours = np.random.default_rng(0).choice(colours, _FITTED_PIXELS)
        return fit_macenko(colours) if stain == "macenko" else fit_vahadane(colours)

    image = _rgb(pixels, "pixels")
    try:
        goal = target if isinstance(target, StainFit | None) else fit(_rgb(target, "target"))
    except UnfittableError as error:
        raise UsageError(f"target does not show two stains: {error}.") from None
    try:
        matrix = stain_matrix(fit(image), goal or REFERENCE)
    except UnfittableError as error:
        logging.getLogger(__name__).warning("The pixels are not normalised: %s.", error)
        return image.copy()
    # As one row of pixels in several parts, so that the floats of a large image fit in memory.
    row = image.reshape(1, 1, -1, 3)
    parts = np.array_split(row, image.size // _PIXELS_AT_ONCE + 1, axis=2)
    restained = [restain_bytes(part, matrix) for part in parts]
    return np.concatenate(restained, axis=2).reshape(image.shape)


def restain(windows: torch.Tensor, matrices: torch.Tensor) -> torch.Tensor:
    """Apply (N, 3, 3) stain matrices to uint8 (N, H, W, 3), and return float32 from 0 to 1."""
    # The sign of the optical density cancels between the logarithm and the exponential.
    log_light = windows.flatten(1, 2).float().add_(1).div_(256).log_()
    # Autocast would round the product to half precision.
    with torch.autocast(windows.device.type, enabled=False):
        light = torch.bmm(log_light, matrices).exp_()
    return light.mul_(256 / 255).sub_(1 / 255).clamp_(0, 1).view(windows.shape)


def restain_bytes(windows: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Apply one stain matrix to uint8 (N, H, W, 3), and return uint8 again."""
    if np.array_equal(matrix, np.eye(3)):
        return windows
    matrices = torch.tensor(matrix).expand(len(windows), 3, 3)
    return restain(torch.tensor(windows), matrices).mul_(255).round_().byte().numpy()


def _rgb(given: ArrayLike, name: str) -> np.ndarray:
    """Return an argument as an array, and refuse one that is not uint8 RGB."""
    image = np.asarray(given)
    if image.dtype != np.uint8 or image.ndim not in (3, 4) or image.shape[-1] != 3:
        raise UsageError(
            f"{name} must be uint8 RGB, (H, W, 3) or (N, H, W, 3), not {image.dtype} {image.shape}."
        )
    return np.ascontiguousarray(image)
