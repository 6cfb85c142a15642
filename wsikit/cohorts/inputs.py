"""Gather what to classify: slides, images, folders of them, and tables of paths."""

import os
from collections.abc import Iterable
from pathlib import Path

from wsikit.cohorts.readers.columns import Columns
from wsikit.cohorts.readers.paths import existing
from wsikit.cohorts.readers.rows import open_listing, to_samples
from wsikit.cohorts.readers.tables import is_table
from wsikit.cohorts.samples import Sample
from wsikit.errors import UsageError
from wsikit.slides.discovery import find_slides


def collect_inputs(paths: Iterable[str | Path]) -> list[Sample]:
    """Every input once, in the order given, with an absolute path.

    A table's row is kept though its file is missing, so that it fails alone and is reported.
    """
    unique: dict[object, Sample] = {}
    for given in paths:
        for sample in _expand(existing(given)):
            key = os.path.realpath(sample.path), sample.region
            first = unique.setdefault(key, sample)
            if first.source and sample.source and _facts(first) != _facts(sample):
                raise UsageError(
                    f"{sample.source} lists {sample.title} again with another patient, slide, "
                    "annotation or mpp. Keep one row."
                )
            if sample.source and not first.source:  # A row knows more than a folder does.
                unique[key] = sample
    return list(unique.values())


def _expand(path: Path) -> list[Sample]:
    if is_table(path):
        return to_samples(open_listing(path, Columns()), Columns())
    files = find_slides(path) if path.is_dir() else [path]
    if not files:
        raise UsageError(f"{path} holds no slides or images.")
    return [Sample(file.absolute(), str(file)) for file in files]


def _facts(sample: Sample) -> tuple[object, ...]:
    return sample.stain_group, sample.annotation, sample.mpp
