"""Each slide's tile features on disk: another tool's files, or else those of `embed`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from wsikit.cohorts.findings import Finding, count, refuse_errors, slide_notes
from wsikit.cohorts.samples import Sample
from wsikit.errors import WsikitError
from wsikit.interface.messages import template_of
from wsikit.interface.progress import Progress
from wsikit.pipeline.execution.runner import Runner
from wsikit.pipeline.feature_cache import FeatureCache, feature_key
from wsikit.pipeline.folder import earlier
from wsikit.pipeline.folder.resume import RunInput
from wsikit.pipeline.folder.state import Folder
from wsikit.pipeline.run import run, survey_folder
from wsikit.pipeline.run_options import RunOptions
from wsikit.pipeline.settings import RunSettings
from wsikit.pipeline.summary import Row, row_of
from wsikit.planning.selection import select
from wsikit.training.job import TrainingJob
from wsikit.training.mil.bags import Tiles

# How many features are read from a store at once: 16 MB as float32.
_BLOCK_VALUES = 2**22


class StoredFeatures:
    """The features of one slide's tiles, which stay in its store until they are read."""

    def __init__(self, row: Row) -> None:
        self._array = row.open().features
        self.tiles = self._array.shape[0]

    def blocks(self) -> Iterator[np.ndarray]:
        step = max(_BLOCK_VALUES // self._array.shape[1], 1)
        for start in range(0, self.tiles, step):
            yield np.asarray(self._array[start : start + step])


@contextmanager
def slide_features(
    job: TrainingJob, run_options: RunOptions, progress: Progress, features: Path | None = None
) -> Iterator[list[Tiles]]:
    """Yield the features of each of `job.cohort.slides`, computing those that are missing.

    They are kept in the user's folder `features`, or else in the cache, where no other run prunes
    them while this is open.
    """
    if job.card.reads:
        yield [facts.features for facts in job.cohort.slides.facts if facts.features]
        return
    featurizer = job.pretrained.headless(job.card.backbone, job.card.preprocessing)
    settings = RunSettings(featurizer, job.tile_options)
    run_options = replace(run_options, batch_size=job.settings.batch_size)
    # With no label a small image is masked, as it is in `classify`.
    samples = [replace(sample, label=None) for sample in job.cohort.slides.samples]
    if features is not None:
        embedder = _Embedder(settings, run_options, Folder(features), progress)
        yield _opened(embedder.add_missing(samples), progress)
        return

    cache = FeatureCache()
    tiling = settings.shared.model_dump_json()
    key = feature_key(featurizer, run_options.precision, tiling, job.tile_options.mpp)
    with cache.slides(key) as folder:
        rows = _Embedder(settings, run_options, folder, progress).renew(samples)
        yield _opened(rows, progress)
    cache.keep_slides({row.result for row in rows if row.result})


class _Embedder:
    """Brings one folder of features up to a cohort."""

    def __init__(
        self, settings: RunSettings, run_options: RunOptions, folder: Folder, progress: Progress
    ) -> None:
        self._settings = settings
        self._run_options = run_options
        self._folder = folder
        self._progress = progress
        progress.note(f"Tile features are kept in {folder.path}.")

    def renew(self, samples: list[Sample]) -> list[Row]:
        """Return a row for each sample, replacing the features that are stale or damaged."""
        rows = self._embed(samples)
        unusable = [index for index, row in enumerate(rows) if _needs_renewing(row)]
        if unusable:
            renewed = self._embed([samples[index] for index in unusable], overwrite=True)
            for index, row in zip(unusable, renewed, strict=True):
                rows[index] = row
        _require_embedded(rows, is_cached=True)
        return rows

    def add_missing(self, samples: list[Sample]) -> list[Row]:
        """Return a row for each sample. The folder is written to only to add those it lacks."""
        inputs = survey_folder(samples, self._settings, self._folder, self._progress)
        outdated = self._outdated(inputs)
        rows = {}
        for given in inputs:
            outcome = outdated.get(given) or given.refusal or given.finished
            if outcome:
                rows[given] = row_of(given.entry, self._folder.path, outcome)
        _require_embedded(list(rows.values()), is_cached=False)

        missing = [given for given in inputs if given not in rows]
        if missing:
            # Small images that share a stain fit must be given together.
            groups = {given.stain_group for given in missing} - {None}
            needed = [given for given in inputs if given not in rows or given.stain_group in groups]
            added = self._embed([given.sample for given in needed])
            _require_embedded(added, is_cached=False)
            rows.update(zip(needed, added, strict=True))
        return [rows[given] for given in inputs]

    def _embed(self, samples: list[Sample], overwrite: bool = False) -> list[Row]:
        model = self._settings.model
        self._progress.note(f"{model.name}: features of {model.preprocessing.describe()}")
        return run(
            select(samples),
            self._settings,
            self._folder.path,
            self._run_options,
            overwrite=overwrite,
            progress=self._progress,
        )

    def _outdated(self, inputs: list[RunInput]) -> dict[RunInput, str]:
        """Return why each store of an earlier release no longer holds. Nothing is written."""
        unchecked = [given for given in inputs if given.needs_check]
        if not unchecked:
            return {}
        self._progress.note(
            f"An earlier wsikit embedded {count(len(unchecked), 'slide')}, which will be checked. "
            "Run `wsikit embed` on them again to have that done once and for all."
        )
        samples = [given.sample for given in unchecked]
        cohort = [given.sample for given in inputs]
        reasons = {}
        with Runner(self._run_options, self._settings, self._progress) as runner:
            for index, plan in runner.plan(samples, cohort):
                given = unchecked[index]
                if isinstance(plan, WsikitError):
                    reasons[given] = template_of(plan)
                    continue
                difference = earlier.difference(given.entry.store(self._folder.path), plan)
                if difference:
                    reasons[given] = f"It is now read with a change in its {difference}."
        return reasons


def _needs_renewing(row: Row) -> bool:
    """Return whether a cached slide has changed, or its features cannot be opened."""
    if row.status != "ok":
        return row.status == "failed"
    try:
        StoredFeatures(row)
    except WsikitError:
        return True
    return False


def _opened(rows: list[Row], progress: Progress) -> list[Tiles]:
    """Say what was noted of the slides, and return their features."""
    for finding in slide_notes((row.slide, row.notes) for row in rows):
        progress.note(str(finding))
    return [StoredFeatures(row) for row in rows]


def _require_embedded(rows: list[Row], is_cached: bool) -> None:
    faults = tuple(
        f"{row.title}: {template_of(row.error or row.status)}" for row in rows if row.status != "ok"
    )
    if faults:
        renew = "" if is_cached else "renew their features with `wsikit embed --overwrite`, "
        message = f"Could not embed {count(len(faults), 'slide')}. Mend them, {renew}or drop them."
        refuse_errors([Finding("error", message, faults)])
