"""Turn a session into an ordinary model folder, which says whether anything has tested it."""

import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

import wsikit
from wsikit.cohorts.findings import count
from wsikit.errors import UsageError
from wsikit.evaluation.handfuls import FEW
from wsikit.files.atomic import replacing
from wsikit.files.spreadsheet import write_csv
from wsikit.interface.progress import Progress
from wsikit.models.card import Calibration, ModelCard
from wsikit.models.folder import MODEL_FOLDER, save_model
from wsikit.models.history import ModelFigures, TrainingRecord
from wsikit.models.loading import load_model
from wsikit.models.model import Model
from wsikit.planning.stain_check import is_only_h_and_e
from wsikit.results.corrections.records import write_reviews
from wsikit.results.corrections.table import COLUMNS, ROUNDS_FILE
from wsikit.results.pictures.colours import Colour, as_hex
from wsikit.results.rules import choose_rule, default_rule
from wsikit.teaching.base_model import earlier_examples
from wsikit.teaching.classes import is_glass
from wsikit.teaching.encoders import Encoder
from wsikit.teaching.fitting import Part, Score, chosen_examples, score_slides
from wsikit.teaching.rounds import Round, last_score

if TYPE_CHECKING:
    from wsikit.cohorts.cohort import Cohort
    from wsikit.teaching.session import Session
    from wsikit.teaching.slide import TaughtSlide

EXAMPLES_FILE = "examples.csv"


@dataclass(frozen=True)
class Saved:
    """A taught model on disk. `folder` is what `classify` takes as its model."""

    model: Model
    folder: Path
    score: Score | None
    previous: Score | None
    """The score of the last model that was saved from any of these slides."""
    left_out: tuple[str, ...] = ()
    """Classes that had no examples."""

    @property
    def validated(self) -> bool:
        return self.score is not None and self.score.unit == "patient"

    def describe(self) -> str:
        score, previous = self.score, self.previous
        if score is None:
            lines = [
                "Not validated: its accuracy on another patient is unknown.",
                "To test it, mark two or more of the same classes on another patient's slide.",
            ]
        else:
            last = f" (last round {previous.balanced_accuracy:.2f})" if previous else ""
            lines = [
                f"Balanced accuracy {score.balanced_accuracy:.2f}{last} on "
                f"{count(score.samples, 'marked tile')} of {count(score.units, score.unit)}, "
                "each held out in turn."
            ]
            if score.interval:
                low, high = score.interval
                only = "only " if score.units < FEW else ""
                lines.append(
                    f"With {only}{count(score.units, score.unit)}, its 95% interval is "
                    f"{low:.2f} to {high:.2f}."
                )
            if not self.validated:
                lines.append("Not validated until each slide's patient is named.")
            if score.untested:
                lines.append(f"Only one {score.unit} has {', '.join(score.untested)}: not tested.")
        if self.left_out:
            lines.append(f"Left out, with no examples: {', '.join(self.left_out)}.")
        return " ".join(lines)


def taught_card(encoder: Encoder, colours: Mapping[str, Colour]) -> ModelCard:
    """A corrected model keeps its card, but for what was measured on the old head."""
    fields: dict[str, Any] = {"name": "taught", "rule": "largest-area", "training_data": "Examples"}
    fields["licence"] = f"unstated; the backbone is {encoder.pretrained.resolved.licence}"
    if encoder.base:
        old = encoder.base.card
        rule = choose_rule(old)
        # A threshold on probabilities suits only the old head's.
        rule = default_rule(old) if rule.target and rule.name not in ("focus", "area") else rule
        fields = old.model_dump(include={"organ", "licence"}) | {
            "name": f"{old.name.removesuffix(' corrected')} corrected",
            "rule": str(rule) if rule.target in (None, *colours) else "largest-area",
            "training_data": ". ".join(filter(None, (old.training_data, "Corrections"))),
            "positive_class": old.positive_class if old.positive_class in colours else None,
        }
    stated = encoder.base.card.non_tissue_classes if encoder.base else ()
    glass = [name for name in colours if name in stated or is_glass(name)]
    fields["non_tissue_classes"] = glass if len(glass) < len(colours) else []
    shown = {name: as_hex(colour) for name, colour in colours.items()}
    return ModelCard(
        **fields,
        backbone=encoder.backbone,
        preprocessing=encoder.preprocessing,
        classes=tuple(colours),
        calibration=Calibration(),
        training=TrainingRecord(rule=fields["rule"], colours=shown, wsikit=wsikit.__version__),
        figures=ModelFigures(validated=False),
    )


