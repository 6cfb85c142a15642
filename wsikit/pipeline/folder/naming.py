"""Choose a results folder for someone who has named only the place above it."""

import hashlib
from pathlib import Path

import shapely

from wsikit.models.model import Model


def folder_for(
    root: Path, model: Model, region: shapely.Geometry | None, **options: object
) -> Path:
    """A results folder belongs to one model and its options, so each set gets its own."""
    outline = region and shapely.to_wkt(region, rounding_precision=1)
    settings = model.digest, model.card.rule, sorted(options.items()), outline
    key = hashlib.sha256(repr(settings).encode()).hexdigest()[:6]
    stem = "".join(char if char.isalnum() else "_" for char in model.name[:60])
    return root / f"{stem}{'-region' if region else ''}-{key}"
