"""Train a model again as it was trained, with a reviewer's corrections."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

from wsikit.cohorts.audit import load_cohort
from wsikit.cohorts.cohort import Cohort
from wsikit.cohorts.labels import ClassMap, label_key, may_mean_missing
from wsikit.cohorts.options import DataOptions
from wsikit.errors import UsageError
from wsikit.evaluation.threshold import FITTED
from wsikit.inference.compute import Compute
from wsikit.interface.keywords import public
from wsikit.interface.messages import Option
from wsikit.interface.progress import SILENT, Progress
from wsikit.models.card import ModelCard
from wsikit.models.model import Model
from wsikit.results.corrections.records import merged, read_reviews, write_reviews
from wsikit.results.corrections.table import ROUNDS_FILE, gather_reviews, write_reviews_table
from wsikit.results.rules import choose_rule, default_rule
from wsikit.training.job import FROM_HUB, READ_WITH, TUNED_BACKBONE
from wsikit.training.mil import Embedding
from wsikit.training.preparation import plan_job
from wsikit.training.reading import as_plain_table, keep_options, kept_options, report_folder
from wsikit.training.settings import HOLDING_OUT, Settings
from wsikit.training.train import Trained, train_job

# The new data has its own name and number of patients.
_NOT_CARRIED_OVER = {"model", "name", "folds", "unscored"}


@public
def retrain(
    model: Model,
    corrected: Path,
    out: Path,
    *,
    original: Path | None = None,
    mpp: float | None = None,
    ignored: Sequence[str] = (),
    unscored: bool = False,
    progress: Progress = SILENT,
    data_options: DataOptions | None = None,
    **reading: Annotated[Any, DataOptions],
) -> Trained:
    """Learn from `original` and all corrections under `corrected`, whose table is kept by `out`.

    `mpp` is the resolution of the original images that state none. `ignored` classes are left out.
    The corrections that `model` learnt from count too. `original` is read as it was for `model`,
    unless `reading` has other fields of `DataOptions`.
    """
    if model.card.slide_head is not None:
        raise UsageError("A slide-level model learns from slide labels, not from corrected tiles.")
    if model.card.outcome is not None:
        raise UsageError(f"{model.name} gives a value, so its tiles have no class to correct.")
    options = DataOptions.taken_from(reading, data_options or kept_options(model))
    left_out, sources = ClassMap(ignored=tuple(ignored)), []
    if original:
        _require_same_reading(model, options, ignored)
        # The options are not for the corrections, which have the model's own class names.
        sources = [as_plain_table(original, options, progress) if options.given else original]
    before = report_folder(model)
    reviews = gather_reviews(corrected, read_reviews(before / ROUNDS_FILE) if before else [])
    table = out.with_name(f"{out.name}-corrections-{datetime.now():%Y%m%d-%H%M%S}.csv")
    write_reviews_table(reviews, table)
    try:
        plain = DataOptions(
            ignore=left_out.ignored,
            group_by=options.group_by if original else "patient",
            skip_unreadable=options.skip_unreadable,
        )
        keeping = plain.changed(map=_keeping_classes(model, left_out).renames)
        cohort = load_cohort([*sources, table], keeping, progress)
        cohort = replace(cohort, read_with=plain.decisive)
        if original:
            cohort = replace(
                cohort, read_with=(*dict.fromkeys(cohort.read_with + options.decisive),)
            )
        if not unscored:
            _require_scorable(cohort)
        origins = model.card.training_data if original else "", "A reviewer's corrections"
        given: dict[str, Any] = {
            "model": _pretrained_name(model),
            "mpp": mpp,
            "credit": ". ".join(filter(None, origins)),
        }
        given = _as_before(model.card, cohort.classes) | given
        if unscored:
            given |= dict.fromkeys(HOLDING_OUT) | {"unscored": True}
        settings = Settings.checked(given, "", UsageError)
        class_map = _ignoring(options.class_map, ignored)
        job = plan_job(cohort, settings, out.name, class_map, progress)
        trained = train_job(job, out, Compute(), Embedding(), False, progress)
    except BaseException:
        table.unlink()
        raise
    write_reviews(out / ROUNDS_FILE, [merged(each) for each in reviews])
    keep_options(trained.model, options.changed(map=class_map.renames, ignore=class_map.ignored))
    return trained


def _keeping_classes(model: Model, class_map: ClassMap) -> ClassMap:
    """Return the map with the model's classes such as `unknown` marked as true classes."""
    doubtful = filter(may_mean_missing, model.card.classes)
    renames = {name: name for name in doubtful if not class_map.names(name)}
    return replace(class_map, renames=renames)


def _ignoring(class_map: ClassMap, ignored: Sequence[str]) -> ClassMap:
    """`ignored` are the model's names, which other labels may have been mapped to."""
    keys = set(map(label_key, ignored))
    gone = [old for old, new in class_map.renames.items() if label_key(new) in keys]
    renames = {old: new for old, new in class_map.renames.items() if old not in gone}
    more = (name for name in ignored if not class_map.names(name))
    return ClassMap(renames, (*class_map.ignored, *gone, *more))


def _require_same_reading(model: Model, options: DataOptions, ignored: Sequence[str]) -> None:
    """Without its options, the original data would quietly teach other labels."""
    needed, given = (
        model.card.training.get(READ_WITH),
        (*options.decisive, ignored and Option("ignore").flag),
    )
    if isinstance(needed, list) and (lost := [str(it) for it in needed if it not in given]):
        raise UsageError(
            f"The data of {model.name} was read with {', '.join(lost)}, and its report's folder, "
            "which says how, is not beside it. Give the same again."
        )


def _require_scorable(cohort: Cohort) -> None:
    if cohort.has_split or not (lonely := cohort.lonely_classes()):
        return
    more = f"Correct tiles of another {cohort.unit}, or add original data that has them"
    if len(cohort.classes) - len(lonely) >= 2:
        more += ", or leave those classes out"
    raise UsageError(
        f"Only one {cohort.unit} has {', '.join(map(repr, lonely))}, and a class needs two: one "
        f"to learn from and one to be tested on. {more}. "
        "`wsikit train --unscored` trains with no test."
    )


def _pretrained_name(model: Model) -> str:
    """A tuned backbone knows the original data by heart, and could not be tested on it."""
    training = model.card.training
    is_redone = training.get(TUNED_BACKBONE) and training.get(FROM_HUB)
    return model.card.backbone.name if is_redone else str(model.folder)


def _as_before(card: ModelCard, classes: Sequence[str]) -> dict[str, Any]:
    """The card's settings, less those that name a class that the new data lacks."""
    keys = set(map(label_key, classes))

    def is_held(name: str | None) -> bool:
        return name is None or label_key(name) in keys

    if FITTED in card.figures:  # That threshold suits only the old model's scores.
        card = card.model_copy(update={"rule": card.training.get("rule", "mean")})
    rule = choose_rule(card)
    carried = (card.training.keys() & Settings.model_fields.keys()) - _NOT_CARRIED_OVER
    settings = {name: card.training[name] for name in carried} | {
        "organ": card.organ,
        "scale": card.preprocessing.scale,
        "stain": card.preprocessing.stain,
        "target_mpp": card.preprocessing.mpp,
        "positive": card.positive_class if is_held(card.positive_class) else None,
        "non_tissue": list(filter(is_held, card.non_tissue_classes)),
        "rule": str(rule) if is_held(rule.target) and rule != default_rule(card) else None,
    }
    window = card.preprocessing.window_px
    if window is not None and window[0] == window[1]:
        settings["tile_size"] = window[0]
    return settings
