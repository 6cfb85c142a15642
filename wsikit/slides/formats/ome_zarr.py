"""OME-Zarr 0.1 to 0.5 in Zarr format 2 or 3, on its own or as bioformats2raw lays it out."""

import itertools
import math
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from wsikit.errors import WsikitError
from wsikit.slides import limits, resolution, source
from wsikit.slides.source import Level, Mpp, Source

_MIN_CHUNK_PX = 256
_FAR_FROM_BLANK = 1 / 8
_LEAST_LOST_SHARE = 0.05
_PROBES_A_SIDE = 8
# A coarse pixel at a chunk's edge is mixed with the neighbouring chunk.
_MARGIN_PX = 2
# Zarr 2 runs any codec that an array names, and `pickle` runs code.
_PLAIN_CODECS = {
    "blosc",
    "bz2",
    "crc32c",
    "delta",
    "gzip",
    "lz4",
    "lzma",
    "shuffle",
    "zlib",
    "zstd",
}


class OmeZarrSource(Source):
    format = "ome-zarr"

    def __init__(self, path: Path) -> None:
        images = _images(zarr.open(path, mode="r"))
        if not images:
            raise WsikitError(f"{path} holds no OME-Zarr image. Give the folder of one image.")
        mpps = [_mpp(_metadata(image)["multiscales"][0]) for image in images]
        source.check_one_picture(path, source.count_scenes(mpps), "scanned regions")
        # bioformats2raw puts the slide first, and its label and macro images after it.
        metadata, self.mpp = _metadata(images[0]), mpps[0]
        multiscale = metadata["multiscales"][0]
        self._axes = [axis["name"] for axis in _axes(multiscale)]
        limits.check_pages(path, len(multiscale["datasets"]))
        self._arrays = [images[0][dataset["path"]] for dataset in multiscale["datasets"]]
        x, y = self._axes.index("x"), self._axes.index("y")
        for array in self._arrays:
            _check_array(path, array, x, y)

        shape = dict(zip(self._axes, self._arrays[0].shape, strict=True))
        planes = math.prod(length for axis, length in shape.items() if axis not in ("c", "y", "x"))
        source.check_one_picture(path, planes, "focal planes or time points")
        channels = metadata.get("omero", {}).get("channels", [])
        self.colour = source.colour_of(shape.get("c", 1), [it.get("label") for it in channels])

        sizes = [(array.shape[x], array.shape[y]) for array in self._arrays]
        chunks = [(_handy(array.chunks[x]), _handy(array.chunks[y])) for array in self._arrays]
        self.levels = source.pyramid(sizes, chunks)

    def read_chunk(self, level: Level, col: int, row: int) -> np.ndarray:
        array, corner = self._arrays[level.index], np.multiply((col, row), level.chunk)
        samples = self._read(level, *map(slice, corner, corner + level.chunk))
        across, down = (array.chunks[self._axes.index(axis)] for axis in "xy")
        fill = array.fill_value or 0
        for y, x in np.argwhere((samples[::down, ::across] == fill).any(-1)) * (down, across):
            stored = samples[y : y + down, x : x + across]
            if (blank := (stored == fill).all((0, 1))).any():
                start = np.add(corner, (x, y))
                self._require_blank(level, start, start + stored.shape[1::-1], blank, fill)
        return source.to_rgb(samples, samples.itemsize * 8)

    def close(self) -> None:
        pass

    def _read(self, level: Level, x: slice, y: slice) -> np.ndarray:
        """(H, W, C) samples of at most three channels."""
        cuts = {"y": y, "x": x, "c": slice(3)}
        samples = self._arrays[level.index][tuple(cuts.get(axis, 0) for axis in self._axes)]
        kept = [axis for axis in self._axes if axis in cuts]
        return np.atleast_3d(samples.transpose([kept.index(axis) for axis in cuts if axis in kept]))

    def _require_blank(
        self, level: Level, start: np.ndarray, stop: np.ndarray, channels: np.ndarray, fill: int
    ) -> None:
        """Zarr reads a lost chunk as it does one that was left out as blank. Other levels tell."""
        # A converter that was stopped leaves every level after the first few empty.
        for other in {self.levels[0], *self.levels[max(level.index - 1, 0) : level.index + 2]}:
            scale = np.divide(level.downsample, other.downsample)
            margin = _MARGIN_PX * scale.clip(1)
            low = np.ceil(start * scale + margin).astype(int)
            high = np.minimum(stop * scale - margin, other.size).astype(int)
            if other is not level and (low < high).all():
                step = ((high - low) // _PROBES_A_SIDE).clip(1)
                probes = self._read(other, *map(slice, low + step // 2, high, step))[..., channels]
                far = abs(probes - float(fill)) > np.iinfo(probes.dtype).max * _FAR_FROM_BLANK
                if far.any(-1).mean() > _LEAST_LOST_SHARE:
                    raise ValueError("a chunk is missing")


def _check_array(path: Path, array: Any, x: int, y: int) -> None:
    codecs = (*array.filters, *array.compressors) if array.metadata.zarr_format == 2 else ()
    if any(codec.codec_id not in _PLAIN_CODECS for codec in codecs):
        raise WsikitError(
            f"{path} uses a codec that is not safe to run. Save it with Blosc or Zstd."
        )
    source.check_samples(path, array.dtype)
    chunk = array.chunks[x], array.chunks[y]
    samples = math.prod(array.chunks) // math.prod(chunk)
    limits.check_level(path, (array.shape[x], array.shape[y]), chunk, samples)


def _metadata(node: Any) -> Any:
    return node.attrs.get("ome", node.attrs)


def _images(root: Any) -> list[Any]:
    if "bioformats2raw.layout" not in _metadata(root):
        return [root] if "multiscales" in _metadata(root) else []
    names = itertools.takewhile(root.__contains__, map(str, itertools.count()))
    return [root[name] for name in names]


def _axes(multiscale: Any) -> list[dict[str, Any]]:
    """Before version 0.4 an axis is only a name, and before 0.3 there are always five."""
    axes = [{"name": it} if isinstance(it, str) else it for it in multiscale.get("axes", "tczyx")]
    return [
        it | {"name": "c" if it.get("type") == "channel" else it["name"].lower()} for it in axes
    ]


def _mpp(multiscale: Any) -> Mpp | None:
    scales = [
        step["scale"]
        for owner in (multiscale["datasets"][0], multiscale)
        for step in owner.get("coordinateTransformations", [])
        if "scale" in step
    ]
    if not scales:
        return None
    sides = {
        axis["name"]: (length, axis.get("unit"))
        for axis, length in zip(_axes(multiscale), np.prod(scales, axis=0), strict=True)
    }
    (x, x_unit), (y, y_unit) = sides["x"], sides["y"]
    return resolution.from_length(x, y, (x_unit, y_unit))


def _handy(chunk_px: int) -> int:
    """Each read through zarr has a fixed cost, so tiny chunks are read several at a time."""
    return chunk_px * max(_MIN_CHUNK_PX // chunk_px, 1)
