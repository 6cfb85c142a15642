"""Zeiss CZI, Olympus VSI and Philips iSyntax, through fastslide."""

import itertools
from pathlib import Path
from typing import Any

import numpy as np

from wsikit.errors import WsikitError, missing_extra
from wsikit.slides import limits, resolution
from wsikit.slides.colours.depth import WHITE, check_samples
from wsikit.slides.formats import contents, levels
from wsikit.slides.formats.contents import Channel, Series
from wsikit.slides.formats.scans import open_scans
from wsikit.slides.reader import Level, Reader

VENDORS = {".czi": "zeiss", ".vsi": "olympus", ".isyntax": "philips-isyntax"}
_CHUNK_PX = 512
# A CZI's tiles are several chunks wide, and would be decoded for each.
_CACHE_BYTES = 2**27
_CELL_PX = 32


def open_vendor(path: Path) -> Reader:
    try:
        import fastslide
    except ImportError:
        raise missing_extra("formats", f"Reading {path}") from None
    folder, is_vsi = path.with_name(f"_{path.stem}_"), path.suffix.lower() == ".vsi"
    stacks = len(list(folder.glob("stack*/frame_*.ets"))) if is_vsi else 0
    if is_vsi and not stacks:
        raise WsikitError(f"{path} needs its data folder, {folder.name}, beside it. Copy both.")
    file = fastslide.FastSlide.from_file_path(path, cache=_CACHE_BYTES)
    images = list(file.images)
    described = [_describe(image) for image in images]
    has_scan = any(not contents.names_an_extra(image.name) for image in images)
    # fastslide leaves out a stack that it cannot read, and would answer with the others.
    if not has_scan or len(images) < stacks:
        raise WsikitError(
            f"{path} has a scan that is missing or damaged. Copy {folder.name} again."
        )
    return open_scans(path, described, lambda index: VendorReader(path, file, images[index]))


def _describe(image: Any) -> Series:
    """Return the facts of one of fastslide's images. It calls Olympus's overview a navigator."""
    name = "overview" if image.name.startswith("navigator") else image.name
    return Series(name, tuple(image.dimensions), resolution.from_length(*image.mpp))


class VendorReader(Reader):
    from_scanner = True

    def __init__(self, path: Path, file: Any, image: Any) -> None:
        self._file, self._image, self.format = file, image, VENDORS[path.suffix.lower()]
        contents.check_one_picture(path, image.t_count, "time points")
        limits.check_pages(path, image.z_count)
        self.planes, self.plane = image.z_count, image.z_count // 2
        self.mpp = resolution.from_length(*image.mpp)
        sizes, chunk = image.level_dimensions, (_CHUNK_PX, _CHUNK_PX)
        limits.check_level(path, sizes[0], chunk)
        spacings = [(it, it) for it in image.level_downsamples]
        self.levels = levels.pyramid(sizes, [chunk] * len(sizes), spacings)
        probe = self._stored(0, (0, 0), (1, 1))
        check_samples(path, probe.dtype)
        channels = [Channel(str(it.get("name", ""))) for it in image.channel_metadata]
        self.colour, order = contents.arrange_channels(probe.shape[2], channels)
        self._order = order[:3]
        self.measure_depth(probe.dtype)

    def read_samples(self, level: Level, col: int, row: int) -> np.ndarray:
        corner = np.multiply((col, row), _CHUNK_PX)
        size = np.minimum(level.size - corner, _CHUNK_PX)
        samples = self._stored(level.index, corner, size)[..., self._order]
        if self.colour == "rgb":
            self._require_no_hole(level, corner, samples)
            if (unscanned := ~samples.any(2)).sum() >= _CELL_PX:
                samples[unscanned] = np.iinfo(samples.dtype).max
        return samples

    def icc_profile(self) -> bytes | None:
        return self._file.icc_profile

    def close(self) -> None:
        self._file.close()

    def _stored(self, index: int, corner: Any, size: Any) -> np.ndarray:
        place, extent = (tuple(map(int, it)) for it in (corner, size))
        region = self._image.read_region(place, index, extent, z=self.plane)
        return np.atleast_3d(np.array(region.to_interleaved().numpy()))

    def _require_no_hole(self, level: Level, corner: np.ndarray, samples: np.ndarray) -> None:
        """fastslide leaves a tile that fails to decode blank, so another level decides."""
        rows, cols = (range(0, side - _CELL_PX + 1, _CELL_PX) for side in samples.shape[:2])
        plain = [
            (x, y)
            for y, x in itertools.product(rows, cols)
            if (cell := samples[y : y + _CELL_PX, x : x + _CELL_PX])[0, 0, 0] == cell[-1, -1, -1]
            and (cell == cell[0, 0, 0]).all()
        ]
        if not plain or len(self.levels) == 1:
            return
        other = self.levels[abs(self.levels.index(level) - 1)]
        scale = np.divide(level.downsample, other.downsample)
        start = (corner * scale).astype(int)
        size = np.minimum(np.ceil(samples.shape[1::-1] * scale), other.size - start)
        shown = self.depth.to_rgb(self._stored(other.index, start, size)[..., self._order])
        # The middle of each cell, since a coarse pixel at its edge is mixed with its neighbour.
        xs, ys = ((np.add(plain, _CELL_PX / 2) * scale).clip(0, size - 1).astype(int)).T
        if np.count_nonzero(np.ptp(shown[ys, xs], axis=1) > WHITE // 10) > 1:
            raise ValueError("a tile is blank where another level shows tissue")
