"""One file of a DICOM series, and the decoding of its frames."""

import math
from collections import defaultdict
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
import pydicom
from pydicom import uid

from wsikit.errors import WsikitError
from wsikit.slides import limits
from wsikit.slides.formats.decoding import damage, ycbcr
from wsikit.slides.formats.decoding.jpeg import parse_jpeg
from wsikit.slides.formats.decoding.shared_file import SharedFile
from wsikit.slides.formats.dicom import frames
from wsikit.slides.formats.dicom.series import read_until
from wsikit.slides.reader import Mpp

CONVERT = "Convert it to OME-TIFF or OME-Zarr."
_RAW = uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian
_COMPRESSED = uid.JPEGBaseline8Bit, *uid.JPEG2000TransferSyntaxes, *uid.JPEGLSTransferSyntaxes
_YCBCR_TAGS = "YBR_FULL", "YBR_FULL_422"
_FRAMES_FOR_COLOUR = 4
_PIXELS_FOR_COLOUR = 2**14

Signs = tuple[bool, ...]
"""Whether each of a stream's own markers says YCbCr, the most trusted first."""


def open_instance(path: Path) -> "Instance | None":
    """Return a file that holds scanned frames, or None for a label or another kind of image."""
    if pydicom.filereader.read_file_meta_info(path).TransferSyntaxUID.is_deflated:
        raise WsikitError(f"{path} is deflated as a whole, which wsikit cannot read. {CONVERT}")
    header, header_end = read_until(path, frames.PER_FRAME_TAG)
    if header.SOPClassUID != uid.VLWholeSlideMicroscopyImageStorage:
        return None
    return Instance(path, header, header_end) if "VOLUME" in header.ImageType else None


def first_item(dataset: Any, sequence: str) -> Any:
    """Return the first item of a sequence, or an empty one."""
    return (dataset.get(sequence) or [{}])[0]


