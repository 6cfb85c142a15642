"""A slide's tiles as the AnnData that scanpy and squidpy take."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from PIL import Image

from wsikit.errors import UsageError
from wsikit.results.table import BOX_COLUMNS, EDITED_COLUMN, TileTable

if TYPE_CHECKING:
    from anndata import AnnData

_IMAGE_PX = 2000


def anndata_class() -> type["AnnData"]:
    try:
        from anndata import AnnData
    except ImportError:
        raise UsageError("This needs the package anndata: pip install anndata") from None
    return AnnData


def spatial_facts(table: TileTable, spot_level0: float) -> dict[str, object]:
    """Return squidpy's `uns["spatial"]`, for observations of this diameter."""
    image, scale = _whole_picture(table)
    scales = {"tissue_hires_scalef": scale, "spot_diameter_fullres": spot_level0}
    library = Path(table.header.source.path).name
    return {library: {"images": {"hires": image}, "scalefactors": scales}}


def as_anndata(table: TileTable) -> "AnnData":
    """Return the readable tiles, with the thumbnail that squidpy draws them over."""
    anndata = anndata_class()
    header = table.header
    kept = np.flatnonzero(table.readable)
    boxes = table.boxes_level0[kept]
    values = table.values[kept]
    tiles = pd.DataFrame(boxes, columns=BOX_COLUMNS, index=kept.astype(str))
    if header.is_edited:
        names, is_edited = table.tile_classes
        tiles[table.kind.class_column] = pd.Categorical([names[tile] for tile in kept])
        tiles[EDITED_COLUMN] = is_edited[kept]
    elif table.kind.class_column:
        tiles[table.kind.class_column] = pd.Categorical.from_codes(values.argmax(1), table.classes)
    facts = {
        "model": header.provenance.model,
        "status": header.status,
        "flags": "; ".join(header.flags),
        "mpp": header.source.mpp and list(header.source.mpp),
    }
    return anndata(
        values,
        obs=tiles,
        var=pd.DataFrame(index=table.kind.value_headings(table)),
        obsm={"spatial": boxes[:, :2] + boxes[:, 2:] / 2},
        uns={
            "spatial": spatial_facts(table, table.grid.tile_level0[0]),
            "wsikit": {key: fact for key, fact in facts.items() if fact is not None},
        },
    )


def _whole_picture(table: TileTable) -> tuple[np.ndarray, float]:
    """Return the thumbnail with its corner at level 0's, as squidpy assumes, and its scale."""
    pixels, (x, y, width, height) = table.thumbnail
    across = pixels.shape[1] / width
    down = pixels.shape[0] / height
    right = x + width
    bottom = y + height
    scale = min(across, _IMAGE_PX / max(right, bottom))
    picture = Image.fromarray(pixels).transform(
        (max(1, round(right * scale)), max(1, round(bottom * scale))),
        Image.Transform.EXTENT,
        (-x * across, -y * down, width * across, height * down),
        Image.Resampling.BILINEAR,
        fillcolor="white",
    )
    return np.asarray(picture), scale
