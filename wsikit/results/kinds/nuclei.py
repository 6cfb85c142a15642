"""A table of objects: every nucleus, with its outline, its size and its stains."""

import math
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import shapely

from wsikit.models.card import ModelCard
from wsikit.models.nuclei.maps import LEAST_AREA_PX, separate_nuclei
from wsikit.models.outputs import ANSWER, NUCLEUS_MAPS, Outputs
from wsikit.results.flags import Flag
from wsikit.results.header import THRESHOLD_COLUMNS, Header
from wsikit.results.kinds.base import Caption, Finished, Layout, OutputKind, Scope, Seen
from wsikit.results.maps.artefacts import with_gaps_noted
from wsikit.results.maps.raster import Placed, Raster
from wsikit.results.maps.tissue_map import Gap
from wsikit.results.nuclei import seams, stains
from wsikit.results.nuclei.classes import with_taught_classes
from wsikit.results.nuclei.density import density_map, find_hot_spot, positive_map
from wsikit.results.nuclei.shapes import (
    DENSITY_OF_LEVEL,
    FOUND,
    OFF_SLIDE,
    VERTICES,
    measure_nuclei,
)
from wsikit.results.nuclei.table import DEFAULT_THRESHOLDS, UNCLASSED, Grade, Nuclei
from wsikit.results.nuclei.tissue import on_tissue
from wsikit.stain.hues import OtherStain

if TYPE_CHECKING:
    from wsikit.results.table import TileTable

DENSITY = "nuclei_per_mm2"

# What a tile gives.
_FOUND = "found"
_HIGHLIGHTS = "highlights"
# What is stored. `Nuclei` describes each.
_CENTRES = "nucleus_centres_level0"
_OUTLINES = "nucleus_outlines"
_MEASURES = "nucleus_measures"
_FIXED = "nucleus_fixed_grades"
_EXAMINED = "examined"

_DAB = "dab"
_DENSEST_SHOWN = 12_000
_SHARES_SHOWN = 0.1, 0.2, 0.5, 1.0


