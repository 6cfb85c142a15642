"""Score a model on labelled images, outlined slides, or slides with slide labels."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from wsikit.cohorts.audit import load_cohort
from wsikit.cohorts.cohort import Cohort
from wsikit.cohorts.findings import Finding, slide_notes
from wsikit.cohorts.options import DataOptions
from wsikit.cohorts.readers.columns import Columns
from wsikit.cohorts.readers.tables import Data
from wsikit.errors import UsageError
from wsikit.evaluation import threshold
from wsikit.evaluation.baselines import colour_baseline
from wsikit.evaluation.leakage import keep_unseen
from wsikit.evaluation.metrics import Answers
from wsikit.evaluation.protocol import Protocol, choose_protocol, choose_split
from wsikit.evaluation.report.page import REPORT_FILES, Evaluation, write_report
from wsikit.evaluation.tiles import label_tiles
from wsikit.evaluation.verdicts import stored_slides, verdicts
from wsikit.interface.keywords import public
from wsikit.interface.messages import Option
from wsikit.interface.progress import SILENT, Progress
from wsikit.models.folder import CARD_FILE, TRAINED_PATIENTS
from wsikit.pipeline.classify import classify
from wsikit.pipeline.execution.runner import Runner
from wsikit.pipeline.folder.state import Folder
from wsikit.pipeline.run import require_suited
from wsikit.pipeline.run_options import DaskScheduler, RunOptions
from wsikit.pipeline.settings import Models, RunSettings, choose_model
from wsikit.planning.options import TileOptions
from wsikit.planning.selection import PathLike
from wsikit.results.rules import Rule
from wsikit.slides.discovery import RUN_MARKER

_POOLED_SCORES = Finding(
    "note",
    "Scores that pool many tiles are not calibrated probabilities. The Brier score, log loss and "
    "reliability diagram show how far off they are.",
)


@public
def evaluate(
    data: Data,
    model: Models,
    out: PathLike,
    *,
    ensemble: bool = False,
    positive: str | None = None,
    by: str | Sequence[str] = (),
    split: str | None = None,
    include_training: bool = False,
    outside: str | None = None,
    tile_px: int | None = None,
    overlap_px: int = 0,
    mpp: float | None = None,
    stain: str | None = None,
    rule: str | None = None,
    fit_threshold: PathLike | None = None,
    results: PathLike | None = None,
    device: str = "auto",
    precision: str = "auto",
    batch_size: int | None = None,
    workers: int | None = None,
    scheduler: DaskScheduler | None = None,
    overwrite: bool = False,
    progress: Progress = SILENT,
    data_options: DataOptions | None = None,
    **keywords: Annotated[Any, DataOptions],
) -> Evaluation:
    """Score a model on labelled images or slides, and write a report.

    Every option of `wsikit evaluate` is a keyword, and docs/evaluation.md gives the details.

    Parameters
    ----------
    data : path-like, DataFrame, or several
        Tables, or folders of class folders.
    model : Model, name or path-like
        With `ensemble`, several.
    out : path-like
        For metrics.json, predictions.csv and report.html.
    positive, outside : str
        The disease class, and the class of tissue outside outlines.
    by : str, or several
        Columns by which to score subgroups too.
    split : {"train", "val", "test", "all"}
        The rows to score. By default the test rows, if the data has a split.
    include_training : bool
        Also score what the model was trained on, which is otherwise left out if anything remains.
    fit_threshold : path-like
        A new folder, for a copy of the model with a fitted slide threshold.
    results : path-like
        Whole slides are classified into it, or reused from there. By default `out/slides`.
    map, ignore, path_column, label_column, patient_column, slide_column, site_column, split_column
        As in `train`.
    task, time_column, event_column, clinical
        As in `train`. The task is the model's, and so are the columns unless others are named.
    slides, features, where, patients, patient_pattern, group_by, skip_unreadable, data_options
        As in `train`.
    ensemble, tile_px, overlap_px, mpp, stain, rule
        As in `classify`.
    device, precision, batch_size, workers, scheduler, overwrite, progress
        As in `classify`. Images and tiles are scored in this process, unless `workers` or
        `scheduler` is given.

    Returns
    -------
    Evaluation

    Examples
    --------
    >>> evaluation = wsikit.evaluate("tiles.csv", "tiny-model", "report", positive="tumor")
    >>> evaluation
    48 images of 12 patients, with 95% intervals:
      Accuracy ...
    >>> len(evaluation.predictions.to_frame())
    48
    """
    out = Path(out)
    options = DataOptions.taken_from(keywords, data_options)
    fitting = fit_threshold is not None
    by = [by] if isinstance(by, str) else by
    model = choose_model(model, ensemble)
    models, card = model.members, model.card
    columns = Columns.for_scoring(options, card)
    if card.outcome and (positive or fitting):
        raise UsageError(
            f"{card.name} gives a value. Leave out {Option('positive')} and "
            f"{Option('fit_threshold')}."
        )
    tile_options = TileOptions(tile_px, overlap_px, mpp, stain)
    run_options = RunOptions(device, precision, batch_size, workers, scheduler)
    spec = tile_options.spec(card.preprocessing)
    _require_free(out, overwrite)

    audited = load_cohort(data, columns, progress)
    require_suited(card, audited.samples, out)
    sources = list(dict.fromkeys(sample.source for sample in audited.samples))
    cohort = choose_split(audited, split, fitting)
    to_fit = threshold.is_validation(cohort) & fitting
    cohort, independence = keep_unseen(models, cohort, to_fit, include_training, mpp, progress)
    for finding in cohort.findings[len(audited.findings) :]:
        progress.note(str(finding))
    for heading in by:
        cohort.column(heading, columns)
    if any(sample.annotation for sample in cohort.samples) and card.slide_head is None:
        if spec is None:
            raise UsageError(f"{card.name} takes whole images, and cannot score outlined slides.")
        cohort = label_tiles(
            cohort,
            spec,
            mpp=mpp,
            outside=outside,
            class_map=options.class_map,
            run_options=run_options,
            progress=progress,
        )
    elif outside is not None:
        raise UsageError(
            f"{Option('outside')} is for a tile model and a table with an annotation column."
        )
    positive = positive and (options.class_map.apply(positive) or positive)
    protocol = choose_protocol(card, cohort, tile_options, rule, positive, needs_threshold=fitting)
    if fit_threshold is not None:
        threshold.require_fittable(protocol, models, Path(fit_threshold))

    if cohort.has_sections or card.slide_head is not None:
        folder = Folder(out / "slides" if results is None else Path(results))
        if results is None:
            _require_no_input(folder.path, cohort)
        anew = overwrite and results is None
        earlier = None if anew else folder.marker()
        rows = classify(
            cohort.samples,
            model,
            folder.path,
            tile_px=tile_px,
            overlap_px=overlap_px,
            mpp=mpp,
            stain=stain,
            rule=(earlier and earlier.rule) or str(protocol.rule),
            device=device,
            precision=precision,
            batch_size=batch_size,
            workers=workers,
            scheduler=scheduler,
            overwrite=anew,
            progress=progress,
        )
        scorable, tables = stored_slides(protocol.cohort, rows, options.skip_unreadable)
        protocol = replace(protocol, cohort=scorable)
    else:
        progress.note(card.describe())
        # Nothing is stored, since a result for each tile would cost more than the tile.
        settings = RunSettings(model, tile_options)
        with Runner(run_options.in_process_by_default(), settings, progress) as runner:
            tables = list(runner.score(runner.plan_cohort(cohort.samples)))

    asked = protocol
    predictions: Answers
    if fitting:
        protocol, predictions, method = threshold.fit(protocol, tables)
    else:
        predictions, method = protocol.answers(verdicts(tables, protocol.rule)), ""
    findings = protocol.cohort.findings + [_POOLED_SCORES] * (
        protocol.pools_tiles and not card.outcome
    )
    findings += slide_notes((table.header.source.name, table.header.notes) for table in tables)
    if odd := tuple(
        it.header.source.name for it in tables if card.tissue_check and it.header.is_unfamiliar
    ):
        message = (
            f"The model's tissue check finds {len(odd):,} of {len(tables):,} unfamiliar. They are "
            "scored by their top class here, and `wsikit classify` would call them uncertain."
        )
        findings.append(Finding("warning" if 10 * len(odd) > len(tables) else "note", message, odd))
    for finding in findings[len(cohort.findings) :]:
        progress.note(str(finding))
    evaluation = write_report(
        out,
        predictions,
        title=f"{card.name} on {', '.join(Path(each).resolve().name for each in sources)}",
        about=_about(protocol, tile_options, sources, options, method),
        findings=findings,
        independence=independence,
        positive=protocol.positive,
        subgroups={heading: protocol.cohort.column(heading, columns) for heading in by},
        colour=colour_baseline(protocol.cohort, None, progress),
    )
    if fit_threshold is not None:
        threshold.save_with_rule(
            models[0], Path(fit_threshold), asked, protocol.rule, evaluation.metrics, mpp
        )
        progress.note(f"{fit_threshold} is a copy of the model with the rule {protocol.rule}.")
    return evaluation


def _require_free(out: Path, overwrite: bool) -> None:
    if out.is_file() or any(
        (out / it).exists() for it in (CARD_FILE, TRAINED_PATIENTS, RUN_MARKER)
    ):
        raise UsageError(
            f"{Option('out', out)} is a file, a model or a results folder. Name a new folder."
        )
    if not overwrite and (found := [name for name in REPORT_FILES if (out / name).exists()]):
        raise UsageError(
            f"{out} holds a {found[0]}. Choose a new {Option('out')}, or pass "
            f"{Option('overwrite', True)}."
        )


def _require_no_input(folder: Path, cohort: Cohort) -> None:
    real = folder.resolve()
    if any(
        real in (each.path.parent.resolve() / each.path.name).parents for each in cohort.samples
    ):
        raise UsageError(
            f"Results would go among the slides in {folder}. Choose another {Option('out')}."
        )


def _about(
    protocol: Protocol,
    tile_options: TileOptions,
    sources: list[str],
    options: DataOptions,
    fitted: str,
) -> dict[str, str]:
    card, rule = protocol.card, protocol.rule
    spec = tile_options.spec(card.preprocessing)
    lines = {
        "Model": card.describe(),
        "Training data": card.training_data,
        "Data": ", ".join(sources),
        "Labels": "; ".join(f"{old} as {new}" for old, new in options.class_map.renames.items()),
        "Stain": tile_options.stain_of(card.preprocessing)[0],
    }
    if card.reads:
        del lines["Stain"]
    if tile_options.mpp is not None:
        lines["Resolution"] = f"{tile_options.mpp:g} µm/px for files that state none"
    if spec is not None and protocol.pools_tiles:
        lines["Tiles"] = "{} × {} px, with an overlap of {}".format(*spec.tile_px, spec.overlap_px)
    if not card.outcome and (protocol.pools_tiles or rule != Rule("mean")):
        lines["Rule"] = f"{rule}: {rule.describe()}"
    return {name: text for name, text in (lines | {"Threshold": fitted}).items() if text}
