"""Write areas and values with the digits that a reader needs."""

import math

_FINEST_MM2 = 0.0001
"""A square of 10 µm, which is about one pixel of a map."""


def format_area(area: float, unit: str) -> str:
    """Return an area with its unit, which is `mm2` or `px`, to the two digits that a map knows."""
    if unit == "px":
        return f"{format_measure(area)} px"
    if 0 < area < _FINEST_MM2:
        return f"< {_FINEST_MM2:.4f} mm²"
    if 0 < area < 10 * _FINEST_MM2:
        return f"{area:.4f} mm²"
    return f"{format_measure(area)} mm²"


def format_measure(measure: float) -> str:
    """Return an area or a length to two significant digits, with no exponent."""
    if not measure or not math.isfinite(measure):
        return f"{measure:.0f}"
    rounded = float(f"{measure:.2g}")
    decimals = max(1 - math.floor(math.log10(abs(rounded))), 0)
    return f"{rounded:,.{decimals}f}"


def format_value(value: float) -> str:
    """Return a score or a risk to three digits, or as a whole number from 100 up."""
    return f"{value:z.3g}" if abs(value) < 100 else f"{value:,.0f}"
