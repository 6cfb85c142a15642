"""Turn the slides of a cohort into labelled tiles, to train or to score tile by tile."""

from collections import Counter
from dataclasses import replace
from functools import partial

import numpy as np

from wsikit.cohorts.cohort import Cohort
from wsikit.cohorts.findings import Finding, count, slide_notes
from wsikit.cohorts.labels import LabelMap, spellings
from wsikit.cohorts.samples import Sample
from wsikit.errors import WsikitError
from wsikit.interface.progress import SILENT, Progress
from wsikit.pipeline.execution.runner import Runner
from wsikit.pipeline.run_options import RunOptions
from wsikit.planning.outlines import labelled_regions, outlined_tiles, tissue_tiles
from wsikit.slides.geometry import Box
from wsikit.slides.opening import open_slide
from wsikit.tiling.grid import TileSpec


def as_labelled_tiles(
    cohort: Cohort,
    spec: TileSpec,
    *,
    mpp: float | None = None,
    outside: str | None = None,
    label_map: LabelMap | None = None,
    run_options: RunOptions | None = None,
    progress: Progress = SILENT,
) -> Cohort:
    """Replace each slide by its tiles, which stay in its group. Images and regions are kept.

    Outlines label a slide's tiles, and `outside` is the class of tissue beyond them. A slide with
    no annotation gives its own label to all its tissue. `label_map` applies to the outlines.
    """
    label_map = label_map or LabelMap()
    slides = {
        index: sample
        for index, (sample, facts) in enumerate(zip(cohort.samples, cohort.facts, strict=True))
        if sample.annotation is not None or (facts.is_whole_slide and sample.region is None)
    }
    cut_slides = {}
    run_options = (run_options or RunOptions()).in_process_by_default()
    with Runner(run_options, progress=progress) as runner:
        answers = runner.map(partial(_cut_slide, spec, mpp, outside), list(slides.values()))
        for index, answer in zip(slides, answers, strict=True):
            cut_slides[index] = answer
            progress.advance("Labelling tiles", len(cut_slides), len(slides))

    samples: list[Sample] = []
    origins: list[int] = []
    ignored: Counter[str] = Counter()
    not_outlined: list[str] = []
    blank: list[str] = []
    noted: list[tuple[str, list[str]]] = []
    for index, sample in enumerate(cohort.samples):
        tiles, notes = cut_slides.get(index, ([sample], []))
        if sample.annotation is not None:
            noted.append((sample.name, notes))
            tiles = _mapped(tiles, label_map, sample.label, ignored)
        elif index in cut_slides:
            title = f"{sample.name} ({sample.label})"
            if tiles:
                not_outlined.append(title)
            else:
                blank.append(title)
        samples += tiles
        origins += [index] * len(tiles)
    if not samples:
        raise WsikitError("No labelled tile is left to work with. Ignore fewer classes.")

    findings = [
        Finding("note", f"Left out {count(tiles, 'tile')} outlined as '{name}', as asked.")
        for name, tiles in ignored.items()
    ]
    findings += slide_notes(noted)
    if not_outlined:
        unmarked = count(len(not_outlined), "slide")
        message = f"Every tile takes its slide's label on {unmarked} not outlined."
        findings.append(Finding("warning", message, tuple(not_outlined)))
    if blank:
        message = f"Left out {count(len(blank), 'slide')} with no tissue."
        findings.append(Finding("warning", message, tuple(blank)))
    for finding in findings:
        progress.note(str(finding))
    spelled = spellings(str(sample.label) for sample in samples)
    samples = [replace(sample, label=spelled[str(sample.label)]) for sample in samples]
    return replace(cohort.select(np.array(origins), samples), findings=cohort.findings + findings)


def _cut_slide(
    spec: TileSpec, mpp: float | None, outside: str | None, sample: Sample
) -> tuple[list[Sample], list[str]]:
    """Return a labelled row for each tile of a slide, and the notes on its outlines."""
    with open_slide(sample.path, mpp=mpp, override_mpp=sample.mpp) as slide:
        if sample.annotation is None:
            boxes = tissue_tiles(slide, sample, spec).grid.boxes_level0
            return [replace(sample, region=Box(*box)) for box in boxes.tolist()], []
        plan, labels = outlined_tiles(slide, sample, spec, outside)
    # The slide's own notes are said later, when its tiles are planned.
    notes = [note for note in plan.notes if note not in slide.notes]
    return labelled_regions(sample, plan, labels), notes


def _mapped(
    tiles: list[Sample], label_map: LabelMap, row_label: str | None, ignored: Counter[str]
) -> list[Sample]:
    """Return outlined tiles under their mapped labels, and count in `ignored` those left out."""
    drawn = {str(tile.label) for tile in tiles}
    # The row's own label has been through the map already.
    mapped = {name: name if name == row_label else label_map.apply(name) for name in drawn}
    kept = []
    for tile in tiles:
        label = mapped[str(tile.label)]
        if label:
            kept.append(replace(tile, label=label))
        else:
            ignored[str(tile.label)] += 1
    return kept
