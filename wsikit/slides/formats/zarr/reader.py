"""OME-Zarr in Zarr format 2 or 3, on its own or as bioformats2raw lays it out."""

import itertools
import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from wsikit.errors import WsikitError
from wsikit.slides import limits
from wsikit.slides.colours.depth import check_samples
from wsikit.slides.formats.layout import contents, levels
from wsikit.slides.formats.layout.scans import open_scans
from wsikit.slides.formats.zarr import metadata
from wsikit.slides.formats.zarr.arrays import with_safe_codecs
from wsikit.slides.formats.zarr.gaps import Gaps, LevelArray
from wsikit.slides.formats.zarr.remote_store import RemoteStore
from wsikit.slides.reader import Level, Reader
from wsikit.slides.remote import transfers
from wsikit.slides.remote.paths import ZARR_MARKERS, RemotePath
from wsikit.slides.remote.ranges import ReadAhead

_MIN_CHUNK_PX = 256
_TELLING_CHUNKS = 16
_KNOWN_AXES = "c", "z", "y", "x"

_Place = tuple[Level, int, int, int]
"""A level, a focal plane, a column and a row."""


def open_zarr(path: Path) -> Reader:
    """Open the scans of an OME-Zarr folder."""
    images = metadata.list_images(path, _open_root(path))
    if not images:
        raise WsikitError(f"{path} holds no OME-Zarr image. Give the folder of one image.")
    described = [metadata.describe_image(group, multiscale) for group, multiscale in images]
    return open_scans(path, described, lambda index: OmeZarrReader(path, *images[index]))


class OmeZarrReader(Reader):
    """Reads one image of an OME-Zarr store."""

    format = "ome-zarr"

    def __init__(self, path: Path, group: Any, multiscale: Any) -> None:
        self._ahead = ReadAhead(self._start_reading) if isinstance(path, RemotePath) else None
        facts = metadata.describe_image(group, multiscale)
        self.mpp = facts.mpp
        datasets = multiscale["datasets"]
        axes = metadata.axis_names(multiscale)
        limits.check_pages(path, len(datasets))
        arrays = [with_safe_codecs(path, group[dataset["path"]]) for dataset in datasets]
        for array in arrays:
            _check_array(path, array, axes.index("x"), axes.index("y"))

        shapes = [dict(zip(axes, array.shape, strict=True)) for array in arrays]
        other_lengths = [length for axis, length in shapes[0].items() if axis not in _KNOWN_AXES]
        contents.check_one_picture(path, math.prod(other_lengths), "time points")
        self.planes = shapes[0].get("z", 1)
        self.plane = self.planes // 2
        limits.check_pages(path, self.planes)
        self.colour, order = contents.arrange_channels(shapes[0].get("c", 1), facts.channels)

        self._arrays = []
        spacings = []
        for dataset, array, shape in zip(datasets, arrays, shapes, strict=True):
            # A level that is also shrunk in depth has none of the focal planes.
            if shape.get("z", 1) == self.planes:
                self._arrays.append(LevelArray(array, axes, order, path / array.path))
                spacings.append(metadata.level_spacing(multiscale, dataset))
        if self._arrays[0].is_empty:
            raise WsikitError(f"{path} holds no chunks of pixels. Convert or copy it again.")
        sizes = [array.size for array in self._arrays]
        chunks = [_chunk_to_read(array.chunk) for array in self._arrays]
        self.levels = levels.pyramid(sizes, chunks, spacings)

        # Gaps are judged against white, so none is looked for until that is measured.
        self._gaps: Gaps | None = None
        dtype = arrays[0].dtype.newbyteorder("=")
        has_alpha = len(order) == 4 and contents.fourth_is_opacity(self, dtype)
        self.measure_depth(dtype, alpha=has_alpha)
        self._gaps = Gaps(self._arrays, self.levels, self.depth.white)
        if spacings[0] is None:
            self.levels = levels.confirmed(self, sizes)

    def read_samples(self, level: Level, col: int, row: int) -> np.ndarray:
        place = level, self.plane, col, row
        samples = self._ahead.get(place) if self._ahead else self._read(place)
        if self._gaps:
            corner = np.multiply((col, row), level.chunk)
            self._gaps.require_none(level, self.plane, corner, samples)
        return samples

    def expect(self, level: Level, chunks: Iterable[tuple[int, int]]) -> None:
        if self._ahead:
            chunk_bytes = 3 * math.prod(level.chunk)
            places = ((level, self.plane, col, row) for col, row in chunks)
            self._ahead.expect(places, lambda _: chunk_bytes)

    def close(self) -> None:
        pass

    def _read(self, place: _Place) -> np.ndarray:
        level, plane, col, row = place
        corner = np.multiply((col, row), level.chunk)
        return self._arrays[level.index].read(plane, corner, corner + level.chunk)

    def _start_reading(self, places: list[_Place]) -> dict[_Place, Callable[[], np.ndarray]]:
        pool = transfers.threads("chunks")
        return {place: pool.submit(self._read, place).result for place in places}


def telling_files(path: RemotePath) -> list[Path]:
    """Return the files that identify a store which cannot be listed.

    They are its metadata, and some chunks from all over each image.
    """
    names = [*ZARR_MARKERS, ".zattrs"]
    try:
        for group, multiscale in metadata.list_images(path, _open_root(path)):
            for dataset in (multiscale["datasets"][0], multiscale["datasets"][-1]):
                names += _spread_chunk_names(group[dataset["path"]])
    except (LookupError, TypeError, ValueError):
        pass  # Opening it says what is wrong.
    files = [path / name for name in dict.fromkeys(names)]
    is_present = transfers.threads().map(RemotePath.is_file, files)
    return list(itertools.compress(files, is_present))


def _spread_chunk_names(array: Any) -> list[str]:
    """Return the names in the store of a few chunks from all over an array."""
    grid = np.ceil(np.divide(array.shape, array.shards or array.chunks)).astype(int)
    numbers = np.linspace(0, grid.prod() - 1, _TELLING_CHUNKS).astype(int)
    cells = np.transpose(np.unravel_index(numbers, grid)).tolist()
    return [f"{array.path}/{array.metadata.encode_chunk_key(cell)}" for cell in cells]


def _open_root(path: Path) -> Any:
    return zarr.open(RemoteStore(path) if isinstance(path, RemotePath) else path, mode="r")


def _check_array(path: Path, array: Any, x_axis: int, y_axis: int) -> None:
    """Refuse a level whose samples cannot be read, or whose size is over the limits."""
    check_samples(path, array.dtype)
    size = array.shape[x_axis], array.shape[y_axis]
    chunk = array.chunks[x_axis], array.chunks[y_axis]
    samples = math.prod(array.chunks) // math.prod(chunk)
    limits.check_level(path, size, chunk, samples)


def _chunk_to_read(stored_chunk: tuple[int, int]) -> tuple[int, int]:
    """Return the size to read at once. A read has a fixed cost, so tiny chunks go together."""
    width, height = (side * max(_MIN_CHUNK_PX // side, 1) for side in stored_chunk)
    return width, height
