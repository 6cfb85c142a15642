"""Find, from their pixels, where two images of one file show the same tissue."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from wsikit.slides.geometry import Box
from wsikit.slides.reader import Level, Reader
from wsikit.slides.resampling import read_overview, resample_boxes

_PATCH_PX = 32
# Grey levels. Glass and the noise of JPEG vary by less.
_LEAST_CONTRAST = 3
_LEAST_LIKENESS = 0.7
_SKETCH_UM = 8.0
_LARGEST_SKETCH_PX = 1024
_DETAIL_SIGMA_PX = 3
_TISSUE_GREY = 205
_GLASS_GREY = 225
_PROOFS = 16
_PROOF_PX = 48
# Neighbouring sections look alike from afar, but their nuclei do not line up at this scale.
_PROOF_UM = 1.0
_LEAST_PROVEN_SHARE = 0.8
_MOST_UNMATCHED_SHARE = 0.005
_STRONGEST_DETAIL = 30
_SHORE_PX = 3


def is_copy(full: Reader, copy: Reader, factor: float, places: np.ndarray) -> bool | None:
    """Return whether `copy` is `full` shrunk by `factor`, or None if both are blank at `places`.

    `places` is (N, 2): points as shares of the width and the height of `copy`.
    """
    size = np.array(copy.levels[0].size)
    patch = np.minimum(size, _PATCH_PX)
    corners = (places * size - patch / 2).clip(0, size - patch).astype(int)
    boxes = np.hstack([corners, np.broadcast_to(patch, corners.shape)])
    patch_px = int(patch[0]), int(patch[1])
    # The copy may itself have been taken for one of the levels, and must not be its own proof.
    finer = [level for level in full.levels if level.downsample[0] / level.shrink < 0.9 * factor]
    full_patches = _grey_patches(full, boxes * factor, patch_px, finer)
    copy_patches = _grey_patches(copy, boxes, patch_px)
    likenesses = []
    for full_patch, copy_patch in zip(full_patches, copy_patches, strict=True):
        low_contrast, high_contrast = sorted((full_patch.std(), copy_patch.std()))
        if low_contrast > _LEAST_CONTRAST:
            likenesses.append(np.corrcoef(full_patch.ravel(), copy_patch.ravel())[0, 1])
        elif high_contrast > 4 * _LEAST_CONTRAST:  # One is blank, and the other plainly is not.
            likenesses.append(0)
    if not likenesses:
        return None
    return bool(np.median(likenesses) > _LEAST_LIKENESS)


@dataclass(frozen=True, eq=False)
class Sketch:
    """A scan of known resolution as a small grey picture, of `um` µm a pixel."""

    reader: Reader
    mpp: np.ndarray
    um: float
    grey: np.ndarray

    @property
    def tissue(self) -> np.ndarray:
        return self.grey < _TISSUE_GREY

    def in_level0(self, box: Box) -> Box:
        """Return a box of this picture in the scan's own pixels."""
        scale = np.tile(self.um / self.mpp, 2)
        return Box(*(np.array(box) * scale).tolist())


def sketches(readers: Sequence[Reader]) -> list[Sketch]:
    """Return a sketch of each scan, all at one scale."""
    mpps = [np.array(reader.mpp) for reader in readers]
    extents_um = [mpp * reader.levels[0].size for mpp, reader in zip(mpps, readers, strict=True)]
    um = max(_SKETCH_UM, float(np.max(extents_um)) / _LARGEST_SKETCH_PX)
    found = []
    for reader, mpp, extent_um in zip(readers, mpps, extents_um, strict=True):
        width, height = np.ceil(extent_um / um).astype(int).tolist()
        box = Box(0, 0, width * um / mpp[0], height * um / mpp[1])
        pixels, _ = read_overview(reader, box, (width, height), reader.levels)
        found.append(Sketch(reader, mpp, um, pixels.mean(2, dtype=np.float32)))
    return found


