"""Find a DICOM file's frames: where each belongs in its level, and where its bytes are."""

import struct
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
from pydicom.valuerep import EXPLICIT_VR_LENGTH_32, STANDARD_VR

from wsikit.errors import WsikitError
from wsikit.slides.formats.decoding import damage
from wsikit.slides.formats.decoding.shared_file import SharedFile

PER_FRAME_TAG = 0x52009230
COLUMN_TAG = 0x0048021E
ROW_TAG = 0x0048021F
HEIGHT_TAG = 0x0040074A
OPTICAL_PATH_TAG = 0x00480106
_OFFSET_TABLE_TAG = 0x7FE00001
_PIXELS_TAG = 0x7FE00010
_WANTED_TAGS = {COLUMN_TAG, ROW_TAG, HEIGHT_TAG, OPTICAL_PATH_TAG, _OFFSET_TABLE_TAG}
# The frames' groups, and in those the position and the optical path.
_SEQUENCE_TAGS = {PER_FRAME_TAG, 0x0048021A, 0x00480207}
_ITEM_GROUP = 0xFFFE
_UNDEFINED_LENGTH = 0xFFFFFFFF
_KINDS = {kind.encode() for kind in STANDARD_VR}
_LONG_KINDS = {kind.encode() for kind in EXPLICIT_VR_LENGTH_32}

ITEM_HEAD_BYTES = 8
_ITEM = b"\xfe\xff\x00\xe0"
_END_OF_ITEMS = b"\xfe\xff\xdd\xe0"
# JPEG and JPEG-LS, JPEG 2000, and the same in a JP2 box.
_FRAME_STARTS = b"\xff\xd8\xff", b"\xff\x4f\xff\x51", b"\0\0\0\x0cjP"


@dataclass(frozen=True)
class FrameGroups:
    """What follows the header: the raw values of some tags, frame by frame, and the pixels."""

    values: dict[int, list[bytes]]
    pixels_start: int
    pixels_length: int


def read_frame_groups(path: Path, start: int, *, is_implicit: bool) -> FrameGroups:
    """Walk from the end of the header to the pixels, stepping into sequences.

    pydicom makes several objects of each frame's group, which takes too long for the hundred
    thousand frames of a slide.
    """
    values: defaultdict[int, list[bytes]] = defaultdict(list)
    size = path.stat().st_size
    with path.open("rb") as file:
        file.seek(start)
        while True:
            tag, length = _read_element_head(path, file, is_implicit)
            if tag == _PIXELS_TAG:
                return FrameGroups(values, file.tell(), length)
            if tag >> 16 == _ITEM_GROUP or tag in _SEQUENCE_TAGS or length == _UNDEFINED_LENGTH:
                continue
            if tag in _WANTED_TAGS:
                values[tag].append(file.read(min(length, size)))
            else:
                file.seek(length, 1)


def _read_element_head(path: Path, file: BinaryIO, is_implicit: bool) -> tuple[int, int]:
    """Return the tag of the next element, and the length of its value."""
    head = file.read(ITEM_HEAD_BYTES)
    if len(head) < ITEM_HEAD_BYTES or not any(head):
        raise damage.cut_short(path)
    group, element, length = struct.unpack("<HHI", head)
    kind = head[4:6]
    if not is_implicit and group != _ITEM_GROUP and kind in _KINDS:
        length = int.from_bytes(file.read(4) if kind in _LONG_KINDS else head[6:], "little")
    return group << 16 | element, length


def locate_frames(file: SharedFile, groups: FrameGroups, count: int) -> np.ndarray:
    """Return where each compressed frame starts, and last where the final one ends.

    A table of offsets spares a walk through the whole file, but it may be absent or wrong.
    """
    table_length = _item_length(file, groups.pixels_start)
    if table_length is None:
        raise _lost_end(file)
    table_start = groups.pixels_start + ITEM_HEAD_BYTES
    first = table_start + table_length
    if groups.values[_OFFSET_TABLE_TAG]:
        offsets = np.frombuffer(groups.values[_OFFSET_TABLE_TAG][0], "<i8")
    else:
        table = file.read(table_start, min(table_length, file.size))
        offsets = np.frombuffer(table, "<u4", len(table) // 4).astype(np.int64)
    starts = first + offsets
    if len(starts) == count and _is_sound_table(file, starts, first):
        return np.append(starts, _walk_items(file, int(starts[-1]))[-1])

    *items, end = _walk_items(file, first)
    if len(items) > count:
        items = [start for start in items if _starts_a_frame(file, start)]
    if len(items) != count:
        raise wrong_frame_count(file.path, len(items), count)
    return np.array([*items, end])


def read_frame(file: SharedFile, start: int, end: int) -> bytes:
    """Return a compressed frame, joined from the fragments between two offsets."""
    data = file.read(start, end - start)
    fragments = []
    position = 0
    while position < len(data):
        marker, length = struct.unpack_from("<4sI", data, position)
        position += ITEM_HEAD_BYTES
        if marker != _ITEM or position + length > len(data):
            raise ValueError("the frame is not where the table of offsets says")
        fragments.append(data[position : position + length])
        position += length
    return b"".join(fragments)


def wrong_frame_count(path: Path, found: int, wanted: int) -> WsikitError:
    """Return the error for a file that holds another number of frames than its header says."""
    return WsikitError(
        f"{path} holds {found:,} frames where its header calls for {wanted:,}, so their places "
        "are in doubt. Copy it again, or convert the slide again."
    )


def _is_sound_table(file: SharedFile, starts: np.ndarray, first: int) -> bool:
    if starts[0] != first or starts[-1] >= file.size or (np.diff(starts) <= 0).any():
        return False
    return all(_starts_a_frame(file, int(starts[index])) for index in (len(starts) // 2, -1))


def _starts_a_frame(file: SharedFile, start: int) -> bool:
    head = file.read(start, 2 * ITEM_HEAD_BYTES)
    return head.startswith(_ITEM) and head[ITEM_HEAD_BYTES:].startswith(_FRAME_STARTS)


def _walk_items(file: SharedFile, position: int) -> list[int]:
    """Return where each item from `position` on starts, and last where the final one ends."""
    starts = []
    while True:
        starts.append(position)
        length = _item_length(file, position)
        if length is None:
            break
        position += ITEM_HEAD_BYTES + length
    is_closed = file.read(position, len(_END_OF_ITEMS)) == _END_OF_ITEMS
    ends_with_file = position == file.size and file.filled + damage.MOST_CLOSING_ZEROS >= file.size
    if not is_closed and not ends_with_file:
        raise _lost_end(file)
    return starts


def _item_length(file: SharedFile, position: int) -> int | None:
    head = file.read(position, ITEM_HEAD_BYTES)
    if len(head) < ITEM_HEAD_BYTES or not head.startswith(_ITEM):
        return None
    return int.from_bytes(head[4:], "little")


def _lost_end(file: SharedFile) -> WsikitError:
    if file.filled + damage.MOST_CLOSING_ZEROS < file.size:
        return damage.ends_in_zeros(file.path)
    return damage.cut_short(file.path)
