"""QuPath GeoJSON. QuPath crops a slide to its scanned bounds, so their corner is the origin."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from shapely.geometry import mapping

from wsikit.results.table import TileTable

Feature = tuple[dict[str, Any], dict[str, Any]]  # geometry and properties


def write_tiles(result: TileTable, path: Path) -> None:
    """Each readable tile, cut at the image's edge, with its class and its measurements."""
    source, boxes = result.header.source, result.grid.boxes_level0
    low, high = source.region[:2], np.add(source.region[:2], source.region[2:])
    starts = (np.maximum(boxes[:, :2], low) - source.bounds[:2]).round(3)
    ends = (np.minimum(boxes[:, :2] + boxes[:, 2:], high) - source.bounds[:2]).round(3)
    classes = _classifications(result)

    def tile(index: int) -> Feature:
        (left, top), (right, bottom) = starts[index].tolist(), ends[index].tolist()
        ring = [[left, top], [right, top], [right, bottom], [left, bottom], [left, top]]
        properties: dict[str, Any] = {"objectType": "tile", "measurements": result.row(index)}
        if classes:
            properties["classification"] = classes[result.values[index].argmax()]
        return {"type": "Polygon", "coordinates": [ring]}, properties

    _write(path, map(tile, np.flatnonzero(result.readable).tolist()))


def write_regions(result: TileTable, path: Path) -> None:
    """Touching cells of one predicted class, merged into an annotation with its holes."""
    top, frame = result.top_classes()
    source = result.header.source
    x, y, width, height = source.region
    origin = np.subtract(frame[:2], source.bounds[:2])
    low = np.subtract((x, y), source.bounds[:2])
    high = np.add(low, (width, height))

    def place(cells: np.ndarray) -> np.ndarray:
        return (origin + cells * result.grid.stride_level0).clip(low, high).round(3)

    def regions() -> Iterator[Feature]:
        for index, classification in enumerate(_classifications(result)):
            properties = {"objectType": "annotation", "classification": classification}
            for outline in shapely.transform(_outlines(top == index), place):
                if outline.area:
                    yield mapping(outline), properties

    _write(path, regions())


def _outlines(mask: np.ndarray) -> np.ndarray:
    """The polygons of a mask, on whole cell corners so that the union is exact."""
    edges = np.diff(mask.astype(np.int8), axis=1, prepend=0, append=0)
    (rows, starts), (_, ends) = np.nonzero(edges == 1), np.nonzero(edges == -1)
    merged = shapely.union_all(shapely.box(starts, rows, ends, rows + 1))
    return shapely.simplify(shapely.get_parts(merged), 0)


def _classifications(result: TileTable) -> list[dict[str, Any]]:
    return [{"name": name, "color": rgb} for name, rgb in result.colours.items()]


def _write(path: Path, features: Iterable[Feature]) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.write('{"type": "FeatureCollection", "features": [')
        for index, (geometry, properties) in enumerate(features):
            feature = {"type": "Feature", "geometry": geometry, "properties": properties}
            file.write(("," if index else "") + "\n" + json.dumps(feature))
        file.write("\n]}\n")
