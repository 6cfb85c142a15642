"""Measure and outline all the nuclei of one window at once, from its label image."""

import numpy as np

OFF_SLIDE = -1
"""The label of pixels that are neither in a nucleus nor around one."""
VERTICES = 16
OUTLINE_STEP_UM = 0.2
"""An outline's vertices are stored as whole steps from the centre, which reach 25 µm."""

FOUND = np.dtype(
    [
        ("centre", "f4", 2),
        ("area_um2", "f4"),
        ("length_um", "f4"),
        ("width_um", "f4"),
        ("density", "f2", 3),
        ("density_around", "f2", 3),
        ("graininess", "f2"),
        ("outline", "i1", (VERTICES, 2)),
    ]
)
"""What is known of a nucleus before the slide's stains are.

`density` is its mean optical density in red, green and blue, and `density_around` that of what lies
just outside it. `graininess` is the standard deviation of its pixels' densities.
"""

DENSITY_OF_LEVEL = -np.log10((np.arange(256, dtype=np.float32) + 1) / 256)
"""The optical density of each grey level. It is to base 10, as QuPath's thresholds are."""

_ANGLES = np.linspace(0, 2 * np.pi, VERTICES, endpoint=False, dtype=np.float32)
_PIXEL_VARIANCE = 1 / 12
# The edge is sought between these multiples of the nucleus's ellipse.
_NEAREST_EDGE = 0.4
_FARTHEST_EDGE = 1.6
_HALVINGS = 5
_AROUND_UM = 2


def measure_nuclei(labels: np.ndarray, pixels: np.ndarray, mpp: float) -> np.ndarray:
    """Return a `FOUND` row for each nucleus, with its centre as (x, y) in the window's pixels.

    Parameters
    ----------
    labels : numpy.ndarray
        (H, W) integers: a number for each nucleus, 0 between them, and `OFF_SLIDE`.
    pixels : numpy.ndarray
        uint8 (H, W, 3).
    mpp : float
    """
    places = np.flatnonzero(labels.ravel() > 0)
    owners = labels.ravel().take(places).astype(np.intp)
    counts = np.bincount(owners)
    numbers = np.flatnonzero(counts)
    areas_px = counts[numbers]

    def mean(values: np.ndarray) -> np.ndarray:
        return np.bincount(owners, values)[numbers] / areas_px

    rows = places // labels.shape[1]
    xs = places - rows * labels.shape[1] + 0.5
    ys = rows + 0.5
    x = mean(xs)
    y = mean(ys)
    semi_major, semi_minor, tilt = _ellipses(
        mean(xs * xs) - x * x, mean(ys * ys) - y * y, mean(xs * ys) - x * y
    )
    centres = np.column_stack([x, y]).astype(np.float32)
    offsets = _edges(labels, numbers, centres, _rays(semi_major, semi_minor, tilt))

    colours = pixels.reshape(-1, 3).take(places, axis=0)
    red, green, blue = (DENSITY_OF_LEVEL.take(channel) for channel in colours.T)
    densities = np.column_stack([mean(red), mean(green), mean(blue)])
    darkness = (red + green + blue) / 3
    variance = mean(darkness * darkness) - densities.mean(axis=1) ** 2

    found = np.empty(len(numbers), FOUND)
    found["centre"] = centres
    found["area_um2"] = areas_px * mpp**2
    found["length_um"] = 2 * semi_major * mpp
    found["width_um"] = 2 * semi_minor * mpp
    found["density"] = densities
    found["density_around"] = _density_around(labels, pixels, centres, offsets, _AROUND_UM / mpp)
    found["graininess"] = np.sqrt(variance.clip(0))
    found["outline"] = as_steps(offsets * mpp)
    return found


def as_steps(offsets_um: np.ndarray) -> np.ndarray:
    """Return vertices' offsets from their centres as they are stored."""
    return np.round(offsets_um / OUTLINE_STEP_UM).clip(-127, 127).astype(np.int8)


