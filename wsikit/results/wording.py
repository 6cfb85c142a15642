"""A result in words, the same in the picture, on the command line and in napari."""

from typing import TYPE_CHECKING

from wsikit.models.card import UNCERTAIN
from wsikit.models.loading import bundled_cards
from wsikit.models.vocabulary import organ_of
from wsikit.results.header import NOT_VALIDATED, REGION_ONLY, UNFAMILIAR, Header, Source
from wsikit.results.rules import Rule

if TYPE_CHECKING:
    from shapely import Geometry

_CAVEATS = {
    REGION_ONLY: "Only a region was examined. This says nothing of the rest of the slide.",
    NOT_VALIDATED: "The model is not validated: its accuracy on other patients is unknown.",
}
_SECTION_TILES = 200


def format_area(area: float, unit: str) -> str:
    if unit == "px":
        return f"{area:,.0f} px"
    decimals = 1 if area >= 10 else 5 if 0 < area < 0.001 else 3
    return f"{area:,.{decimals}f} mm²"


def format_value(value: float) -> str:
    return f"{value:z.3g}" if abs(value) < 100 else f"{value:,.0f}"


def headline(header: Header, positive_class: str | None = None) -> str:
    """The label, or why there is none. It leads with the organ, which no model can be sure of."""
    return ". ".join(filter(None, (outcome(header, positive_class), advice(header))))


def outcome(header: Header, positive_class: str | None) -> str:
    """The headline without its advice."""
    limits = ", ".join(flag for flag in _CAVEATS if flag in header.flags)
    return _answer(header, positive_class) + (f" ({limits})" if limits else "")


def caveats(header: Header) -> list[str]:
    """What the headline's brackets mean, in sentences."""
    found = [text for flag, text in _CAVEATS.items() if flag in header.flags]
    unplaced = "There is no map, because the feature file does not say where its tiles lie."
    return found + [unplaced] * (header.source.coordinates == "none")


def other_flags(header: Header) -> list[str]:
    """The flags that the headline leaves out."""
    return [flag for flag in header.flags if flag not in _CAVEATS]


def examined(source: Source) -> "Geometry | None":
    """The level-0 shape of a region's result, to draw. `None` for a whole slide."""
    import shapely

    x, y, width, height = source.region
    box = shapely.box(x, y, x + width, y + height)
    if (outline := shapely.from_wkt(source.outline, on_invalid="ignore")) is not None:
        return shapely.make_valid(outline) & box
    return box if source.part else None


def score_line(header: Header) -> str:
    """The figure behind the label, by its true name: a share of area is no confidence."""
    if header.confidence is None or header.verdict is None:
        return ""
    rule = Rule.parse(header.rule or "")
    if rule.target is None and header.tiles > 1 and rule.name in ("largest-area", "vote"):
        whole = "tissue" if rule.name == "largest-area" else "tiles' votes"
        return f"{header.verdict.top} has {header.confidence:.0%} of the {whole}"
    if rule.name == "area" and header.verdict.measure is not None:
        measure = header.verdict.measure
        found = (
            f"{measure:.3g}% of the tissue" if rule.unit == "%" else format_area(measure, rule.unit)
        )
        return f"{rule.target} has {found}"
    return f"Score {header.confidence:.2f}"


def _answer(header: Header, positive_class: str | None) -> str:
    if header.kind == "features":
        return f"Features of {header.tiles:,} tiles"
    if header.kind == "values" and header.rule is None:
        return f"{', '.join(header.classes)} of {header.tiles:,} tiles"
    if header.kind == "clusters" and header.tiles:
        found = sum(map(bool, header.areas.values()))
        return f"{found} of the {len(header.classes)} clusters, none of which is a diagnosis"
    if header.status == "partial":
        return f"No label: {header.unreadable_tiles:,} of {header.tiles:,} tiles are unreadable"
    if header.verdict is None or (header.label is None and header.value is None):
        return "No tissue found"
    is_stated = header.organ and not header.organ.startswith("unstated")
    organ = header.organ if is_stated else "the tissue that the model was trained on"
    if header.is_unfamiliar:
        return f"Unlike {organ}: {UNCERTAIN} ({UNFAMILIAR})"
    return f"Assuming {organ} – {_label(header, positive_class)}"


def advice(header: Header) -> str:
    """What to do about unfamiliar tissue. A model of single fields cannot take a section."""
    if not (header.is_unfamiliar and header.label):
        return ""
    others = [
        card.name
        for card in bundled_cards()
        if organ_of(card.organ) != organ_of(header.organ or "")
        and (card.preprocessing.mpp or header.tiles < _SECTION_TILES)
    ]
    return f"Try {' or '.join(others)} if one is for this organ, or teach a model in `wsikit view`"


def _label(header: Header, positive_class: str | None) -> str:
    """A label by area comes with the positive class's area."""
    assert header.verdict is not None
    if header.value is not None:
        value = f"{header.verdict.top} {format_value(header.value)}"
        return f"{header.label} (log hazard ratio {header.value:+z.2f})" if header.label else value
    rule = Rule.parse(header.rule or "")
    text = f"Most area: {header.label}" if rule.name == "largest-area" else str(header.label)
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
    if len(header.classes) == 1:
        is_mean = header.kind == "values" and header.tiles > 1
        parts = [f"The {header.classes[0]} is the mean over the tiles"] * is_mean
        return ". ".join(
            parts + ["A risk of 0 is the median training patient's"] * bool(header.label)
        )
    rule, verdict = Rule.parse(header.rule), header.verdict
    text = f"Rule {rule}: {rule.describe()}"
    if verdict is None or header.confidence is None or rule.name == "largest-area":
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
