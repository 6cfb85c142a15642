"""One image or slide, before and after stain normalisation."""

from pathlib import Path

import numpy as np
import torch

from wsikit.errors import WsikitError
from wsikit.models.card import Preprocessing
from wsikit.models.loading import Model
from wsikit.planning.stains import fit_slide, other_stain
from wsikit.results.pictures.sheets import check_new_picture, save_sheet
from wsikit.slides.opening import open_slide
from wsikit.stain.batches import restain
from wsikit.stain.macenko import REFERENCE, StainFit, stain_matrix
from wsikit.stain.tint import remove_tint

_SIDE_PX = 1024
_ANY_IMAGE = Preprocessing(scale="whole_image", input_px=_SIDE_PX, mean=(0, 0, 0), std=(1, 1, 1))


def normalize(
    path: Path, out: Path, model: Model | None = None, overwrite: bool = False
) -> StainFit:
    """Draw the picture `out`, and return the fit. The target is the model's, or the usual one."""
    check_new_picture(out, overwrite)
    with open_slide(path) as slide:
        slide.require_brightfield()
        fitted_as = model.preprocessing if model and slide.mpp else _ANY_IMAGE
        stain = fit_slide(slide, None, fitted_as)
        if reason := other_stain(slide, stain, photograph=not slide.is_whole_slide):
            raise WsikitError(f"{path} {reason}. Normalising is for H&E: give an H&E image.")
        before = slide.thumbnail(_SIDE_PX)
    if stain.fit is None:
        raise WsikitError(f"{path}: no stain could be fitted: {stain.unfitted_because}.")
    target = model.preprocessing.stain_target if model else None
    matrix = torch.from_numpy(stain_matrix(stain.fit, target or REFERENCE))
    after = restain(torch.tensor(remove_tint(before[None], stain.glass)), matrix[None])[0].numpy()
    towards = f"the target of {model.name}" if model and target else "the reference target"
    panels = [("Before", before), ("After", np.round(after * 255).astype(np.uint8))]
    save_sheet(out, f"{path.name}: Macenko, to {towards}", panels, columns=2)
    return stain.fit