class Instance:
    """All or some of the frames of one level, in one focal plane or in several."""

    def __init__(self, path: Path, header: Any, header_end: int) -> None:
        self.path = path
        self.header = header
        self.size = int(header.TotalPixelMatrixColumns), int(header.TotalPixelMatrixRows)
        self.chunk = int(header.Columns), int(header.Rows)
        self.samples = int(header.SamplesPerPixel)
        self.frame_count = int(header.get("NumberOfFrames", 1))
        limits.check_level(path, self.size, self.chunk, self.samples)
        self.dtype = np.dtype(f"<u{header.BitsAllocated // 8}")
        self.shared = first_item(header, "SharedFunctionalGroupsSequence")
        self.origin = first_item(header, "TotalPixelMatrixOriginSequence")
        pair = first_item(self.shared, "PixelMeasuresSequence").get("PixelSpacing")
        self.spacing_mm: Mpp | None = (float(pair[1]), float(pair[0])) if pair else None

        self._syntax = header.file_meta.TransferSyntaxUID
        self._colour_tag = header.PhotometricInterpretation
        self._require_known_encoding()
        self.is_raw = self._syntax in _RAW
        is_implicit = self._syntax.is_implicit_VR
        self.groups = frames.read_frame_groups(path, header_end, is_implicit=is_implicit)
        self.file = SharedFile(path)
        try:
            self.starts = self._locate_frames()
        except Exception:
            self.file.close()
            raise

    def read(self, frame: int) -> np.ndarray:
        """Return a frame's (H, W, C) samples, with its colours as red, green and blue."""
        data = self._frame_bytes(frame)
        signs = self._signs(data)
        is_ycbcr = self._holds_ycbcr.get(signs, self._expects_ycbcr(signs))
        return self._decode(data, is_ycbcr)

    def overrules_colour_tag(self) -> bool:
        """Return whether the frames hold other components than the header says."""
        for signs, is_ycbcr in self._holds_ycbcr.items():
            if is_ycbcr != self._tag_says_ycbcr(signs):
                return True
        return False

    def _require_known_encoding(self) -> None:
        if self._syntax not in (*_RAW, *_COMPRESSED):
            name = self._syntax.name if self._syntax.is_transfer_syntax else "an unknown encoding"
            raise WsikitError(f"{self.path} uses {name}, which wsikit cannot read. {CONVERT}")
        is_deep_ycbcr = self._colour_tag in _YCBCR_TAGS and self.dtype != np.uint8
        if is_deep_ycbcr or self._colour_tag.startswith("YBR_PARTIAL"):
            raise WsikitError(f"{self.path} uses a YCbCr that wsikit cannot read. {CONVERT}")

    def _locate_frames(self) -> np.ndarray:
        """Return where each frame starts in the file, and last where the final one ends."""
        if self.frame_count * frames.ITEM_HEAD_BYTES > self.file.size:
            raise damage.cut_short(self.path)
        if not self.is_raw:
            return frames.locate_frames(self.file, self.groups, self.frame_count)
        frame_bytes = math.prod(self.chunk) * self.samples * self.dtype.itemsize
        stored_bytes = self.groups.pixels_length
        # Tools that decompress a JPEG may keep its tag, though they store every sample.
        if self._colour_tag == "YBR_FULL_422" and stored_bytes < frame_bytes * self.frame_count:
            frame_bytes = frame_bytes * 2 // 3
        starts = self.groups.pixels_start + frame_bytes * np.arange(self.frame_count + 1)
        if starts[-1] > self.file.size:
            raise damage.cut_short(self.path)
        if abs(stored_bytes - frame_bytes * self.frame_count) >= frame_bytes:
            raise frames.wrong_frame_count(self.path, stored_bytes // frame_bytes, self.frame_count)
        return starts

    def _frame_bytes(self, frame: int) -> bytes:
        start, end = self.starts[frame : frame + 2].tolist()
        if self.is_raw:
            return self.file.read(start, end - start)
        return frames.read_frame(self.file, start, end)

    def _codec(self, data: bytes) -> str:
        if self.is_raw:
            return "raw"
        if self._syntax in uid.JPEGLSTransferSyntaxes:
            return "jpegls"
        return "jpeg" if data.startswith(b"\xff\xd8") else "jpeg2k"

    def _decode(self, data: bytes, is_ycbcr: bool) -> np.ndarray:
        width, height = self.chunk
        codec = self._codec(data)
        if codec == "jpeg":
            jpeg = parse_jpeg(data)
            if jpeg.size[0] > width or jpeg.size[1] > height:
                raise ValueError("the JPEG does not fit its frame")
            return jpeg.decode(is_ycbcr)
        if codec == "raw":
            samples = self._unpack(data)
        else:
            decode = getattr(imagecodecs, f"{codec}_decode")
            shape = height, width, self.samples
            samples = damage.decode_within(decode, data, shape, self.dtype.itemsize)
        if is_ycbcr:
            return pydicom.pixels.convert_color_space(samples, "YBR_FULL", "RGB")
        return samples

    def _unpack(self, data: bytes) -> np.ndarray:
        """Return the (H, W, C) samples of an uncompressed frame."""
        width, height = self.chunk
        samples = np.frombuffer(data, self.dtype)
        if len(samples) < width * height * self.samples:
            # Each two pixels are stored as Y, Y, Cb, Cr.
            pairs = samples.reshape(-1, 4)
            return pairs[:, [0, 2, 3, 1, 2, 3]].reshape(height, width, 3)
        if self.header.get("PlanarConfiguration"):
            return np.moveaxis(samples.reshape(-1, height, width), 0, 2)
        return samples.reshape(height, width, -1)

    def _signs(self, data: bytes) -> Signs:
        codec = self._codec(data)
        if codec == "jpeg":
            return parse_jpeg(data).signs_of_ycbcr
        if codec == "jpeg2k" and ycbcr.jpeg_2000_decodes_to_rgb(data):
            return (False,)
        return ()

    def _tag_says_ycbcr(self, signs: Signs) -> bool:
        """Return whether the header says that the frames decode to YCbCr.

        A JPEG 2000 decoder undoes YBR_ICT by itself, but only if the stream has the flag.
        """
        if self._colour_tag == "YBR_ICT":
            return signs != (False,)
        return self._colour_tag in _YCBCR_TAGS

    def _expects_ycbcr(self, signs: Signs) -> bool:
        return signs[0] if signs else self._tag_says_ycbcr(signs)

    @cached_property
    def _holds_ycbcr(self) -> dict[Signs, bool]:
        """Whether the pixels are YCbCr, in frames whose markers are absent or contradict the tag.

        It is settled for each set of markers, since converters add blank frames of their own
        among those that they copy.
        """
        if self.samples != 3 or self.dtype != np.uint8:
            return {}
        components = defaultdict(list)
        for frame in self._telling_frames():
            # Damage is reported when its tiles are read, and every codec has errors of its own.
            with suppress(Exception):
                data = self._frame_bytes(frame)
                signs = self._signs(data)
                if set(signs) != {self._tag_says_ycbcr(signs)}:
                    pixels = self._decode(data, is_ycbcr=False).reshape(-1, 3)
                    step = len(pixels) // _PIXELS_FOR_COLOUR + 1
                    components[signs].append(pixels[::step])
        found = {}
        for signs, parts in components.items():
            found[signs] = ycbcr.holds_ycbcr(np.concatenate(parts), self._expects_ycbcr(signs))
        return found

    def _telling_frames(self) -> list[int]:
        """Return the frames that compress worst, which hold tissue, or a spread of raw ones."""
        if self.is_raw:
            shares = (np.arange(_FRAMES_FOR_COLOUR) + 0.5) / _FRAMES_FOR_COLOUR
            return np.unique((shares * self.frame_count).astype(int)).tolist()
        return np.argsort(-np.diff(self.starts), kind="stable")[:_FRAMES_FOR_COLOUR].tolist()
