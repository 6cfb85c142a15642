"""Decode JPEG so that lost pixels are an error, and nothing else is."""

import math
import re
from dataclasses import dataclass
from functools import cache

import numpy as np
import simplejpeg

_START = b"\xff\xd8"
_END = b"\xff\xd9"
_MARKER = re.compile(rb"\xff[\xc0-\xcf\xda-\xfe]")
_SCAN = 0xDA
_FRAMES = {*range(0xC0, 0xD0)} - {0xC4, 0xC8, 0xCC}
_SEQUENTIAL = 0xC0, 0xC1, 0xC9
# The segments from this kind on hold no pixels.
_JFIF = 0xE0
_ADOBE = 0xEE
_ADOBE_SEGMENT = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00"
"""All but its last byte, which says whether the components are YCbCr."""
_ADOBE_FLAG = slice(11, 12)
_ALL_COEFFICIENTS = b"\0\x3f\0"
# In the body of a frame's segment.
_COMPONENT_NAMES = slice(6, None, 3)
_SAMPLINGS = slice(7, None, 3)
_TAIL_BYTES = 64
_SURPLUS = re.compile(r"(\d+) extraneous bytes before marker 0xd9")
# Damage that ends the scan early leaves at least one block's bytes over.
_HARMLESS_SURPLUS = 8


@dataclass(frozen=True)
class Jpeg:
    """A stream with only the segments that its pixels need.

    libjpeg warns of oddities in the rest just as it does of damage, and names only the first.
    """

    header: bytes
    scans: bytes
    frame: bytes
    in_one_scan: bool
    signs_of_ycbcr: tuple[bool, ...]
    """What each clue in the stream says, in the order in which libjpeg trusts them."""

    @property
    def bits(self) -> int:
        return self.frame[0]

    @property
    def size(self) -> tuple[int, int]:
        return int.from_bytes(self.frame[3:5]), int.from_bytes(self.frame[1:3])

    @property
    def components(self) -> int:
        return self.frame[5]

    def decode(self, ycbcr: bool | None = None, shrink: int = 1) -> np.ndarray:
        """Return uint8 (H, W, 3), or (H, W, 1) if grey. Check `size` first, to bound the memory."""
        if ycbcr is None:
            ycbcr = self.signs_of_ycbcr[0] if self.signs_of_ycbcr else True
        start = _START
        if self.components == 3:
            start += _ADOBE_SEGMENT + bytes([ycbcr])
        start += self.header
        scans = self.scans
        # The end is nearly always in the tail, which is far quicker to search.
        if _END not in scans[-_TAIL_BYTES:] and _END not in scans:
            if not self.in_one_scan:
                raise ValueError("the JPEG is cut short")
            # Zeros would decode as pixels.
            scans = scans.rstrip(b"\0") + _END
        try:
            return self._pixels(start + scans, shrink)
        except ValueError as error:
            if not _SURPLUS.search(str(error)):
                raise
        return self._pixels_without_filler(start, scans, shrink)

    def _pixels_without_filler(self, start: bytes, scans: bytes, shrink: int) -> np.ndarray:
        """Decode a stream with bytes left over: an encoder's filler, or a scan gone astray."""
        scans = scans[: scans.index(_END)]
        filler = scans[-1:]
        stream = start + scans.rstrip(filler) + 2 * filler + _END
        try:
            return self._pixels(stream, shrink)
        except ValueError as error:
            surplus = _SURPLUS.search(str(error))
            if not surplus or int(surplus[1]) > _HARMLESS_SURPLUS:
                raise
        return self._pixels(stream, shrink, strict=False)

    def _pixels(self, stream: bytes, shrink: int, strict: bool = True) -> np.ndarray:
        width, height = (math.ceil(side / shrink) for side in self.size)
        colours = {1: "GRAY", 4: "CMYK"}.get(self.components, "RGB")
        if self.bits == 8 and self.frame[_SAMPLINGS] in _usual_samplings(self.components):
            return simplejpeg.decode_jpeg(
                stream, colours, min_width=width, min_height=height, strict=strict
            )
        import imagecodecs

        # This decoder takes any JPEG, but would finish a damaged one in grey.
        if bytes(_TAIL_BYTES) + _END in stream or _END not in self.scans:
            raise ValueError("the JPEG is cut short")
        return np.atleast_3d(imagecodecs.jpeg8_decode(stream))[::shrink, ::shrink]


def parse_jpeg(data: bytes, tables: bytes | None = None) -> Jpeg:
    """Split a stream at its first scan. `tables` is a stream of those that a TIFF's tiles share."""
    if not data.startswith(_START):
        raise ValueError("not a JPEG")
    if tables:
        data = tables[: -len(_END)] + data
    header = []
    frame = b""
    is_sequential = False
    jfif_signs: tuple[bool, ...] = ()
    adobe_signs: tuple[bool, ...] = ()
    end = 0
    while marker := _MARKER.search(data, end):
        # A segment is a marker of two bytes, a length that counts its own two, and a body.
        start = marker.start()
        kind = data[start + 1]
        end = start + 2 + max(int.from_bytes(data[start + 2 : start + 4]), 2)
        body = data[start + 4 : end]
        if kind == _SCAN:
            segment = data[start:end]
            if is_sequential:  # It holds every coefficient, whatever a camera writes here.
                segment = data[start : end - len(_ALL_COEFFICIENTS)] + _ALL_COEFFICIENTS
            header.append(segment)
            in_one_scan = is_sequential and body[0] == frame[5]  # It has all the components.
            signs = jfif_signs + adobe_signs + _frame_signs(frame)
            return Jpeg(b"".join(header), data[end:], frame, in_one_scan, signs)
        if kind in _FRAMES:
            frame = body
            is_sequential = kind in _SEQUENTIAL
        if kind < _JFIF:
            header.append(data[start:end])
        elif kind == _JFIF and body.startswith(b"JFIF"):
            jfif_signs = (True,)
        elif kind == _ADOBE and body.startswith(b"Adobe"):
            adobe_signs = (body[_ADOBE_FLAG] != b"\0",)
    raise ValueError("the JPEG has no scan")


def _frame_signs(frame: bytes) -> tuple[bool, ...]:
    """Return whether the components' names, and then their sampling, speak for YCbCr."""
    signs = []
    if frame[_COMPONENT_NAMES].upper() == b"RGB":
        signs.append(False)
    if len(set(frame[_SAMPLINGS])) > 1:
        signs.append(True)
    return tuple(signs)


@cache
def _usual_samplings(components: int) -> list[bytes]:
    """Return the samplings that libjpeg-turbo's fast interface knows."""
    samplings = []
    for brightness in b"\x11", b"\x21", b"\x12", b"\x22", b"\x41":
        sampling = brightness + b"\x11\x11"[: components - 1]
        if components == 4:  # Black is sampled as brightness is.
            sampling += brightness
        samplings.append(sampling)
    return samplings
