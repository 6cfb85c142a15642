"""Turn the resolution that a header states into µm/px, or into None if it cannot be one."""

import math

from wsikit.errors import UsageError
from wsikit.interface.messages import Option
from wsikit.slides.reader import Mpp

DEFAULT_MPP = 1.0
"""What writers state when they were given no resolution."""

_SAME_WITHIN = 0.01
_FINEST_MPP = 0.01
_FINEST_GIVEN_MPP = 0.001
# Converters copy print defaults into every kind of header; the finest of them, 300 dpi, is 84.7.
_COARSEST_MPP = 80.0
# Density tags are nearly always about printing. 1200 dpi is 21.2 µm/px.
_COARSEST_DENSITY_MPP = 20.0

_UNIT_NAMES = {
    1e-3: "nm nanometer nanometre",
    # With the micro sign, the Greek letter, and the escape that ImageJ writes.
    1.0: "um \u00b5m \u03bcm \\u00b5m micron microns micrometer micrometre",
    1e3: "mm millimeter millimetre",
    1e4: "cm centimeter centimetre",
    25400.0: "in inch",
    1e6: "m meter metre",
}
_UM_PER_UNIT = {name: microns for microns, names in _UNIT_NAMES.items() for name in names.split()}


def from_length(x: object, y: object, units: tuple[object, object] = ("um", "um")) -> Mpp | None:
    """Return µm/px from a pixel's width and height, as numbers or text, if they are plausible."""
    return _within(_number(x) * _microns(units[0]), _number(y) * _microns(units[1]), _COARSEST_MPP)


def from_density(x: object, y: object, unit: object) -> Mpp | None:
    """Return µm/px from pixels per unit, such as dpi, if it is fine enough for a microscope."""
    return _within(*spacing(x, y, unit), _COARSEST_DENSITY_MPP)


def spacing(x: object, y: object, unit: object) -> Mpp:
    """Return µm/px from pixels per unit, however coarse, and NaN if it is no number."""
    return _microns(unit) / (_number(x) or math.nan), _microns(unit) / (_number(y) or math.nan)


def from_user(mpp: float) -> Mpp:
    """Return a resolution that the user gave as a pair, and refuse one that cannot be true."""
    if not 0 < mpp < math.inf:
        raise UsageError(f"{Option('mpp')} must be a positive number of µm/px, not {mpp}.")
    if mpp < _FINEST_GIVEN_MPP:
        raise UsageError(f"{Option('mpp', mpp)} is too fine. Give µm per pixel, such as 0.25.")
    return float(mpp), float(mpp)


def is_default(mpp: Mpp | None) -> bool:
    """Return whether a resolution is exactly 1 µm/px, which no calibrated scanner gives."""
    return mpp is not None and all(math.isclose(side, DEFAULT_MPP, rel_tol=1e-6) for side in mpp)


def choose(stated: Mpp | None, assumed: float | None) -> Mpp | None:
    """Return the resolution to use, from what the file states and what the user assumes."""
    if assumed and (stated is None or is_default(stated)):
        return from_user(assumed)
    return stated


def differ(first: Mpp, second: Mpp) -> bool:
    """Return whether two resolutions differ by more than rounding."""
    pairs = zip(first, second, strict=True)
    return not all(math.isclose(*pair, rel_tol=_SAME_WITHIN) for pair in pairs)


def describe(mpp: Mpp) -> str:
    """Return `0.25 µm/px`, or `0.25 × 0.5 µm/px` for pixels that are not square."""
    return " × ".join(dict.fromkeys(f"{side:.4g}" for side in mpp)) + " µm/px"


def conflict_notes(stated: Mpp | None, given: Mpp | None, used: Mpp | None) -> tuple[str, ...]:
    """Return a note if the file's or the user's resolution is overruled, or is in doubt."""
    if stated is None or used is None:
        return ()
    if differ(stated, used):
        return (f"The file states {describe(stated)}, and the given {describe(used)} is used.",)
    if given and differ(given, used):
        return (
            f"The given {describe(given)} is not used, because the file states {describe(stated)}. "
            "To overrule the file, list it in a table with an mpp column.",
        )
    if is_default(stated) and not given:
        return (
            "The file states exactly 1 µm/px, which writers do when they know no resolution. "
            "If that is wrong, so are the areas and the label: give the true value as its mpp.",
        )
    return ()


def _within(x: float, y: float, coarsest: float) -> Mpp | None:
    return (x, y) if _FINEST_MPP <= x <= coarsest and _FINEST_MPP <= y <= coarsest else None


def _microns(unit: object) -> float:
    return _UM_PER_UNIT.get(str(unit).lower(), math.nan)


def _number(value: object) -> float:
    """Read a number with a decimal point or comma. Anything else is NaN."""
    try:
        return float(str(value).replace(",", "."))
    except ValueError:
        return math.nan
