"""Choose the sharpest plane of a focal stack."""

from pathlib import Path

import numpy as np

from wsikit.errors import WsikitError
from wsikit.slides.brightfield import spread_patches
from wsikit.slides.mosaic import Rect, assemble
from wsikit.slides.reader import Level, Reader, coarsest

_PATCHES = 24
_PATCH_PX = 128
_CANDIDATES_A_SIDE = 4
_ALIKE_CELLS_A_SIDE = 8
_LEAST_LIKENESS = 0.3
# Of the most colourful place. That may be ink, so the bar is well under it.
_LEAST_CHROMA_SHARE = 0.25


def sharpest_plane(path: Path, reader: Reader) -> int:
    """Return the plane with the most fine contrast, in the same patches of tissue at level 0."""
    reader.plane = reader.planes // 2
    rects = patches_on_tissue(reader)
    planes = []
    for plane in range(reader.planes):
        reader.plane = plane
        planes.append(_sound_grey_patches(reader, rects))
    sound_in_all = sorted(set(planes[0]).intersection(*planes))
    if not sound_in_all:
        raise WsikitError(f"{path} has a focal plane that is damaged. Copy it again.")
    stack = np.array([[patches[index] for index in sound_in_all] for patches in planes])
    if not _show_one_field(stack):
        raise WsikitError(
            f"{path} holds {reader.planes:,} planes that show different pictures. "
            "Export each as a file of its own."
        )
    # A step of two pixels is less swayed by noise than one (Brenner et al., 1976).
    steps_across = stack[..., 2:] - stack[..., :-2]
    steps_down = stack[..., 2:, :] - stack[..., :-2, :]
    sharpness = (steps_across**2).sum(axis=(1, 2, 3)) + (steps_down**2).sum(axis=(1, 2, 3))
    return int(np.argmax(sharpness))


def patches_on_tissue(reader: Reader) -> list[Rect]:
    """Return level-0 patches that are spread over the most colourful places."""
    level = coarsest(reader.levels)
    centres, chromas = _chroma_by_place(reader, level)
    centres = centres[chromas >= chromas.max() * _LEAST_CHROMA_SHARE] * level.downsample
    chosen = np.unique(np.linspace(0, len(centres) - 1, _PATCHES).astype(int))
    size = np.minimum(reader.levels[0].size, _PATCH_PX)
    corners = (centres[chosen] - size / 2).clip(0, reader.levels[0].size - size).astype(int)
    return [tuple(rect) for rect in np.hstack([corners, corners + size]).tolist()]


def _chroma_by_place(reader: Reader, level: Level) -> tuple[np.ndarray, np.ndarray]:
    """Return the (N, 2) centres of small cells all over a level, and how colourful each is."""
    rects = spread_patches(level)
    centres = []
    chromas = []
    for index, pixels, _ in assemble(reader, level, rects):
        left, top = rects[index][:2]
        chroma = np.ptp(pixels, axis=2)
        height, width = (max(side // _CANDIDATES_A_SIDE, 1) for side in chroma.shape)
        for y in range(0, chroma.shape[0] - height + 1, height):
            for x in range(0, chroma.shape[1] - width + 1, width):
                centres.append((left + x + width / 2, top + y + height / 2))
                chromas.append(chroma[y : y + height, x : x + width].mean())
    return np.array(centres), np.array(chromas)


def _sound_grey_patches(reader: Reader, rects: list[Rect]) -> dict[int, np.ndarray]:
    """Return the grey pixels of each level-0 rectangle that has no damage, by its index."""
    patches = {}
    for index, pixels, damage in assemble(reader, reader.levels[0], rects):
        if not damage:
            patches[index] = pixels.mean(axis=2, dtype=np.float32)
    return patches


def _show_one_field(stack: np.ndarray) -> bool:
    """Return whether (planes, patches, H, W) are alike once they are blurred, as focal planes are.

    Tools call any pile of pictures a stack.
    """
    height, width = (max(side // _ALIKE_CELLS_A_SIDE, 1) for side in stack.shape[2:])
    rows = stack.shape[2] // height
    cols = stack.shape[3] // width
    cells = stack[..., : rows * height, : cols * width]
    cells = cells.reshape(len(stack), -1, rows, height, cols, width)
    blurred = cells.mean(axis=(3, 5)).reshape(len(stack), -1)
    not_blank = blurred[blurred.std(axis=1) > 1]
    if len(not_blank) < 2:
        return True
    likeness_to_next = np.diag(np.corrcoef(not_blank), 1)
    return bool(likeness_to_next.min() > _LEAST_LIKENESS)
