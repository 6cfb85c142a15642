"""What a viewer does with nuclei: try a field, click on one, and read the counts."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from wsikit.errors import UsageError
from wsikit.interface.progress import Progress
from wsikit.models.card import NUCLEI_UNET
from wsikit.pipeline.folder.state import Folder
from wsikit.results.colours import Colour
from wsikit.results.corrections.nuclei import (
    add_nucleus,
    reclassify_nucleus,
    remove_nucleus,
    teach_nucleus,
)
from wsikit.results.header import read_header
from wsikit.results.nuclei.counts import Counts
from wsikit.results.nuclei.table import UNCLASSED, Nuclei
from wsikit.results.store import Result
from wsikit.slides.geometry import Box
from wsikit.slides.slide import Slide

COARSEST_OUTLINED_MPP = 1.3
"""On a coarser screen, outlines would run together, and a map is shown in their place."""
_LONGEST_FIELD_UM = 800


class Effect(Enum):
    """What a click does to the nucleus under it."""

    LABEL = auto()
    """Gives it a label, or adds one with that label if there is none."""
    REMOVE = auto()
    TEACH = auto()


@dataclass(frozen=True)
class NucleusClick:
    """An edit at a level-0 point. `name` is the label, or the class that is taught."""

    x: float
    y: float
    effect: Effect
    name: str = ""

    def __call__(self, result: Result) -> None:
        if self.effect is Effect.REMOVE:
            remove_nucleus(result, self.x, self.y, publish=False)
        elif self.effect is Effect.TEACH:
            teach_nucleus(result, self.x, self.y, self.name, publish=False)
        elif result.nuclei.at(self.x, self.y) is None:
            add_nucleus(result, self.x, self.y, self.name, publish=False)
        else:
            reclassify_nucleus(result, self.x, self.y, self.name, publish=False)


@dataclass(frozen=True)
class KeptThresholds:
    """An edit that stores a result's thresholds. Its picture and its folder's tables follow."""

    thresholds: tuple[float, float, float]

    def __call__(self, result: Result) -> None:
        from wsikit.pipeline.aggregate import aggregate

        aggregate(result.path, thresholds=self.thresholds)
        result.header = read_header(result.path)


class HotSpotLine(NamedTuple):
    words: str
    centre_level0: tuple[float, float]


class TaughtRow(NamedTuple):
    """A row of the table of taught classes, as it is printed."""

    name: str
    colour: Colour
    examples: str
    nuclei: str
    positive_share: str


def field_in_view(slide: Slide, view: Box) -> Box:
    """Return the middle of a view: on the slide, and small enough to be counted at once."""
    if slide.mpp is None:
        raise UsageError("Nuclei are known by their size, so give the slide's resolution first.")
    middle = np.add(view[:2], np.divide(view[2:], 2))
    reach = np.minimum(view[2:], _LONGEST_FIELD_UM / np.array(slide.mpp)) / 2
    start = np.maximum(middle - reach, slide.bounds[:2]).round()
    end = np.minimum(middle + reach, np.add(slide.bounds[:2], slide.bounds[2:])).round()
    if (end <= start).any():
        raise UsageError("Bring some tissue to the middle of the view first.")
    return Box(*start.tolist(), *(end - start).tolist())


def try_field(slide: Slide, field: Box, assume_stain: str | None, progress: Progress) -> Nuclei:
    """Return the nuclei of one field. Nothing is stored."""
    from wsikit.pipeline.predict import predict

    found = predict(slide, NUCLEI_UNET, region=field, assume_stain=assume_stain, progress=progress)
    return found.nuclei


def countable_classes(result: Result | None) -> dict[str, str]:
    """Return the classes of a result's map, each with the `within` that counts nuclei in it."""
    if result is None or not result.kind.has_classes or result.header.is_unfamiliar:
        return {}
    # Naming the folder puts the counts of all its slides into one table.
    is_in_folder = Folder(result.path.parent).marker() is not None
    maps = result.path.parent if is_in_folder else result.path
    return {name: f"{maps}:{name}" for name in result.map.classes}


def count_line(nuclei: Nuclei) -> str:
    """Return the count, and for DAB the positive share and the H-score."""
    counts = nuclei.counts()
    if not nuclei.is_dab or counts.positive_share is None:
        return f"{counts.nuclei:,} nuclei in {'DAB' if nuclei.is_dab else 'H&E'}"
    positive = f"{counts.positive:,} of {counts.nuclei:,} nuclei"
    return f"{counts.positive_share:.1%} positive: {positive}\nH-score {counts.h_score:.0f}"


def hot_spot_of(result: Result) -> HotSpotLine | None:
    """Return the words for a result's hot spot and its level-0 centre, if it has one."""
    totals = result.header.totals
    centre = result.header.hot_spot_level0
    if centre is None:
        return None
    share = totals["hot_spot_positive_share"]
    return HotSpotLine(f"Hot spot: {share:.1%} of {totals['hot_spot_nuclei']:,} nuclei", centre)


def taught_rows(nuclei: Nuclei) -> list[TaughtRow]:
    """Return a row for each taught class. It has no figures while only examples have a class."""
    has_class = nuclei.classes != UNCLASSED
    is_learnt = bool((has_class & ~nuclei.is_example).any())
    rows = []
    for index, (name, colour) in enumerate(nuclei.class_colours.items()):
        is_of_class = nuclei.classes == index
        counts = Counts.of(nuclei.grades[is_of_class])
        examples = np.count_nonzero(is_of_class & nuclei.is_example)
        count = f"{counts.nuclei:,}" if is_learnt else ""
        share = f"{counts.positive_share:.1%}" if is_learnt and nuclei.is_dab else ""
        rows.append(TaughtRow(name, colour, str(examples), count, share))
    return rows
