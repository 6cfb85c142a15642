"""The heatmap as a pyramidal OME-TIFF."""

from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from wsikit.results.table import TileTable

_TILE_PX = 256


def write_ome_tiff(result: TileTable, path: Path) -> None:
    """Write float32 with a channel per class, and NaN off tissue, from the grid's corner."""
    cells = np.stack([result.heatmap(channel).values for channel in result.channels])
    # Viewers blur or refuse a map of a few pixels, so small maps repeat each cell.
    repeats = 1
    while max(cells.shape[1:]) * repeats <= 2 * _TILE_PX:
        repeats *= 2
    levels = [cells.repeat(repeats, axis=1).repeat(repeats, axis=2)]
    while max(levels[-1].shape[1:]) > _TILE_PX:
        levels.append(_halve(levels[-1]))

    layout: dict[str, Any] = {
        "tile": (_TILE_PX, _TILE_PX),
        "compression": "zlib",
        "photometric": "minisblack",
    }
    metadata = _metadata(result, repeats)
    with tifffile.TiffWriter(path, bigtiff=True, ome=True) as file:
        file.write(levels[0], subifds=len(levels) - 1, metadata=metadata, **layout)
        for level in levels[1:]:
            file.write(level, subfiletype=1, **layout)


def _metadata(result: TileTable, repeats: int) -> dict[str, Any]:
    """Return the channels' names, and where the map lies if a cell is `repeats` pixels wide."""
    mpp = result.header.source.mpp
    names = result.kind.exported_channels(result)
    unit = "µm" if mpp else "pixel"
    metadata: dict[str, Any] = {"axes": "CYX", "Channel": {"Name": names}, "Plane": {}}
    for index, axis in enumerate("XY"):
        pixel = mpp[index] if mpp else 1.0
        position = result.grid.origin_level0[index] * pixel
        metadata[f"PhysicalSize{axis}"] = result.grid.stride_level0[index] / repeats * pixel
        metadata[f"PhysicalSize{axis}Unit"] = unit
        metadata["Plane"][f"Position{axis}"] = [position] * len(names)
        metadata["Plane"][f"Position{axis}Unit"] = [unit] * len(names)
    return metadata


def _halve(level: np.ndarray) -> np.ndarray:
    """Return the mean of each 2 × 2 block's pixels that are not NaN."""
    channels, rows, cols = level.shape
    padded = np.pad(level, ((0, 0), (0, rows % 2), (0, cols % 2)), constant_values=np.nan)
    blocks = padded.reshape(channels, (rows + 1) // 2, 2, (cols + 1) // 2, 2)
    with np.errstate(invalid="ignore"):
        return np.nansum(blocks, (2, 4)) / np.isfinite(blocks).sum((2, 4), np.float32)
