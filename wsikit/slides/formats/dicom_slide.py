"""DICOM slides. OpenSlide reads the usual ones, and pydicom finds the frames of the rest."""

import math
import struct
import warnings
from collections import defaultdict
from contextlib import closing
from functools import cached_property
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
import pydicom
from pydicom import encaps, uid

from wsikit.errors import WsikitError
from wsikit.slides import limits, resolution
from wsikit.slides.dicom import dicom_series, read_until
from wsikit.slides.formats import contents, damage, levels
from wsikit.slides.formats.jpeg import parse_jpeg
from wsikit.slides.formats.scanner import OpenSlideReader
from wsikit.slides.formats.tiff_planes import SharedFile
from wsikit.slides.reader import Level, Mpp, Reader

_CONVERT = "Convert it to OME-TIFF or OME-Zarr."
_RAW = uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian
_DECODERS = dict.fromkeys(uid.JPEG2000TransferSyntaxes, "jpeg2k_decode")
_DECODERS |= dict.fromkeys(uid.JPEGLSTransferSyntaxes, "jpegls_decode")
_OPENSLIDE_READS = (
    uid.ExplicitVRLittleEndian,
    uid.JPEGBaseline8Bit,
    uid.JPEG2000Lossless,
    uid.JPEG2000,
)
_END_OF_FRAMES = b"\xfe\xff\xdd\xe0"
_LEAST_FRAME_BYTES = 8
_PER_FRAME_TAG, _PIXELS_TAG = 0x52009230, 0x7FE00010

# pydicom's warnings quote the values that it dislikes.
warnings.filterwarnings("ignore", category=UserWarning, module="pydicom")


def open_dicom(path: Path) -> Reader:
    headers = {file: _header(file) for file in sorted({path, *dicom_series(path)})}
    # A file that was copied twice is one instance.
    unique = {it.SOPInstanceUID: Instance(file, it) for file, it in headers.items() if it}
    if not unique:
        raise WsikitError(f"{path} is DICOM, but its series holds no whole-slide image.")
    instances = sorted(
        unique.values(), key=lambda it: (-math.prod(it.size), it.spacing or (), it.height_um)
    )
    is_shared = len({it.size for it in instances}) < len(instances)
    is_split = any("ConcatenationUID" in it.header for it in instances)
    if all(it.is_usual for it in instances) and (is_split or not is_shared):
        return OpenSlideReader(path, {it.size: it.spacing for it in instances})
    if is_split:
        raise WsikitError(f"{path} splits an unusual image over several files. {_CONVERT}")
    return FrameReader(path, instances)


