"""Read a cohort's annotation files as training would, for `wsikit check`."""

from collections import Counter
from collections.abc import Iterator

from wsikit.cohorts.cohort import Cohort
from wsikit.cohorts.findings import Finding, count
from wsikit.cohorts.labels import ClassMap, spellings
from wsikit.cohorts.samples import Sample
from wsikit.errors import WsikitError
from wsikit.progress import Progress
from wsikit.slides.opening import open_slide
from wsikit.tiling.annotations import read_annotations


def outline_findings(cohort: Cohort, class_map: ClassMap, progress: Progress) -> Iterator[Finding]:
    """The files that cannot label their slides, and the classes that the others draw."""
    outlined = [sample for sample in cohort.samples if sample.annotation]
    faults, drawn = [], []
    for done, sample in enumerate(outlined, start=1):
        try:
            drawn.append(_classes(sample))
        except WsikitError as error:
            faults.append(str(error))
        progress.advance("Checking outlines", done, len(outlined))
    if faults:
        message = f"Found {count(len(faults), 'annotation file')} that cannot be used."
        yield Finding("error", message, tuple(faults))
    spelled = spellings(name for names in drawn for name in names)
    slides = Counter(name for names in drawn for name in {spelled[each] for each in names})
    lines = []
    for name in sorted(slides, key=str.casefold):
        new = class_map.apply(name)
        fate = "" if new == name else f", read as '{new}'" if new else ", ignored"
        lines.append(f"{name}: on {count(slides[name], 'slide')}{fate}")
    if lines:
        yield Finding("note", f"The outlines have {count(len(lines), 'class')}.", tuple(lines))


def _classes(sample: Sample) -> list[str]:
    assert sample.annotation is not None
    with open_slide(sample.path) as slide:
        annotations = read_annotations(sample.annotation, slide)
    if sample.label is not None and not annotations.names_classes:
        return [sample.label]
    # A Region* with nothing in it is a slide that was reviewed and found clear, for --outside.
    if annotations.areas and not annotations.classes:
        raise WsikitError(
            f"No outline in {sample.annotation} has a class, nor has its row a label."
        )
    return annotations.classes
