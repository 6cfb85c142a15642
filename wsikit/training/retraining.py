"""Train a model again as it was trained, with a reviewer's corrections."""

from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from wsikit.cohorts.audit import DataOptions, load_cohort
from wsikit.cohorts.cohort import Cohort
from wsikit.cohorts.labels import ClassMap, label_key
from wsikit.errors import UsageError
from wsikit.evaluation.threshold import FITTED
from wsikit.inference.compute import Compute
from wsikit.models.card import ModelCard
from wsikit.models.model import Model
from wsikit.progress import SILENT, Progress
from wsikit.results.exports.formats import export
from wsikit.results.rules import choose_rule, default_rule
from wsikit.training.job import FROM_HUB, READ_WITH, TUNED_BACKBONE, plan_job
from wsikit.training.mil import Embedding
from wsikit.training.settings import HOLDING_OUT, Settings
from wsikit.training.train import Trained, train_job

# The new data has its own name and number of patients.
_NOT_CARRIED_OVER = {"model", "name", "folds", "unscored"}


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
) -> Trained:
    """Learn from `original` and all corrections under `corrected`, whose table is kept by `out`.

    `mpp` is the resolution of the original images that state none. `ignored` classes are left out.
    """
    if model.card.slide_head is not None:
        raise UsageError("A slide-level model learns from slide labels, not from corrected tiles.")
    if original:
        _require_same_reading(model, ignored)
    class_map = ClassMap(ignored=tuple(ignored))
    table = out.with_name(f"{out.name}-corrections-{datetime.now():%Y%m%d-%H%M%S}.csv")
    export(corrected, table, "corrections")
    try:
        sources = [table] if original is None else [original, table]
        cohort = load_cohort(list(map(str, sources)), DataOptions(class_map=class_map), progress)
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
        job = plan_job(cohort, settings, out.name, class_map, progress)
        return train_job(job, out, Compute(), Embedding(), False, progress)
    except BaseException:
        table.unlink()
        raise


def _require_same_reading(model: Model, ignored: Sequence[str]) -> None:
    """Without its options, the original data would quietly teach other labels."""
    options = model.card.training.get(READ_WITH)
    if options == ["--ignore"] and ignored:
        return
    if isinstance(options, list):
        first = "Name the classes to leave out, or export" if options == ["--ignore"] else "Export"
        raise UsageError(
            f"The data of {model.name} was read with {', '.join(map(str, options))}. {first} the "
            "corrections with `wsikit export --format corrections` and give both to `wsikit train`."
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
