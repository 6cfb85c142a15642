"""The card of a model that has been taught or corrected."""

from collections.abc import Collection, Mapping
from typing import Any

import wsikit
from wsikit.models.card import Calibration, ModelCard
from wsikit.models.history import ModelFigures, TrainingRecord
from wsikit.models.vocabulary import is_glass
from wsikit.results.colours import Colour, as_hex
from wsikit.results.rules import choose_rule, default_rule
from wsikit.teaching.encoders import LessonEncoder

_RULE = "largest-area"


def taught_card(encoder: LessonEncoder, colours: Mapping[str, Colour]) -> ModelCard:
    """Return the card of an untested model with these classes.

    A corrected model keeps its card, but for what was measured on the old head.
    """
    classes = tuple(colours)
    if encoder.base is None:
        fields = _new_fields(encoder)
        stated_glass: Collection[str] = ()
    else:
        fields = _corrected_fields(encoder.base.card, classes)
        stated_glass = encoder.base.card.non_tissue_classes
    glass = [name for name in classes if name in stated_glass or is_glass(name)]
    hex_colours = {name: as_hex(colour) for name, colour in colours.items()}
    training = TrainingRecord(rule=fields["rule"], colours=hex_colours, wsikit=wsikit.__version__)
    return ModelCard(
        **fields,
        backbone=encoder.backbone,
        preprocessing=encoder.preprocessing,
        context_cells=encoder.context_cells,
        classes=classes,
        non_tissue_classes=tuple(glass) if len(glass) < len(classes) else (),
        calibration=Calibration(),
        training=training,
        figures=ModelFigures(validated=False),
    )


def _new_fields(encoder: LessonEncoder) -> dict[str, Any]:
    return {
        "name": "taught",
        "rule": _RULE,
        "training_data": "Examples",
        "licence": f"unstated; the backbone is {encoder.pretrained.resolved.licence}",
    }


def _corrected_fields(old: ModelCard, classes: Collection[str]) -> dict[str, Any]:
    sources = f"{old.training_data}. Corrections" if old.training_data else "Corrections"
    return {
        "name": f"{old.name.removesuffix(' corrected')} corrected",
        "rule": _corrected_rule(old, classes),
        "training_data": sources,
        "licence": old.licence,
        "organ": old.organ,
        "positive_class": old.positive_class if old.positive_class in classes else None,
    }


def _corrected_rule(old: ModelCard, classes: Collection[str]) -> str:
    rule = choose_rule(old)
    # A threshold on probabilities suits only the old head's.
    if rule.target and rule.name not in ("focus", "area"):
        rule = default_rule(old)
    if rule.target is not None and rule.target not in classes:
        return _RULE
    return str(rule)
