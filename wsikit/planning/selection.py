"""What a call asks to have run: its inputs, and the part of each."""

import hashlib
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self, TypeAlias

from shapely import Geometry

from wsikit.cohorts.inputs import Gathered, Inputs, collect_inputs, gather_inputs, listed
from wsikit.cohorts.readers.columns import Columns
from wsikit.cohorts.readers.tables import PathLike
from wsikit.cohorts.samples import Sample
from wsikit.errors import UsageError
from wsikit.interface.messages import Option
from wsikit.interface.progress import Progress
from wsikit.planning.options import TileOptions
from wsikit.slides.geometry import Box
from wsikit.slides.remote.paths import as_path
from wsikit.slides.slide import Slide
from wsikit.tiling.annotation_files import FILE_NAME

Region: TypeAlias = PathLike | tuple[float, float, float, float] | Geometry

FROM_TABLE = "annotation"
_PAIR_IN_TABLE = (
    f"Pair them in a table with the columns path and {FROM_TABLE}, and use "
    f"{Option('region', FROM_TABLE)}."
)


class Shard(NamedTuple):
    """One of several shares of a run's inputs. `number` counts from 1."""

    number: int = 1
    of: int = 1

    @classmethod
    def parse(cls, text: str | None) -> Self:
        """Return the shard that `I/N` names, or the one that has everything for None."""
        if text is None:
            return cls()
        match = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", text)
        if not match or not 1 <= int(match[1]) <= int(match[2]):
            raise UsageError(
                f"{Option('shard', text)} is not I/N with I from 1 to N, such as 3/8. Number the "
                "jobs from 1."
            )
        return cls(int(match[1]), int(match[2]))

    def has(self, sample: Sample) -> bool:
        """Return whether a sample is this shard's, whichever other inputs there are.

        A patient's slides stay together, as do the images that share a stain fit.
        """
        if self.of == 1:
            return True
        patient, slide = sample.stain_group or ("", "")
        digest = hashlib.sha256(os.fsencode(patient or slide or sample.name)).digest()
        return int.from_bytes(digest) % self.of == self.number - 1


@dataclass(frozen=True, kw_only=True)
class Selection(Gathered):
    single: bool
    """One slide that was named itself, and not by a folder or a table."""
    outlined: bool = False
    """Only tiles inside `shape`, or else inside each sample's `annotation`, are wanted."""
    shape: Geometry | None = None

    def options(self, options: TileOptions) -> TileOptions:
        return replace(options, outlined=self.outlined, shape=self.shape)


def path_texts(given: PathLike | Iterable[PathLike]) -> list[str]:
    """Return one path or several as a list of texts."""
    paths = [given] if isinstance(given, str | os.PathLike) else given
    return [os.fspath(path) for path in paths]


def select(
    inputs: Inputs, region: Region | None = None, columns: Columns | None = None
) -> Selection:
    """Return the samples that a call's inputs name, each kept to `region`."""
    given = listed(inputs)
    samples = _as_samples(given) or collect_inputs(given, columns)
    return _kept_to(Gathered(samples), given, region)


def select_for_run(
    inputs: Inputs, region: Region | None, columns: Columns, timeout_s: float, progress: Progress
) -> Selection:
    """Return what `select` does, for a run that goes on when an input cannot be reached."""
    given = listed(inputs)
    samples = _as_samples(given)
    gathered = Gathered(samples) if samples else gather_inputs(given, columns, timeout_s, progress)
    return _kept_to(gathered, given, region)


def _as_samples(given: Sequence[object]) -> list[Sample]:
    """Return the inputs if they are all samples already, and else nothing."""
    ready = [entry for entry in given if isinstance(entry, Sample)]
    return ready if len(ready) == len(given) else []


def _kept_to(gathered: Gathered, given: Sequence[object], region: Region | None) -> Selection:
    samples = gathered.samples
    single = len(samples) == 1 and all(_is_itself(entry, samples[0]) for entry in given)
    selection = Selection(**vars(gathered), single=single)
    if region is None:
        return selection
    if isinstance(region, str | os.PathLike):
        return replace(selection, samples=_with_outlines(samples, region), outlined=True)
    if isinstance(region, Geometry):
        return replace(selection, outlined=True, shape=region)
    box = Box(*map(float, region))
    if not (box.width > 0 and box.height > 0) or any(sample.region for sample in samples):
        raise UsageError(
            f"{Option('region')} needs a size above 0, and inputs that have none of their own."
        )
    # The tables and folders list whole slides, so they say nothing of which boxes are wanted.
    boxes = [replace(sample, region=box) for sample in samples]
    return replace(selection, samples=boxes, listings=[])


def _is_itself(given: object, sample: Sample) -> bool:
    """Return whether an input is the sample's own file, and not a folder or a table."""
    if isinstance(given, str | os.PathLike):
        return as_path(given).resolve() == sample.path.resolve()
    return isinstance(given, Slide | Sample)


def _with_outlines(samples: list[Sample], region: PathLike) -> list[Sample]:
    """Return the samples with their files of outlines. One that has none fails alone, later."""
    if region == FROM_TABLE and any(sample.annotation for sample in samples):
        return samples
    path = as_path(region).absolute()
    slides = {sample.path for sample in samples}
    if path.is_file():
        if len(slides) > 1:
            raise UsageError(
                f"{Option('region', region)} outlines one slide, and there are {len(slides):,}. "
                f"Name a folder of outlines, or write {Option('region', FROM_TABLE)} for that "
                "column of a table."
            )
        return [replace(sample, annotation=path) for sample in samples]
    if not path.is_dir():
        raise UsageError(
            f"{Option('region', region)}: there is no such file or folder, nor a table with such "
            "a column."
        )
    outlines = pair_outlines(slides, path, _PAIR_IN_TABLE)
    return [replace(sample, annotation=outlines.get(sample.path)) for sample in samples]


def pair_outlines(slides: set[Path], folder: Path, mend: str) -> dict[Path, Path]:
    """Return the file in a folder that is named after each slide, for the slides that have one.

    `mend` ends the error for a file that fits several slides, or a slide that several files fit.
    """
    by_name = defaultdict(list)
    for file in sorted(folder.iterdir()):
        named = FILE_NAME.fullmatch(file.name)
        if named:
            by_name[_folded(named[1])].append(file)
    by_slide = {}
    for slide in slides:
        files = [file for name in _names(slide) for file in by_name.get(name, ())]
        if files:
            by_slide[slide] = files
    uses = Counter(file for files in by_slide.values() for file in files)
    for slide, files in by_slide.items():
        if len(files) > 1 or uses[files[0]] > 1:
            raise UsageError(
                f"It is unclear whether {files[0]} is the one outline file of {slide}. {mend}"
            )
    return {slide: files[0] for slide, files in by_slide.items()}


def _names(slide: Path) -> set[str]:
    """Return the names that a slide's file of outlines may have, less its suffix."""
    stem = _folded(slide.stem)
    return {_folded(slide.name), stem, stem.removesuffix(".ome")}


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()
