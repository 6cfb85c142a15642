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
    if header.kind == "values":
        return f"{', '.join(header.classes)} of {header.tiles:,} tiles"
    if header.status == "partial":
        return f"No label: {header.unreadable_tiles:,} of {header.tiles:,} tiles are unreadable"
    if header.verdict is None or header.label is None:
        return "No tissue found"
    rule = Rule.parse(header.rule or "")
    text = f"Most area: {header.label}" if rule.name == "largest-area" else header.label
    if header.label == UNCERTAIN:
        text = f"uncertain (leans to {header.verdict.top})"
    named = rule.target or positive_class
    if rule.name == "focus":
        sought = rule.sought(header.classes)
        named = header.verdict.top if header.verdict.top in sought and header.tiles > 1 else None
        if named and header.label == UNCERTAIN and header.verdict.measure is not None:
            text = f"uncertain (possible {named})"
    if rule.name in ("focus", "area", "largest-area") and named in header.areas:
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
    if rule.name == "focus":
        if verdict.measure is None:
            return f"Rule {rule}: a small image takes its top class ({verdict.confidence:.2f})"
        return f"{text} (likely in {verdict.measure:.1f}% of the tissue)"
    if verdict.measure is None:
        return f"{text} (score {verdict.confidence:.2f})"
    if rule.unit in ("mm2", "px"):
        return text
    return f"{text} (it is {verdict.measure:.3g}{rule.unit})"