def save(
    session: "Session",
    folder: Path,
    name: str | None,
    organ: str | None,
    overwrite: bool,
    progress: Progress,
) -> Saved:
    from wsikit.cohorts.audit import audit
    from wsikit.evaluation.leakage import fingerprint_training_data
    from wsikit.training.output import claim

    encoder, base, folder = session.encoder, session.encoder.base, folder.absolute()
    if base and base.folder in (folder, folder / MODEL_FOLDER):
        raise UsageError(f"{folder} is the model that is being corrected. Choose a new folder.")
    donor = encoder.pretrained.donor
    is_tuned = bool(donor and donor.card.training.tuned_backbone)
    earlier = base or (donor if is_tuned else None)
    with claim(folder, uuid.uuid4().hex, overwrite) as work:
        with session.lock:
            head, slides, colours = session.head(), session.slides, session.colours
            if head is None or not any(session.counts().values()):
                raise UsageError(f"There is nothing to save. {session.missing() or 'Mark a tile.'}")
            classes, table = list(colours), work / EXAMPLES_FILE
            write_csv(table, COLUMNS[:-1], _rows(chosen_examples(slides, len(classes)), classes))
            cohort = audit([table])
            seen = _seen(earlier, cohort, slides) if earlier else []
            score = score_slides(slides, classes, encoder, seen)
        contents = [each.plan.source.fingerprint for each in slides]
        previous = last_score(contents, classes)
        card = taught_card(
            encoder, {it: colours[it] for it in np.array(classes)[head.known].tolist()}
        )
        if base:
            only_h_and_e = base.card.training.only_h_and_e
        else:
            only_h_and_e = is_only_h_and_e([slide.plan for slide in slides])
        facts = TrainingRecord(
            tuned_backbone=is_tuned,
            from_hub=encoder.backbone.repository is not None,
            only_h_and_e=only_h_and_e,
        )
        card = card.model_copy(
            update={
                "name": name or folder.name,
                "organ": organ or card.organ,
                "training": card.training.merged(facts),
                "figures": _figures(score, previous),
            }
        )
        weights = head.tensors() | encoder.pretrained.own_weights(card)
        trained_on = fingerprint_training_data(card, cohort, [earlier], progress=progress)
        save_model(work / MODEL_FOLDER, card, weights, trained_on=trained_on)
        examples = table.read_bytes()
    with replacing(folder / EXAMPLES_FILE) as draft:
        draft.write_bytes(examples)
    # A slide of an earlier round may have gone. Its examples are still handed on.
    reviews = [it for it in earlier_examples(base) if it.source.fingerprint not in contents]
    write_reviews(
        folder / ROUNDS_FILE, reviews + [it.review for it in slides if it.review.standing]
    )
    Round(folder=str(folder), slides=tuple(contents), classes=tuple(classes), score=score).record()
    left_out = tuple(name for name in classes if name not in card.classes)
    return Saved(load_model(folder), folder, score, previous, left_out)


def _seen(model: Model, cohort: "Cohort", slides: list["TaughtSlide"]) -> list["TaughtSlide"]:
    """The slides that a model has learnt from, or whose patient's id it knows."""
    from wsikit.evaluation.leakage import independence_by_ids, seen_by

    files, seen = seen_by(model, cohort), []
    for slide in slides:
        rows = [at for at, it in enumerate(cohort.samples) if it.path.samefile(slide.path)]
        own = cohort.select(np.array(rows[:1], int))
        if rows and (own.samples[0].name in files or independence_by_ids([model], own).caveat):
            seen.append(slide)
    return seen


def _rows(parts: list[Part], classes: list[str]) -> list[list[object]]:
    return [
        [str(slide.path.absolute()), classes[label], slide.patient, slide.plan.given_mpp, *box]
        for slide, tiles in parts
        for label, box in zip(
            slide.labels()[tiles], slide.tile_index.boxes[tiles].round(3).tolist(), strict=True
        )
    ]


def _figures(score: Score | None, previous: Score | None) -> ModelFigures:
    """Return the card's figures, from this round's score and the last one's."""
    from wsikit.training.output import NOT_VALIDATED

    if score is None:
        return ModelFigures(method="not validated", validated=False, warnings=[NOT_VALIDATED])
    figures = score.model_dump(mode="json")
    if previous:
        figures["last_round"] = previous.model_dump(mode="json")
    warnings = ["The score is on the tiles that were marked, and not on whole slides."]
    if score.unit != "patient":
        warnings.insert(0, "This model is not validated: its slides may be of one patient.")
        figures["validated"] = False
    method = f"each of {count(score.units, score.unit)} held out in turn"
    return ModelFigures(method=method, warnings=warnings, **figures)
