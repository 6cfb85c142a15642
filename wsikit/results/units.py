"""Write areas and values with the digits that a reader needs."""


def format_area(area: float, unit: str) -> str:
    """Return an area with its unit, which is `mm2` or `px`."""
    if unit == "px":
        return f"{area:,.0f} px"
    if area >= 10:
        return f"{area:,.1f} mm²"
    if 0 < area < 0.001:
        return f"{area:,.5f} mm²"
    return f"{area:,.3f} mm²"


def format_value(value: float) -> str:
    """Return a score or a risk to three digits, or as a whole number from 100 up."""
    return f"{value:z.3g}" if abs(value) < 100 else f"{value:,.0f}"
