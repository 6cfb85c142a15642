"""Write the Zarr arrays of a store, in a number of files that no slide's size changes."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from zarr.codecs import BytesCodec, ShardingCodec

from wsikit.results.pictures.colours import Colour, as_hex
from wsikit.tiling.grid import TileGrid

_CHUNK_BYTES = 1 << 20
# Chunks lie beside their array's metadata, and all are written, so that a missing one shows.
_LAYOUT: dict[str, Any] = {
    "chunk_key_encoding": {"name": "default", "separator": "."},
    "config": {"write_empty_chunks": True},
}


def write_group(path: Path, attributes: dict[str, Any]) -> None:
    zarr.create_group(path, attributes=attributes)


def write_array(path: Path, values: np.ndarray, **attributes: Any) -> None:
    chunks = tuple(max(1, side) for side in values.shape)
    zarr.create_array(path, data=values, chunks=chunks, attributes=attributes, **_LAYOUT)


class RowFile:
    """A float32 table (rows, width) on disk, whose rows arrive in any order.

    It is one uncompressed Zarr shard, which is the rows end to end and then an index. Zarr would
    rewrite the whole shard for each block, so rows are written at their own offsets instead.
    """

    def __init__(self, path: Path, rows: int, width: int) -> None:
        self.width = width
        self._file = path / "c.0.0"
        width = max(1, width)
        chunk_rows = max(1, min(rows, _CHUNK_BYTES // (4 * width)))
        chunks = max(1, math.ceil(rows / chunk_rows))
        plain = [BytesCodec(endian="little")]
        zarr.create_array(
            path,
            shape=(rows, self.width),
            dtype="float32",
            chunks=(chunks * chunk_rows, width),
            serializer=ShardingCodec(
                chunk_shape=(chunk_rows, width), codecs=plain, index_codecs=plain
            ),
            compressors=None,
            fill_value=np.nan,
            **_LAYOUT,
        )
        size = 4 * width * chunk_rows
        with self._file.open("wb") as file:
            file.seek(chunks * size)
            file.write(np.array([(i * size, size) for i in range(chunks)], "<u8").tobytes())

    def write(self, indices: np.ndarray, values: np.ndarray) -> None:
        breaks = np.flatnonzero(np.diff(indices) != 1) + 1
        with self._file.open("r+b") as file:
            for run, rows in zip(np.split(indices, breaks), np.split(values, breaks), strict=True):
                file.seek(int(run[0]) * 4 * self.width)
                file.write(rows.astype("<f4").tobytes())


def write_heatmap(
    path: Path,
    name: str,
    channels: dict[str, Colour],
    planes: Iterable[np.ndarray],
    grid: TileGrid,
    mpp: tuple[float, float] | None,
) -> None:
    """Write an OME-Zarr 0.5 image, one plane at a time. It is in pixels where `mpp` is None."""
    stride, origin = np.array(grid.stride_level0[::-1]), np.array(grid.origin_level0[::-1])
    pixel = np.array(mpp[::-1] if mpp else (1.0, 1.0))
    unit = {"unit": "micrometer"} if mpp else {}
    placement = [
        {"type": "scale", "scale": [1.0, *(stride * pixel)]},
        {"type": "translation", "translation": [0.0, *((origin + (stride - 1) / 2) * pixel)]},
    ]
    axes = [{"name": "c", "type": "channel"}, *({"name": a, "type": "space", **unit} for a in "yx")]
    datasets = [{"path": "0", "coordinateTransformations": placement}]
    shown = []
    for index, ((label, colour), plane) in enumerate(zip(channels.items(), planes, strict=True)):
        if index == 0:
            array = zarr.create_array(
                path / "0",
                shape=(len(channels), *plane.shape),
                chunks=(1, *plane.shape),
                dtype="float32",
                fill_value=np.nan,
                dimension_names=("c", "y", "x"),
                **_LAYOUT,
            )
        array[index] = plane
        finite = plane[np.isfinite(plane)]
        low, high = float(finite.min(initial=0)), float(finite.max(initial=1))
        window = {"min": low, "max": high, "start": low, "end": high}
        shown.append({"label": label, "color": as_hex(colour), "window": window})
    multiscales = [{"name": name, "axes": axes, "datasets": datasets}]
    ome = {"version": "0.5", "multiscales": multiscales, "omero": {"channels": shown}}
    write_group(path, {"ome": ome})
