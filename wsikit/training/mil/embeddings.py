"""Each slide's tile features on disk: another tool's files, or else those of `embed`."""

import hashlib
import json
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from wsikit.cohorts.findings import Finding, count, refuse_errors, slide_notes
from wsikit.cohorts.samples import Sample
from wsikit.errors import WsikitError
from wsikit.files.cache import cache_dir, stalest
from wsikit.inference.compute import Compute
from wsikit.interface.messages import template_of
from wsikit.interface.progress import Progress
from wsikit.pipeline.embed import embed
from wsikit.pipeline.execution.jobs import Jobs
from wsikit.pipeline.execution.steps import Job as Steps
from wsikit.pipeline.execution.workers import WorkerOptions, open_scheduler
from wsikit.pipeline.folder import earlier
from wsikit.pipeline.folder.resume import Input
from wsikit.pipeline.folder.state import Folder
from wsikit.pipeline.run import survey
from wsikit.pipeline.settings import RunSettings
from wsikit.pipeline.summary import Row, row_of
from wsikit.training.job import Job
from wsikit.training.mil import Embedding
from wsikit.training.mil.bags import Tiles

KEPT_BYTES = 20 * 2**30
_BLOCK_VALUES = 2**22


class StoredFeatures:
    def __init__(self, row: Row) -> None:
        self._array = row.open().features
        self.tiles = self._array.shape[0]

    def blocks(self) -> Iterator[np.ndarray]:
        step = max(_BLOCK_VALUES // self._array.shape[1], 1)
        for start in range(0, self.tiles, step):
            yield np.asarray(self._array[start : start + step])


@contextmanager
def slide_features(
    job: Job, embedding: Embedding, compute: Compute, progress: Progress
) -> Iterator[list[Tiles]]:
    """For each of `job.cohort.slides`. No other run prunes them while this is open."""
    if job.card.reads:
        yield [fact.features for fact in job.cohort.slides.facts if fact.features]
        return
    featurizer = job.pretrained.headless(job.card.backbone, job.card.preprocessing)
    settings = RunSettings(featurizer, job.tile_options)
    decisive = settings.shared.model_dump() | {"mpp": job.tile_options.mpp}
    key = hashlib.sha256(json.dumps(decisive, sort_keys=True).encode()).hexdigest()[:16]
    folder = Folder(embedding.folder or cache_dir("embeddings") / key)
    progress.note(f"Tile features are kept in {folder.path}.")
    embedded = partial(
        embed,
        model=featurizer,
        out=folder.path,
        overlap_px=job.tile_options.overlap_px,
        mpp=job.tile_options.mpp,
        device=compute.device,
        precision=compute.precision,
        batch_size=job.settings.batch_size,
        workers=embedding.workers,
        scheduler=embedding.scheduler,
        progress=progress,
    )
    is_cached = embedding.folder is None
    # With no label a small image is masked, as it is in `classify`.
    samples = [replace(sample, label=None) for sample in job.cohort.slides.samples]
    with ExitStack() as stack:
        if is_cached:
            stack.enter_context(folder.in_use())
            rows = _from_cache(samples, embedded)
        else:
            inputs = survey(samples, settings, folder, progress)
            where = WorkerOptions(embedding.workers, embedding.scheduler)
            outdated = _outdated(inputs, settings, folder, where, progress)
            inputs = [
                replace(given, refusal=outdated.get(given, given.refusal)) for given in inputs
            ]
            rows = _from_users_folder(inputs, folder, embedded)
        _require_embedded(rows, is_cached)
        for noted in slide_notes((row.slide, row.notes) for row in rows):
            progress.note(str(noted))
        stores = {row.result for row in rows if row.result and is_cached}
        for store in stores:
            store.touch()
        yield list(map(StoredFeatures, rows))
    if is_cached:
        _prune(stores)


def _from_cache(samples: list[Sample], embedded: "partial[list[Row]]") -> list[Row]:
    """Return a row for each sample. A slide that has changed since it was cached is renewed."""
    rows = embedded(samples)
    failed = [index for index, row in enumerate(rows) if row.status == "failed"]
    if failed:
        again = embedded([samples[index] for index in failed], overwrite=True)
        for index, row in zip(failed, again, strict=True):
            rows[index] = row
    return rows


def _outdated(
    inputs: list[Input],
    settings: RunSettings,
    folder: Folder,
    where: WorkerOptions,
    progress: Progress,
) -> dict[Input, str]:
    """Return why each store of an earlier release no longer holds. Nothing is written."""
    unchecked = [given for given in inputs if given.needs_check]
    if not unchecked:
        return {}
    progress.note(
        f"An earlier wsikit embedded {count(len(unchecked), 'slide')}, which will be checked. "
        "Run `wsikit embed` on them again to have that done once and for all."
    )
    jobs = Jobs(settings, [given.sample for given in inputs])
    reasons = {}

    def check(given: Input) -> Steps[None]:
        [plan] = yield from jobs.plan([given.sample])
        if isinstance(plan, WsikitError):
            reasons[given] = str(plan)
            return
        difference = earlier.difference(given.entry.store(folder.path), plan)
        if difference:
            reasons[given] = f"It is now read with a change in its {difference}."

    files = (given.sample.path for given in unchecked)
    with open_scheduler(settings, where, progress, files) as scheduler:
        list(scheduler.run(jobs.fit_ahead([[given.sample] for given in unchecked])))
        for done, _ in enumerate(scheduler.run(map(check, unchecked)), 1):
            progress.advance("Planning", done, len(unchecked))
    return reasons


def _from_users_folder(
    inputs: list[Input], folder: Folder, embedded: "partial[list[Row]]"
) -> list[Row]:
    """Return a row for each input. The folder is written to only to add the slides it lacks."""
    rows = {}
    for given in inputs:
        outcome = given.refusal or given.finished
        if outcome:
            rows[given] = row_of(given.entry, folder.path, outcome)
    _require_embedded(list(rows.values()), is_cached=False)
    missing = [given for given in inputs if given not in rows]
    if missing:
        # Small images that share a stain fit must be given together.
        groups = {given.stain_group for given in missing} - {None}
        needed = [given for given in inputs if given not in rows or given.stain_group in groups]
        added = embedded([given.sample for given in needed])
        rows.update(zip(needed, added, strict=True))
    return [rows[given] for given in inputs]


def _require_embedded(rows: list[Row], is_cached: bool) -> None:
    bad = tuple(
        f"{row.title}: {template_of(row.error or row.status)}" for row in rows if row.status != "ok"
    )
    if bad:
        stale = "" if is_cached else "renew their features with `wsikit embed --overwrite`, "
        message = f"Could not embed {count(len(bad), 'slide')}. Mend them, {stale}or drop them."
        refuse_errors([Finding("error", message, bad)])


def _prune(spared: set[Path]) -> None:
    """The cohort that was just trained on stays whole, however large, as does any in use."""
    for store in stalest(cache_dir("embeddings"), "*/[!.]*.zarr", KEPT_BYTES):
        folder = Folder(store.parent)
        with suppress(WsikitError), folder.open(alone=True):
            if store.absolute() not in spared:
                (store / "zarr.json").unlink(missing_ok=True)  # Half a store must not pass for one.
                shutil.rmtree(store)
