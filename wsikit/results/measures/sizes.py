"""Measure a map, or a part of it: areas, foci, what lies near what, and hot spots."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import shapely
from scipy import ndimage

from wsikit.errors import UsageError
from wsikit.interface.messages import Option
from wsikit.results.maps.tissue_map import NO_CLASS, Gap, TissueMap
from wsikit.results.measures.foci import NumberedFoci, focus_lengths, number_foci
from wsikit.results.measures.hot_spots import HotSpot, find_hot_spots

LONGEST_MM = 20
_LEAST_FIELD_PIXELS = 4


@dataclass(frozen=True)
class MeasureOptions:
    """The lengths that measures depend on, named as the keywords of `measure`."""

    distance_mm: float = 0.5
    min_focus_mm: float = 0.0
    hot_spot_mm: float | None = None

    def __post_init__(self) -> None:
        if not (0 < self.distance_mm <= LONGEST_MM and 0 <= self.min_focus_mm <= LONGEST_MM):
            raise UsageError(
                f"{Option('distance_mm')} and {Option('min_focus_mm')} are in millimetres, from 0 "
                f"to {LONGEST_MM}."
            )
        if self.hot_spot_mm is not None and not 0 < self.hot_spot_mm <= LONGEST_MM:
            raise UsageError(
                f"{Option('hot_spot_mm')} is a field's diameter in millimetres, above 0 and up to "
                f"{LONGEST_MM}."
            )


@dataclass(frozen=True)
class Measures:
    """The sizes in a map, a part of one, or several. Arrays have an entry for each class.

    A class that only the marks on other slides have was never looked for, so its entries are NaN.
    """

    areas: np.ndarray
    """Each class's area in mm², or in level-0 pixels where there is no resolution."""
    is_tissue: np.ndarray
    """False for the classes of glass."""
    unexamined: float
    foci: np.ndarray
    largest_mm: np.ndarray
    """The longest straight line across any one focus. NaN where there is no resolution."""
    near: np.ndarray
    """(classes, classes): the area of the second that lies within the distance of the first."""
    hot_spots: Mapping[int, HotSpot] = field(default_factory=dict)
    """By class, with places in level-0 pixels."""

    @classmethod
    def joined(cls, slides: Sequence["Measures"]) -> "Measures":
        """Return several slides' measures as one, so that a share is that of all their tissue.

        A hot spot is the richest of any slide, and has no place.
        """
        spots = [entry for slide in slides for entry in slide.hot_spots.items()]
        hot_spots = {}
        for label, spot in sorted(spots, key=lambda entry: entry[1].area_mm2):
            hot_spots[label] = spot._replace(x=math.nan, y=math.nan)
        return cls(
            areas=_sum_known([slide.areas for slide in slides]),
            is_tissue=np.all([slide.is_tissue for slide in slides], axis=0),
            unexamined=sum(slide.unexamined for slide in slides),
            foci=_sum_known([slide.foci for slide in slides]),
            largest_mm=np.fmax.reduce([slide.largest_mm for slide in slides]),
            near=_sum_known([slide.near for slide in slides]),
            hot_spots=hot_spots,
        )

    @classmethod
    def unknown(cls, classes: int) -> "Measures":
        """Return measures that are all NaN."""
        by_class = np.full(classes, np.nan)
        near = np.full((classes, classes), np.nan)
        return cls(by_class, np.ones(classes, bool), math.nan, by_class, by_class, near)

    @property
    def tissue_area(self) -> float:
        """The area of the tissue that has a class."""
        return float(np.nansum(self.areas[self.is_tissue]))

    def share(self, label: int) -> float:
        return _over(self.areas[label], self.tissue_area)

    def ratio(self, first: int, second: int) -> float:
        return _over(self.areas[first], self.areas[second])

    def share_near(self, label: int, centre: int) -> float:
        """Return the share of a class that lies in the margin of the class `centre`."""
        return _over(self.near[centre, label], self.areas[label])

    def share_of_margin(self, label: int, centre: int) -> float:
        """Return the share of the margin of the class `centre` that a class fills."""
        is_other_tissue = self.is_tissue & (np.arange(len(self.areas)) != centre)
        return _over(self.near[centre, label], np.nansum(self.near[centre, is_other_tissue]))


