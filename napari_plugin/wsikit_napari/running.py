"""The library calls that take long, with no Qt. The panels run them as jobs."""

import csv
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np

from wsikit.errors import UsageError, WsikitError
from wsikit.models.loading import CARD_FILE, Model, bundled_names, load_model
from wsikit.progress import Progress
from wsikit.results.rules import Rule
from wsikit.results.store import Result
from wsikit.slides.geometry import Box
from wsikit.slides.slide import Slide
from wsikit.spreadsheet import unescape
from wsikit.stain.macenko import StainFit, stain_matrix
from wsikit.stain.reinhard import apply_reinhard
from wsikit.tiling.windows import read_boxes, window_boxes


@dataclass(frozen=True)
class Request:
    """What the classify panel asks for. None keeps the model's own setting."""

    model: str
    out: Path
    tile_px: int | None = None
    overlap_px: int = 0
    stain: str | None = None
    rule: str | None = None
    mpp: float | None = None


def classify_slide(
    slide: Slide, request: Request, outlines: Sequence[np.ndarray], progress: Progress
) -> Path:
    """Classify the slide, or what level-0 outlines enclose, and return the store's path.

    A results folder belongs to one model and its settings, so each set of them gets a subfolder.
    """
    import shapely

    from wsikit.cohorts.samples import Sample
    from wsikit.pipeline.classify import classify

    model = load_model(request.model)
    rings = [outline.round(1).tolist() for outline in outlines]
    shapes = [shapely.make_valid(shapely.Polygon(ring), method="structure") for ring in rings]
    settings = request.tile_px, request.overlap_px, request.stain, request.rule, request.mpp
    key = hashlib.sha256(repr((model.digest, model.card.rule, settings, rings)).encode())
    stem = "".join(char if char.isalnum() else "_" for char in model.name[:60])
    out = request.out / f"{stem}{'-region' if rings else ''}-{key.hexdigest()[:6]}"
    (row,) = classify(
        Sample(slide.path, slide.path.name, mpp=request.mpp),
        model,
        out,
        tile_px=request.tile_px,
        overlap_px=request.overlap_px,
        stain=request.stain,
        rule=request.rule,
        region=shapely.union_all(shapes) if shapes else None,
        progress=progress,
    )
    return row.open().path


def retrain(
    result: Result,
    original: Path | None,
    corrected: Path,
    out: Path,
    mpp: float | None,
    progress: Progress,
) -> Path:
    """Train the result's model again as it was trained, with the corrections under a folder.

    `mpp` is the resolution of the original images that state none.
    """
    from wsikit.results.exports import export
    from wsikit.training.settings import Settings
    from wsikit.training.train import train

    card = result.card
    if result.header.kind == "attention":
        raise UsageError("A slide-level model learns from slide labels, not from corrected tiles.")
    start = model_of(result).folder
    origins = card.training_data if original else "", "A reviewer's corrections"
    settings: dict[str, Any] = {
        "organ": card.organ,
        "credit": ". ".join(filter(None, origins)),
        "scale": card.preprocessing.scale,
        "positive": card.positive_class,
        "non_tissue": card.non_tissue_classes,
        "rule": card.rule,
        "stain": card.preprocessing.stain,
        "mpp": mpp,
        "target_mpp": card.preprocessing.mpp,
    }
    window = card.preprocessing.window_px
    if window is not None and window[0] == window[1]:
        settings["tile_size"] = window[0]
    recipe = card.training.keys() & Settings.model_fields.keys() - {"model", "name", "folds"}
    settings = {name: card.training[name] for name in recipe} | settings
    table = out.with_name(f"{out.name}-corrections-{datetime.now():%Y%m%d-%H%M%S}.csv")
    export(corrected, table, "corrections")
    if original is None:
        settings |= _kept_to_classes(settings, table)
    data = [table] if original is None else [original, table]
    return train(data, start, out, progress=progress, **settings).model.folder


def _kept_to_classes(settings: dict[str, Any], table: Path) -> dict[str, Any]:
    """The settings that name classes, less the classes that nobody corrected."""
    with table.open(encoding="utf-8", newline="") as file:
        labels = {unescape(row["label"]) for row in csv.DictReader(file)}
    target = Rule.parse(settings["rule"]).target
    return {
        "positive": settings["positive"] if settings["positive"] in labels else None,
        "non_tissue": [name for name in settings["non_tissue"] if name in labels],
        "rule": settings["rule"] if target is None or target in labels else None,
    }


def model_of(result: Result) -> Model:
    """The very model that made a result.

    Anyone may have written the result, so it may name only a model that holds no code.
    """
    provenance = result.header.provenance
    folder = Path(str(provenance.recorded.get("model_folder")))
    places: list[str | Path] = [folder] if (folder / CARD_FILE).is_file() else []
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
    moments = (result.header.stain or {}).get("lab")
    return apply_reinhard(windows, moments) if moments else windows


def _stain_matrix(result: Result) -> np.ndarray:
    fit, target = ((result.header.stain or {}).get(key) for key in ("fit", "target"))
    return stain_matrix(fit and StainFit(**fit), target and StainFit(**target))
