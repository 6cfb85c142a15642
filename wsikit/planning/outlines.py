"""Turn a slide and its outlines into labelled regions, for `train`, `evaluate` and `tile`."""

from dataclasses import replace

from wsikit.cohorts.samples import Sample
from wsikit.errors import WsikitError
from wsikit.slides.geometry import Box
from wsikit.slides.slide import Slide
from wsikit.tiling.annotations import label_tiles, read_annotations
from wsikit.tiling.grid import TileGrid, TileSpec, lay_grid
from wsikit.tiling.tissue import find_tissue, keep_tissue


def outlined_tiles(
    slide: Slide, sample: Sample, spec: TileSpec, outside: str | None = None
) -> tuple[TileGrid, list[str]]:
    """The tissue tiles that the sample's outlines label, and their classes.

    Outlines are drawn loosely, so the glass inside them is left out. The row's own label names
    the outlines only where the file names none.
    """
    assert sample.annotation is not None
    if spec.mpp is not None:
        slide.require_resolution(spec.mpp)
    annotations = read_annotations(sample.annotation, slide)
    box = sample.region or slide.bounds
    grid = keep_tissue(lay_grid(box, slide.mpp, spec), find_tissue(slide, box))
    labels = label_tiles(grid, annotations, outside=outside, unnamed=sample.label)
    if not any(labels):
        raise WsikitError(
            f"No outline in {sample.annotation} covers half a tile of tissue on {slide.path}. "
            "Check that they belong together, or use smaller tiles."
        )
    return grid.select([it is not None for it in labels]), list(filter(None, labels))


def outlined_samples(
    slide: Slide, sample: Sample, spec: TileSpec, outside: str | None = None
) -> list[Sample]:
    """`outlined_tiles` as rows that each have a `region` and a `label`."""
    grid, labels = outlined_tiles(slide, sample, spec, outside)
    return [
        replace(sample, label=label, region=Box(*box), annotation=None)
        for box, label in zip(grid.boxes_level0.tolist(), labels, strict=True)
    ]
