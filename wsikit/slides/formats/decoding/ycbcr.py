"""Tell whether a tile's three components are red, green and blue, or YCbCr."""

import struct

import numpy as np

from wsikit.slides.formats.decoding.damage import JPEG_2000_START

_CODING_STYLE = b"\xff\x52"
_FIRST_TILE = b"\xff\x90"
_TRANSFORM_FLAG_OFFSET = 8
_COMPONENTS_OFFSET = 40
_COMPONENT_BYTES = 3
_JP2_IN_YCBCR = b"colr\x01\0\0\0\0\0\x12"
_MOST_CHROMA_SPREAD = 0.6
# No stain takes both colour differences this far from their middle, as glass in RGB does.
_WIDEST_CHROMA = 80
_GLASS_CHROMA = 8
_MIDDLE = 128
# The standard deviation under which a component is plain, and shows nothing by varying.
_LEAST_TEXTURE = 2
# How far green and blue follow red, at the least. Colour differences hardly follow brightness.
_LEAST_RGB_SLOPE = 0.25
# A blue or a green stain crosses that slope from either side, so a tag is overruled only by these.
_SURELY_YCBCR_SLOPE = 0.2
_SURELY_RGB_SLOPE = 0.4


def jpeg_2000_decodes_to_rgb(data: bytes) -> bool:
    """Return whether the stream itself makes its decoder turn the components into RGB.

    It does if it sets the flag of the colour transform, subsamples the colours or names sYCC.
    """
    start = data.index(JPEG_2000_START)
    [count] = struct.unpack_from(">H", data, start + _COMPONENTS_OFFSET)
    # Each component states its depth, and then how it is subsampled across and down.
    table_start = start + _COMPONENTS_OFFSET + 2
    table = data[table_start : table_start + _COMPONENT_BYTES * count]
    subsamplings = set(table[1::_COMPONENT_BYTES])
    if len(subsamplings) > 1 or _JP2_IN_YCBCR in data[:start]:
        return True
    position = start + 2
    while not data.startswith((_CODING_STYLE, _FIRST_TILE), position):
        [segment_length] = struct.unpack_from(">H", data, position + 2)
        position += 2 + segment_length
    if not data.startswith(_CODING_STYLE, position):
        return False
    return bool(data[position + _TRANSFORM_FLAG_OFFSET])


def holds_ycbcr(components: np.ndarray, expected: bool) -> bool:
    """Return `expected`, unless uint8 (N, 3) components plainly show the other."""
    # Padding is often all zeros, in either kind of components.
    components = components[components.any(axis=1)]
    if not len(components):
        return expected
    chroma = np.abs(components[:, 1:].astype(np.int16) - _MIDDLE)
    if np.median(chroma.min(axis=1)) > _WIDEST_CHROMA:
        return False
    spreads = components.std(axis=0)
    if spreads[0] < _LEAST_TEXTURE:
        is_glass = components[:, 0].mean() > _MIDDLE + _WIDEST_CHROMA
        return expected or bool(is_glass and chroma.mean() < _GLASS_CHROMA)
    if not expected and spreads[1:].mean() > _MOST_CHROMA_SPREAD * spreads[0]:
        return False
    return looks_like_ycbcr(components, _SURELY_RGB_SLOPE if expected else _SURELY_YCBCR_SLOPE)


def looks_like_ycbcr(components: np.ndarray, least_rgb_slope: float = _LEAST_RGB_SLOPE) -> bool:
    """Return whether uint8 (N, 3) components look more like YCbCr than like RGB.

    Red, green and blue rise and fall together, while the colour differences stay near their middle.
    """
    first = components[:, :1].astype(np.float32)
    others = components[:, 1:].astype(np.float32)
    if first.std() >= _LEAST_TEXTURE:
        slope = np.cov(first[:, 0], others.mean(axis=1))[0, 1] / first.var()
        return bool(slope < least_rgb_slope)
    # A plain picture is most likely glass, so the reading that gives it less colour is right.
    return _colourfulness(others - _MIDDLE) < _colourfulness(others - first)


def _colourfulness(differences: np.ndarray) -> float:
    """Return how much (N, 2) colour differences vary, and how far they lie from grey."""
    return float(4 * differences.std(axis=0).sum() + np.abs(differences).mean(axis=0).sum())
