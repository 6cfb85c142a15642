"""Rules that turn a slide's tiles into one label, and the text that they are written in."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

from wsikit.errors import UsageError, suggest
from wsikit.models.vocabulary import sought_classes

if TYPE_CHECKING:
    from wsikit.models.card import ModelCard

NAMES = ("focus", "mean", "vote", "max", "top-k", "area", "largest-area", "attention")
_DEFAULT_K = 10
_AREA_UNITS = ("mm2", "px", "%")
# Colons, because an unquoted `>` would make a shell write a file. A class may hold colons too.
_CLASS_AND_THRESHOLD = re.compile(
    r"(?P<target>.*?)(?::\s*(?P<number>-?(?:\d+[.,]?\d*|\.\d+)(?:e[-+]?\d+)?)\s*(?P<unit>\S*))?",
    re.IGNORECASE | re.DOTALL,
)


@dataclass(frozen=True)
class Rule:
    """`NAME`, or `NAME:CLASS:THRESHOLD` to ask whether one class is over a threshold.

    `focus:CLASS` has no threshold: see `wsikit.results.maps.foci`.
    """

    name: str
    target: str | None = None
    threshold: float = 0.5
    unit: str = ""
    k: int = _DEFAULT_K

    def __post_init__(self) -> None:
        if self.name not in NAMES:
            raise UsageError(f"There is no rule '{self.name}'. {suggest(self.name, NAMES)}")
        if self.k < 1:
            raise UsageError(f"The rule '{self}' takes no tiles. Write it like top-10.")
        if self.name == "largest-area" and self.target is not None:
            raise UsageError("The rule largest-area takes no class. Try area:CLASS:10%.")
        if self.name == "area" and (self.target is None or self.unit not in _AREA_UNITS):
            raise UsageError(
                "The rule area needs a class and a threshold with its unit, as in "
                "area:tumor:0.5mm2, area:tumor:10% or area:tumor:50000px."
            )
        if self.name != "area" and self.unit:
            raise UsageError(f"The threshold in '{self}' must be a plain number from 0 to 1.")
        most = {"": 1, "%": 100}.get(self.unit, 1e15)
        if not 0 <= self.threshold <= most:
            raise UsageError(f"The threshold in '{self}' must be from 0 to {most:g}.")

    @classmethod
    def parse(cls, text: str) -> Self:
        name, _, rest = text.partition(":")
        name, k = name.strip().lower(), _DEFAULT_K
        if count := re.fullmatch(r"top-(\d{1,9})", name):
            name, k = "top-k", int(count[1])
        if name == "focus":
            return cls(name, rest.strip() or None)
        parts = _CLASS_AND_THRESHOLD.fullmatch(rest.strip())
        assert parts is not None
        if "," in (parts["number"] or ""):
            raise UsageError(f"Write the threshold in '{text}' with a decimal point and no comma.")
        if parts["number"] and not parts["target"].strip():
            raise UsageError(f"The threshold in '{text}' needs a class, as in mean:tumor:0.3.")
        unit = (parts["unit"] or "").lower().replace("²", "2")
        return cls(name, parts["target"].strip() or None, float(parts["number"] or 0.5), unit, k)

    def __str__(self) -> str:
        name = f"top-{self.k}" if self.name == "top-k" else self.name
        if self.target is None:
            return name
        if self.name == "focus":
            return f"focus:{self.target}"
        return f"{name}:{self.target}:{repr(float(self.threshold)).removesuffix('.0')}{self.unit}"

    def sought(self, classes: Sequence[str]) -> tuple[str, ...]:
        """The classes that it asks about, of a model's `classes`."""
        if self.target is not None:
            return (self.target,)
        return sought_classes(classes) if self.name == "focus" else ()

    def describe(self) -> str:
        """The rule in words, to stand beside a label."""
        if self.name == "focus":
            return f"whether there is more {self.target or 'disease'} than false alarms can explain"
        if self.name == "largest-area":
            return "the tissue class with most area, not a diagnosis"
        if self.name == "area":
            unit = {"mm2": " mm²", "px": " pixels", "%": "% of the tissue"}[self.unit]
            return f"whether the area of {self.target} is over {self.threshold:g}{unit}"
        measure = {
            "mean": "mean probability",
            "vote": "share of the tiles' votes",
            "max": "probability in any tile",
            "top-k": f"mean probability over its top {self.k} tiles",
            "attention": "probability from the slide-level head",
        }[self.name]
        if self.target is None:
            return f"the class with the highest {measure}"
        return f"whether {self.target} has a {measure} over {self.threshold:.3g}"


def default_rule(card: "ModelCard") -> Rule:
    """For a tile model that nobody chose a rule for: `focus` for a detector, else `mean`."""
    return (_focus_rule(card) if card.preprocessing.window_px else None) or Rule("mean")


def choose_rule(card: "ModelCard", text: str | None = None) -> Rule:
    """The rule that `text` names, or else the card's own, checked against the card's classes."""
    if card.outcome:
        own = Rule("attention" if card.slide_head else "mean")
        if Rule.parse(card.rule if text is None else text) != own:
            raise UsageError(
                f"{card.name} gives a value and no classes, so it takes no other rule."
            )
        return own
    if text is None and card.rule == "mean" and not _chose_mean(card):
        return default_rule(card)
    rule = Rule.parse(card.rule if text is None else text)
    if (rule.name == "attention") != (Rule.parse(card.rule).name == "attention"):
        raise UsageError(
            f"The rule '{rule}' does not suit this model. A slide-level model takes "
            "attention or attention:CLASS:THRESHOLD, and a tile model takes any other rule."
        )
    if rule == Rule("focus"):
        if focus := _focus_rule(card):
            return focus
        raise UsageError(
            f"The rule focus needs a class, and {card.name} has no positive one. "
            f"Name it, as in focus:{card.classes[-1]}."
        )
    if rule.target is None:
        # Nearly every slide has a sure tile of the negative class, so two maxima decide nothing.
        if rule.name in ("max", "top-k") and len(card.classes) == 2 and card.positive_class:
            return replace(rule, target=card.positive_class)
        return rule
    known = {name.casefold(): name for name in card.classes}
    if rule.target.casefold() not in known:
        if rule.name == "focus" and rule.target.rpartition(":")[0].strip().casefold() in known:
            raise UsageError("The rule focus takes no threshold. Try area:CLASS:0.5mm2.")
        raise UsageError(
            f"The rule names '{rule.target}', which is not a class of the model. "
            + suggest(rule.target, card.classes)
        )
    return replace(rule, target=known[rule.target.casefold()])


def _focus_rule(card: "ModelCard") -> Rule | None:
    sought = (card.positive_class,) if card.positive_class else sought_classes(card.classes)
    return Rule("focus", sought[0] if len(sought) == 1 else None) if sought else None


def _chose_mean(card: "ModelCard") -> bool:
    """A card says `mean` if it was given no rule, so the settings that made it must say so too."""
    if card.name.startswith("tiatoolbox:"):
        return True  # The IDaRS markers, whose authors average the tiles.
    # In 0.1.0, retraining gave back the first card's values as if they were settings.
    given_back = {"scale", "stain", "target_mpp" if card.preprocessing.mpp else "tile_size"}
    retrained = card.training.wsikit == "0.1.0" and card.training.keys() >= given_back
    return card.training.rule is not None and not retrained