class MapMeasurer:
    """Measures one map and any number of its parts. The foci are found once for all of them.

    `classes` orders the measures, and may add classes that the map lacks. Names match in any
    letter case.
    """

    def __init__(self, tissue_map: TissueMap, classes: Sequence[str] | None = None) -> None:
        self.map = tissue_map
        self.classes = list(classes or tissue_map.classes)
        indices = [class_index(self.classes, name) for name in tissue_map.classes]
        # The last entry is the one that `NO_CLASS` picks.
        self._renumbered = np.array([*indices, NO_CLASS], np.int16)
        self._is_lacking = ~np.isin(np.arange(len(self.classes)), indices)
        self._is_tissue = ~np.isin(self.classes, tissue_map.non_tissue_classes)
        mpp = tissue_map.mpp or math.nan
        self._pixel_mm = np.multiply(tissue_map.raster.pixel_level0, mpp) / 1000

    @cached_property
    def _foci(self) -> NumberedFoci:
        return number_foci(self.map)

    def measure(
        self,
        options: MeasureOptions,
        centres: Collection[int] = (),
        shape: shapely.Geometry | None = None,
    ) -> Measures:
        """Return the measures of the map, or of what lies in a shape of level-0 pixels.

        Only the classes `centres` get margins. Nothing outside the shape counts, even as near.
        """
        place, inside = self._cover(shape)
        labels = np.where(inside, self._renumbered[self.map.labels[place]], NO_CLASS)
        unexamined_px = np.count_nonzero(inside & (self.map.gaps[place] != Gap.NONE))
        numbers = np.where(inside, self._foci.numbers[place], 0)
        foci, largest_mm = self._count_foci(numbers, options.min_focus_mm)
        near = np.full((len(self.classes), len(self.classes)), np.nan)
        hot_spots = {}
        if self.map.mpp:
            for centre in centres:
                is_near = self._within(labels == centre, options.distance_mm)
                near[centre] = self._areas(labels[is_near])
            if options.hot_spot_mm:
                hot_spots = self._hot_spots(labels, place, options.hot_spot_mm)
        near[self._is_lacking] = np.nan
        return Measures(
            areas=self._areas(labels),
            is_tissue=self._is_tissue,
            unexamined=unexamined_px * self.map.pixel_area,
            foci=np.where(self._is_lacking, np.nan, foci),
            largest_mm=np.where(self._is_lacking, np.nan, largest_mm),
            near=near,
            hot_spots=hot_spots,
        )

    def _cover(self, shape: shapely.Geometry | None) -> tuple[tuple[slice, slice], np.ndarray]:
        if shape is not None:
            return self.map.raster.cover(shape)
        rows, cols = self.map.labels.shape
        return (slice(0, rows), slice(0, cols)), np.ones((rows, cols), bool)

    def _areas(self, labels: np.ndarray) -> np.ndarray:
        counts = np.bincount(labels[labels != NO_CLASS], minlength=len(self.classes))
        return np.where(self._is_lacking, np.nan, counts * self.map.pixel_area)

    def _count_foci(self, numbers: np.ndarray, least_mm: float) -> tuple[np.ndarray, np.ndarray]:
        """Return for each class how many foci are long enough, and the length of the longest."""
        unknown = np.full(len(self.classes), np.nan)
        has_lengths = self.map.mpp is not None
        if least_mm and not has_lengths:
            return unknown, unknown
        present, lengths = focus_lengths(numbers, self._pixel_mm if has_lengths else np.ones(2))
        counts = lengths >= least_mm
        labels = self._renumbered[self._foci.labels[present[counts]]]
        largest_mm = np.zeros(len(self.classes))
        np.maximum.at(largest_mm, labels, lengths[counts])
        foci = np.bincount(labels, minlength=len(self.classes)).astype(float)
        return foci, largest_mm if has_lengths else unknown

    def _within(self, mask: np.ndarray, distance_mm: float) -> np.ndarray:
        """Return the pixels whose centre is within the distance of the mask's edge, and its own."""
        self._require_finer_than(distance_mm, Option("distance_mm"))
        is_near = np.zeros(mask.shape, bool)
        if not mask.any():
            return is_near
        pixel_mm = self._pixel_mm[::-1]
        [extent] = ndimage.find_objects(mask.view(np.uint8))
        around = tuple(_widened(extent, np.ceil(distance_mm / pixel_mm).astype(int) + 1))
        between_centres = ndimage.distance_transform_edt(~mask[around], pixel_mm)
        is_near[around] = between_centres <= distance_mm + pixel_mm.min() * (0.5 - 1e-6)
        return is_near

    def _hot_spots(
        self, labels: np.ndarray, place: tuple[slice, slice], diameter_mm: float
    ) -> dict[int, HotSpot]:
        self._require_finer_than(diameter_mm, Option("hot_spot_mm"), _LEAST_FIELD_PIXELS)
        tissue = np.flatnonzero(self._is_tissue & ~self._is_lacking).tolist()
        rows, cols = place
        width, height = self.map.raster.pixel_level0
        placed = {}
        for label, spot in find_hot_spots(labels, tissue, self._pixel_mm, diameter_mm).items():
            x = self.map.box.x + (cols.start + spot.x) * width
            y = self.map.box.y + (rows.start + spot.y) * height
            placed[label] = spot._replace(x=x, y=y)
        return placed

    def _require_finer_than(self, length_mm: float, option: Option, pixels: int = 1) -> None:
        pixel_mm = self._pixel_mm.max()
        if length_mm < pixels * pixel_mm:
            raise UsageError(
                f"The map's pixels are {pixel_mm:.2g} mm wide, which is too coarse for "
                f"{length_mm:g} mm. Raise {option}."
            )


def class_index(classes: Sequence[str], name: str) -> int:
    """Return where a class is in a list: as it is spelled, or else in another letter case."""
    if name in classes:
        return classes.index(name)
    return [known.casefold() for known in classes].index(name.casefold())


def _sum_known(figures: Sequence[np.ndarray]) -> np.ndarray:
    """Return the sum of several arrays' entries that are not NaN, and NaN where all are."""
    return np.where(np.isnan(figures).all(axis=0), np.nan, np.nansum(figures, axis=0))


def _widened(extent: Iterable[slice], reach: Iterable[int]) -> Iterable[slice]:
    for span, pixels in zip(extent, reach, strict=True):
        yield slice(max(span.start - pixels, 0), span.stop + pixels)


def _over(part: float, whole: float) -> float:
    return float(part / whole) if whole > 0 else math.nan
