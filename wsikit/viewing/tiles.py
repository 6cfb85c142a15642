"""A close look at a result's tiles: what each was given, and how the model saw it."""

from typing import NamedTuple

import numpy as np
from PIL import Image

from wsikit.pipeline import replay
from wsikit.results.pictures.blending import painted_maps
from wsikit.results.ranking import highest_tiles, least_certain_tiles
from wsikit.results.table import TileTable
from wsikit.slides.geometry import Box
from wsikit.viewing.scene import Scene
from wsikit.viewing.wording import format_tile_value

_VALUES_IN_CAPTION = 2


class RankedTile(NamedTuple):
    """A tile that is worth a look, with the channel and the printed value that make it so."""

    tile: int
    channel: str
    value: str


class TilePicture(NamedTuple):
    """A tile's uint8 RGB and what it shows, or else no pixels and the reason."""

    pixels: np.ndarray | None
    words: str


def tile_box(result: TileTable, tile: int) -> Box:
    return Box(*result.grid.select([tile]).boxes_level0[0])


def ranked_tiles(result: TileTable, channel: str | None, count: int) -> list[RankedTile]:
    """Return the tiles that are highest in a channel, or with no channel the least certain."""
    tiles = highest_tiles(result, channel) if channel else least_certain_tiles(result)
    ranked = []
    for tile in tiles[:count].tolist():
        values = result.values[tile]
        column = result.channels.index(channel) if channel else int(np.argmax(values))
        value = format_tile_value(result, values[column])
        ranked.append(RankedTile(tile, result.channels[column], value))
    return ranked


def tile_caption(result: TileTable, tile: int) -> str:
    """Say what a tile was given: its cluster, or its two highest values."""
    if not result.readable[tile]:
        return "This tile is unreadable"
    values = result.values[tile]
    highest = np.argsort(-values)[:_VALUES_IN_CAPTION]
    if result.kind.has_classes and not result.kind.gives_probabilities:
        findings = [result.channels[highest[0]]]
    else:
        findings = []
        for column in highest:
            title = result.kind.title(result, result.channels[column])
            findings.append(f"{title} {format_tile_value(result, values[column])}")
    caption = f"This tile: {', '.join(findings)}"
    return f"{caption} (unfamiliar tissue)" if result.header.is_unfamiliar else caption


def normalised_tile(scene: Scene, tile: int, side_px: int) -> TilePicture:
    """Return a tile in the colours that the model saw."""
    result = scene.result
    assert result is not None
    stain = result.header.stain
    if stain is None or not (stain.fit or stain.lab):
        reason = stain.unfitted_because if stain else None
        return TilePicture(None, f"Not normalised: {reason or 'it was turned off'}")
    icc = scene.card is not None and scene.card.preprocessing.icc
    pixels = scene.picture(tile_box(result, tile), side_px, icc=icc)
    return TilePicture(replay.normalised(result, pixels), "Normalised")


def explained_tile(scene: Scene, tile: int, side_px: int) -> TilePicture:
    """Return a tile under the map of where the model looked, which takes running the model."""
    result = scene.result
    assert result is not None
    if scene.slide is None:
        return TilePicture(None, "Locate the slide first")
    if scene.card is None:
        return TilePicture(None, "Only a classifier has one")
    method, explanation = replay.explain_tile(result, scene.slide, tile)
    box = tile_box(result, tile)
    scanned = Image.fromarray(scene.picture(box, side_px))
    return TilePicture(np.asarray(painted_maps(scanned, box, explanation)), method)
