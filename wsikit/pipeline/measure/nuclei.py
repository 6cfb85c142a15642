"""The figures that a table of measures has for nuclei: in all, and in each class of a map."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import shapely

from wsikit.errors import WsikitError
from wsikit.pipeline.maps import MapFolder
from wsikit.pipeline.summary import significant
from wsikit.results.header import THRESHOLD_COLUMNS
from wsikit.results.maps.raster import Placed
from wsikit.results.maps.tissue_map import NO_CLASS
from wsikit.results.nuclei.counts import Counts
from wsikit.results.nuclei.density import HotSpot, find_hot_spot
from wsikit.results.nuclei.table import Nuclei, Thresholds
from wsikit.results.store import Result, open_result
from wsikit.results.wording import examined

Figure = tuple[str, float | None]

_LEAST_MAPPED = 0.99
"""The share of a row's nuclei that the map of a region must cover."""


class _ClassMap(NamedTuple):
    """A slide's map as indices into the table's classes, and its shape if it is of a region."""

    labels: Placed
    region: shapely.Geometry | None

    def covers(self, nuclei: Nuclei) -> bool:
        if self.region is None:
            return True
        mapped = nuclei.in_shape(self.region)
        return mapped.counts().nuclei >= _LEAST_MAPPED * nuclei.counts().nuclei


@dataclass(frozen=True)
class Tally:
    """The nuclei of some tissue, and the area in which they were counted."""

    counts: Counts
    area_mm2: float

    @classmethod
    def joined(cls, parts: Sequence["Tally"]) -> "Tally":
        counts = Counts.joined(part.counts for part in parts)
        return cls(counts, sum(part.area_mm2 for part in parts))


@dataclass(frozen=True)
class NucleusMeasures:
    """What was measured of a slide, a part of one, or a patient's slides."""

    whole: Tally
    thresholds: Thresholds | None
    """Those by which DAB was scored, if it was."""
    by_class: list[Tally] | None = None
    hot_spot: HotSpot | None = None
    unexamined: float = 0

    @property
    def is_dab(self) -> bool:
        return self.thresholds is not None

    @property
    def tissue_area(self) -> float:
        return self.whole.area_mm2


