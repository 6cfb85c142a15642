"""Turn the slides of a cohort into labelled tiles, to train or to score tile by tile."""

from collections import Counter
from dataclasses import replace

import numpy as np

from wsikit.cohorts.cohort import Cohort
from wsikit.cohorts.findings import Finding, count, slide_notes
from wsikit.cohorts.labels import ClassMap, spellings
from wsikit.cohorts.samples import Sample
from wsikit.errors import WsikitError
from wsikit.interface.progress import SILENT, Progress
from wsikit.planning.outlines import labelled_regions, outlined_tiles, tissue_tiles
from wsikit.slides.geometry import Box
from wsikit.slides.opening import open_slide
from wsikit.tiling.grid import TileSpec


def label_tiles(
    cohort: Cohort,
    spec: TileSpec,
    *,
    mpp: float | None = None,
    outside: str | None = None,
    class_map: ClassMap | None = None,
    progress: Progress = SILENT,
) -> Cohort:
    """Replace each slide by its tiles, which stay in its group. Images and regions are kept.

    Outlines label a slide's tiles, and `outside` is the class of tissue beyond them. A slide with
    no annotation gives its own label to all its tissue. `class_map` applies to the outlines.
    """
    class_map = class_map or ClassMap()
    samples: list[Sample] = []
    origins: list[int] = []
    ignored: Counter[str] = Counter()
    whole: list[str] = []
    blank: list[str] = []
    noted: list[tuple[str, list[str]]] = []
    for index, (sample, fact) in enumerate(zip(cohort.samples, cohort.facts, strict=True)):
        tiles = [sample]
        if sample.annotation is not None:
            with open_slide(sample.path, mpp=mpp, override_mpp=sample.mpp) as slide:
                plan, labels = outlined_tiles(slide, sample, spec, outside)
            drawn = labelled_regions(sample, plan, labels)
            # The slide's own notes are said later, when its tiles are planned.
            noted.append((sample.name, [note for note in plan.notes if note not in slide.notes]))
            # The row's own label has been through the map already.
            names = {
                name: name if name == sample.label else class_map.apply(name)
                for name in {str(tile.label) for tile in drawn}
            }
            ignored.update(str(tile.label) for tile in drawn if not names[str(tile.label)])
            tiles = [replace(each, label=new) for each in drawn if (new := names[str(each.label)])]
        elif fact.is_whole_slide and sample.region is None:
            with open_slide(sample.path, mpp=mpp, override_mpp=sample.mpp) as slide:
                boxes = tissue_tiles(slide, sample, spec).grid.boxes_level0
            tiles = [replace(sample, region=Box(*box)) for box in boxes.tolist()]
            (whole if tiles else blank).append(f"{sample.name} ({sample.label})")
        samples += tiles
        origins += [index] * len(tiles)
        progress.advance("Labelling tiles", index + 1, len(cohort))
    if not samples:
        raise WsikitError("No labelled tile is left to work with. Ignore fewer classes.")

    findings = [
        Finding("note", f"Left out {count(tiles, 'tile')} outlined as '{name}', as asked.")
        for name, tiles in ignored.items()
    ]
    findings += slide_notes(noted)
    if whole:
        message = (
            f"Every tile takes its slide's label on {count(len(whole), 'slide')} not outlined."
        )
        findings.append(Finding("warning", message, tuple(whole)))
    if blank:
        message = f"Left out {count(len(blank), 'slide')} with no tissue."
        findings.append(Finding("warning", message, tuple(blank)))
    for finding in findings:
        progress.note(str(finding))
    spelled = spellings(str(sample.label) for sample in samples)
    samples = [replace(sample, label=spelled[str(sample.label)]) for sample in samples]
    return replace(cohort.select(np.array(origins), samples), findings=cohort.findings + findings)