class Instance:
    """One file of the series: a level, in one focal plane or in several."""

    def __init__(self, path: Path, header: Any) -> None:
        self.path, self.header = path, header
        self.size = int(header.TotalPixelMatrixColumns), int(header.TotalPixelMatrixRows)
        self.chunk = int(header.Columns), int(header.Rows)
        self.samples, self.frames = (
            int(header.SamplesPerPixel),
            int(header.get("NumberOfFrames", 1)),
        )
        limits.check_level(path, self.size, self.chunk, self.samples)
        self.syntax = header.file_meta.TransferSyntaxUID
        self.dtype = np.dtype(f"<u{header.BitsAllocated // 8}")
        self.planes = int(header.get("TotalPixelMatrixFocalPlanes") or 1)
        shared = (header.get("SharedFunctionalGroupsSequence") or [{}])[0]
        pair = (shared.get("PixelMeasuresSequence") or [{}])[0].get("PixelSpacing")
        self.spacing: Mpp | None = (float(pair[1]), float(pair[0])) if pair else None
        origin = (header.get("TotalPixelMatrixOriginSequence") or [{}])[0]
        self.height_um = float(origin.get("ZOffsetInSlideCoordinateSystem") or 0)
        self._frame_bytes = math.prod(self.chunk) * self.samples * self.dtype.itemsize
        self._require_whole()

    @cached_property
    def _places_and_start(self) -> tuple[Any, int]:
        header, end = read_until(self.path, _PIXELS_TAG)
        places = header.get("PerFrameFunctionalGroupsSequence")
        return places, end + (8 if self.syntax.is_implicit_VR else 12)

    @property
    def _start(self) -> int:
        return self._places_and_start[1]

    @property
    def is_usual(self) -> bool:
        is_rgb = (self.samples, self.dtype.itemsize) == (3, 1)
        is_planar = self.syntax in _RAW and self.header.get("PlanarConfiguration")
        return is_rgb and not is_planar and self.planes == 1 and self.syntax in _OPENSLIDE_READS

    def index_frames(self) -> list[dict[tuple[int, int], int]]:
        """For each focal plane, the frame at each column and row."""
        if self.syntax not in (*_RAW, *_DECODERS, uid.JPEGBaseline8Bit):
            name = self.syntax.name if self.syntax.is_transfer_syntax else "an unknown encoding"
            raise WsikitError(f"{self.path} uses {name}, which wsikit cannot read. {_CONVERT}")
        paths = int(self.header.get("NumberOfOpticalPaths") or 1)
        contents.check_one_picture(self.path, paths, "optical paths")
        if self.syntax not in _RAW:
            with self.path.open("rb") as file:
                file.seek(self._start)
                encaps.parse_basic_offsets(file)
                self._fragments = encaps.parse_fragments(file)[1]
            if len(self._fragments) != self.frames:
                raise WsikitError(f"{self.path} splits its frames into fragments. {_CONVERT}")
        planes: defaultdict[float, dict[tuple[int, int], int]] = defaultdict(dict)
        across, count = (
            -(-self.size[0] // self.chunk[0]),
            limits.count_chunks(self.size, self.chunk),
        )
        placed = self._places_and_start[0]
        if self.header.get("DimensionOrganizationType") == "TILED_FULL" or not placed:
            if self.frames < count * self.planes:
                raise damage.cut_short(self.path)
            for frame in range(count * self.planes):
                planes[frame // count][frame % count % across, frame % count // across] = frame
        else:
            for frame, group in enumerate(placed):
                place = group.PlanePositionSlideSequence[0]
                col, x = divmod(place.ColumnPositionInTotalImagePixelMatrix - 1, self.chunk[0])
                row, y = divmod(place.RowPositionInTotalImagePixelMatrix - 1, self.chunk[1])
                if x or y:
                    raise WsikitError(f"{self.path} has frames that overlap. {_CONVERT}")
                height = place.ZOffsetInSlideCoordinateSystem if self.planes > 1 else 0
                planes[float(height)][col, row] = frame
        if len(planes) != self.planes:
            raise WsikitError(f"{self.path} has frames that lie in no one focal plane. {_CONVERT}")
        return [planes[height] for height in sorted(planes)]

    def read(self, file: SharedFile, frame: int) -> np.ndarray:
        (width, height), colours = self.chunk, self.header.PhotometricInterpretation
        if self.syntax in _RAW:
            data = file.read(self._start + frame * self._frame_bytes, self._frame_bytes)
            samples = np.frombuffer(data, self.dtype)
            if self.header.get("PlanarConfiguration"):
                samples = np.moveaxis(samples.reshape(-1, height, width), 0, 2)
            samples = samples.reshape(height, width, -1)
        else:
            at = self._fragments[frame]
            data = file.read(at + 8, min(struct.unpack("<I", file.read(at + 4, 4))[0], file.size))
            if self.syntax == uid.JPEGBaseline8Bit:
                if (jpeg := parse_jpeg(data)).size != self.chunk:
                    raise ValueError("the JPEG does not fit its frame")
                return jpeg.decode(colours != "RGB")
            decode = getattr(imagecodecs, _DECODERS[self.syntax])
            shape = height, width, self.samples
            samples = damage.decode_within(decode, data, shape, self.dtype.itemsize)
        is_ycbcr = colours.startswith("YBR_FULL")
        return pydicom.pixels.convert_color_space(samples, colours, "RGB") if is_ycbcr else samples

    def _require_whole(self) -> None:
        """OpenSlide takes a header's word, and would read zeros as black."""
        with closing(SharedFile(self.path)) as file:
            end = self.frames * _LEAST_FRAME_BYTES
            if self.syntax in _RAW:
                end = self._start + self.frames * self._frame_bytes
            if end > file.size:
                raise damage.cut_short(self.path)
            if self.syntax not in _RAW:
                is_filled = file.filled + damage.MOST_CLOSING_ZEROS >= file.size
                if not is_filled and _END_OF_FRAMES not in file.read(file.filled - 32, 32):
                    raise damage.ends_in_zeros(self.path)
            elif file.filled + damage.MOST_CLOSING_ZEROS < end and self._is_torn(file):
                raise damage.ends_in_zeros(self.path)

    def _is_torn(self, file: SharedFile) -> bool:
        height, down = self.size[1], self.chunk[1]
        last, within = divmod(file.filled - 1 - self._start, self._frame_bytes)
        frames = self.index_frames()[-1]
        rows = [row for (_, row), frame in frames.items() if frame == last]
        if not rows:
            return True

        def read_tile(col: int, row: int) -> np.ndarray | None:
            return self.read(file, frames[col, row]) if (col, row) in frames else None

        top = rows[0] * down
        last_row = min(top + within * down // self._frame_bytes, height - 1)
        return damage.is_torn(read_tile, self.size, self.chunk, last_row, top)


class FrameReader(Reader):
    """Focal stacks, more than 8 bits, and padded levels that are of one size."""

    format = "dicom"
    from_scanner = True

    def __init__(self, path: Path, instances: list[Instance]) -> None:
        by_level: defaultdict[tuple, list[tuple[Instance, dict]]] = defaultdict(list)
        for instance in instances:
            by_level[instance.spacing, instance.size] += [
                (instance, frames) for frames in instance.index_frames()
            ]
        stacks = list(by_level.values())
        self.planes, self.plane = len(stacks[0]), len(stacks[0]) // 2
        self._stacks = [stack for stack in stacks if len(stack) == self.planes]
        firsts = [stack[0][0] for stack in self._stacks]
        full = firsts[0]
        regions = sum(spacing == full.spacing for spacing, _ in by_level) if full.spacing else 1
        contents.check_one_picture(path, regions, "scanned regions")
        if full.spacing:
            self.mpp = resolution.from_length(*full.spacing, units=("mm", "mm"))
        self.colour = contents.arrange_channels(full.samples)[0]
        sizes, chunks = [it.size for it in firsts], [it.chunk for it in firsts]
        self.levels = levels.pyramid(sizes, chunks, [it.spacing for it in firsts])
        self._files = {it: SharedFile(it.path) for it in instances}
        self.measure_depth(full.dtype, int(full.header.BitsStored))

    def read_samples(self, level: Level, col: int, row: int) -> np.ndarray | None:
        instance, frames = self._stacks[level.index][self.plane]
        if (col, row) not in frames:
            return None
        return instance.read(self._files[instance], frames[col, row])

    def icc_profile(self) -> bytes | None:
        paths = self._stacks[0][0][0].header.get("OpticalPathSequence") or [{}]
        return paths[0].get("ICCProfile")

    def close(self) -> None:
        for file in self._files.values():
            file.close()


def _header(path: Path) -> Any:
    """A scanned level's header, or None for a label or another kind of image."""
    if pydicom.filereader.read_file_meta_info(path).TransferSyntaxUID.is_deflated:
        raise WsikitError(f"{path} is deflated as a whole, which wsikit cannot read. {_CONVERT}")
    header = read_until(path, _PER_FRAME_TAG)[0]
    is_slide = header.SOPClassUID == uid.VLWholeSlideMicroscopyImageStorage
    return header if is_slide and "VOLUME" in header.ImageType else None
