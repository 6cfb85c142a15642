"""Classify whole-slide and microscopy images, and train and validate the models."""

from importlib import import_module
from typing import Any

__version__ = "0.2.0"

# Loaded on first use, because torch and Dask take seconds to import.
_HOMES = {
    "Model": "wsikit.models.model",
    "Result": "wsikit.results.store",
    "Sample": "wsikit.cohorts.samples",
    "Slide": "wsikit.slides.slide",
    "TileDataset": "wsikit.planning.dataset",
    "TilePlan": "wsikit.planning.plan",
    "TileScores": "wsikit.pipeline.scores",
    "aggregate": "wsikit.pipeline.aggregate",
    "compare": "wsikit.training.compare.run",
    "check": "wsikit.cohorts.check",
    "demo": "wsikit.pipeline.demo",
    "explain": "wsikit.pipeline.previews",
    "export": "wsikit.results.exports.formats",
    "info": "wsikit.pipeline.info",
    "normalize": "wsikit.pipeline.previews",
    "tile": "wsikit.pipeline.tiles",
    "embed": "wsikit.pipeline.embed",
    "find_tissue": "wsikit.tiling.tissue",
    "plan_tiles": "wsikit.planning.tiles",
    "predict": "wsikit.pipeline.predict",
    "WsikitError": "wsikit.errors",
    "classify": "wsikit.pipeline.classify",
    "evaluate": "wsikit.evaluation.evaluate",
    "load_model": "wsikit.models.loading",
    "open_result": "wsikit.results.store",
    "open_slide": "wsikit.slides.opening",
    "train": "wsikit.training.train",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'wsikit' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
