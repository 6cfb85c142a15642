"""What a file format must supply: levels, each a grid of chunks that decode one at a time."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from wsikit.errors import StorageError
from wsikit.slides.colours.depth import Depth, measure_white
from wsikit.slides.geometry import Box

_CHUNKS_A_SIDE = 4
_SAMPLES_A_SIDE = 128

Colour = Literal["rgb", "grey", "multichannel", "fluorescence"]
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
    """Of a Hamamatsu scan, from the centre of the glass slide."""
    colour: Colour = "rgb"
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
        """(H, W, C) as stored, or None where nothing was scanned. Thread-safe; raises if damaged.

        Colours are in the order red, green, blue. A chunk at the edge may be cropped or padded.
        """

    @abstractmethod
    def close(self) -> None: ...

    def expect(self, level: Level, chunks: Iterable[tuple[int, int]]) -> None:  # noqa: B027
        """A hint that these (col, row) are read next, in this order. A remote file fetches them."""

    def icc_profile(self) -> bytes | None:
        """It can be many megabytes, so it is read only when it is wanted."""
        return None

    def describe_as(self, image: "Reader") -> None:
        """Take over what is known of an image that this reader serves in another way."""
        self.format, self.colour, self.notes = image.format, image.colour, image.notes
        self.mpp, self.bounds, self.is_turned = image.mpp, image.bounds, image.is_turned
        self.from_scanner, self.from_camera = image.from_scanner, image.from_camera

    def read_chunk(self, level: Level, col: int, row: int) -> np.ndarray | None:
        """`read_samples` as uint8 (H, W, 3)."""
        samples = self.read_samples(level, col, row)
        return None if samples is None else self.depth.to_rgb(samples)

    def measure_depth(self, dtype: np.dtype, stated_bits: int = 0, *, alpha: bool = False) -> None:
        """Set `depth` from the header and, unless that says plain 8 bits, from the pixels."""
        plain = dtype == np.uint8 and not alpha
        samples = np.zeros((0, 2), dtype) if plain else self.spread_samples(dtype)
        colours = samples[:, :-1] if alpha else samples
        if alpha and len(samples):
            # One opacity over a whole picture is a spare sample that was left unset.
            alpha = bool(np.ptp(samples[:, -1]) or not np.ptp(colours, axis=0).any())
        self.depth = Depth(measure_white(colours[:, :3], stated_bits), alpha)

    def spread_samples(self, dtype: np.dtype) -> np.ndarray:
        """(N, C) from a few chunks of the finest and the coarsest level, damaged ones left out."""
        found = []
        for level in dict.fromkeys((self.levels[0], coarsest(self.levels))):
            (width, height), (across, down) = level.size, level.chunk
            cols, rows = (
                np.unique((np.arange(_CHUNKS_A_SIDE) + 0.5) * count // _CHUNKS_A_SIDE).astype(int)
                for count in (-(-width // across), -(-height // down))
            )
            places = list(itertools.product(cols.tolist(), rows.tolist()))
            self.expect(level, places)
            for col, row in places:
                try:
                    chunk = self.read_samples(level, col, row)
                except StorageError:
                    raise
                except Exception:  # Damage is reported when its tiles are read.
                    continue
                if chunk is not None:
                    chunk = chunk[: height - row * down, : width - col * across]
                    tall, wide = (max(side // _SAMPLES_A_SIDE, 1) for side in chunk.shape[:2])
                    found.append(chunk[::tall, ::wide].copy().reshape(-1, chunk.shape[2]))
        return np.concatenate(found, dtype=dtype) if found else np.zeros((0, 4), dtype)


def coarsest(levels: list[Level]) -> Level:
    """The smallest stored level, at its full size."""
    return max(levels, key=lambda level: (level.index, -level.shrink))
