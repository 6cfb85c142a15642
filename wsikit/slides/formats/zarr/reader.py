"""OME-Zarr in Zarr format 2 or 3, on its own or as bioformats2raw lays it out."""

import itertools
import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from wsikit.errors import WsikitError
from wsikit.slides import limits, resolution
from wsikit.slides.colours.depth import check_samples
from wsikit.slides.formats import contents, levels
from wsikit.slides.formats.contents import Channel, Series
from wsikit.slides.formats.scans import open_scans
from wsikit.slides.formats.zarr.arrays import guarded
from wsikit.slides.formats.zarr.gaps import Gaps, Picture
from wsikit.slides.formats.zarr.remote_store import RemoteStore
from wsikit.slides.reader import Level, Mpp, Reader
from wsikit.slides.remote import transfers
from wsikit.slides.remote.paths import ZARR_MARKERS, RemotePath
from wsikit.slides.remote.ranges import ReadAhead

_MIN_CHUNK_PX = 256
_TELLING_CHUNKS = 16

_Place = tuple[Level, int, int, int]
"""A level, a focal plane, a column and a row."""


def open_zarr(path: Path) -> Reader:
    if not (images := _images(path, _open(path))):
        raise WsikitError(f"{path} holds no OME-Zarr image. Give the folder of one image.")
    described = [_describe(*image) for image in images]
    return open_scans(path, described, lambda index: OmeZarrReader(path, *images[index]))


class OmeZarrReader(Reader):
    format = "ome-zarr"

    def __init__(self, path: Path, group: Any, multiscale: Any) -> None:
        self._ahead = ReadAhead(self._start) if isinstance(path, RemotePath) else None
        facts = _describe(group, multiscale)
        self.mpp, datasets = facts.mpp, multiscale["datasets"]
        axes = [axis["name"] for axis in _axes(multiscale)]
        limits.check_pages(path, len(datasets))
        arrays = [guarded(path, group[dataset["path"]]) for dataset in datasets]
        for array in arrays:
            _check_array(path, array, axes.index("x"), axes.index("y"))

        shapes = [dict(zip(axes, array.shape, strict=True)) for array in arrays]
        times = math.prod(n for axis, n in shapes[0].items() if axis not in ("c", "z", "y", "x"))
        contents.check_one_picture(path, times, "time points")
        self.planes = shapes[0].get("z", 1)
        self.plane = self.planes // 2
        limits.check_pages(path, self.planes)
        self.colour, order = contents.arrange_channels(shapes[0].get("c", 1), facts.channels)

        # A level that is also shrunk in depth has none of the focal planes.
        kept = [at for at, shape in enumerate(shapes) if shape.get("z", 1) == self.planes]
        self._pictures = [Picture(arrays[at], axes, order, path / arrays[at].path) for at in kept]
        if self._pictures[0].is_empty:
            raise WsikitError(f"{path} holds no chunks of pixels. Convert or copy it again.")
        self.levels = levels.pyramid(
            [it.size for it in self._pictures],
            [(_handy(it.chunk[0]), _handy(it.chunk[1])) for it in self._pictures],
            [_spacing(multiscale, datasets[at]) for at in kept],
        )
        self._gaps: Gaps | None = None
        dtype = arrays[0].dtype.newbyteorder("=")
        self.measure_depth(dtype, alpha=len(order) == 4 and contents.fourth_is_opacity(self, dtype))
        self._gaps = Gaps(self._pictures, self.levels)
        if not _spacing(multiscale, datasets[0]):
            self.levels = levels.confirmed(self, [it.size for it in self._pictures])

    def read_samples(self, level: Level, col: int, row: int) -> np.ndarray:
        corner = np.multiply((col, row), level.chunk)
        samples = (self._ahead.get if self._ahead else self._read)((level, self.plane, col, row))
        if self._gaps:
            self._gaps.require_none(level, self.plane, corner, samples, self.depth.white)
        return samples

    def expect(self, level: Level, chunks: Iterable[tuple[int, int]]) -> None:
        if self._ahead:
            size = 3 * math.prod(level.chunk)
            self._ahead.expect(((level, self.plane, *at) for at in chunks), lambda _: size)

    def close(self) -> None:
        pass

    def _read(self, place: _Place) -> np.ndarray:
        level, plane, *cell = place
        corner = np.multiply(cell, level.chunk)
        return self._pictures[level.index].read(plane, corner, corner + level.chunk)

    def _start(self, places: list[_Place]) -> dict[_Place, Callable[[], np.ndarray]]:
        return {it: transfers.threads("chunks").submit(self._read, it).result for it in places}


