"""Read a DICOM series as one pyramid."""

import math
import warnings
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from wsikit.errors import WsikitError
from wsikit.slides import resolution
from wsikit.slides.formats.dicom.instance import Instance, first_item, open_instance
from wsikit.slides.formats.dicom.level import FrameLevel, MissingPartError
from wsikit.slides.formats.dicom.series import dicom_series
from wsikit.slides.formats.layout import contents, levels
from wsikit.slides.formats.layout.contents import Series
from wsikit.slides.formats.layout.scans import open_scans
from wsikit.slides.reader import Level, Reader

# Spacings are written with few digits, and sizes are rounded.
_EXTENT_TOLERANCE = 0.03
_ROUNDING_PX = 2
_SAME_ORIGIN_MM = 0.05
# Another level tells of a chunk if it shows it this large, since the edges mix with neighbours.
_LEAST_TELLING_PX = 8
_TISSUE_CHROMA = 25
_TISSUE_TEXTURE = 3
_TISSUE_SHARE = 0.1

LevelFiles = list[list[Instance]]
"""The files of each level of one scanned region."""

# pydicom's warnings quote the values that it dislikes.
warnings.filterwarnings("ignore", category=UserWarning, module="pydicom")


def open_dicom(path: Path) -> Reader:
    """Open the series that a file belongs to."""
    with ExitStack() as open_files:
        instances: dict[object, Instance] = {}
        for file in sorted({path, *dicom_series(path)}):
            instance = open_instance(file)
            if instance is None:
                continue
            open_files.callback(instance.file.close)
            first_copy = instances.setdefault(_identity(instance), instance)
            if first_copy is not instance:
                instance.file.close()
        if not instances:
            raise WsikitError(f"{path} is DICOM, but its series holds no whole-slide image.")
        readers = [DicomReader(path, pyramid) for pyramid in _pyramids(instances.values())]
        scans = [Series("", reader.levels[0].size, reader.mpp) for reader in readers]
        whole = open_scans(path, scans, readers.__getitem__)
        open_files.pop_all()
    return whole


class DicomReader(Reader):
    """Reads one scanned region. `pyramid` has the files of each of its levels, the finest first."""

    format = "dicom"
    from_scanner = True

    def __init__(self, path: Path, pyramid: LevelFiles) -> None:
        self._pyramid = pyramid
        full_parts, *coarser = pyramid
        full = FrameLevel(path, full_parts)
        self.planes = full.planes
        self.plane = full.planes // 2
        self._stored = [full]
        for parts in coarser:
            try:
                self._stored.append(FrameLevel(path, parts))
            except MissingPartError:
                width, height = parts[0].size
                self.notes += (
                    f"The level of {width:,} × {height:,} px lacks a file, so a finer level is "
                    "read in its place.",
                )
        for stored in self._stored:
            stored.require_no_tear()
        self._stored = [stored for stored in self._stored if stored.planes == full.planes]

        first = full_parts[0]
        if full.spacing_mm:
            self.mpp = resolution.from_length(*full.spacing_mm, units=("mm", "mm"))
        self.colour = contents.arrange_channels(first.samples)[0]
        self.levels = levels.pyramid(
            [stored.size for stored in self._stored],
            [stored.chunk for stored in self._stored],
            [stored.spacing_mm for stored in self._stored],
        )
        self.measure_depth(first.dtype, int(first.header.BitsStored))
        if first.overrules_colour_tag():
            self.notes += ("The colours are read as the frames hold them, not as they are tagged.",)

    def read_samples(self, level: Level, col: int, row: int) -> np.ndarray | None:
        samples = self._stored[level.index].read(self.plane, col, row)
        if samples is not None and samples.any():
            return samples
        # Nothing in a file says that it is one of several, or that its zeros are no pixels.
        if samples is None and level.index and self._was_scanned(level, col, row):
            raise ValueError("the frame is missing from this level")
        if self._shows_tissue_when_coarser(level, col, row):
            raise ValueError("the frame is missing where another level shows tissue")
        return samples

    def icc_profile(self) -> bytes | None:
        header = self._stored[0].instances[0].header
        return first_item(header, "OpticalPathSequence").get("ICCProfile")

    def close(self) -> None:
        for parts in self._pyramid:
            for instance in parts:
                instance.file.close()

    def _was_scanned(self, level: Level, col: int, row: int) -> bool:
        """Return whether level 0 has a frame under this chunk."""
        full = self._stored[0]
        span = np.multiply(level.chunk, level.downsample) / full.chunk
        left, top = (span * (col, row)).astype(int)
        right, bottom = np.ceil(span * (col + 1, row + 1)).astype(int)
        return any(len(full.frames_in(self.plane, y, left, right)) for y in range(top, bottom))

    def _shows_tissue_when_coarser(self, level: Level, col: int, row: int) -> bool:
        """Return whether any coarser level has tissue in the middle of this chunk."""
        for other in self.levels:
            span = np.multiply(level.chunk, level.downsample) / other.downsample
            if other.index <= level.index or span.min() < _LEAST_TELLING_PX:
                continue
            corner = (span * (col + 0.25, row + 0.25)).astype(int)
            other_col, other_row = corner // other.chunk
            x, y = corner % other.chunk
            samples = self._stored[other.index].read(self.plane, other_col, other_row)
            if samples is None:
                continue
            width, height = (span / 2).astype(int)
            middle = self.depth.to_rgb(samples[y : y + height, x : x + width])
            is_stained = np.ptp(middle, axis=2) > _TISSUE_CHROMA
            if is_stained.mean() > _TISSUE_SHARE and middle[..., 1].std() > _TISSUE_TEXTURE:
                return True
        return False