def circle(diameter_um: float) -> np.ndarray:
    """Return the stored outline (VERTICES, 2) of a round nucleus."""
    return as_steps(np.column_stack([np.cos(_ANGLES), np.sin(_ANGLES)]) * diameter_um / 2)


def perimeters_and_circularities(outlines: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the length in µm of stored outlines, and 4π × area / length², which is 1 if round."""
    x, y = np.moveaxis(outlines * np.float32(OUTLINE_STEP_UM), -1, 0)
    next_x = np.roll(x, -1, axis=1)
    next_y = np.roll(y, -1, axis=1)
    perimeters = np.hypot(next_x - x, next_y - y).sum(axis=1)
    areas = np.abs((x * next_y - next_x * y).sum(axis=1)) / 2
    return perimeters, 4 * np.pi * areas / np.maximum(perimeters, OUTLINE_STEP_UM) ** 2


def _ellipses(
    x_variance: np.ndarray, y_variance: np.ndarray, covariance: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the two semi-axes and the tilt of the ellipses that have these moments."""
    middle = (x_variance + y_variance) / 2 + _PIXEL_VARIANCE
    reach = np.hypot((x_variance - y_variance) / 2, covariance)
    tilt = np.arctan2(2 * covariance, x_variance - y_variance) / 2
    return 2 * np.sqrt(middle + reach), 2 * np.sqrt(middle - reach), tilt


def _rays(semi_major: np.ndarray, semi_minor: np.ndarray, tilt: np.ndarray) -> np.ndarray:
    """Return (N, VERTICES, 2) from each centre to its ellipse, so that a spindle keeps its tips."""
    along = semi_major[:, None] * np.cos(_ANGLES)
    across = semi_minor[:, None] * np.sin(_ANGLES)
    cosine = np.cos(tilt)[:, None]
    sine = np.sin(tilt)[:, None]
    rays = np.stack([along * cosine - across * sine, along * sine + across * cosine], axis=-1)
    return rays.astype(np.float32)


def _edges(
    labels: np.ndarray, numbers: np.ndarray, centres: np.ndarray, rays: np.ndarray
) -> np.ndarray:
    """Return the offsets (N, VERTICES, 2) at which the rays leave their nuclei, by bisection."""
    reach = np.full(rays.shape[:2], (_NEAREST_EDGE + _FARTHEST_EDGE) / 2, np.float32)
    step = np.float32((_FARTHEST_EDGE - _NEAREST_EDGE) / 4)
    for _ in range(_HALVINGS):
        points = centres[:, None] + reach[..., None] * rays
        is_inside = labels.ravel().take(_places(points, labels.shape)) == numbers[:, None]
        reach += np.where(is_inside, step, -step)
        step /= 2
    return reach[..., None] * rays


def _density_around(
    labels: np.ndarray, pixels: np.ndarray, centres: np.ndarray, offsets: np.ndarray, gap_px: float
) -> np.ndarray:
    """Return the mean density (N, 3) beyond the vertices, leaving out other nuclei, or else 0."""
    radii = np.hypot(offsets[..., :1], offsets[..., 1:])
    places = _places(centres[:, None] + offsets * (1 + gap_px / radii), labels.shape)
    is_between = labels.ravel().take(places) == 0
    densities = DENSITY_OF_LEVEL.take(pixels.reshape(-1, 3).take(places, axis=0))
    totals = np.einsum("nvc,nv->nc", densities, is_between.astype(np.float32))
    return totals / np.maximum(is_between.sum(axis=1, keepdims=True), 1)


def _places(points: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return the flat index of the pixel under each (x, y), or of the nearest one."""
    cols = points[..., 0].astype(np.intp).clip(0, shape[1] - 1)
    rows = points[..., 1].astype(np.intp).clip(0, shape[0] - 1)
    return rows * shape[1] + cols