def telling_files(path: RemotePath) -> list[Path]:
    """For a store that cannot be listed: its metadata, and chunks from all over each image."""
    names = [*ZARR_MARKERS, ".zattrs"]
    try:
        for group, multiscale in _images(path, _open(path)):
            for dataset in (multiscale["datasets"][0], multiscale["datasets"][-1]):
                array = group[dataset["path"]]
                grid = -(-np.array(array.shape) // (array.shards or array.chunks))
                spread = np.linspace(0, grid.prod() - 1, _TELLING_CHUNKS).astype(int)
                cells = np.transpose(np.unravel_index(spread, grid)).tolist()
                names += [f"{array.path}/{array.metadata.encode_chunk_key(it)}" for it in cells]
    except (LookupError, TypeError, ValueError):
        pass  # Opening it says what is wrong.
    files = [path / name for name in dict.fromkeys(names)]
    return list(itertools.compress(files, transfers.threads().map(RemotePath.is_file, files)))


def _open(path: Path) -> Any:
    return zarr.open(RemoteStore(path) if isinstance(path, RemotePath) else path, mode="r")


def _check_array(path: Path, array: Any, x: int, y: int) -> None:
    check_samples(path, array.dtype)
    chunk = array.chunks[x], array.chunks[y]
    samples = math.prod(array.chunks) // math.prod(chunk)
    limits.check_level(path, (array.shape[x], array.shape[y]), chunk, samples)


def _metadata(node: Any) -> Any:
    return node.attrs.get("ome", node.attrs)


def _images(path: Path, root: Any) -> list[tuple[Any, Any]]:
    """Each image's group and `multiscales` entry. Entries that share level 0 are one image."""
    groups = [root]
    if "bioformats2raw.layout" in _metadata(root):
        names = list(itertools.takewhile(root.__contains__, map(str, itertools.count())))
        listed = _metadata(root["OME"]).get("series", names) if "OME" in root else names
        limits.check_pages(path, len(listed))
        groups = [root[name] for name in listed]
    found: dict[tuple[str, str], tuple[Any, Any]] = {}
    for group in groups:
        # A series that was not written yet may be the slide, so its lack of metadata is an error.
        entries = (
            _metadata(group).get("multiscales", ())
            if group is root
            else _metadata(group)["multiscales"]
        )
        for entry in entries:
            found.setdefault((group.path, entry["datasets"][0]["path"]), (group, entry))
    return list(found.values())


def _describe(group: Any, multiscale: Any) -> Series:
    axes = {axis["name"]: axis for axis in _axes(multiscale)}
    full = multiscale["datasets"][0]
    shape = dict(zip(axes, group[full["path"]].shape, strict=True))
    spacing, units = _spacing(multiscale, full), _units(multiscale, _onward(multiscale)[1])
    channels = tuple(
        Channel(str(it.get("label", "")), str(it.get("color", "")).lstrip("#"))
        for it in _metadata(group).get("omero", {}).get("channels", [])
    )
    mpp = spacing and resolution.from_length(*spacing, units)
    return Series(str(multiscale.get("name", "")), (shape["x"], shape["y"]), mpp, channels)


def _axes(multiscale: Any, system: str | None = None) -> list[dict[str, Any]]:
    """Before version 0.4 an axis is only a name, before 0.3 there are always five, and from 0.6
    they belong to a coordinate system: by default, the one that the levels are placed in."""
    systems = multiscale.get("coordinateSystems", [multiscale])
    system = system or _own_system(multiscale)
    owner = next((it for it in systems if it.get("name") == system), systems[0])
    listed = owner.get("axes", "tczyx")
    axes = [{"name": it} if isinstance(it, str) else it for it in listed]
    return [
        it | {"name": "c" if it.get("type") == "channel" else it["name"].lower()} for it in axes
    ]


def _system(end: Any) -> str | None:
    """Drafts of 0.6 give a transformation's input and output as bare names."""
    return end.get("name") if isinstance(end, dict) else end


def _own_system(multiscale: Any) -> str | None:
    steps = multiscale["datasets"][0].get("coordinateTransformations") or [{}]
    return _system(steps[0].get("output"))


def _units(multiscale: Any, system: str | None) -> tuple[object, object]:
    units = {axis["name"]: axis.get("unit") for axis in _axes(multiscale, system)}
    return units.get("x"), units.get("y")


def _onward(multiscale: Any) -> tuple[list[Any], str | None]:
    """The transformations that all levels share, and the coordinate system that they end in.

    In 0.6 they are other views of the image, which count only if its own system has no unit.
    """
    listed, own = multiscale.get("coordinateTransformations", []), _own_system(multiscale)
    if "coordinateSystems" not in multiscale:
        return listed, own
    for entry in listed if not any(_units(multiscale, own)) else ():
        kinds = {it["type"] for it in entry.get("transformations", [entry])}
        if _system(entry.get("input")) == own and kinds <= {"scale", "translation", "identity"}:
            return [entry], _system(entry.get("output"))
    return [], own


def _spacing(multiscale: Any, dataset: Any) -> Mpp | None:
    """A level's pixel, in the axes' own units."""
    names = [axis["name"] for axis in _axes(multiscale)]
    scales = [
        step.get("scale", [1] * len(names))
        for entry in (*dataset.get("coordinateTransformations", []), *_onward(multiscale)[0])
        for step in entry.get("transformations", [entry])
        if "scale" in step or step.get("type") == "identity"
    ]
    if not scales:
        return None
    sides = dict(zip(names, np.prod(scales, axis=0).tolist(), strict=True))
    return (sides["x"], sides["y"]) if sides["x"] > 0 < sides["y"] else None


def _handy(chunk_px: int) -> int:
    """Each read through zarr has a fixed cost, so tiny chunks are read several at a time."""
    return chunk_px * max(_MIN_CHUNK_PX // chunk_px, 1)
