"""Write the Zarr arrays of a store, in a number of files that no slide's size changes.

The files are written here, by Zarr's specification 3. The library takes milliseconds for each array
and chunk, which was most of a small image's time.
"""

import json
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numcodecs import zstd

from wsikit.results.pictures.colours import Colour, as_hex
from wsikit.tiling.grid import TileGrid

_CHUNK_BYTES = 1 << 20
_BYTES = {"name": "bytes", "configuration": {"endian": "little"}}
_ZSTD = {"name": "zstd", "configuration": {"level": 1, "checksum": False}}


def write_group(path: Path, attributes: dict[str, Any]) -> None:
    _write_node(path, node_type="group", attributes=attributes)


def write_array(path: Path, values: np.ndarray, **attributes: Any) -> None:
    chunk = [max(1, side) for side in values.shape]
    _declare_array(path, values.shape, values.dtype, chunk, attributes=attributes)
    if values.size:
        _write_chunk(path, [0] * values.ndim, values)


def _write_node(path: Path, **fields: Any) -> None:
    path.mkdir(parents=True, exist_ok=True)
    (path / "zarr.json").write_text(json.dumps({"zarr_format": 3} | fields), encoding="utf-8")


def _declare_array(
    path: Path, shape: Sequence[int], dtype: np.dtype, chunk: Sequence[int], **others: Any
) -> None:
    """Chunks lie beside their array's metadata, and all are written, so a missing one shows."""
    _write_node(
        path,
        node_type="array",
        shape=list(map(int, shape)),
        data_type=dtype.name,
        chunk_grid={"name": "regular", "configuration": {"chunk_shape": list(map(int, chunk))}},
        chunk_key_encoding={"name": "default", "configuration": {"separator": "."}},
        fill_value={"f": "NaN", "b": False}.get(dtype.kind, 0),
        **{"codecs": [_BYTES, _ZSTD]} | others,
    )


def _write_chunk(path: Path, index: Sequence[int], values: np.ndarray) -> None:
    data = values.astype(values.dtype.newbyteorder("<"), copy=False).tobytes()
    (path / ".".join(map(str, ["c", *index]))).write_bytes(zstd.compress(data, 1))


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
        inner = {"chunk_shape": [chunk_rows, width], "codecs": [_BYTES], "index_codecs": [_BYTES]}
        sharded = [{"name": "sharding_indexed", "configuration": inner}]
        shard = chunks * chunk_rows, width
        _declare_array(path, (rows, self.width), np.dtype("f4"), shard, codecs=sharded)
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
            shape, chunk = (len(channels), *plane.shape), (1, *plane.shape)
            _declare_array(path / "0", shape, np.dtype("f4"), chunk, dimension_names=list("cyx"))
        _write_chunk(path / "0", (index, 0, 0), plane.astype("f4", copy=False))
        finite = plane[np.isfinite(plane)]
        low, high = float(finite.min(initial=0)), float(finite.max(initial=1))
        window = {"min": low, "max": high, "start": low, "end": high}
        shown.append({"label": label, "color": as_hex(colour), "window": window})
    multiscales = [{"name": name, "axes": axes, "datasets": datasets}]
    ome = {"version": "0.5", "multiscales": multiscales, "omero": {"channels": shown}}
    write_group(path, {"ome": ome})