class NucleusKind(OutputKind):
    """The nuclei are in the arrays. Values have each tile's density, and for DAB its mean DAB."""

    name = "nuclei"
    format_version = 5
    has_nuclei = True
    is_pictured = True
    most_task_windows = 8
    arrays = _CENTRES, _OUTLINES, _MEASURES, _FIXED, _EXAMINED
    totals = (
        *("nuclei", DENSITY, "positive_share", "h_score", "positive_nuclei", "area_mm2"),
        *("hot_spot_positive_share", "hot_spot_nuclei", "hot_spot_x", "hot_spot_y"),
        *THRESHOLD_COLUMNS,
    )
    formats = "csv", "parquet", "anndata", "geojson", "figure"

    def is_given_by(self, card: ModelCard) -> bool:
        return card.finds_nuclei

    def look(self, outputs: Outputs, seen: Seen) -> Outputs:
        """Return each window's nuclei in place of its maps, and the density of its highlights."""
        found = np.empty(len(seen.pixels), object)
        highlights = np.empty((len(found), 3), np.float32)
        for index, maps in enumerate(outputs[NUCLEUS_MAPS]):
            window = seen.windows_level0[index]
            found[index], highlights[index] = _look(maps, seen.pixels[index], window, seen)
        return {_FOUND: found, _HIGHLIGHTS: highlights}

    def reduce(self, outputs: Outputs, windows_level0: np.ndarray) -> Outputs:
        return {name: by_window[:, 0] for name, by_window in outputs.items()}

    def join(self, outputs: Outputs, layout: Layout, card: ModelCard) -> Outputs:
        """Return the slide's nuclei, each once, with their stains. The outputs are used up."""
        found, tiles = _sightings(outputs.pop(_FOUND), layout.readable)
        may_count = _may_count(layout)
        rows = _kept_rows(found, tiles, layout)
        found = found[rows]
        tiles = tiles[rows]

        glass = _glass(outputs[_HIGHLIGHTS], layout)
        is_dab = _has_dab(found, glass, layout)
        assert layout.tissue is not None
        assert layout.mpp is not None
        is_on_tissue, tissue = on_tissue(found["centre"], layout.tissue, layout.mpp, is_dab)
        found = found[is_on_tissue]
        tiles = tiles[is_on_tissue]

        split = stains.split_dab(found, glass) if is_dab else stains.split_h_and_e(found, glass)
        fixed = np.full(len(found), Grade.BY_THRESHOLDS, np.uint8)
        fixed[split.is_under_pigment] = Grade.NEGATIVE
        fixed[split.is_pigment] = Grade.PIGMENT
        sizes = found["area_um2"], found["length_um"], found["width_um"]

        is_nucleus = ~split.is_pigment
        dab = split.second[is_nucleus] if is_dab else None
        return {
            ANSWER: _tile_values(tiles[is_nucleus], dab, layout),
            _CENTRES: found["centre"].copy(),
            _OUTLINES: found["outline"].copy(),
            _MEASURES: np.column_stack([*sizes, split.haematoxylin, split.second]),
            _FIXED: fixed,
            _EXAMINED: may_count & tissue,
        }

    def finish(self, outputs: Outputs, readable: np.ndarray, card: ModelCard) -> Finished:
        values = outputs[ANSWER]
        names = [DENSITY, _DAB][: values.shape[1]]
        return Finished(values, names, {name: outputs[name] for name in self.arrays})

    def blank(self, tiles: int, card: ModelCard) -> Finished:
        arrays: Outputs = {
            _CENTRES: np.empty((0, 2), np.float32),
            _OUTLINES: np.empty((0, VERTICES, 2), np.int8),
            _MEASURES: np.empty((0, 5), np.float32),
            _FIXED: np.empty(0, np.uint8),
            _EXAMINED: np.zeros((1, 1), bool),
        }
        return Finished(np.full((tiles, 1), np.nan, np.float32), [DENSITY], arrays)

    def nuclei(self, table: "TileTable", header: Header) -> Nuclei:
        arrays = table.arrays
        assert header.source.mpp is not None
        nuclei = Nuclei(
            centres_level0=arrays[_CENTRES],
            outline_steps=arrays[_OUTLINES],
            measures=arrays[_MEASURES],
            fixed=arrays[_FIXED],
            is_edited=np.zeros(len(arrays[_FIXED]), bool),
            classes=np.full(len(arrays[_FIXED]), UNCLASSED, np.int8),
            is_example=np.zeros(len(arrays[_FIXED]), bool),
            examined=Placed(arrays[_EXAMINED], header.source.region),
            mpp=header.source.mpp,
            is_dab=is_dab(header),
            thresholds=header.thresholds or DEFAULT_THRESHOLDS,
        )
        marked = nuclei.with_marks(table.marks, partial(counts_at, header, nuclei))
        return with_taught_classes(marked, table.marks)

    def measured(self, table: "TileTable", header: Header) -> Header:
        """Return the header with the slide's totals, which a damaged slide does not get."""
        nuclei = table.nuclei_under(header)
        totals = {} if header.unreadable_tiles else _totals(nuclei)
        if nuclei.is_dab:
            totals |= dict(zip(THRESHOLD_COLUMNS, nuclei.thresholds, strict=True))
        flags = [flag for flag in header.flags if flag not in (Flag.EDITED, Flag.NOT_H_AND_E)]
        if nuclei.is_edited.any():
            flags.append(Flag.EDITED)
        status = header.status
        if not header.unreadable_tiles:
            status = "ok" if totals["area_mm2"] or totals["nuclei"] else "no_tissue"
        changes = {"totals": totals, "flags": flags, "status": status}
        changes["unexamined"] = _hidden_areas(table, nuclei)
        return with_gaps_noted(header.model_copy(update=changes), before=header)

    def describe(self, header: Header) -> str:
        totals = header.totals
        if header.unreadable_tiles:
            return f"No count: {header.unreadable_tiles:,} of {header.tiles:,} tiles are unreadable"
        if header.status == "no_tissue":
            return "No tissue to count in"
        share = totals["positive_share"]
        if share is None:
            stain = "DAB" if is_dab(header) else "H&E"
            return f"{totals['nuclei']:,} nuclei in {stain}, {totals[DENSITY] or 0:,.0f} per mm²"
        text = (
            f"{share:.1%} of {totals['nuclei']:,} nuclei are positive (DAB from "
            f"{totals[THRESHOLD_COLUMNS[0]]:g}); H-score {totals['h_score']:.0f}"
        )
        hot_spot_share = totals.get("hot_spot_positive_share")
        return text if hot_spot_share is None else f"{text}; hot spot {hot_spot_share:.1%}"

    def shown_map(self, table: "TileTable", channel: str) -> Placed:
        return density_map(table.nuclei) if channel == DENSITY else positive_map(table.nuclei)

    def title(self, table: "TileTable", channel: str) -> str:
        return "nuclei per mm²" if channel == DENSITY else "positive share"

    def pictured_map(self, table: "TileTable") -> tuple[Placed, float, float]:
        nuclei = table.nuclei
        if not nuclei.is_dab:
            return density_map(nuclei), 0, _DENSEST_SHOWN
        return positive_map(nuclei), 0, _highest_share_shown(table.header)

    def caption(self, table: "TileTable") -> Caption:
        if not is_dab(table.header):
            return Caption("nuclei per mm²", "0", f"{_DENSEST_SHOWN:,}", "Of every cell type")
        has_ring = table.header.hot_spot_level0 is not None
        note = "The ring is the hot spot" if has_ring else "Of every cell type"
        return Caption("positive share", "0%", f"{_highest_share_shown(table.header):.0%}", note)

    def map_sentence(self, table: "TileTable") -> str:
        return (
            "Every nucleus counts, whatever its cell type. A small image shows its outlines. A "
            "slide shows the positive share for DAB, or else the density, highest in yellow."
        )


