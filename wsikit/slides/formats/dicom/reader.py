"""Read a DICOM series as one pyramid."""

import math
import warnings
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from wsikit.errors import WsikitError
from wsikit.slides import resolution
from wsikit.slides.dicom import dicom_series
from wsikit.slides.formats import contents, levels
from wsikit.slides.formats.dicom.instance import Instance, first_item, open_instance
from wsikit.slides.formats.dicom.level import FrameLevel, MissingPartError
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

# pydicom's warnings quote the values that it dislikes.
warnings.filterwarnings("ignore", category=UserWarning, module="pydicom")


def open_dicom(path: Path) -> Reader:
    """Open the series that a file belongs to."""
    with ExitStack() as open_files:
        instances: dict[object, Instance] = {}
        for file in sorted({path, *dicom_series(path)}):
            instance = open_instance(file)
            if instance is not None:
                open_files.callback(instance.file.close)
                instances.setdefault(_identity(instance), instance)
        if not instances:
            raise WsikitError(f"{path} is DICOM, but its series holds no whole-slide image.")
        reader = DicomReader(path, list(instances.values()))
        reader.open_files = open_files.pop_all()
    return reader


class DicomReader(Reader):
    format = "dicom"
    from_scanner = True
    open_files: ExitStack

    def __init__(self, path: Path, instances: list[Instance]) -> None:
        full_parts, *coarser = _by_level(path, instances)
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
        self.open_files.close()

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
            (other_col, other_row), (x, y) = np.divmod(corner, other.chunk)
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


def _by_level(path: Path, instances: list[Instance]) -> list[list[Instance]]:
    """Group the files by level, the finest first. Refuse those that show different regions."""
    groups = defaultdict(list)
    for instance in instances:
        groups[instance.size, instance.spacing_mm or ()].append(instance)
    ordered = [groups[key] for key in sorted(groups, key=lambda key: (-math.prod(key[0]), key[1]))]
    full = ordered[0][0]
    strangers = sum(_lie_apart(full, part) for part in ordered[0])
    strangers += sum(not _is_level_of(full, parts[0]) for parts in ordered[1:])
    if strangers:
        raise WsikitError(
            f"{path} belongs to a series that holds several scanned regions. Move the files of "
            "each region to a folder of its own."
        )
    return ordered


def _is_level_of(full: Instance, other: Instance) -> bool:
    """Return whether a smaller image covers the same part of the glass as the largest."""
    if not full.spacing_mm or not other.spacing_mm or other.spacing_mm == full.spacing_mm:
        # Bio-Formats repeats level 0's spacing on every level.
        is_reduced = math.prod(other.size) < contents.LARGEST_LEVEL_SHARE * math.prod(full.size)
        has_shape = levels.has_shape_of(full.size, other.size)
        return is_reduced and has_shape and not _lie_apart(full, other)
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


def _lie_apart(first: Instance, second: Instance) -> bool:
    for name in "XOffsetInSlideCoordinateSystem", "YOffsetInSlideCoordinateSystem":
        shift_mm = float(first.origin.get(name) or 0) - float(second.origin.get(name) or 0)
        if abs(shift_mm) > _SAME_ORIGIN_MM:
            return True
    return False
