"""Take a run from its inputs to its summary."""

import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from wsikit.cohorts.feature_files import is_feature_file
from wsikit.cohorts.samples import Sample
from wsikit.errors import UsageError
from wsikit.interface.messages import Option
from wsikit.interface.progress import Progress
from wsikit.models.card import ModelCard
from wsikit.pipeline.execution.workers import WorkerOptions, open_scheduler
from wsikit.pipeline.folder.ledger import Entry, withdrawn
from wsikit.pipeline.folder.marker import Marker
from wsikit.pipeline.folder.resume import Input, require_same_settings, take_fingerprints, triage
from wsikit.pipeline.folder.state import Folder
from wsikit.pipeline.report import summarise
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
    where: WorkerOptions,
    overwrite: bool,
    dry_run: bool,
    progress: Progress,
) -> list[Row]:
    """A row for each sample, in order. With nothing left to do, no worker is started."""
    if is_url(out):
        raise UsageError(
            f"{Option('out', out)} is a URL. Write to a local folder, and upload that."
        )
    folder, samples = Folder(Path(out)), selection.samples
    where = where.for_one_slide() if selection.single else where
    folder.require_usable()
    require_suited(settings.model.card, samples, folder.path)
    settings = _as_known_in(folder, settings)
    if not overwrite:  # Before the slides are read, which takes a while.
        require_same_settings(folder, settings, folder.entries())
    found = take_fingerprints(samples, progress)
    if dry_run:
        inputs = triage(samples, found, folder.entries(), folder, settings, overwrite)
        return _rehearse(inputs, settings, folder, where, progress)
    with folder.open(Marker.of(settings)) as start_run:
        known = folder.entries()
        inputs = triage(samples, found, known, folder, settings, overwrite)
        _enrol(inputs, known, folder)
        start_run()
        try:
            waiting = _announce(inputs, progress) + _to_check(inputs, progress)
            _say_unused_mpp(inputs, settings.options.mpp, progress)
            if waiting and settings.model.card.reads:
                from wsikit.pipeline.execution.feature_stores import FeatureStores

                FeatureStores(settings, folder, progress).run_here(waiting)
            elif waiting:
                from wsikit.pipeline.execution.stores import Stores

                files = (each.sample.path for each in waiting)
                with open_scheduler(settings, where, progress, files) as scheduler:
                    Stores(settings, samples, folder, progress).run(waiting, scheduler)
        except BaseException:
            with suppress(OSError):
                summarise(folder)
            raise
        rows = summarise(folder, progress)
    return [rows.get(it.entry.name) or row_of(it.entry, folder.path, _REMOVED) for it in inputs]


def survey(
    samples: Sequence[Sample], settings: RunSettings, folder: Folder, progress: Progress
) -> list[Input]:
    """Return which samples are finished in a folder, and which it refuses. Nothing is written."""
    folder.require_usable()
    settings = _as_known_in(folder, settings)
    known = folder.entries()
    require_same_settings(folder, settings, known)
    found = take_fingerprints(samples, progress)
    return triage(samples, found, known, folder, settings, overwrite=False)


def _as_known_in(folder: Folder, settings: RunSettings) -> RunSettings:
    """Return the settings with the model under the digest that an older folder knows it by."""
    marker = folder.marker()
    if marker is None or marker.model_digest not in settings.model.former_digests:
        return settings
    return replace(settings, model=replace(settings.model, digest=marker.model_digest))


def require_suited(card: ModelCard, samples: Sequence[Sample], out: Path) -> None:
    """A model takes either slides or feature files. A stray one of the others fails alone."""
    files = [each.path for each in samples if is_feature_file(each.path)]
    if card.reads and not files:
        raise UsageError(
            f"{card.name} takes files of {card.reads}, and not slides such as {samples[0].name}. "
            f"Give those files, or name their folder with {Option('features')}."
        )
    if len(files) == len(samples) and not card.reads:
        raise UsageError(
            f"{files[0]} holds features, and {card.name} takes slides. Give the slides, or a model "
            "that `wsikit train --mode mil` made from such files."
        )
    if out.resolve() in {each.resolve() for each in {file.parent for file in files}}:
        raise UsageError(
            f"{out} holds the feature files, and is never written to. Change {Option('out')}."
        )


def _enrol(inputs: Sequence[Input], known: dict[str, Entry], folder: Folder) -> None:
    """Bring the ledger, and the patient of each finished store, up to this call. Hold the lock."""
    # An input that waits keeps its last error, and so its row, until it has run.
    entries = [
        each.entry.with_error(each.refusal) if each.refusal or each.finished else each.entry
        for each in inputs
    ]
    left_out = [known[name] for name in known.keys() - {entry.name for entry in entries}]
    entries += withdrawn([each.sample for each in inputs], left_out, folder.path)
    folder.record(entry for entry in entries if entry != known.get(entry.name))
    for each in inputs:
        if (header := each.finished) and header.source.patient != each.entry.patient:
            source = header.source.model_copy(update={"patient": each.entry.patient})
            write_header(
                each.entry.store(folder.path), header.model_copy(update={"source": source})
            )


def _announce(inputs: Sequence[Input], progress: Progress) -> list[Input]:
    """Say what will not run, and return what will."""
    if finished := sum(each.finished is not None for each in inputs):
        progress.note(f"Already finished: {finished:,} of {len(inputs):,}.")
    for each in inputs:
        if each.refusal:
            progress.note(f"Failed: {each.refusal}")
    return [each for each in inputs if not (each.finished or each.refusal)]


def _to_check(inputs: Sequence[Input], progress: Progress) -> list[Input]:
    """Say how many finished inputs will be planned again, and return them."""
    earlier = [each for each in inputs if each.needs_check]
    if earlier:
        progress.note(
            f"An earlier wsikit finished {len(earlier):,}. They are checked once, and any that is "
            "now read otherwise is run again."
        )
    return earlier


def _say_unused_mpp(inputs: Sequence[Input], mpp: float | None, progress: Progress) -> None:
    """Say how many finished results keep their file's own resolution, which `--mpp` is not."""
    if mpp is None:
        return
    stored = [each.finished.source.mpp for each in inputs if each.finished and not each.sample.mpp]
    unchanged = sum(resolution.differ(stated, (mpp, mpp)) for stated in stored if stated)
    if unchanged:
        progress.note(
            f"{Option('mpp')} is not used for {unchanged:,} of the finished, whose files state "
            "another resolution. To overrule a file, list it in a table with an mpp column."
        )


def _rehearse(
    inputs: Sequence[Input],
    settings: RunSettings,
    folder: Folder,
    where: WorkerOptions,
    progress: Progress,
) -> list[Row]:
    outcomes: dict[Input, int | str] = {}
    if (waiting := _announce(inputs, progress)) and settings.model.card.reads:
        from wsikit.pipeline.execution.feature_stores import FeatureStores

        stores = FeatureStores(settings, folder, progress)
        outcomes = {each: stores.rehearse(each) for each in waiting}
    elif waiting:
        from wsikit.pipeline.execution.dry_run import estimate

        with (
            tempfile.TemporaryDirectory(prefix="wsikit-") as scratch,
            open_scheduler(settings, where, progress) as scheduler,
        ):
            samples = [each.sample for each in inputs]
            outcomes = estimate(
                waiting, samples, settings, scheduler, Folder(Path(scratch)), progress
            )
    return [
        row_of(each.entry, folder.path, each.finished or each.refusal or outcomes[each])
        for each in inputs
    ]