def is_dab(header: Header) -> bool:
    """Return whether a result of nuclei was measured as haematoxylin with DAB."""
    return _DAB in header.classes


def counts_at(header: Header, nuclei: Nuclei, x: float, y: float) -> bool:
    """Return whether a level-0 point lies in a result's region, outline and mapped class."""
    left, top, width, height = header.source.region
    if not (left <= x < left + width and top <= y < top + height):
        return False
    outline = header.source.outline_shape
    if outline is not None and not shapely.intersects_xy(outline, x, y):
        return False
    if header.provenance.settings.within is None:
        return True
    return bool(nuclei.examined.at(np.array([[x, y]]), outside=False)[0])


def _look(
    maps: np.ndarray, pixels: np.ndarray, window: np.ndarray, seen: Seen
) -> tuple[np.ndarray, np.ndarray]:
    """Return the `FOUND` rows in and just round one window's tile, and its highlights."""
    mpp = seen.card.preprocessing.mpp
    assert mpp is not None
    side_px = len(pixels)
    pixel_level0 = window[2:] / side_px
    # The window is mirrored beyond the slide's edge, and no nucleus may grow into its own image.
    start = (seen.bounds[:2] - window[:2]) / pixel_level0
    end = start + seen.bounds[2:] / pixel_level0
    left, top = start.round().clip(0, side_px - 1).astype(int)
    right, bottom = np.maximum(end.round(), (left + 1, top + 1)).astype(int)
    labels = np.full((side_px, side_px), OFF_SLIDE, np.int32)
    labels[top:bottom, left:right] = separate_nuclei(maps)[top:bottom, left:right]

    found = measure_nuclei(labels, pixels, mpp)
    # A nucleus's mirror image can leave a sliver on this side of the edge.
    found = found[found["area_um2"] >= LEAST_AREA_PX * mpp**2]
    tile_px = seams.tile_px(side_px, mpp)
    margin_px = (side_px - tile_px) / 2
    tile = np.array([margin_px, margin_px, tile_px, tile_px])
    found = found[seams.depths_in(found["centre"], tile, np.array(mpp)) > -seams.SEAM_UM]
    found["centre"] = window[:2] + found["centre"] * pixel_level0
    return found, stains.highlights(pixels[top:bottom, left:right])


