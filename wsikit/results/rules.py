"""Rules that turn a slide's tiles into one label, and the text that they are written in."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from wsikit.errors import UsageError, suggest
from wsikit.models.card import ModelCard
from wsikit.models.vocabulary import sought_classes

NAMES = ("focus", "mean", "vote", "max", "top-k", "area", "largest-area", "attention")
_DEFAULT_K = 10
_DEFAULT_THRESHOLD = 0.5
_AREA_UNITS = ("mm2", "px", "%")
_HIGHEST_THRESHOLDS = {"": 1, "%": 100, "mm2": 1e15, "px": 1e15}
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
    threshold: float = _DEFAULT_THRESHOLD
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
        most = _HIGHEST_THRESHOLDS[self.unit]
        if not 0 <= self.threshold <= most:
            raise UsageError(f"The threshold in '{self}' must be from 0 to {most:g}.")

    @classmethod
    def parse(cls, text: str) -> Self:
        """Return the rule that a user's text, or a stored one, spells."""
        name, _, rest = text.partition(":")
        name = name.strip().lower()
        if name == "focus":
            return cls(name, rest.strip() or None)
        k = _DEFAULT_K
        top_k = re.fullmatch(r"top-(\d{1,9})", name)
        if top_k:
            name = "top-k"
            k = int(top_k[1])
        parts = _CLASS_AND_THRESHOLD.fullmatch(rest.strip())
        assert parts is not None
        target = parts["target"].strip() or None
        number = parts["number"]
        if number and "," in number:
            raise UsageError(f"Write the threshold in '{text}' with a decimal point and no comma.")
        if number and target is None:
            raise UsageError(f"The threshold in '{text}' needs a class, as in mean:tumor:0.3.")
        unit = (parts["unit"] or "").lower().replace("²", "2")
        return cls(name, target, float(number or _DEFAULT_THRESHOLD), unit, k)

    def __str__(self) -> str:
        name = f"top-{self.k}" if self.name == "top-k" else self.name
        if self.target is None:
            return name
        if self.name == "focus":
            return f"focus:{self.target}"
        return f"{name}:{self.target}:{repr(float(self.threshold)).removesuffix('.0')}{self.unit}"

    def sought(self, classes: Sequence[str]) -> tuple[str, ...]:
        """Return the classes that it asks about, of a model's `classes`."""
        if self.target is not None:
            return (self.target,)
        return sought_classes(classes) if self.name == "focus" else ()

    def describe(self) -> str:
        """Return the rule in words, to stand beside a label."""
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


def default_rule(card: ModelCard) -> Rule:
    """Return the rule of a model of tiles that nobody chose one for."""
    return Rule.parse(card.default_rule)


def disease_classes(card: ModelCard) -> tuple[str, ...]:
    """Return the classes that a card's own rule seeks, and its positive class."""
    sought = choose_rule(card).sought(card.classes)
    return tuple(name for name in card.classes if name in sought or name == card.positive_class)


def choose_rule(card: ModelCard, text: str | None = None) -> Rule:
    """Return the rule that `text` names, or else the card's own, checked against the card."""
    rule = Rule.parse(card.rule if text is None else text)
    if card.outcome:
        if rule != Rule("attention" if card.slide_head else "mean"):
            raise UsageError(
                f"{card.name} gives a value and no classes, so it takes no other rule."
            )
        return rule
    if (rule.name == "attention") != (Rule.parse(card.rule).name == "attention"):
        raise UsageError(
            f"The rule '{rule}' does not suit this model. A slide-level model takes "
            "attention or attention:CLASS:THRESHOLD, and a tile model takes any other rule."
        )
    if rule.target is not None:
        return replace(rule, target=_class_named(rule.target, rule, card.classes))
    if rule.name == "focus":
        if card.focus_rule is None:
            raise UsageError(
                f"The rule focus needs a class, and {card.name} has no positive one. "
                f"Name it, as in focus:{card.classes[-1]}."
            )
        return Rule.parse(card.focus_rule)
    # Nearly every slide has a sure tile of the negative class, so two maxima decide nothing.
    if rule.name in ("max", "top-k") and len(card.classes) == 2 and card.positive_class:
        return replace(rule, target=card.positive_class)
    return rule


def rule_for_images(
    rule: Rule, *, are_single_tiles: bool, are_like_training: bool, must_keep: bool
) -> Rule:
    """Return the rule that labels some images, which is `mean` where they are no slides.

    Parameters
    ----------
    rule : Rule
        The rule for slides.
    are_single_tiles : bool
        A threshold that was fitted on slides says nothing about one tile, which has no foci either.
    are_like_training : bool
        Whether they are no larger than the images that the model was scored on, by their mean.
    must_keep : bool
        Whether any rule but `focus` stands even for single tiles, as one that was asked for does.
    """
    if rule.name == "focus":
        falls = are_single_tiles or are_like_training
    else:
        falls = are_single_tiles and not must_keep
    return Rule("mean") if falls else rule


def _class_named(target: str, rule: Rule, classes: Sequence[str]) -> str:
    """Return the model's own spelling of a rule's class."""
    known = {name.casefold(): name for name in classes}
    if target.casefold() in known:
        return known[target.casefold()]
    before_colon = target.rpartition(":")[0].strip()
    if rule.name == "focus" and before_colon.casefold() in known:
        raise UsageError("The rule focus takes no threshold. Try area:CLASS:0.5mm2.")
    raise UsageError(
        f"The rule names '{target}', which is not a class of the model. {suggest(target, classes)}"
    )
