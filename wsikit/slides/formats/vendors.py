"""Zeiss CZI, Olympus VSI and Philips iSyntax, through fastslide."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from openslide import OpenSlideError

from wsikit.errors import WsikitError, missing_extra
from wsikit.slides import limits, resolution
from wsikit.slides.colours.depth import WHITE, check_samples
from wsikit.slides.formats.layout import contents, levels
from wsikit.slides.formats.layout.contents import Channel, Series
from wsikit.slides.formats.layout.scans import open_scans
from wsikit.slides.formats.scanner import OpenSlideReader
from wsikit.slides.formats.table import VSI
from wsikit.slides.reader import Level, Reader

_CHUNK_PX = 512
# A CZI's tiles are several chunks wide, and would be decoded for each.
_CACHE_BYTES = 2**27
_CELL_PX = 32
_LEAST_TISSUE_CHROMA = WHITE // 10


def open_czi(path: Path) -> Reader:
    """Open a Zeiss CZI."""
    # OpenSlide reads one that is not JPEG XR, and keeps its scenes in their true places.
    with suppress(WsikitError, OpenSlideError):
        return OpenSlideReader(path)
    return _open_scans(path, _import_fastslide(path), "zeiss")


def open_vsi(path: Path) -> Reader | None:
    """Open an Olympus VSI, or return None if the folder of its pixels is not beside it."""
    fastslide = _import_fastslide(path)
    folder = path.with_name(str(VSI.data_folder_name(path)))
    stacks = list(folder.glob("stack*/frame_*.ets"))
    if not stacks:
        return None
    return _open_scans(path, fastslide, "olympus", folder, least_images=len(stacks))


def open_isyntax(path: Path) -> Reader:
    """Open a Philips iSyntax slide."""
    return _open_scans(path, _import_fastslide(path), "philips-isyntax")


def _import_fastslide(path: Path) -> Any:
    try:
        import fastslide
    except ImportError:
        raise missing_extra("formats", f"Reading {path}") from None
    return fastslide


def _open_scans(
    path: Path, fastslide: Any, vendor: str, folder: Path | None = None, least_images: int = 0
) -> Reader:
    """Open the scans of a file. `folder` holds their pixels, if the file does not."""
    file = fastslide.FastSlide.from_file_path(path, cache=_CACHE_BYTES)
    images = list(file.images)
    described = [_describe(image) for image in images]
    has_scan = any(not contents.names_an_extra(image.name) for image in images)
    # fastslide leaves out a stack that it cannot read, and would answer with the others.
    if not has_scan or len(images) < least_images:
        raise WsikitError(
            f"{path} has a scan that is missing or damaged. Copy {(folder or path).name} again."
        )
    return open_scans(
        path, described, lambda index: VendorReader(path, file, images[index], vendor)
    )


def _describe(image: Any) -> Series:
    """Return the facts of one of fastslide's images. It calls Olympus's overview a navigator."""
    name = "overview" if image.name.startswith("navigator") else image.name
    return Series(name, tuple(image.dimensions), resolution.from_length(*image.mpp))


class VendorReader(Reader):
    """Reads one of the images of a file that fastslide has opened."""

    from_scanner = True

    def __init__(self, path: Path, file: Any, image: Any, vendor: str) -> None:
        self._file = file
        self._image = image
        self.format = vendor
        contents.check_one_picture(path, image.t_count, "time points")
        limits.check_pages(path, image.z_count)
        self.planes = image.z_count
        self.plane = image.z_count // 2
        self.mpp = resolution.from_length(*image.mpp)
        sizes = image.level_dimensions
        chunk = _CHUNK_PX, _CHUNK_PX
        limits.check_level(path, sizes[0], chunk)
        spacings = [(downsample, downsample) for downsample in image.level_downsamples]
        self.levels = levels.pyramid(sizes, [chunk] * len(sizes), spacings)
        first_pixel = self._read_stored(0, (0, 0), (1, 1))
        check_samples(path, first_pixel.dtype)
        channels = [Channel(str(facts.get("name", ""))) for facts in image.channel_metadata]
        self.colour, order = contents.arrange_channels(first_pixel.shape[2], channels)
        self._order = order[:3]
        self.measure_depth(first_pixel.dtype)

    def read_samples(self, level: Level, col: int, row: int) -> np.ndarray:
        corner = np.multiply((col, row), _CHUNK_PX)
        size = np.minimum(level.size - corner, _CHUNK_PX)
        samples = self._read_stored(level.index, corner, size)[..., self._order]
        if self.colour == "rgb":
            self._require_no_hole(level, corner, samples)
            unscanned = ~samples.any(axis=2)
            if unscanned.sum() >= _CELL_PX:
                samples[unscanned] = np.iinfo(samples.dtype).max
        return samples

    def icc_profile(self) -> bytes | None:
        return self._file.icc_profile

    def close(self) -> None:
        self._file.close()

    def _read_stored(self, level_index: int, corner: Any, size: Any) -> np.ndarray:
        """Return (H, W, C) samples in the file's own order of channels."""
        x, y = map(int, corner)
        width, height = map(int, size)
        region = self._image.read_region((x, y), level_index, (width, height), z=self.plane)
        return np.atleast_3d(np.array(region.to_interleaved().numpy()))

    def _require_no_hole(self, level: Level, corner: np.ndarray, samples: np.ndarray) -> None:
        """Raise if a chunk is blank where another level shows tissue.

        fastslide leaves a tile that fails to decode blank, and reports no error.
        """
        blank_corners = _blank_cells(samples)
        if not blank_corners or len(self.levels) == 1:
            return
        position = self.levels.index(level)
        other = self.levels[position - 1 if position else 1]
        scale = np.divide(level.downsample, other.downsample)
        start = (corner * scale).astype(int)
        size = np.minimum(np.ceil(samples.shape[1::-1] * scale), other.size - start)
        shown = self.depth.to_rgb(self._read_stored(other.index, start, size)[..., self._order])
        # The middle of each cell, since a coarse pixel at its edge is mixed with its neighbour.
        middles = np.add(blank_corners, _CELL_PX / 2) * scale
        cols, rows = middles.clip(0, size - 1).astype(int).T
        chroma = np.ptp(shown[rows, cols], axis=1)
        if np.count_nonzero(chroma > _LEAST_TISSUE_CHROMA) > 1:
            raise ValueError("a tile is blank where another level shows tissue")


def _blank_cells(samples: np.ndarray) -> list[tuple[int, int]]:
    """Return the (x, y) corner of each cell of (H, W, C) samples that holds only one value."""
    height, width = samples.shape[:2]
    corners = []
    for y in range(0, height - _CELL_PX + 1, _CELL_PX):
        for x in range(0, width - _CELL_PX + 1, _CELL_PX):
            cell = samples[y : y + _CELL_PX, x : x + _CELL_PX]
            first = cell[0, 0, 0]
            # The last value alone rules out most cells, and costs far less than all of them.
            if cell[-1, -1, -1] == first and (cell == first).all():
                corners.append((x, y))
    return corners