def _identity(instance: Instance) -> tuple[object, ...]:
    """Return what a file has in common with a copy of it. Some tools give all files one UID."""
    header = instance.header
    return (
        header.SOPInstanceUID,
        header.get("ConcatenationFrameOffsetNumber"),
        instance.size,
        instance.spacing_mm,
        str(instance.origin),
        hash(instance.starts.tobytes()),
        hash(tuple(tuple(values) for values in instance.groups.values.values() if values)),
    )


def _pyramids(instances: Iterable[Instance]) -> list[LevelFiles]:
    """Group the files by the region that they show, and within that by level."""
    pyramids: list[LevelFiles] = []
    for instance in sorted(instances, key=_finest_first):
        _place(instance, pyramids)
    return pyramids


def _finest_first(instance: Instance) -> tuple[int, tuple[float, ...]]:
    # Padding can make two levels the same size.
    return -math.prod(instance.size), instance.spacing_mm or ()


def _place(instance: Instance, pyramids: list[LevelFiles]) -> None:
    """Add a file to its level, or as a new level of its region, or as a new region."""
    for pyramid in pyramids:
        full = pyramid[0][0]
        if _lie_apart(full, instance):
            continue
        for parts in pyramid:
            if (parts[0].size, parts[0].spacing_mm) == (instance.size, instance.spacing_mm):
                parts.append(instance)
                return
        if _is_level_of(full, instance):
            pyramid.append([instance])
            return
    pyramids.append([[instance]])


def _is_level_of(full: Instance, other: Instance) -> bool:
    """Return whether a smaller image covers the same part of the glass as the largest."""
    if not full.spacing_mm or not other.spacing_mm or other.spacing_mm == full.spacing_mm:
        # Bio-Formats repeats level 0's spacing on every level, and halves the size at least.
        is_reduced = 2 * (other.size[0] - _ROUNDING_PX) <= full.size[0]
        return is_reduced and levels.has_shape_of(full.size, other.size)
    if other.spacing_mm[0] < full.spacing_mm[0]:
        return False
    full_mm = np.multiply(full.size, full.spacing_mm)
    other_mm = np.multiply(other.size, other.spacing_mm)
    slack_mm = _EXTENT_TOLERANCE * full_mm + np.multiply(_ROUNDING_PX, other.spacing_mm)
    most_excess = slack_mm + np.multiply(_most_padding_px(other), other.spacing_mm)
    most_shortfall = slack_mm + np.multiply(_most_padding_px(full), full.spacing_mm)
    excess = other_mm - full_mm
    return bool((excess <= most_excess).all() and (-excess <= most_shortfall).all())


def _most_padding_px(instance: Instance) -> np.ndarray:
    """Return how much of each side may be padding, which fills up to whole frames."""
    return np.where(np.mod(instance.size, instance.chunk), 0, instance.chunk)


def _lie_apart(full: Instance, other: Instance) -> bool:
    """Return whether two images state different corners. Each gives its first pixel's centre."""
    most_shift_mm = _SAME_ORIGIN_MM + max(other.spacing_mm or (0,))
    for name in "XOffsetInSlideCoordinateSystem", "YOffsetInSlideCoordinateSystem":
        full_mm = full.origin.get(name)
        other_mm = other.origin.get(name)
        if full_mm is not None and other_mm is not None and abs(full_mm - other_mm) > most_shift_mm:
            return True
    return False
