"""Classify the open slide as the panel asks. It takes long, and needs no Qt."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from wsikit.models.loading import load_model
from wsikit.progress import Progress
from wsikit.slides.slide import Slide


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
