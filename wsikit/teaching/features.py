"""Each slide's tile features: computed on a thread, the most wanted first, and kept on disk."""

import atexit
import threading
import time
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from wsikit.errors import WsikitError
from wsikit.inference.compute import Compute
from wsikit.models.model import Model
from wsikit.pipeline.execution.runner import Runner
from wsikit.pipeline.execution.scheduler import Job
from wsikit.pipeline.execution.scoring_jobs import ScoringJobs
from wsikit.pipeline.feature_cache import FeatureCache, feature_key
from wsikit.pipeline.run_options import RunOptions
from wsikit.pipeline.settings import RunSettings
from wsikit.planning.plan import TilePlan
from wsikit.results.maps.cells import inside_px
from wsikit.slides.geometry import Box

_SAVED_EVERY_S = 10
# A new example waits for three of these, so on a CPU they are small.
_TILES_AT_ONCE = {"cpu": 25, "mps": 64, "cuda": 256}
_TIMED_BATCHES = 20


class Status(NamedTuple):
    """How many tiles have their features, and why the work stopped if it did."""

    done: int
    total: int
    seconds_left: float | None = None
    error: str | None = None


class Features:
    """One slide's. A row of `values` is written before it is marked `known`, and never again."""

    def __init__(self, plan: TilePlan, model: Model) -> None:
        self.plan = plan
        self.values = np.zeros((len(plan), 0), np.float32)
        self.known = np.zeros(len(plan), bool)
        self.unreadable = np.zeros(len(plan), bool)
        self.marked = np.zeros(len(plan), bool)
        """The examples, which go first."""
        self.in_view: Box | None = None
        self.error: str | None = None
        self._started = np.zeros(len(plan), bool)
        # Neighbours are read together, and their blocks are scattered to sample the slide early.
        blocks = plan.block_indices(_TILES_AT_ONCE["cpu"])
        order = np.random.default_rng(0).permutation(len(blocks))
        self._order = np.concatenate([np.empty(0, np.intp), *(blocks[at] for at in order)])
        self._cache = FeatureCache()
        self._key = feature_key(model, "fp32", plan)  # A lesson always computes in fp32.
        self._unsaved: list[np.ndarray] = []
        self._saved_at = time.monotonic()
        for tiles, values in self._cache.parts(self._key):
            self._set(tiles, values)

    @property
    def done(self) -> int:
        return int(np.count_nonzero(self.known | self.unreadable))

    def take(self, urgency: int, count: int) -> np.ndarray:
        """Tiles that nobody has started: 0 is examples, 1 those in view, and 2 any."""
        wanted = ~(self._started | self.known)
        if urgency == 0:
            wanted &= self.marked
        elif urgency == 1:
            wanted &= inside_px(self.plan.boxes_level0, self.in_view or Box(0, 0, 0, 0)) > 0
        tiles = np.sort(self._order[wanted[self._order]][: 0 if self.error else count])
        self._started[tiles] = True
        return tiles

    def put(self, tiles: np.ndarray, values: np.ndarray, readable: np.ndarray) -> None:
        self._set(tiles[readable], values[readable])
        self.unreadable[tiles[~readable]] = True
        self._unsaved.append(tiles[readable])
        if self.done == len(self.plan) or time.monotonic() - self._saved_at > _SAVED_EVERY_S:
            self.save()

    def save(self) -> None:
        """Cache the features that have come since the last call."""
        unsaved = self._unsaved
        self._unsaved = []
        self._saved_at = time.monotonic()
        if any(len(tiles) for tiles in unsaved):
            tiles = np.concatenate(unsaved)
            self._cache.add_part(self._key, [tiles, self.values[tiles]])

    def _set(self, tiles: np.ndarray, values: np.ndarray) -> None:
        if not self.values.shape[1]:
            self.values = np.zeros((len(self.plan), values.shape[1]), np.float32)
        self.values[tiles] = values
        self.known[tiles] = True


class FeatureWorker:
    """The thread that fills a session's `Features`. It loads the network once, if it needs it."""

    def __init__(self, model: Model, compute: Compute) -> None:
        self.slides: list[Features] = []
        self.batches = 0
        self._model = model
        self._run_options = RunOptions.in_process(compute)
        self._wanted = threading.Event()
        self._is_closed = False
        self._error: str | None = None
        self._pace = deque[tuple[float, int]](maxlen=_TIMED_BATCHES)
        self._thread = threading.Thread(target=self._work, name="wsikit-teach", daemon=True)
        self._thread.start()
        atexit.register(self.close)

    def add(self, features: Features) -> None:
        self.slides = [*self.slides, features]
        self._wanted.set()

    def remove(self, features: Features) -> None:
        self.slides = [each for each in self.slides if each is not features]

    def status(self) -> Status:
        slides, pace, left = self.slides, self._pace.copy(), None
        done, total = sum(it.done for it in slides), sum(len(it.plan) for it in slides)
        if len(pace) > 3:
            seconds, tiles = pace[-1][0] - pace.popleft()[0], sum(count for _, count in pace)
            left = (total - done) * seconds / tiles
        error = self._error or next(filter(None, (each.error for each in slides)), None)
        return Status(done, total, 0 if done == total else left, error)

    def stop(self) -> None:
        """It does not wait, since the garbage collector may call it on any thread."""
        self._is_closed = True
        self._wanted.set()

    def close(self) -> None:
        self.stop()
        self._thread.join()

    def _work(self) -> None:
        try:
            with Runner(self._run_options, RunSettings(self._model)) as runner:
                while self._wanted.wait() and not self._is_closed:
                    self._wanted.clear()
                    self._pace.clear()
                    deque(runner.run(self._jobs(runner.scoring), self._stop_if_closed), maxlen=0)
            self._stop_if_closed()
        except Exception as error:
            self._error = str(error) if isinstance(error, WsikitError) else repr(error)
        finally:
            for each in self.slides:
                each.save()
            atexit.unregister(self.close)

    def _stop_if_closed(self) -> None:
        if self._is_closed:
            raise WsikitError("The session is closed.")

    def _jobs(self, jobs: ScoringJobs) -> Iterator[Job[None]]:
        """Each batch is chosen only when there is room for it, so new examples go first."""
        count = _TILES_AT_ONCE[self._run_options.compute.resolved().device]
        while True:
            batches = ((it, it.take(urgency, count)) for urgency in range(3) for it in self.slides)
            if (batch := next((it for it in batches if len(it[1])), None)) is None:
                return
            yield self._compute(jobs, *batch)

    def _compute(self, jobs: ScoringJobs, features: Features, tiles: np.ndarray) -> Job[None]:
        try:
            [scores] = yield from jobs.score([features.plan.select(tiles)], explains=False)
        except WsikitError as error:
            features.error = str(error)
            return
        features.put(tiles, scores.values, scores.readable)
        self._pace.append((time.monotonic(), len(tiles)))
        self.batches += 1
