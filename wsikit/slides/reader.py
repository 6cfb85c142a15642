"""What a file format must supply: levels, each a grid of chunks that decode one at a time."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from wsikit.errors import StorageError
from wsikit.slides import limits
from wsikit.slides.colours.depth import Depth, measure_white
from wsikit.slides.geometry import Box

_CHUNKS_A_SIDE = 4
_SAMPLES_A_SIDE = 128

ColourMode = Literal["rgb", "grey", "multichannel", "fluorescence"]
Mpp = tuple[float, float]


@dataclass(frozen=True)
class Level:
    """A stored level, decoded at `1 / shrink` of its size. Sizes are in the decoded pixels."""

    index: int
    size: tuple[int, int]
    chunk: tuple[int, int]
    downsample: tuple[float, float] = (1.0, 1.0)
    shrink: int = 1


class Reader(ABC):
    """An open file. `levels[0]` is the full resolution."""

    format: str
    levels: list[Level]
    mpp: Mpp | None = None
    bounds: Box | None = None
    region_sizes: tuple[tuple[int, int], ...] = ()
    """The size that the file stores each of `regions` at."""
    regions: tuple[Box, ...] = ()
    """Where wsikit has laid each scanned region, if the file holds several."""
    centre_nm: tuple[float, float] | None = None
    """The centre of a Hamamatsu scan, measured from the centre of the glass slide."""
    colour: ColourMode = "rgb"
    depth = Depth()
    from_scanner = False
    from_camera = False
    is_turned = False
    """Whether the pixels were turned or mirrored as the file's orientation tag asks."""
    planes = 1
    """How many focal planes there are. `plane` is the one that is read."""
    plane = 0
    notes: tuple[str, ...] = ()
    """A sentence for each thing in the file that is left out or overruled, with its count.

    They go on every result. So they quote no text from the file, which may name a patient.
    """

    @abstractmethod
    def read_samples(self, level: Level, col: int, row: int) -> np.ndarray | None:
        """Return a chunk's (H, W, C) samples as stored, or None where nothing was scanned.

        Colours are in the order red, green, blue. A chunk at the edge may be cropped or padded.
        This is called from many threads at once, and raises if the chunk is damaged.
        """

    @abstractmethod
    def close(self) -> None:
        """Release the file."""

    def expect(self, level: Level, chunks: Iterable[tuple[int, int]]) -> None:  # noqa: B027
        """Take a hint that these (col, row) are read next, in order. A remote file fetches them."""

    def icc_profile(self) -> bytes | None:
        """Read the file's ICC profile, if it has one. It can be many megabytes."""
        return None

    def describe_as(self, image: "Reader") -> None:
        """Take over what is known of an image that this reader serves in another way."""
        self.format = image.format
        self.colour = image.colour
        self.notes = image.notes
        self.mpp = image.mpp
        self.bounds = image.bounds
        self.is_turned = image.is_turned
        self.from_scanner = image.from_scanner
        self.from_camera = image.from_camera

    def read_chunk(self, level: Level, col: int, row: int) -> np.ndarray | None:
        """Return a chunk as uint8 RGB (H, W, 3), or None where nothing was scanned."""
        samples = self.read_samples(level, col, row)
        return None if samples is None else self.depth.to_rgb(samples)

    def measure_depth(self, dtype: np.dtype, stated_bits: int = 0, *, alpha: bool = False) -> None:
        """Set `depth` from the header and, unless that says plain 8 bits, from the pixels."""
        is_plain = dtype == np.uint8 and not alpha
        samples = np.zeros((0, 2), dtype) if is_plain else self.spread_samples(dtype)
        colours = samples[:, :-1] if alpha else samples
        if alpha and len(samples):
            # One opacity over a whole picture is a spare sample that was left unset.
            opacity_varies = np.ptp(samples[:, -1]) != 0
            is_blank = not np.ptp(colours, axis=0).any()
            alpha = bool(opacity_varies or is_blank)
        self.depth = Depth(measure_white(colours[:, :3], stated_bits), alpha)

    def spread_samples(self, dtype: np.dtype) -> np.ndarray:
        """Return (N, C) samples from a few sound chunks of the finest and the coarsest level."""
        samples = []
        for level in dict.fromkeys((self.levels[0], coarsest(self.levels))):
            places = _spread_chunks(level)
            self.expect(level, places)
            for col, row in places:
                try:
                    chunk = self.read_samples(level, col, row)
                except StorageError:
                    raise
                except Exception:  # Damage is reported when its tiles are read.
                    continue
                if chunk is not None:
                    width = level.size[0] - col * level.chunk[0]
                    height = level.size[1] - row * level.chunk[1]
                    samples.append(_thinned(chunk[:height, :width]))
        return np.concatenate(samples, dtype=dtype) if samples else np.zeros((0, 4), dtype)


def coarsest(levels: list[Level]) -> Level:
    """Return the smallest stored level, at its full size."""
    return max(levels, key=lambda level: (level.index, -level.shrink))


def _spread_chunks(level: Level) -> list[tuple[int, int]]:
    """Return the (col, row) of a few chunks that are spread evenly over a level."""
    col_count, row_count = limits.chunk_grid(level.size, level.chunk)
    middles = np.arange(_CHUNKS_A_SIDE) + 0.5
    cols = np.unique(middles * col_count // _CHUNKS_A_SIDE).astype(int)
    rows = np.unique(middles * row_count // _CHUNKS_A_SIDE).astype(int)
    return list(itertools.product(cols.tolist(), rows.tolist()))


def _thinned(chunk: np.ndarray) -> np.ndarray:
    """Return (N, C) of a chunk's (H, W, C) samples, as a copy that does not keep it in memory."""
    row_step = max(chunk.shape[0] // _SAMPLES_A_SIDE, 1)
    col_step = max(chunk.shape[1] // _SAMPLES_A_SIDE, 1)
    return chunk[::row_step, ::col_step].copy().reshape(-1, chunk.shape[2])
