"""A result in words, the same in the picture, on the command line and in napari."""

from wsikit.models.card import UNCERTAIN
from wsikit.results.header import Header
from wsikit.results.rules import Rule


def format_area(area: float, unit: str) -> str:
    if unit == "px":
        return f"{area:,.0f} px"
    decimals = 1 if area >= 10 else 5 if 0 < area < 0.001 else 3
    return f"{area:,.{decimals}f} mm²"


def headline(header: Header, positive_class: str | None = None) -> str:
    """The label, or why there is none. A label by area comes with the positive class's area."""
    if header.kind == "features":
        return f"Features of {header.tiles:,} tiles"
    if header.status == "partial":
        return f"No label: {header.unreadable_tiles:,} of {header.tiles:,} tiles are unreadable"
    if header.verdict is None or header.label is None:
        return "No tissue found"
    if header.label == UNCERTAIN:
        return f"uncertain (leans to {header.verdict.top})"
    rule = Rule.parse(header.rule or "")
    named = rule.target or positive_class
    text = f"Most area: {header.label}" if rule.name == "largest-area" else header.label
    if rule.name in ("area", "largest-area") and named in header.areas:
        text += f"; {named} area {format_area(header.areas[named], header.area_unit)}"
    return text


def rule_line(header: Header) -> str:
    """The rule in words, with the figure that it came to."""
    if header.rule is None:
        return ""
    rule, verdict = Rule.parse(header.rule), header.verdict
    text = f"Rule {rule}: {rule.describe()}"
    if verdict is None or verdict.label is None or rule.name == "largest-area":
        return text
    if verdict.measure is None:
        return f"{text} (score {verdict.confidence:.2f})"
    if rule.unit in ("mm2", "px"):
        return text
    return f"{text} (it is {verdict.measure:.3g}{rule.unit})"