@dataclass(frozen=True)
class NucleusColumns:
    """What is measured of nuclei. With `maps`, they are also counted in each of their classes."""

    has_dab: bool
    hot_spot_mm: float
    maps: MapFolder | None = None

    def measurer(self, result: Result) -> Callable[[shapely.Geometry | None], NucleusMeasures]:
        """Return a function that measures a level-0 shape of a result, or with none all of it."""
        return partial(self._measure, result.nuclei, self._class_map(result))

    def joined(self, slides: Sequence[NucleusMeasures]) -> NucleusMeasures:
        """Return a patient's measures. DAB is scored only if the slides share thresholds."""
        used = {measures.thresholds for measures in slides if measures.whole.counts.nuclei}
        by_class = None
        mapped = [measures.by_class for measures in slides if measures.by_class is not None]
        if len(mapped) == len(slides):
            by_class = [Tally.joined(tallies) for tallies in zip(*mapped, strict=True)]
        hot_spots = [measures.hot_spot for measures in slides if measures.hot_spot]
        hottest = max(hot_spots, key=lambda spot: spot.counts.positive_share or 0, default=None)
        return NucleusMeasures(
            whole=Tally.joined([measures.whole for measures in slides]),
            thresholds=used.pop() if len(used) == 1 else None,
            by_class=by_class,
            # It has no place, since the row does not say on which slide.
            hot_spot=hottest._replace(x=np.nan, y=np.nan) if hottest else None,
        )

    def cells(
        self, measures: NucleusMeasures | None, unit: str | None, units: Sequence[str]
    ) -> dict[str, float | None]:
        """Return each column's figure, or None where it is unknown or has no meaning."""
        figures = dict(self._figures(measures or NucleusMeasures(Tally(Counts(), 0), None)))
        if measures is None:
            return dict.fromkeys(figures)
        return {
            column: figure if isinstance(figure, int) else significant(figure)
            for column, figure in figures.items()
        }

    def _figures(self, measures: NucleusMeasures) -> Iterator[Figure]:
        yield from self._tally_figures(measures.whole, measures.is_dab, "")
        if self.has_dab:
            yield from self._hot_spot_figures(measures.hot_spot if measures.is_dab else None)
            yield from zip(THRESHOLD_COLUMNS, measures.thresholds or (None,) * 3, strict=True)
        all_nuclei = measures.whole.counts.nuclei
        for index, name in enumerate(self.maps.classes if self.maps else ()):
            tally = measures.by_class[index] if measures.by_class else Tally(Counts(), 0)
            figures = dict(self._tally_figures(tally, measures.is_dab, f"_{name}"))
            share = tally.counts.nuclei / all_nuclei if all_nuclei else None
            figures[f"share_of_nuclei_in_{name}"] = share
            yield from (figures if measures.by_class else dict.fromkeys(figures)).items()

    def _tally_figures(self, tally: Tally, is_dab: bool, suffix: str) -> Iterator[Figure]:
        counts = tally.counts
        yield f"nuclei{suffix}", counts.nuclei
        yield f"area_mm2{suffix}", tally.area_mm2
        yield f"nuclei_per_mm2{suffix}", counts.per_mm2(tally.area_mm2)
        if self.has_dab:
            yield f"positive_nuclei{suffix}", counts.positive if is_dab else None
            yield f"positive_share{suffix}", counts.positive_share if is_dab else None
            yield f"h_score{suffix}", counts.h_score if is_dab else None

    def _hot_spot_figures(self, spot: HotSpot | None) -> Iterator[Figure]:
        prefix = f"hot_spot_{self.hot_spot_mm:g}mm"
        yield f"{prefix}_positive_share", spot.counts.positive_share if spot else None
        yield f"{prefix}_nuclei", spot.counts.nuclei if spot else None
        is_placed = spot is not None and np.isfinite(spot.x)
        yield f"{prefix}_x", round(spot.x) if spot and is_placed else None
        yield f"{prefix}_y", round(spot.y) if spot and is_placed else None

    def _class_map(self, result: Result) -> _ClassMap | None:
        """Return the slide's map, if it has one to be trusted."""
        store = self.maps.trusted_store_of(result.header.source) if self.maps else None
        if self.maps is None or store is None:
            return None
        mapped = open_result(store)
        if not set(mapped.map.classes) <= set(self.maps.classes):
            raise WsikitError(f"{store} was changed while it was being read. Try again.")
        indices = [self.maps.classes.index(name) for name in mapped.map.classes]
        renumbered = np.array([*indices, NO_CLASS], np.int16)
        labels = Placed(renumbered[mapped.map.labels], mapped.map.box)
        return _ClassMap(labels, examined(mapped.header.source))

    def _measure(
        self, nuclei: Nuclei, class_map: _ClassMap | None, shape: shapely.Geometry | None
    ) -> NucleusMeasures:
        raster = nuclei.examined_raster
        searched = nuclei.examined.values
        if shape is not None:
            nuclei = nuclei.in_shape(shape)
            searched = searched & raster.inside(shape)
        whole = Tally(nuclei.counts(), int(np.count_nonzero(searched)) * nuclei.pixel_mm2)
        hot_spot = find_hot_spot(nuclei, self.hot_spot_mm) if nuclei.is_dab else None
        thresholds = nuclei.thresholds if nuclei.is_dab else None
        if self.maps is None or class_map is None or not class_map.covers(nuclei):
            return NucleusMeasures(whole, thresholds, hot_spot=hot_spot)
        of_nuclei = class_map.labels.at(nuclei.centres_level0, outside=NO_CLASS)
        of_pixels = raster.nearest(*class_map.labels, outside=NO_CLASS)[searched]
        by_class = []
        for index in range(len(self.maps.classes)):
            area_mm2 = int(np.count_nonzero(of_pixels == index)) * nuclei.pixel_mm2
            by_class.append(Tally(Counts.of(nuclei.grades[of_nuclei == index]), area_mm2))
        return NucleusMeasures(whole, thresholds, by_class, hot_spot)
