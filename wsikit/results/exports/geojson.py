"""QuPath GeoJSON. QuPath crops a slide to its scanned bounds, so their corner is the origin.

It opens each of a file's several scanned regions as an image of its own, at its stored size.
"""

import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from shapely.geometry import mapping

from wsikit.errors import WsikitError
from wsikit.results.header import Scan
from wsikit.results.table import TileTable
from wsikit.slides.geometry import Box
from wsikit.tiling.annotations import coverage

Feature = tuple[dict[str, Any], dict[str, Any]]  # geometry and properties


def write_tiles(result: TileTable, path: Path) -> None:
    """Write each readable tile, cut at the image's edge, with its class and its measurements."""
    boxes = result.grid.boxes_level0
    to_qupath = _to_qupath(result)
    starts = to_qupath(boxes[:, :2])
    ends = to_qupath(boxes[:, :2] + boxes[:, 2:])
    classes = _classifications(result)

    def tile(index: int) -> Feature:
        left, top = starts[index].tolist()
        right, bottom = ends[index].tolist()
        ring = [[left, top], [right, top], [right, bottom], [left, bottom], [left, top]]
        properties: dict[str, Any] = {"objectType": "tile", "measurements": result.row(index)}
        if classes:
            properties["classification"] = classes[result.values[index].argmax()]
        return {"type": "Polygon", "coordinates": [ring]}, properties

    _write(path, map(tile, np.flatnonzero(result.readable).tolist()))


def write_regions(result: TileTable, path: Path) -> None:
    """Write touching cells of one predicted class as one annotation, with its holes."""
    top, frame = result.top_classes()
    to_qupath = _to_qupath(result)

    def place(cells: np.ndarray) -> np.ndarray:
        return to_qupath(frame[:2] + cells * result.grid.stride_level0)

    def regions() -> Iterator[Feature]:
        for index, classification in enumerate(_classifications(result)):
            properties = {"objectType": "annotation", "classification": classification}
            for outline in shapely.transform(_outlines(top == index), place):
                if outline.area:
                    yield mapping(outline), properties

    _write(path, regions())


def _to_qupath(result: TileTable) -> Callable[[np.ndarray], np.ndarray]:
    """Return what turns level-0 points (N, 2) into QuPath's, cut at the edge of what was tiled."""
    source = result.header.source
    low = np.array(source.region[:2])
    high = low + source.region[2:]
    origin = np.array(source.bounds[:2])
    scale = np.ones(2)
    if source.scans:
        scan = _only_scan(result)
        origin = np.array(scan.box[:2])
        scale = np.divide(scan.size, scan.box[2:])
        low = np.maximum(low, origin)
        high = np.minimum(high, origin + scan.box[2:])
    return lambda points: ((points.clip(low, high) - origin) * scale).round(3)


def _only_scan(result: TileTable) -> Scan:
    """Return the scanned region that the tiles lie on, or refuse tiles that lie on several."""
    source = result.header.source
    boxes = result.grid.boxes_level0
    tiled = _shape(source.region)
    used = [scan for scan in source.scans if coverage(_shape(scan.box) & tiled, boxes).any()]
    if len(used) > 1:
        raise WsikitError(
            f"{result.title} has tiles on {len(used):,} scanned regions, which QuPath opens as "
            "separate images. Make a result for each, from a table whose minx, miny, width and "
            "height are the boxes that `wsikit info` lists."
        )
    return used[0] if used else source.scans[0]


def _shape(box: Box) -> shapely.Geometry:
    return shapely.box(box.x, box.y, box.x + box.width, box.y + box.height)


def _outlines(mask: np.ndarray) -> np.ndarray:
    """Return the polygons of a mask, on whole cell corners so that the union is exact."""
    edges = np.diff(mask.astype(np.int8), axis=1, prepend=0, append=0)
    rows, starts = np.nonzero(edges == 1)
    _, ends = np.nonzero(edges == -1)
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
