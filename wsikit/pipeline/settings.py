"""What a run does to each input, and the settings that decide its answer."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from wsikit.errors import UsageError
from wsikit.interface.messages import Option
from wsikit.models.ensemble import ensemble as vote_of
from wsikit.models.history import TrainingRecord
from wsikit.models.loading import load_model
from wsikit.models.model import Model
from wsikit.planning.needs import Needs
from wsikit.planning.options import TileOptions
from wsikit.results.header import SlideSettings
from wsikit.results.kinds import kind_of
from wsikit.results.kinds.base import OutputKind
from wsikit.results.maps.foci import joint_figures
from wsikit.results.rules import Rule, choose_rule, default_rule

Named = str | os.PathLike[str] | Model
Models = Named | Sequence[Named]

# Raise it when a release changes the tiles or probabilities that the same settings give.
ALGORITHM_VERSION = 2
# Raise this one when only some slides come to be read, tiled or flagged otherwise. A resumed run
# then plans each finished slide again, and runs only those whose plan has changed.
READING_VERSION = 1


@dataclass(frozen=True)
class RunSettings:
    """The model and the options that decide a run's answers.

    They go with every task, which is cheap, since the model's weights are not in them.
    """

    model: Model
    options: TileOptions = field(default_factory=TileOptions)
    rule: str | None = None
    """By default the model's own. Features have none."""

    def __post_init__(self) -> None:
        if self.options.spec(self.model.preprocessing) is None and self.options.outlined:
            raise UsageError(
                f"{self.model.name} takes whole images, so it takes no {Option('region')}."
            )
        if self.kind.takes_rule:
            object.__setattr__(self, "rule", str(choose_rule(self.model.card, self.rule)))

    @cached_property
    def kind(self) -> OutputKind:
        """What the model gives."""
        return kind_of(self.model.card)

    @cached_property
    def needs(self) -> Needs:
        """What the planner must know of the model."""
        return Needs.of(self.model)

    @cached_property
    def shared(self) -> SlideSettings:
        """What every result in one folder shares."""
        spec = self.options.spec(self.model.preprocessing)
        stains = {self.options.stain_of(each.preprocessing)[0] for each in self.model.members}
        return SlideSettings(
            model_digest=self.model.digest,
            tile_px=spec.tile_px if spec else None,
            overlap_px=self.options.overlap_px,
            stain="+".join(sorted(stains)),
            outlined=self.options.outlined,
            algorithm=ALGORITHM_VERSION,
        )


def choose_model(model: Models, ensemble: bool) -> Model:
    """One model, or the ensemble of several.

    No member's fitted threshold was chosen for the vote, so none is kept. Members with different
    rules get the default one.
    """
    named = model if isinstance(model, Sequence) and not isinstance(model, str) else [model]
    if len(named) != 1 and not (named and ensemble):
        raise UsageError(
            f"Give one {Option('model')}, or add {Option('ensemble', True)} to average several."
        )
    models = list(map(load_model, named))
    if len(models) == 1:
        return models[0]
    vote, cards = vote_of(models), [each.card for each in models]
    rules = [choose_rule(card) for card in cards]
    shared = {str(rule) for rule in rules if rule.name == "focus" or rule.target is None}
    is_agreed = (len(shared) == 1 and shared != {"mean"}) or set(rules) == {Rule("mean")}
    positives = {card.positive_class for card in cards} - {None}
    positives = positives or {rule.target for rule in rules} - {None}
    positive = positives.pop() if len(positives) == 1 else None
    card = vote.card.model_copy(
        update={"positive_class": positive, "figures": joint_figures(cards)}
    )
    rule = shared.pop() if is_agreed else str(default_rule(card))
    return replace(
        vote, card=card.model_copy(update={"rule": rule, "training": TrainingRecord(rule=rule)})
    )
