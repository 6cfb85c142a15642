"""Choose the sharpest plane of a focal stack."""

from pathlib import Path

import numpy as np

from wsikit.errors import WsikitError
from wsikit.slides.colours.brightfield import spread_patches
from wsikit.slides.mosaic import Rect, assemble
from wsikit.slides.reader import Reader, coarsest

_PATCHES = 24
_PATCH_PX = 128
_CANDIDATES_A_SIDE = 4
_ALIKE_CELLS_A_SIDE = 8
_LEAST_LIKENESS = 0.3


def sharpest_plane(path: Path, reader: Reader) -> int:
    """The plane with the most fine contrast, in the same patches of tissue at full resolution."""
    reader.plane = reader.planes // 2
    rects = patches_on_tissue(reader)
    patches: list[dict[int, np.ndarray]] = []
    for plane in range(reader.planes):
        reader.plane = plane
        read = assemble(reader, reader.levels[0], rects)
        patches.append({at: it.mean(2, dtype=np.float32) for at, it, damage in read if not damage})
    shared = sorted(set(patches[0]).intersection(*patches))
    if not shared:
        raise WsikitError(f"{path} has a focal plane that is damaged. Copy it again.")
    stack = np.array([[plane[at] for at in shared] for plane in patches])
    if not _show_one_field(stack):
        raise WsikitError(
            f"{path} holds {reader.planes:,} planes that show different pictures. "
            "Export each as a file of its own."
        )
    # A step of two pixels is less swayed by noise than one (Brenner et al., 1976).
    across, down = stack[..., 2:] - stack[..., :-2], stack[..., 2:, :] - stack[..., :-2, :]
    return int(np.argmax((across**2).sum((1, 2, 3)) + (down**2).sum((1, 2, 3))))


def patches_on_tissue(reader: Reader) -> list[Rect]:
    """Level-0 patches, spread over the most colourful places."""
    level = coarsest(reader.levels)
    rects, places = spread_patches(level), []
    for index, pixels, _ in assemble(reader, level, rects):
        chroma = np.ptp(pixels, axis=2)
        down, across = (max(side // _CANDIDATES_A_SIDE, 1) for side in chroma.shape)
        for y in range(0, chroma.shape[0] - down + 1, down):
            for x in range(0, chroma.shape[1] - across + 1, across):
                centre = rects[index][0] + x + across / 2, rects[index][1] + y + down / 2
                places.append((chroma[y : y + down, x : x + across].mean(), *centre))
    table = np.array(places)
    # Ink may be the most colourful of all, so the bar is well under the top.
    centres = table[table[:, 0] >= table[:, 0].max() / 4, 1:] * level.downsample
    centres = centres[np.unique(np.linspace(0, len(centres) - 1, _PATCHES).astype(int))]
    size = np.minimum(reader.levels[0].size, _PATCH_PX)
    corners = (centres - size / 2).clip(0, reader.levels[0].size - size).astype(int)
    return list(map(tuple, np.hstack([corners, corners + size]).tolist()))


def _show_one_field(stack: np.ndarray) -> bool:
    """Tools call any pile of pictures a stack. Focal planes are alike once they are blurred."""
    down, across = (max(side // _ALIKE_CELLS_A_SIDE, 1) for side in stack.shape[2:])
    rows, cols = stack.shape[2] // down, stack.shape[3] // across
    cells = stack[..., : rows * down, : cols * across]
    cells = cells.reshape(len(stack), -1, rows, down, cols, across).mean((3, 5))
    cells = cells.reshape(len(stack), -1)
    cells = cells[cells.std(1) > 1]
    return len(cells) < 2 or np.diag(np.corrcoef(cells), 1).min() > _LEAST_LIKENESS
