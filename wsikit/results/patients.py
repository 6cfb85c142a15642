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
class PatientPooling:
    """How the slides of one patient are pooled. With no argument, they vote."""

    decisive: tuple[str, ...] = ()
    """The classes of which one slide is enough."""
    by_area: bool = False

    @classmethod
    def of(cls, rule: Rule, classes: Sequence[str], positive_class: str | None) -> Self:
        """Return the pooling of slides that `rule` labelled, with a model of these classes."""
        if rule.name == "largest-area":
            return cls(by_area=True)
        decisive = rule.sought(classes)
        if not decisive and positive_class:
            decisive = (positive_class,)
        return cls(decisive)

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
        """Return the patient's verdict, whose scores are those of the slides that decided it.

        `areas` (slides, classes) are those of the tissue classes, in one unit. Without them,
        slides that were labelled by area vote.
        """
        first = slides[0]
        if first.value is not None:
            mean = float(np.mean([slide.value or 0 for slide in slides]))
            return valued(first.top, mean, is_risk=first.label is not None)
        is_any_uncertain = any(slide.label == UNCERTAIN for slide in slides)
        if self.by_area and areas is not None and areas.any():
            shares = areas.sum(axis=0) / areas.sum()
            best = classes[shares.argmax()]
            label = UNCERTAIN if is_any_uncertain else best
            return Verdict(label=label, top=best, scores=shares.tolist(), confidence=shares.max())
        if not self.decisive:
            return _vote(slides)
        worst = self._worst(classes, slides)
        if worst.top in self.decisive:
            return worst
        voted = _vote(slides)
        label = UNCERTAIN if is_any_uncertain else voted.label
        return voted.model_copy(update={"label": label, "scores": worst.scores})

    def _worst(self, classes: Sequence[str], slides: Sequence[Verdict]) -> Verdict:
        """Return the slide that comes nearest to a decisive class."""
        is_decisive = np.isin(classes, self.decisive)

        def severity(slide: Verdict) -> tuple[bool, bool, float]:
            score = np.dot(slide.scores, is_decisive)
            return slide.label in self.decisive, slide.top in self.decisive, score

        return max(slides, key=severity)


def _vote(slides: Sequence[Verdict]) -> Verdict:
    """Return the commonest label, or `uncertain` for a tie.

    An uncertain patient leans to the class that most slides lean to, or the surest of them.
    """
    (label, most_votes), *runner_up = Counter(slide.label for slide in slides).most_common(2)
    if runner_up and runner_up[0][1] == most_votes:
        label = UNCERTAIN
    voters = [slide for slide in slides if label in (slide.label, UNCERTAIN)]
    leanings = Counter(slide.top for slide in voters)
    leader = max(voters, key=lambda slide: (leanings[slide.top], slide.confidence, slide.top))
    winners = [slide for slide in voters if slide.top == leader.top]
    return Verdict(
        label=label,
        top=leader.top,
        scores=np.mean([slide.scores for slide in winners], axis=0).tolist(),
        confidence=float(np.mean([slide.confidence for slide in winners])),
    )
