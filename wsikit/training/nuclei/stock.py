"""Gather what crops are drawn from, and say how often each kind of field is drawn."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from wsikit.models.nuclei.maps import CELL_PX, INSIDE, separate_nuclei
from wsikit.training.nuclei.crops import CROP_PX, Stock
from wsikit.training.nuclei.fields import pieces_of
from wsikit.training.nuclei.layers import UNKNOWN, Field, Layers, take_apart, without_nuclei
from wsikit.training.nuclei.scenes import cut_out_nuclei, make_clutter, make_scene

# How often each kind is drawn, among the kinds that there are.
_IN_TISSUE = 0.3
_BARE = 0.22
_FLUORESCENT = 0.04
_MADE_UP = 0.4
_OWN_ANSWERS = 0.12
_CUTOUTS_A_SCENE = 6
_MOST_SCENES = 900
_SCENES_A_CLUTTER = 3
# Where nuclei cover more, too little tissue is left to paint them over with.
_MOST_COVER_OF_GROUND = 0.3


def gather_stock(fields: Sequence[Field], rng: np.random.Generator) -> Stock:
    """Return outlined fields, with the tissue that is made up from their nuclei."""
    pieces = []
    for field in fields:
        for pixels, labels in zip(pieces_of(field.pixels), pieces_of(field.labels), strict=True):
            if (labels == 0).any():
                pieces.append(take_apart(Field(pixels, labels)))
    cutouts = cut_out_nuclei(pieces, rng)
    scene_count = min(len(cutouts) // _CUTOUTS_A_SCENE, _MOST_SCENES)
    scenes = [make_scene(cutouts, rng) for _ in range(scene_count)]
    clutter = [make_clutter(rng) for _ in range(10 + scene_count // _SCENES_A_CLUTTER)]
    photographed = [piece for piece in pieces if piece.density is not None]
    stock = Stock([], np.empty(0), _grounds(pieces), clutter)
    stock = _with(stock, [piece for piece in photographed if not piece.is_bare], _IN_TISSUE)
    stock = _with(stock, [piece for piece in photographed if piece.is_bare], _BARE)
    stock = _with(stock, [piece for piece in pieces if piece.density is None], _FLUORESCENT)
    return _with(stock, scenes, _MADE_UP)


def with_own_answers(
    stock: Stock, pictures: Sequence[np.ndarray], maps_of: Callable[[np.ndarray], np.ndarray]
) -> Stock:
    """Return the stock with pictures that the network has labelled, and with their tissue."""
    fields = [Field(pixels, _own_labels(pixels, maps_of(pixels))) for pixels in pictures]
    pieces = [take_apart(field) for field in fields if (field.labels == 0).any()]
    stock = replace(stock, grounds=[*stock.grounds, *_grounds(pieces)])
    return _with(stock, pieces, _OWN_ANSWERS)


def _own_labels(pixels: np.ndarray, maps: np.ndarray) -> np.ndarray:
    """Return the nuclei in the maps. What looks nuclear and is in none of them is unknown."""
    labels = separate_nuclei(maps)
    looks_nuclear = (maps[..., INSIDE].mean(axis=2) > 0).repeat(CELL_PX, 0).repeat(CELL_PX, 1)
    labels[looks_nuclear & (labels == 0)] = UNKNOWN
    height, width = pixels.shape[:2]
    return labels[:height, :width]


def _grounds(pieces: Sequence[Layers]) -> list[Layers]:
    """Return the tissue, less its nuclei, of the pieces that have enough of it."""
    grounds = []
    for piece in pieces:
        has_room = min(piece.labels.shape) >= CROP_PX
        if has_room and not piece.is_bare and (piece.labels != 0).mean() < _MOST_COVER_OF_GROUND:
            grounds.append(without_nuclei(piece))
    return grounds


def _with(stock: Stock, fields: Sequence[Layers], weight: float) -> Stock:
    """Return the stock with more fields, which share a weight. Those with many nuclei get more."""
    if not fields:
        return stock
    shares = np.sqrt([len(np.unique(field.labels)) + 8 for field in fields])
    weights = np.concatenate([stock.weights, weight * shares / shares.sum()])
    return replace(stock, fields=[*stock.fields, *fields], weights=weights)
