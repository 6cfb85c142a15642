"""Gather what to classify: slides, images, folders of them, and tables of paths."""

import os
from collections.abc import Iterable

from wsikit.cohorts.readers.columns import Columns
from wsikit.cohorts.readers.feature_folders import FeatureIndex, file_index, slides_or_features
from wsikit.cohorts.readers.paths import FileIndex
from wsikit.cohorts.readers.patients import (
    columns_of_slides,
    complete_and_filter,
    open_patient_table,
)
from wsikit.cohorts.readers.rows import open_listing, to_samples
from wsikit.cohorts.readers.tables import PathLike, Table, is_table, path_or_table
from wsikit.cohorts.samples import Sample
from wsikit.errors import UsageError
from wsikit.files.spreadsheet import DataFrame
from wsikit.slides import resolution
from wsikit.slides.remote.paths import real_name
from wsikit.slides.slide import Slide

Input = PathLike | Slide | Sample | DataFrame
Inputs = Input | Iterable[Input]


def listed(inputs: Inputs) -> list[Input]:
    if isinstance(inputs, str | os.PathLike | Slide | Sample | DataFrame):
        return [inputs]
    return list(inputs)


def sample_of(slide: Slide) -> Sample:
    """Return an open slide as an input, with the resolution that it was given."""
    is_overruled = slide.mpp != slide.reader.mpp
    # Giving 1 µm/px for a file that states it says that it is no writer's default.
    is_confirmed = slide.given_mpp is not None and resolution.is_default(slide.mpp)
    given = slide.mpp[0] if slide.mpp and (is_overruled or is_confirmed) else None
    return Sample(slide.path.absolute(), str(slide.path), mpp=given)


def collect_inputs(inputs: Inputs, columns: Columns | None = None) -> list[Sample]:
    """Return every input once, in the order given, with an absolute path.

    A table's row is kept though its file is missing, so that it fails alone and is reported.
    """
    unique: dict[object, Sample] = {}
    columns = columns or Columns()
    index = file_index(columns)
    patients = open_patient_table(columns)
    slide_columns = columns_of_slides(columns, patients)
    samples = []
    for given in listed(inputs):
        samples += _expand(given, slide_columns, index)
    if samples:
        samples = complete_and_filter(samples, patients, columns, [], read_barcodes=False)
    for sample in samples:
        key = real_name(sample.path), sample.region
        first = unique.setdefault(key, sample)
        known = _facts(first)
        stated = _facts(sample)
        if known and stated and stated != known:
            raise UsageError(
                f"{sample.source or 'The call'} lists {sample.title} again with another patient, "
                "slide, annotation or mpp. Keep one row."
            )
        if stated and not known:  # A row knows more than a folder does.
            unique[key] = sample
    if not unique:
        raise UsageError("There is no input. Give a slide, a folder or a table of paths.")
    return list(unique.values())


def _expand(given: Input, columns: Columns, index: FileIndex | None) -> list[Sample]:
    """Return the samples of one input: a table's rows, a folder's files, or itself."""
    if isinstance(given, Slide):
        return [sample_of(given)]
    if isinstance(given, Sample):
        return [given]
    path = path_or_table(given)
    if isinstance(path, Table) or is_table(path):
        return to_samples(open_listing(path, columns), columns, index)
    files = slides_or_features(path) if path.is_dir() else [path]
    if not files:
        raise UsageError(f"{path} holds no slides or images.")
    samples = [Sample(file.absolute(), str(file)) for file in files]
    return index.redirect(samples) if isinstance(index, FeatureIndex) else samples


def _facts(sample: Sample) -> tuple[object, ...] | None:
    """Return what is stated of a sample that bears on its result, or `None` for a bare file."""
    facts = sample.stain_group, sample.annotation, sample.mpp
    return facts if sample.source or any(facts) else None