def repeated_part(scan: Sketch, other: Sketch) -> Box | None:
    """Return the box of the sketch `scan` whose tissue `other` shows too, if there is one.

    The sketches suggest how the two lie on each other, and patches of cells must confirm it.
    """
    from scipy.signal import correlate

    agreement = correlate(_detail(other.grey), _detail(scan.grey), method="fft")
    peak = np.unravel_index(agreement.argmax(), agreement.shape)
    size = np.array(scan.grey.shape[::-1])
    shift = np.array(peak[::-1]) - size + 1
    start = np.maximum(-shift, 0)
    end = np.minimum(size, np.array(other.grey.shape[::-1]) - shift)
    shared = Box(*start.tolist(), *(end - start).tolist())

    tissue = crop(scan.tissue, shared)
    under = shared._replace(x=int(start[0] + shift[0]), y=int(start[1] + shift[1]))
    bare = crop(ndimage.minimum_filter(other.grey, 5), under) > _GLASS_GREY
    if not tissue.any() or (tissue & bare).sum() > _MOST_UNMATCHED_SHARE * tissue.sum():
        return None
    inland = ndimage.binary_erosion(tissue, iterations=_SHORE_PX)
    points = np.argwhere(inland)[:, ::-1] + start + 0.5
    if not len(points):
        return None
    chosen = np.random.default_rng(0).permutation(points)[:_PROOFS]
    proven = [_is_same_place(scan, point, other, point + shift) for point in chosen]
    return shared if np.mean(proven) >= _LEAST_PROVEN_SHARE else None


def crop(picture: np.ndarray, box: Box) -> np.ndarray:
    """Return a view of a box of whole pixels."""
    return picture[int(box.y) : int(box.y + box.height), int(box.x) : int(box.x + box.width)]


def _detail(grey: np.ndarray) -> np.ndarray:
    """Return the pattern within the tissue. Strong edges are capped, or outlines would decide."""
    detail = grey - ndimage.gaussian_filter(grey, _DETAIL_SIGMA_PX)
    inland = ndimage.binary_erosion(
        ndimage.uniform_filter(grey, 3) < _GLASS_GREY, iterations=_SHORE_PX
    )
    return detail.clip(-_STRONGEST_DETAIL, _STRONGEST_DETAIL) * inland


def _is_same_place(scan: Sketch, point: np.ndarray, other: Sketch, there: np.ndarray) -> bool:
    """Return whether the cells at a point of one sketch are those near a point of the other."""
    from skimage.feature import match_template

    um = max(_PROOF_UM, *scan.mpp, *other.mpp)
    slack_px = round(2 * scan.um / um)
    patch = _patch_around(scan, point, _PROOF_PX, um)
    surround = _patch_around(other, there, _PROOF_PX + 2 * slack_px, um)
    if patch.std() <= _LEAST_CONTRAST:
        return False
    return bool(
        match_template(_nuclear_detail(surround), _nuclear_detail(patch)).max() > _LEAST_LIKENESS
    )


def _nuclear_detail(grey: np.ndarray) -> np.ndarray:
    """Keep what is of the size of a nucleus: neither noise, nor the shape of a gland."""
    return ndimage.gaussian_filter(grey, 1) - ndimage.gaussian_filter(grey, 4)


def _patch_around(sketch: Sketch, point: np.ndarray, side_px: int, um: float) -> np.ndarray:
    """Return a grey patch of `um` µm a pixel from the scan itself, round a point of its sketch."""
    size = side_px * um / sketch.mpp
    corner = point * sketch.um / sketch.mpp - size / 2
    return _grey_patches(sketch.reader, np.hstack([corner, size])[None], (side_px, side_px))[0]


def _grey_patches(
    reader: Reader, boxes: np.ndarray, size_px: tuple[int, int], levels: Sequence[Level] = ()
) -> np.ndarray:
    pixels, _ = resample_boxes(reader, [Box(*box) for box in boxes.tolist()], size_px, levels)
    return pixels.mean(3, dtype=np.float32)
