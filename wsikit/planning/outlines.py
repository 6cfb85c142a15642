"""Turn a slide and its outlines into labelled regions, for `train`, `evaluate` and `tile`."""

from dataclasses import replace

from wsikit.cohorts.samples import Sample
from wsikit.errors import WsikitError
from wsikit.planning.plan import TilePlan
from wsikit.planning.planner import plain_grid, plan_slide
from wsikit.slides.geometry import Box
from wsikit.slides.slide import Slide
from wsikit.tiling.annotations import label_tiles, read_annotations, require_on_tissue
from wsikit.tiling.grid import TileSpec


def tissue_tiles(slide: Slide, sample: Sample, spec: TileSpec) -> TilePlan:
    """Return the plan of the tiles on tissue, whatever the sample's label."""
    return plan_slide(slide, replace(sample, label=None), *plain_grid(spec), shown=False)


def outlined_tiles(
    slide: Slide, sample: Sample, spec: TileSpec, outside: str | None = None
) -> tuple[TilePlan, list[str]]:
    """Return the tissue tiles that the sample's outlines label, and their classes.

    Outlines are drawn loosely, so the glass inside them is left out. The row's own label names
    the outlines only where the file names none.
    """
    assert sample.annotation is not None
    annotations = read_annotations(sample.annotation, slide)
    plan = tissue_tiles(slide, sample, spec)
    labels = label_tiles(plan.grid, annotations, outside=outside, unnamed=sample.label)
    if not any(labels):
        raise WsikitError(
            f"No outline in {sample.annotation} covers half a tile of tissue on {slide.path}. "
            "Check that they belong together, or use smaller tiles."
        )
    require_on_tissue(plan.grid, annotations, slide.mpp)
    plan = plan.with_notes(*annotations.notes, *annotations.class_notes)
    return plan.select([label is not None for label in labels]), list(filter(None, labels))


def outlined_samples(
    slide: Slide, sample: Sample, spec: TileSpec, outside: str | None = None
) -> list[Sample]:
    """Return `outlined_tiles` as rows that each have a `region` and a `label`."""
    return labelled_regions(sample, *outlined_tiles(slide, sample, spec, outside))


def labelled_regions(sample: Sample, plan: TilePlan, labels: list[str]) -> list[Sample]:
    """Return a row for each tile of the sample's plan, with its `region` and its `label`."""
    return [
        replace(sample, label=label, region=Box(*box), annotation=None)
        for box, label in zip(plan.boxes_level0.tolist(), labels, strict=True)
    ]
