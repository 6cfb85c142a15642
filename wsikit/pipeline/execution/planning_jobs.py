"""The jobs that plan samples, and the bundles of samples that share one."""

from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from wsikit.cohorts.samples import Sample
from wsikit.errors import StorageError, WsikitError
from wsikit.pipeline.execution import tasks
from wsikit.pipeline.execution.runtime import Task
from wsikit.pipeline.execution.scheduler import Job, Step, call
from wsikit.pipeline.settings import RunSettings
from wsikit.planning.plan import TilePlan
from wsikit.planning.stains import Stains, stain_groups
from wsikit.slides.formats.table import format_with_suffix

_STAIN_FIT_TRIES = 4
# Planning a slide with no pyramid reads all of it.
_PLANNING_BYTES_PER_TIMEOUT = 2**30
_BUNDLE_FILES = 32
_BUNDLE_BYTES = 2**21
_LOOSE_IMAGE_BYTES = 2**24


_GroupKey = tuple[str, str] | None


class PlanningJobs:
    """Makes the jobs that plan samples, and fits each group's stain once for all of them.

    `cohort` is all of the call's samples, since loose tiles share a stain fit with finished ones.
    If the caller `will_score` the plans, a worker imports torch while the first slide is planned.
    """

    def __init__(
        self, settings: RunSettings, cohort: Sequence[Sample], *, will_score: bool = False
    ) -> None:
        self._should_import_backend = will_score
        groups = stain_groups(cohort, settings.needs, settings.tile_options)
        self._groups = {members[0].stain_group: members for members in groups}
        self._stains: dict[_GroupKey, Stains] = {}

    def fit_ahead(self, samples: Sequence[Sample], bundled: list[list[int]]) -> list[Job[None]]:
        """Return a job for each group of small images that several bundles would fit at once."""
        bundles_of_group: Counter[_GroupKey] = Counter()
        for bundle in bundled:
            bundles_of_group.update({samples[index].stain_group for index in bundle})
        return [
            self._fit_ignoring_errors(key)
            for key, members in self._groups.items()
            if bundles_of_group[key] > 1 and _size_of(members[0].path) < _LOOSE_IMAGE_BYTES
        ]

    def plan(
        self, samples: Sequence[Sample], shown: bool = True
    ) -> Job[list[TilePlan | WsikitError]]:
        """Return each sample's plan, or why it has none. The samples share one task.

        A plan that will not be `shown` has no thumbnail, mask or flags.
        """
        try:
            return (yield from self._plan_together(samples, shown))
        except WsikitError as error:
            if len(_files_of(samples)) == 1:
                return [error] * len(samples)
        plans = []
        for sample in samples:  # Alone, so that only the guilty one fails.
            plans += yield from self.plan([sample], shown)
        return plans

    def _plan_together(
        self, samples: Sequence[Sample], shown: bool
    ) -> Job[list[TilePlan | WsikitError]]:
        stains = []
        for sample in samples:
            stains.append((yield from self._group_stains(sample.stain_group)))
        files = _files_of(samples)
        task = Task(
            tasks.plan_bundle, (samples, stains, shown), files, patience=planning_patience(files)
        )
        plans: list[TilePlan | WsikitError] = []
        steps = [Step(task, plans.extend)]
        if self._should_import_backend and _total_size(files) > _LOOSE_IMAGE_BYTES:
            self._should_import_backend = False
            steps.append(Step(Task(tasks.import_networks, infers=True), lambda _: None))
        yield steps
        return plans

    def _fit_ignoring_errors(self, key: _GroupKey) -> Job[None]:
        with suppress(WsikitError):  # The group's inputs fail when they are planned.
            yield from self._group_stains(key)

    def _group_stains(self, key: _GroupKey) -> Job[Stains | None]:
        """Return the fit that a group shares, or None for a sample that is in no group."""
        if key not in self._groups:
            return None
        members: Sequence[Sample] = self._groups[key]
        tries_left = _STAIN_FIT_TRIES
        while key not in self._stains:
            tries_left -= 1
            try:
                self._stains[key] = yield from _fit(members)
            except WsikitError as error:
                if not tries_left or isinstance(error, StorageError):
                    raise
                members = yield from _fittable_alone(members)
        return self._stains[key]


def _fit(samples: Sequence[Sample]) -> Job[Stains]:
    return call(Task(tasks.fit_stains, (samples,), _files_of(samples)))


def _fittable_alone(suspects: Sequence[Sample]) -> Job[list[Sample]]:
    """Return the samples that can be fitted alone. One that kills its worker is left out."""
    fittable = []
    for sample in suspects:
        with suppress(WsikitError):
            yield from _fit([sample])
            fittable.append(sample)
    return fittable


def bundles(
    samples: Sequence[Sample], workers: int = 1, whole_files: bool = False
) -> list[list[int]]:
    """Return the samples' indices in groups for one job each.

    Small files, and regions of one slide, share tasks: a task costs as much as a few tiles. With
    `whole_files`, all the regions of a slide stay together, and its stain is fitted once.
    """
    # There are two bundles or more for each of the jobs that the scheduler keeps open.
    most_samples = min(_BUNDLE_FILES, max(len(samples) // (2 * (workers + 2)), 1))
    indices_by_file: dict[Path, list[int]] = {}
    for index, sample in enumerate(samples):
        indices_by_file.setdefault(sample.path, []).append(index)

    bundled: list[list[int]] = []
    bundle_bytes = 0
    for path, indices in indices_by_file.items():
        file_bytes = _size_of(path)
        step = len(indices) if whole_files else most_samples
        for start in range(0, len(indices), step):
            joining = indices[start : start + step]
            has_room = (
                bundled
                and len(bundled[-1]) + len(joining) <= most_samples
                and bundle_bytes + file_bytes <= _BUNDLE_BYTES
            )
            if not has_room:
                bundled.append([])
                bundle_bytes = 0
            bundled[-1] += joining
            bundle_bytes += file_bytes
    return bundled


def planning_patience(files: Iterable[Path]) -> float:
    """Return how many timeouts it may take to plan these files."""
    return 1 + _total_size(files) / _PLANNING_BYTES_PER_TIMEOUT


def _files_of(samples: Sequence[Sample]) -> list[Path]:
    return list(dict.fromkeys(sample.path for sample in samples))


def _total_size(files: Iterable[Path]) -> int:
    return sum(_size_of(file) for file in files)


def _size_of(path: Path) -> int:
    """Return a slide's size in bytes. A slide of many files counts as a large one."""
    slide_format = format_with_suffix(path.suffix)
    try:
        if path.is_dir() or (slide_format and slide_format.has_many_files):
            return _PLANNING_BYTES_PER_TIMEOUT
        return path.stat().st_size
    except OSError:
        return 0
