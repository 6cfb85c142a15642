"""Decode JPEG so that lost pixels are an error, and nothing else is."""

import re
from dataclasses import dataclass
from functools import cache

import numpy as np
import simplejpeg

_START, _END = b"\xff\xd8", b"\xff\xd9"
_MARKER = re.compile(rb"\xff[\xc0-\xcf\xda-\xfe]")
_SCAN = 0xDA
_FRAMES = {*range(0xC0, 0xD0)} - {0xC4, 0xC8, 0xCC}
_SEQUENTIAL = 0xC0, 0xC1, 0xC9
_ADOBE = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00"
_SURPLUS = re.compile(r"(\d+) extraneous bytes before marker 0xd9")
# Damage that ends the scan early leaves at least one block's bytes over.
_HARMLESS_SURPLUS = 8
LEAST_TEXTURE = 2
"""The standard deviation under which a component is plain, and shows nothing by varying."""
# How far green and blue follow red, at the least. Colour differences hardly follow brightness.
_LEAST_RGB_SLOPE = 0.25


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
        """uint8 (H, W, 3), or (H, W, 1) if grey. Check `size` first, which sets the memory used."""
        if ycbcr is None:
            ycbcr = (*self.signs_of_ycbcr, True)[0]
        start = _START + (_ADOBE + bytes([ycbcr]) if self.components == 3 else b"") + self.header
        scans = self.scans
        if _END not in scans[-64:] and _END not in scans:
            if not self.in_one_scan:
                raise ValueError("the JPEG is cut short")
            # Zeros would decode as pixels.
            scans = scans.rstrip(b"\0") + _END
        try:
            return self._pixels(start + scans, shrink)
        except ValueError as error:
            if not _SURPLUS.search(str(error)):
                raise
        # Bytes left over are an encoder's filler, or else a sign that the scan went astray.
        scans = scans[: scans.index(_END)]
        stream = start + scans.rstrip(scans[-1:]) + scans[-1:] * 2 + _END
        try:
            return self._pixels(stream, shrink)
        except ValueError as error:
            if not (surplus := _SURPLUS.search(str(error))) or int(surplus[1]) > _HARMLESS_SURPLUS:
                raise
        return self._pixels(stream, shrink, strict=False)

    def _pixels(self, stream: bytes, shrink: int, strict: bool = True) -> np.ndarray:
        width, height = (-(-side // shrink) for side in self.size)
        colours = {1: "GRAY", 4: "CMYK"}.get(self.components, "RGB")
        if self.bits == 8 and self.frame[7::3] in _usual_samplings(self.components):
            return simplejpeg.decode_jpeg(
                stream, colours, min_width=width, min_height=height, strict=strict
            )
        import imagecodecs

        # This decoder takes any JPEG, but would finish a damaged one in grey.
        if bytes(64) + _END in stream or not self.scans.rstrip(b"\0").count(_END):
            raise ValueError("the JPEG is cut short")
        return np.atleast_3d(imagecodecs.jpeg8_decode(stream))[::shrink, ::shrink]


def parse_jpeg(data: bytes, tables: bytes | None = None) -> Jpeg:
    """`tables` is a stream of the tables that a TIFF's tiles share."""
    if not data.startswith(_START):
        raise ValueError("not a JPEG")
    data = (tables or b"")[:-2] + data
    kept, frame, sequential, at = [], b"", False, 0
    jfif: tuple[bool, ...] = ()
    adobe: tuple[bool, ...] = ()
    while marker := _MARKER.search(data, at):
        start, kind = marker.start(), marker[0][1]
        at = start + 2 + max(int.from_bytes(data[start + 2 : start + 4]), 2)
        body = data[start + 4 : at]
        if kind == _SCAN:
            # A sequential scan holds every coefficient, whatever a camera writes here.
            kept.append(data[start : at - 3] + b"\0\x3f\0" if sequential else data[start:at])
            named = (False,) if frame[6::3].upper() == b"RGB" else ()
            subsampled = (True,) if len(set(frame[7::3])) > 1 else ()
            whole = sequential and body[0] == frame[5]
            return Jpeg(b"".join(kept), data[at:], frame, whole, jfif + adobe + named + subsampled)
        if kind in _FRAMES:
            frame, sequential = body, kind in _SEQUENTIAL
        if kind < 0xE0:
            kept.append(data[start:at])
        elif kind == 0xE0 and body.startswith(b"JFIF"):
            jfif = (True,)
        elif kind == 0xEE and body.startswith(b"Adobe"):
            adobe = (body[11:12] != b"\0",)
    raise ValueError("the JPEG has no scan")


def looks_like_ycbcr(components: np.ndarray) -> bool:
    """For uint8 (N, 3) whose markers disagree. Red, green and blue rise and fall together, while
    the two colour differences stay near their middle."""
    first, others = components[:, :1].astype(np.float32), components[:, 1:].astype(np.float32)
    if first.std() >= LEAST_TEXTURE:
        slope = np.cov(first[:, 0], others.mean(axis=1))[0, 1] / first.var()
        return bool(slope < _LEAST_RGB_SLOPE)
    as_ycbcr, as_rgb = (
        4 * colour.std(0).sum() + np.abs(colour).mean(0).sum()
        for colour in (others - 128, others - first)
    )
    return bool(as_ycbcr < as_rgb)


@cache
def _usual_samplings(components: int) -> list[bytes]:
    """The samplings that libjpeg-turbo's fast interface knows."""
    firsts = b"\x11", b"\x21", b"\x12", b"\x22", b"\x41"
    return [first + b"\x11\x11"[: components - 1] + first * (components == 4) for first in firsts]
