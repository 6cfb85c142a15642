"""Take a run from its inputs to its summary."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from wsikit.cohorts.features.files import is_feature_file
from wsikit.cohorts.samples import Sample
from wsikit.errors import UsageError
from wsikit.interface.messages import Option
from wsikit.interface.progress import SILENT, Progress
from wsikit.models.card import ModelCard
from wsikit.pipeline.folder.ledger import Entry, withdrawn
from wsikit.pipeline.folder.marker import Marker
from wsikit.pipeline.folder.resume import RunInput, require_same_settings, take_fingerprints, triage
from wsikit.pipeline.folder.state import Folder
from wsikit.pipeline.report import remake, summarise
from wsikit.pipeline.run_options import RunOptions
from wsikit.pipeline.settings import RunSettings
from wsikit.pipeline.summary import Row, row_of
from wsikit.planning.selection import PathLike, Selection
from wsikit.results.header import write_header
from wsikit.slides import resolution
from wsikit.slides.remote.paths import is_url

_REMOVED = "Its result was removed during the run. Run the command again."


def run(
    selection: Selection,
    settings: RunSettings,
    out: PathLike,
    run_options: RunOptions,
    *,
    overwrite: bool = False,
    dry_run: bool = False,
    progress: Progress = SILENT,
) -> list[Row]:
    """Run the samples that `out` lacks, and return a row for each sample, in order."""
    if is_url(out):
        raise UsageError(
            f"{Option('out', out)} is a URL. Write to a local folder, and upload that."
        )
    folder = Folder(Path(out))
    samples = selection.samples
    if selection.single:
        run_options = run_options.in_process_by_default()
    folder.require_usable()
    require_suited(settings.model.card, samples, folder.path)
    settings = _with_folders_digest(folder, settings)
    if not overwrite:  # Before the slides are read, which takes a while.
        require_same_settings(folder, settings, folder.entries())
    fingerprints = take_fingerprints(samples, progress)
    if dry_run:
        inputs = triage(samples, fingerprints, folder.entries(), folder, settings, overwrite)
        return _dry_run(inputs, settings, run_options, folder, progress)

    with folder.open(Marker.of(settings)) as start_run:
        known = folder.entries()
        inputs = triage(samples, fingerprints, known, folder, settings, overwrite)
        _enrol(inputs, known, folder)
        start_run()
        try:
            _follow_assumption(inputs, settings.assume_organ, folder)
            waiting = _announce(inputs, progress) + _announce_rechecks(inputs, progress)
            _say_unused_mpp(inputs, settings.tile_options.mpp, progress)
            if waiting:
                _run_waiting(waiting, samples, settings, run_options, folder, progress)
        except BaseException:
            with suppress(OSError):
                summarise(folder)
            raise
        rows = summarise(folder, progress)
    entries = [given.entry for given in inputs]
    return [rows.get(entry.name) or row_of(entry, folder.path, _REMOVED) for entry in entries]


def survey_folder(
    samples: Sequence[Sample], settings: RunSettings, folder: Folder, progress: Progress
) -> list[RunInput]:
    """Return which samples are finished in a folder, and which it refuses. Nothing is written."""
    folder.require_usable()
    settings = _with_folders_digest(folder, settings)
    known = folder.entries()
    require_same_settings(folder, settings, known)
    fingerprints = take_fingerprints(samples, progress)
    return triage(samples, fingerprints, known, folder, settings, overwrite=False)


def require_suited(card: ModelCard, samples: Sequence[Sample], out: Path) -> None:
    """Refuse slides for a model of feature files, and the reverse. A stray one fails alone."""
    feature_files = [sample.path for sample in samples if is_feature_file(sample.path)]
    if card.reads and not feature_files:
        raise UsageError(
            f"{card.name} takes files of {card.reads}, and not slides such as {samples[0].name}. "
            f"Give those files, or name their folder with {Option('features')}."
        )
    if len(feature_files) == len(samples) and not card.reads:
        raise UsageError(
            f"{feature_files[0]} holds features, and {card.name} takes slides. Give the slides, or "
            "a model that `wsikit train --mode mil` made from such files."
        )
    folders = {file.parent for file in feature_files}
    if out.resolve() in {folder.resolve() for folder in folders}:
        raise UsageError(
            f"{out} holds the feature files, and is never written to. Change {Option('out')}."
        )


def _with_folders_digest(folder: Folder, settings: RunSettings) -> RunSettings:
    """Return the settings with the model under the digest that an older folder knows it by."""
    marker = folder.marker()
    if marker is None or marker.model_digest not in settings.model.former_digests:
        return settings
    return replace(settings, model=replace(settings.model, digest=marker.model_digest))


def _enrol(inputs: Sequence[RunInput], known: dict[str, Entry], folder: Folder) -> None:
    """Record this call's inputs in the ledger, and correct the patient of each finished store."""
    entries = []
    for given in inputs:
        if given.refusal or given.finished:
            entries.append(given.entry.with_error(given.refusal))
        else:  # An input that waits keeps its last error, and so its row, until it has run.
            entries.append(given.entry)
    left_out = [known[name] for name in known.keys() - {entry.name for entry in entries}]
    entries += withdrawn([given.sample for given in inputs], left_out, folder.path)
    folder.record(entry for entry in entries if entry != known.get(entry.name))

    for given in inputs:
        header = given.finished
        if header and header.source.patient != given.entry.patient:
            source = header.source.model_copy(update={"patient": given.entry.patient})
            header = header.model_copy(update={"source": source})
            write_header(given.entry.store(folder.path), header)


