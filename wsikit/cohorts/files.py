"""Open each labelled file once, to learn what the audit and the choice of scale need."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from wsikit.cohorts.feature_files import FeatureFile, digest_of, is_feature_file, open_features
from wsikit.cohorts.pictures.colours import colour_summary
from wsikit.cohorts.pictures.duplicates import SIDE_PX
from wsikit.errors import StorageError, WsikitError
from wsikit.interface.progress import Progress
from wsikit.slides import resolution
from wsikit.slides.fingerprint import fingerprint
from wsikit.slides.opening import open_slide
from wsikit.slides.reader import Colour

_READ_PX = 512
_THREADS = 4
_CHUNK = 256


@dataclass(frozen=True)
class FileFacts:
    size_px: tuple[int, int]
    mpp: tuple[float, float] | None
    """What the file states. A sample's own `mpp` overrules it."""
    is_whole_slide: bool
    digest: str | None
    """Equal for exact copies. `None` for a blank image, which is no copy of anything."""
    picture: np.ndarray | None = field(repr=False, compare=False)
    """Small and grey. Slides have none: serial sections would pass for copies."""
    colour: Colour = "rgb"
    colours: np.ndarray | None = field(default=None, repr=False, compare=False)
    """An image's `colour_summary`."""
    features: FeatureFile | None = None
    """A feature file stands for a whole slide, and has no pixels."""
    feature_moments: np.ndarray | None = field(default=None, repr=False, compare=False)
    """(2, width): the mean and the standard deviation of each feature, over a sample of tiles."""

    def mpp_with(self, own: float | None, assumed: float | None) -> tuple[float, float] | None:
        """Return the resolution that the file is read at, given its row's and that of `--mpp`."""
        return (own, own) if own else resolution.choose(self.mpp, assumed)

    def mpp_across(self, own: float | None, assumed: float | None) -> float | None:
        """Return the width in µm of a pixel of `mpp_with`."""
        mpp = self.mpp_with(own, assumed)
        return mpp[0] if mpp else None


def inspect_files(paths: Sequence[Path], progress: Progress) -> dict[Path, FileFacts | str]:
    """Each file's facts, or the reason why it cannot be read."""
    return dict(zip(paths, map_files(_inspect, paths, "Checking files", progress), strict=True))


def map_files(
    function: Callable[[Any], Any], items: Sequence[Any], task: str, progress: Progress
) -> Iterator[Any]:
    """`map` on a few threads, a chunk at a time, so that it can be cancelled."""
    with ThreadPoolExecutor(_THREADS) as pool:
        for start in range(0, len(items), _CHUNK):
            for done, found in enumerate(pool.map(function, items[start : start + _CHUNK]), 1):
                progress.advance(task, start + done, len(items))
                yield found


def small_picture(pixels: np.ndarray) -> np.ndarray:
    """What copies are found by: uint8 grey (SIDE_PX, SIDE_PX), from RGB of any size."""
    grey = Image.fromarray(pixels).convert("L")
    return np.asarray(grey.resize((SIDE_PX, SIDE_PX), Image.Resampling.BILINEAR))


def _inspect_features(file: FeatureFile) -> FileFacts | str:
    if not file.tiles:
        return f"{file.path} holds no tile. Leave the slide out."
    rows = file.sampled_rows()
    moments = np.stack([rows.mean(axis=0), rows.std(axis=0)])
    return FileFacts(
        (0, 0), None, True, digest_of(rows), None, features=file, feature_moments=moments
    )


def _inspect(path: Path) -> FileFacts | str:
    try:
        if is_feature_file(path):
            return _inspect_features(open_features(path))
        with open_slide(path) as slide:
            size = slide.size_level0
            if slide.is_whole_slide:
                return FileFacts(size, slide.mpp, True, fingerprint(path), None, slide.colour)
            pixels = slide.read_box(slide.bounds, (min(size[0], _READ_PX), min(size[1], _READ_PX)))
            contrast = np.ptp(np.asarray(Image.fromarray(pixels).convert("L")))
            digest = hashlib.sha256(pixels.tobytes()).hexdigest() if contrast > 8 else None
            picture, colours = small_picture(pixels), colour_summary(pixels)
            return FileFacts(size, slide.mpp, False, digest, picture, slide.colour, colours)
    except StorageError:  # Or --skip-unreadable would let an outage choose the data.
        raise
    except (WsikitError, OSError) as error:
        return str(error)
