"""One level of a DICOM slide, put together from the frames of all the files that share it."""

import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from wsikit.errors import WsikitError
from wsikit.slides import limits
from wsikit.slides.formats.decoding import damage
from wsikit.slides.formats.dicom import frames
from wsikit.slides.formats.dicom.instance import CONVERT, Instance, first_item
from wsikit.slides.formats.layout import contents

_PLACE = np.dtype([("file", "i4"), ("frame", "i4"), ("x", "i8"), ("y", "i8"), ("z", "f8")])
"""A frame, with its corner in the level's pixels and its focal height in µm."""
# Planes that state no height keep their order, and stay between those of other files.
_PLANE_STEP_UM = 1e-6


class MissingPartError(WsikitError):
    """A level is stored in several files, and one of them is not there."""


class FrameLevel:
    """A level as a grid of chunks of the frames' size. Frames at one position are focal planes."""

    def __init__(self, path: Path, instances: Sequence[Instance]) -> None:
        self.instances = instances
        self.size = instances[0].size
        self.chunk = instances[0].chunk
        self.spacing_mm = instances[0].spacing_mm
        self._across = math.ceil(self.size[0] / self.chunk[0])
        if len({(part.chunk, part.samples, part.dtype) for part in instances}) > 1:
            raise WsikitError(f"{path} has a level whose files are not tiled alike. {CONVERT}")
        for parts in _concatenations(instances):
            _require_all_parts(path, parts)

        places = np.concatenate([_places(part, number) for number, part in enumerate(instances)])
        self._places = np.sort(places, order=["y", "x", "z", "file", "frame"])
        # Number the distinct positions, and then the frames that are stacked at each of them.
        moves = (np.diff(self._places["x"]) != 0) | (np.diff(self._places["y"]) != 0)
        self._positions = np.concatenate([[0], np.cumsum(moves)])
        self._depths = np.arange(len(places)) - np.searchsorted(self._positions, self._positions)
        self.planes = int(self._depths.max()) + 1
        limits.check_pages(path, self.planes)
        if self.planes > 1:
            paths = set().union(*map(_optical_paths, instances))
            contents.check_one_picture(path, len(paths), "optical paths")
        self._indexes: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        if all(_is_full(part) for part in instances):
            cells, _ = self._index(0)
            if len(np.unique(cells)) < limits.count_chunks(self.size, self.chunk):
                raise _missing_part(path)

    def read(self, plane: int, col: int, row: int) -> np.ndarray | None:
        """Return a chunk's (H, W, C) samples, or None where the level has no frame."""
        places = self.frames_in(plane, row, col, col + 1)
        if not len(places):
            return None
        width, height = self.chunk
        chunk = None
        for file, frame, x, y, _ in places.tolist():
            samples = self.instances[file].read(frame)
            left = x - col * width
            top = y - row * height
            if len(places) == 1 and left == top == 0:
                return samples
            if chunk is None:
                white = 2 ** int(self.instances[file].header.BitsStored) - 1
                chunk = np.full((height, width, samples.shape[2]), white, samples.dtype)
            part = samples[max(-top, 0) : height - top, max(-left, 0) : width - left]
            from_corner = chunk[max(top, 0) :, max(left, 0) :]
            from_corner[: part.shape[0], : part.shape[1]] = part
        return chunk

    def frames_in(self, plane: int, row: int, first_col: int, end_col: int) -> np.ndarray:
        """Return the frames that reach into a run of chunks in one row."""
        cells, places = self._index(plane)
        run = row * self._across + np.minimum((first_col, end_col), self._across)
        start, stop = np.searchsorted(cells, run)
        return places[start:stop]

    def require_no_tear(self) -> None:
        """Refuse a raw file whose closing zeros start within a frame, as an unfinished copy's do.

        Zeros that start where a frame does are black frames, which writers use as filling.
        """
        for number, instance in enumerate(self.instances):
            is_filled = instance.file.filled + damage.MOST_CLOSING_ZEROS >= instance.starts[-1]
            if instance.is_raw and not is_filled and self._is_torn(number):
                raise damage.ends_in_zeros(instance.path)

    def _is_torn(self, number: int) -> bool:
        """Return whether the zeros that end one of the files are lost pixels."""
        instance = self.instances[number]
        frame_bytes = int(instance.starts[1] - instance.starts[0])
        last_frame, last_byte = divmod(instance.file.filled - 1 - instance.starts[0], frame_bytes)
        is_last = (self._places["file"] == number) & (self._places["frame"] == last_frame)
        if not is_last.any():
            return True
        [(_, _, x, y, _)] = self._places[is_last].tolist()
        shown = instance.read(last_frame)[: self.size[1] - y, : self.size[0] - x]
        is_planar = instance.header.get("PlanarConfiguration")
        if last_byte + 1 == frame_bytes or (shown[-1, -1, -1] and not is_planar):
            return False
        plane = int(self._depths[is_last][0])
        last_row = min(y + last_byte * self.chunk[1] // frame_bytes, self.size[1] - 1)
        return damage.is_torn(
            lambda col, row: self.read(plane, col, row), self.size, self.chunk, last_row, y
        )

    def _index(self, plane: int) -> tuple[np.ndarray, np.ndarray]:
        """Return a plane's frames beside the sorted numbers of the chunks that they reach into.

        A frame that lies off the grid is listed for each of up to four chunks.
        """
        if plane not in self._indexes:
            places = self._nearest_to(plane)
            first_cols, past_left = np.divmod(places["x"], self.chunk[0])
            first_rows, past_top = np.divmod(places["y"], self.chunk[1])
            cells = []
            reaching = []
            for right, down in (0, 0), (1, 0), (0, 1), (1, 1):
                cols = first_cols + right
                rows = first_rows + down
                reaches = (past_left >= right) & (past_top >= down)
                reaches &= (cols >= 0) & (cols < self._across) & (rows >= 0)
                cells.append((rows * self._across + cols)[reaches])
                reaching.append(np.flatnonzero(reaches))
            all_cells = np.concatenate(cells)
            all_reaching = np.concatenate(reaching)
            order = np.lexsort((all_reaching, all_cells))
            self._indexes[plane] = all_cells[order], places[all_reaching[order]]
        return self._indexes[plane]

    def _nearest_to(self, plane: int) -> np.ndarray:
        """Return a frame for each position: that of this plane, or else of the nearest one."""
        heights = np.unique(self._places["z"])
        if len(heights) == self.planes:
            distances = np.abs(self._places["z"] - heights[plane])
        else:
            # The focus follows the tissue, so a plane has no one height.
            distances = np.abs(self._depths - plane)
        order = np.lexsort((distances, self._positions))
        return self._places[order[self._depths == 0]]


def _places(instance: Instance, number: int) -> np.ndarray:
    """Return a file's frames, at the positions that they state or else in the standard's order."""
    places = np.zeros(instance.frame_count, _PLACE)
    places["file"] = number
    places["frame"] = np.arange(instance.frame_count)
    places["z"] = float(instance.origin.get("ZOffsetInSlideCoordinateSystem") or 0)
    values = instance.groups.values
    shared = first_item(instance.shared, "PlanePositionSlideSequence")
    if _places_its_frames(instance):
        places["x"] = np.frombuffer(b"".join(values[frames.COLUMN_TAG]), "<i4") - 1
        places["y"] = np.frombuffer(b"".join(values[frames.ROW_TAG]), "<i4") - 1
        heights = [height.strip(b" \0") for height in values[frames.HEIGHT_TAG]]
        if len(heights) == instance.frame_count and all(heights):
            places["z"] += [float(height) for height in heights]
    elif instance.frame_count == 1 and "ColumnPositionInTotalImagePixelMatrix" in shared:
        places["x"] = shared.ColumnPositionInTotalImagePixelMatrix - 1
        places["y"] = shared.RowPositionInTotalImagePixelMatrix - 1
    else:
        per_plane = limits.count_chunks(instance.size, instance.chunk)
        if instance.header.get("DimensionOrganizationType") == "TILED_SPARSE" and per_plane > 1:
            raise WsikitError(f"{instance.path} does not say where its frames lie. {CONVERT}")
        planes, cells = np.divmod(places["frame"] + _frames_before(instance), per_plane)
        rows, cols = np.divmod(cells, math.ceil(instance.size[0] / instance.chunk[0]))
        places["x"] = cols * instance.chunk[0]
        places["y"] = rows * instance.chunk[1]
        places["z"] += planes * _PLANE_STEP_UM
    return places


def _places_its_frames(instance: Instance) -> bool:
    """Return whether a file states a position for each of its frames."""
    cols = instance.groups.values[frames.COLUMN_TAG]
    rows = instance.groups.values[frames.ROW_TAG]
    if not len(cols) == len(rows) == instance.frame_count:
        return False
    # A fully tiled file needs no positions, and may repeat one as a placeholder.
    return not _is_full(instance) or len(set(cols)) > 1 or len(set(rows)) > 1


def _is_full(instance: Instance) -> bool:
    """Return whether the file claims that its level has a frame at every position."""
    organisation = instance.header.get("DimensionOrganizationType")
    if organisation:
        return bool(organisation == "TILED_FULL")
    return not instance.groups.values[frames.COLUMN_TAG]


def _frames_before(instance: Instance) -> int:
    """Return how many frames the earlier files of the same image hold."""
    return int(instance.header.get("ConcatenationFrameOffsetNumber") or 0)


def _optical_paths(instance: Instance) -> set[str]:
    """Return the names of the optical paths, such as filters, that a file's frames came by."""
    of_frames = set(instance.groups.values[frames.OPTICAL_PATH_TAG])
    if of_frames:
        return {name.decode("latin-1").strip(" \0") for name in of_frames}
    header = instance.header
    listed = instance.shared.get("OpticalPathIdentificationSequence")
    listed = listed or header.get("OpticalPathSequence") or []
    names = {str(item.get("OpticalPathIdentifier", "")).strip() for item in listed}
    stated = int(header.get("NumberOfOpticalPaths") or len(names))
    if stated == len(names):
        return names
    return {str(number) for number in range(stated)}


def _concatenations(instances: Sequence[Instance]) -> list[list[Instance]]:
    """Group the files that are parts of one image. Most files are an image of their own."""
    groups = defaultdict(list)
    for instance in instances:
        header = instance.header
        is_part = "ConcatenationUID" in header or "ConcatenationFrameOffsetNumber" in header
        groups[header.get("ConcatenationUID") if is_part else instance].append(instance)
    return [sorted(parts, key=_frames_before) for parts in groups.values()]


def _require_all_parts(path: Path, parts: list[Instance]) -> None:
    """Refuse an image whose parts, or frames, are fewer than their headers say."""
    stated = min(int(part.header.get("InConcatenationTotalNumber") or 0) for part in parts)
    numbers = [int(part.header.get("InConcatenationNumber") or 0) for part in parts]
    if len(parts) < max(stated, *numbers):
        raise _missing_part(path)
    count = 0
    for part in parts:
        if _frames_before(part) > count:
            raise _missing_part(path)
        count += part.frame_count
    first = parts[0]
    if not _is_full(first) or _places_its_frames(first):
        return
    per_plane = limits.count_chunks(first.size, first.chunk)
    wanted = per_plane * int(first.header.get("TotalPixelMatrixFocalPlanes") or 1)
    if count < wanted:
        raise _missing_part(path)
    is_in_order = len(set(map(_frames_before, parts))) == len(parts)
    if count % per_plane or not is_in_order:
        raise frames.wrong_frame_count(first.path, count, wanted)


def _missing_part(path: Path) -> MissingPartError:
    return MissingPartError(
        f"{path} lacks some of its frames: a file of its series is missing or cut short. "
        "Copy all the files of the series into one folder."
    )