def _follow_assumption(inputs: Sequence[RunInput], assume_organ: bool, folder: Folder) -> None:
    """Give or withhold the label of each finished result that failed its tissue check."""
    for given in inputs:
        header = given.finished
        if header and header.with_organ_assumed(assume_organ).flags != header.flags:
            remake(folder, given.entry.store(folder.path), assume_organ)


def _announce(inputs: Sequence[RunInput], progress: Progress) -> list[RunInput]:
    """Say what will not run, and return what will."""
    finished = sum(given.finished is not None for given in inputs)
    if finished:
        progress.note(f"Already finished: {finished:,} of {len(inputs):,}.")
    for given in inputs:
        if given.refusal:
            progress.note(f"Failed: {given.refusal}")
    return [given for given in inputs if not (given.finished or given.refusal)]


def _announce_rechecks(inputs: Sequence[RunInput], progress: Progress) -> list[RunInput]:
    """Say how many finished inputs will be planned again, and return them."""
    earlier = [given for given in inputs if given.needs_check]
    if earlier:
        progress.note(
            f"An earlier wsikit finished {len(earlier):,}. They are checked once, and any that is "
            "now read otherwise is run again."
        )
    return earlier


def _say_unused_mpp(inputs: Sequence[RunInput], mpp: float | None, progress: Progress) -> None:
    """Say how many finished results keep their file's own resolution, which is not `mpp`."""
    if mpp is None:
        return
    unchanged = 0
    for given in inputs:
        if given.finished and not given.sample.mpp:
            stated = given.finished.source.mpp
            if stated and resolution.differ(stated, (mpp, mpp)):
                unchanged += 1
    if unchanged:
        progress.note(
            f"{Option('mpp')} is not used for {unchanged:,} of the finished, whose files state "
            "another resolution. To overrule a file, list it in a table with an mpp column."
        )


def _run_waiting(
    waiting: Sequence[RunInput],
    cohort: Sequence[Sample],
    settings: RunSettings,
    run_options: RunOptions,
    folder: Folder,
    progress: Progress,
) -> None:
    """Plan, score and store the waiting inputs. Feature files need no workers."""
    # These are slow to import, and a run with nothing left to do never needs them.
    from wsikit.pipeline.execution.runner import Runner
    from wsikit.pipeline.execution.stores import Stores

    if settings.model.card.reads:
        from wsikit.pipeline.execution.feature_stores import FeatureStores

        with Runner(RunOptions.in_process(), settings, progress) as runner:
            FeatureStores(runner, folder, progress).run(waiting, cohort)
    else:
        with Runner(run_options, settings, progress) as runner:
            Stores(runner, folder, progress).run(waiting, cohort)


def _dry_run(
    inputs: Sequence[RunInput],
    settings: RunSettings,
    run_options: RunOptions,
    folder: Folder,
    progress: Progress,
) -> list[Row]:
    """Return the rows of a dry run, which writes nothing."""
    waiting = _announce(inputs, progress)
    outcomes: dict[RunInput, int | str] = {}
    if waiting and settings.model.card.reads:
        from wsikit.pipeline.execution.feature_stores import count_tiles

        outcomes = {given: count_tiles(given.sample, settings.model.card) for given in waiting}
    elif waiting:
        from wsikit.pipeline.execution.dry_run import estimate
        from wsikit.pipeline.execution.runner import Runner

        with Runner(run_options, settings, progress) as runner:
            outcomes = estimate(runner, waiting, [given.sample for given in inputs], progress)
    return [
        row_of(given.entry, folder.path, given.finished or given.refusal or outcomes[given])
        for given in inputs
    ]
