"""Find the model that made a result, and see a tile again as it did."""

from pathlib import Path

import numpy as np

from wsikit.errors import WsikitError
from wsikit.models.loading import Model, bundled_names, load_model, model_folder
from wsikit.planning.stains import GroupStain
from wsikit.results.store import Result
from wsikit.slides.geometry import Box
from wsikit.slides.slide import Slide
from wsikit.stain.macenko import StainFit, stain_matrix
from wsikit.tiling.windows import read_boxes, window_boxes


def model_of(result: Result) -> Model:
    """The very model that made a result.

    Anyone may have written the result, so it may name only a model that holds no code.
    """
    provenance = result.header.provenance
    folder = Path(str(provenance.recorded.get("model_folder")))
    places: list[str | Path] = [folder] if model_folder(folder) else []
    for place in places + [name for name in bundled_names() if name == provenance.model]:
        try:
            model = load_model(place)
        except WsikitError:
            continue
        if model.digest == provenance.settings.get("model_digest"):
            return model
    raise WsikitError(
        f"The model {provenance.model} that made this result has moved or changed, or is an "
        "ensemble or TorchScript. Classify the slide again with one wsikit model."
    )


def normalised(result: Result, pixels: np.ndarray) -> np.ndarray:
    """uint8 RGB in the colours that the model saw."""
    import torch

    from wsikit.stain.batches import restain

    matrix = torch.tensor(_stain_matrix(result))
    windows = torch.tensor(_as_read(result, pixels[None]))
    return (restain(windows, matrix[None])[0] * 255).round().byte().numpy()


def explain_tile(
    result: Result, slide: Slide, box: Box
) -> tuple[str, list[tuple[Box, np.ndarray]]]:
    """The method's name, and the map of each window that the model saw for a tile."""
    from wsikit.inference.explaining import explain_windows

    model, mpp = model_of(result), result.header.source.mpp
    seen = model.preprocessing
    window = np.array(seen.window_px or box[2:], float)
    if seen.mpp is not None and mpp is not None:
        window *= seen.mpp / np.array(mpp)
    boxes = window_boxes(np.array([box]), (window[0], window[1]))[0]
    pixels, _ = read_boxes(slide, boxes, seen.read_px)
    method, maps = explain_windows(model, _as_read(result, pixels), _stain_matrix(result))
    return method, [(Box(*each), values) for each, values in zip(boxes, maps, strict=True)]


def _as_read(result: Result, windows: np.ndarray) -> np.ndarray:
    return GroupStain.stored(result.header.stain).correct(windows.copy())


def _stain_matrix(result: Result) -> np.ndarray:
    fit, target = ((result.header.stain or {}).get(key) for key in ("fit", "target"))
    return stain_matrix(fit and StainFit(**fit), target and StainFit(**target))