def _sightings(by_tile: np.ndarray, readable: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return all that the readable tiles found, and the tile of each."""
    read = np.flatnonzero(readable).astype(np.int32)
    counts = [len(found) for found in by_tile[read]]
    return np.concatenate([np.empty(0, FOUND), *by_tile[read]]), np.repeat(read, counts)


def _may_count(layout: Layout) -> np.ndarray:
    """Return bool like the tissue mask: what was read and asked for, and no artefact hides."""
    raster = _raster(layout)
    scope = layout.scope or Scope()
    may_count = raster.under_tiles(layout.grid.select(layout.readable))
    if layout.hidden is not None:
        may_count &= ~layout.hidden
    if scope.outline is not None:
        may_count &= raster.inside(scope.outline)
    if scope.within is not None:
        may_count &= raster.nearest(*scope.within, outside=False)
    return may_count


def _kept_rows(found: np.ndarray, tiles: np.ndarray, layout: Layout) -> np.ndarray:
    """Return the sightings to keep, from the top down: one of each nucleus that may be counted."""
    scope = layout.scope or Scope()
    mpp = np.array(layout.mpp, np.float32)
    centres = found["centre"]
    boxes = layout.grid.boxes_level0.astype(np.float32)
    depths_um = seams.depths_in(centres, boxes[tiles], mpp)
    is_kept = seams.once_each(centres * mpp, found["width_um"], depths_um, tiles)
    is_kept &= seams.depths_in(centres, np.array(layout.region, np.float32), mpp) >= 0
    if layout.hidden is not None:
        is_kept &= ~layout.hidden.ravel()[_raster(layout).places_of(centres)]
    if scope.outline is not None:
        shapely.prepare(scope.outline)
        is_kept &= shapely.intersects_xy(scope.outline, *centres.T)
    if scope.within is not None:
        is_kept &= scope.within.at(centres, outside=False)
    rows = np.flatnonzero(is_kept)
    return rows[np.argsort(centres[rows, 1], kind="stable")]


def _raster(layout: Layout) -> Raster:
    assert layout.tissue is not None
    return Raster(layout.tissue.box, layout.tissue.values.shape)


def _glass(highlights: np.ndarray, layout: Layout) -> np.ndarray:
    """Return the density (3,) of the glass, or if none lies bare, of the tiles' highlights."""
    if layout.glass is not None:
        return DENSITY_OF_LEVEL[np.round(layout.glass).astype(int)]
    if not layout.readable.any():
        return np.zeros(3, np.float32)
    return np.median(highlights[layout.readable], axis=0)


def _has_dab(found: np.ndarray, glass: np.ndarray, layout: Layout) -> bool:
    """Return whether the stain is haematoxylin with DAB, even if no nucleus is brown."""
    if layout.scope and layout.scope.assumed_stain:
        return layout.scope.assumed_stain == "dab"
    lacks_eosin = layout.other_stain in (OtherStain.DAB, OtherStain.BLUE)
    return stains.has_dab(found, glass, lacks_eosin)


def _tile_values(tiles: np.ndarray, dab: np.ndarray | None, layout: Layout) -> np.ndarray:
    """Return each tile's nuclei per mm² of the tile, and with `dab` their mean DAB."""
    assert layout.mpp is not None
    counts = np.bincount(tiles, minlength=len(layout.grid))
    tile_mm2 = math.prod(layout.grid.tile_level0) * math.prod(layout.mpp) / 1e6
    columns = [counts / tile_mm2]
    if dab is not None:
        columns.append(np.bincount(tiles, dab, len(counts)) / np.maximum(counts, 1))
    values = np.column_stack(columns).astype(np.float32)
    values[~layout.readable] = np.nan
    return values


def _totals(nuclei: Nuclei) -> dict[str, float | None]:
    counts = nuclei.counts()
    area_mm2 = int(np.count_nonzero(nuclei.examined.values)) * nuclei.pixel_mm2
    totals: dict[str, float | None] = {
        "nuclei": counts.nuclei,
        DENSITY: counts.per_mm2(area_mm2),
        "area_mm2": area_mm2,
        "positive_share": None,
    }
    if not nuclei.is_dab:
        return totals
    totals["positive_nuclei"] = counts.positive
    totals["positive_share"] = counts.positive_share
    totals["h_score"] = counts.h_score
    hot_spot = find_hot_spot(nuclei)
    if hot_spot is not None:
        totals["hot_spot_positive_share"] = hot_spot.counts.positive_share
        totals["hot_spot_nuclei"] = hot_spot.counts.nuclei
        totals["hot_spot_x"] = round(hot_spot.x)
        totals["hot_spot_y"] = round(hot_spot.y)
    return totals


def _hidden_areas(table: "TileTable", nuclei: Nuclei) -> dict[str, float]:
    """Return the mm² of the tiles that each kind of artefact hides."""
    if table.artefacts is None or not table.artefacts.values.any():
        return {}
    gaps = table.artefacts.values[nuclei.examined_raster.under_tiles(table.grid)]
    counts = enumerate(np.bincount(gaps).tolist())
    return {Gap(code).key: count * nuclei.pixel_mm2 for code, count in counts if code and count}


def _highest_share_shown(header: Header) -> float:
    """Return the share that has the last colour, so that an index of 3% still shows its spots."""
    hottest = header.totals.get("hot_spot_positive_share") or 1
    return next(share for share in _SHARES_SHOWN if share >= hottest)


NUCLEI = NucleusKind()
