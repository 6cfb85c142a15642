"""The one rule that makes a patient's label of their slides', in `classify` and in every report."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from wsikit.models.card import UNCERTAIN
from wsikit.results.aggregation import valued
from wsikit.results.header import Verdict
from wsikit.results.rules import Rule


@dataclass(frozen=True)
class Pooling:
    """How the slides of one patient are pooled. With no argument, they vote."""

    decisive: tuple[str, ...] = ()
    """The classes of which one slide is enough."""
    by_area: bool = False

    @classmethod
    def of(cls, rule: Rule, classes: Sequence[str], positive_class: str | None) -> Self:
        """For slides that were labelled by `rule`, with a model of these classes."""
        if rule.name == "largest-area":
            return cls(by_area=True)
        return cls(rule.sought(classes) or ((positive_class,) if positive_class else ()))

    def describe(self) -> str:
        if self.by_area:
            return (
                "A patient's label is the tissue class with most area over their slides, or "
                "uncertain if any slide is."
            )
        if self.decisive:
            return (
                f"A patient is {' or '.join(self.decisive)} if any slide is. Otherwise they are "
                "uncertain if any slide is, or else their slides vote."
            )
        return "A patient's slides vote, and a tie is uncertain."

    def pool(
        self, classes: Sequence[str], slides: Sequence[Verdict], areas: np.ndarray | None = None
    ) -> Verdict:
        """The patient's verdict, whose scores are those of the slides that decided it.

        `areas` (slides, classes) are those of the tissue classes, in one unit. Without them,
        slides that were labelled by area vote.
        """
        if (first := slides[0]).value is not None:
            mean = float(np.mean([each.value or 0 for each in slides]))
            return valued(first.top, mean, is_risk=first.label is not None)
        if self.by_area and areas is not None and areas.any():
            shares = areas.sum(axis=0) / areas.sum()
            best = classes[shares.argmax()]
            label = UNCERTAIN if any(each.label == UNCERTAIN for each in slides) else best
            return Verdict(label=label, top=best, scores=shares.tolist(), confidence=shares.max())
        if not self.decisive:
            return _vote(slides)
        is_decisive = np.isin(classes, self.decisive)
        worst = max(
            slides,
            key=lambda slide: (
                slide.label in self.decisive,
                slide.top in self.decisive,
                np.dot(slide.scores, is_decisive),
            ),
        )
        if worst.top in self.decisive:
            return worst
        voted = _vote(slides)
        label = UNCERTAIN if any(each.label == UNCERTAIN for each in slides) else voted.label
        return voted.model_copy(update={"label": label, "scores": worst.scores})


def _vote(slides: Sequence[Verdict]) -> Verdict:
    """An uncertain patient leans to the class that most slides lean to, or the surest of them."""
    (label, most), *others = Counter(each.label for each in slides).most_common(2)
    if others and others[0][1] == most:
        label = UNCERTAIN
    voters = [each for each in slides if label in (each.label, UNCERTAIN)]
    tops = Counter(each.top for each in voters)
    top = max(voters, key=lambda each: (tops[each.top], each.confidence, each.top)).top
    winners = [each for each in voters if each.top == top]
    return Verdict(
        label=label,
        top=top,
        scores=np.mean([each.scores for each in winners], axis=0).tolist(),
        confidence=float(np.mean([each.confidence for each in winners])),
    )
