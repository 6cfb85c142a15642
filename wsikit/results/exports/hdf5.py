"""Features in the HDF5 layout that CLAM and TRIDENT read."""

from pathlib import Path

import numpy as np

from wsikit.results.table import TileTable

_FEATURE_ROWS_AT_ONCE = 4096


def write_features(result: TileTable, path: Path) -> None:
    import h5py

    features, readable, source = result.features, result.readable, result.header.source
    with h5py.File(path, "w") as file:
        corners = result.grid.boxes_level0[readable, :2].round().astype(np.int64)
        side = round(result.grid.tile_level0[0])
        file.create_dataset("coords", data=corners).attrs.update(
            patch_level=0,
            patch_size=side,
            patch_size_level0=side,
            level0_width=source.size_level0[0],
            level0_height=source.size_level0[1],
            name=Path(source.name).stem,
        )
        table = file.create_dataset("features", (len(corners), features.shape[1]), "float32")
        table.attrs["encoder"] = result.header.provenance.model
        written = 0
        for start in range(0, len(readable), _FEATURE_ROWS_AT_ONCE):
            block = slice(start, start + _FEATURE_ROWS_AT_ONCE)
            rows = np.asarray(features[block])[readable[block]]
            table[written : written + len(rows)] = rows
            written += len(rows)
