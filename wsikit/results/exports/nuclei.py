"""A result's nuclei as a table, as AnnData and as QuPath's detections, a piece at a time."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from wsikit.errors import WsikitError
from wsikit.files.spreadsheet import escape
from wsikit.results.exports.geojson import QuPathImage
from wsikit.results.nuclei.shapes import VERTICES
from wsikit.results.nuclei.table import CLASS, Nuclei
from wsikit.results.table import TileTable

if TYPE_CHECKING:
    import pyarrow as pa
    from anndata import AnnData

_CSV_DECIMALS = {"x": 2, "y": 2}
_USUAL_DECIMALS = 4
_FEATURES_AT_ONCE = 10_000
# The names that QuPath gives its own intensity classes, so that its summaries count them.
_QUPATH_CLASSES = "Negative", "1+", "2+", "3+"


def write_csv(table: TileTable, path: Path) -> None:
    """Write a row for each nucleus."""
    import pandas as pd
    from pyarrow import csv

    options = csv.WriteOptions(include_header=False)
    with path.open("wb") as file:
        for index, piece in enumerate(_whole(table).pieces()):
            frame = piece.to_frame()
            if index == 0:
                file.write((",".join(frame.columns) + "\n").encode())
            rounded = {
                name: column.astype(float).round(_CSV_DECIMALS.get(name, _USUAL_DECIMALS))
                for name, column in frame.select_dtypes("number").items()
            }
            if piece.class_names:
                rounded[CLASS] = frame[CLASS].map(escape, na_action="ignore").astype("string")
            csv.write_csv(_as_arrow(pd.DataFrame(rounded)), file, options)


def write_parquet(table: TileTable, path: Path) -> None:
    """Write the rows of the CSV file, each with its outline as `geometry`, in GeoParquet 1.1."""
    from pyarrow import parquet

    geometry = {"encoding": "WKB", "geometry_types": ["Polygon"], "crs": None}
    geo = {"version": "1.1.0", "primary_column": "geometry", "columns": {"geometry": geometry}}
    metadata = {"geo": json.dumps(geo), "wsikit": json.dumps(_facts(table))}
    parts = map(_with_geometry, _whole(table).pieces())
    first = next(parts)
    with parquet.ParquetWriter(path, first.schema.with_metadata(metadata)) as writer:
        writer.write_table(first)
        for part in parts:
            writer.write_table(part)


def as_anndata(table: TileTable) -> "AnnData":
    """Return the nuclei with their measurements as `X`, and their centres as `spatial`."""
    from wsikit.results.exports.anndata_table import anndata_class, spatial_facts

    anndata = anndata_class()
    nuclei = _whole(table)
    frame = nuclei.to_frame()
    frame.index = frame.index.astype(str)
    measures = list(nuclei.select(slice(0)).columns())
    usual_diameter_level0 = 8 / nuclei.mpp[0]
    return anndata(
        frame[measures].to_numpy(np.float32),
        obs=frame.drop(columns=measures),
        var=frame.columns.to_frame().loc[measures, []],
        obsm={"spatial": frame[["x", "y"]].to_numpy(np.float64)},
        uns={"spatial": spatial_facts(table, usual_diameter_level0), "wsikit": _facts(table)},
    )


def write_anndata(table: TileTable, path: Path) -> None:
    as_anndata(table).write_h5ad(path)


def write_detections(table: TileTable, path: Path) -> None:
    """Write GeoJSON that QuPath imports as detections, with their classes and measurements."""
    image = QuPathImage.of(table)
    separator = "\n"
    with path.open("w", encoding="utf-8") as file:
        file.write('{"type": "FeatureCollection", "features": [')
        for piece in _whole(table).pieces():
            for start in range(0, len(piece), _FEATURES_AT_ONCE):
                some = piece.select(slice(start, start + _FEATURES_AT_ONCE))
                file.write(separator + ",\n".join(_features(some, image)))
                separator = ",\n"
        file.write("\n]}\n")


def _whole(table: TileTable) -> Nuclei:
    """Return a result's nuclei, unless some are missing. No format could say so."""
    header = table.header
    if header.unreadable_tiles:
        raise WsikitError(
            f"{table.title} lacks the nuclei of {header.unreadable_tiles:,} unreadable tiles. Copy "
            "the slide again, and find its nuclei again."
        )
    return table.nuclei


def _facts(table: TileTable) -> dict[str, object]:
    header = table.header
    nuclei = table.nuclei
    facts: dict[str, object] = {
        "model": header.provenance.model,
        "flags": "; ".join(header.flags),
        "notes": " ".join(header.notes),
        "mpp": list(nuclei.mpp),
    }
    if nuclei.is_dab:
        facts["dab_thresholds"] = list(nuclei.thresholds)
    return facts


def _as_arrow(frame: object) -> "pa.Table":
    import pyarrow as pa

    return pa.Table.from_pandas(frame, preserve_index=False).replace_schema_metadata()


def _with_geometry(nuclei: Nuclei) -> "pa.Table":
    import pyarrow as pa
    import shapely

    outlines = shapely.to_wkb(shapely.polygons(nuclei.outlines_level0.round(2)))
    return _as_arrow(nuclei.to_frame()).append_column("geometry", pa.array(outlines, pa.binary()))


def _features(nuclei: Nuclei, image: QuPathImage) -> Iterator[str]:
    """Yield each nucleus as JSON. Filling in a template is several times as fast as `json`."""
    outlines = (nuclei.outlines_level0 - image.origin) * image.scale
    rings = np.concatenate([outlines, outlines[:, :1]], axis=1).reshape(len(nuclei), -1)
    columns = nuclei.columns()
    measures = np.column_stack(list(columns.values()))
    ring_template = ",".join(["[%.2f,%.2f]"] * (VERTICES + 1))
    measure_template = "".join(f'"{name}":%.4g,' for name in columns)
    # The last is the one that -1 picks.
    by_class = [_classifications(nuclei, name) for name in (*nuclei.class_names, None)]
    codes = zip(nuclei.classes.tolist(), nuclei.grades.tolist(), strict=True)
    classifications = [by_class[index][grade] for index, grade in codes]
    rows = rings.tolist(), measures.tolist(), classifications, nuclei.is_edited.tolist()
    for ring, values, classification, is_edited in zip(*rows, strict=True):
        is_measured = values[0] == values[0]  # An added nucleus has NaN, which JSON lacks.
        measured = measure_template % tuple(values) if is_measured else ""
        yield (
            '{"type":"Feature","geometry":{"type":"Polygon","coordinates":[['
            f'{ring_template % tuple(ring)}]]}},"properties":{{"objectType":"detection",'
            f'{classification}"measurements":{{{measured}"edited":{is_edited:d}}}}}}}'
        )


def _classifications(nuclei: Nuclei, taught: str | None) -> list[str]:
    """Return QuPath's class for each grade of a taught class, or of none, as a key in JSON."""
    keys = []
    for grade, intensity in enumerate(_QUPATH_CLASSES):
        qupath_class: dict[str, object] = {}
        if nuclei.is_dab:
            names = {"names": [taught, intensity]} if taught else {"name": intensity}
            qupath_class = {**names, "color": nuclei.grade_colours[grade]}
        elif taught:
            qupath_class = {"name": taught, "color": nuclei.class_colours[taught]}
        as_json = json.dumps(qupath_class, separators=(",", ":"))
        keys.append(f'"classification":{as_json},' if qupath_class else "")
    return keys
