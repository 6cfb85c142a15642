"""Keep the workers fed with inputs, and tell the caller how it goes."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from queue import Empty, SimpleQueue

from wsikit.errors import WsikitError
from wsikit.pipeline.blocks import release_slides
from wsikit.pipeline.folder import Folder
from wsikit.pipeline.graph import Counted, Ended, Graph, ModelError, size_of
from wsikit.pipeline.quality import UNFITTED
from wsikit.pipeline.report import summarise
from wsikit.pipeline.resume import Input
from wsikit.pipeline.work import Work
from wsikit.pipeline.workers import POLL_S, InProcess, Placement, Workers
from wsikit.progress import Progress

_MAX_SLIDES_AT_ONCE = 64
_BUNDLE_FILES, _BUNDLE_BYTES = 32, 2**21
_SUMMARY_EVERY_S = 60


@contextmanager
def open_workers(
    work: Work, placement: Placement, single: bool, progress: Progress
) -> Iterator[Workers]:
    chosen = placement.workers is not None or placement.scheduler is not None
    if placement.workers == 0 or (single and not chosen):
        try:
            yield InProcess(work, placement.timeout_s)
        finally:
            release_slides()
        return
    from wsikit.pipeline.cluster import LostClusterError
    from wsikit.pipeline.launching import open_cluster

    try:
        with open_cluster(work, placement, progress) as cluster:
            yield cluster
    except LostClusterError as error:
        raise WsikitError(f"{error} Finished slides are kept: run the command again.") from error


class Driver:
    """Only the thread that calls `each` calls `progress`, so that it may raise to cancel."""

    def __init__(self, work: Work, workers: Workers, folder: Folder, progress: Progress) -> None:
        self._workers, self._progress = workers, progress
        self._news: SimpleQueue[Counted | Ended | Future] = SimpleQueue()
        self._pool = ThreadPoolExecutor(_MAX_SLIDES_AT_ONCE, "wsikit-slide")
        self.graph = Graph(work, workers, folder, self._news.put)

    def close(self) -> None:
        """Stop what is under way. When it returns, every draft is gone."""
        self._workers.stop.set()
        self._pool.shutdown(cancel_futures=True)
        self.graph.close()

    def each(
        self, job: Callable[[Sequence[Input]], object], inputs: Sequence[Input]
    ) -> Iterator[Counted | Ended]:
        """Run `job` on the inputs, a few bundles at a time, and yield the graph's news."""
        self._workers.check()
        waiting, running = _bundles(inputs, self._workers.slides_at_once()), 0
        while waiting or running:
            if note := self._workers.check():
                self._progress.note(note)
            while waiting and running < self._workers.slides_at_once():
                self._pool.submit(job, waiting.popleft()).add_done_callback(self._news.put)
                running += 1
            try:
                item = self._news.get(timeout=POLL_S)
            except Empty:
                continue
            if not isinstance(item, Future):
                yield item
            elif isinstance(error := item.exception(), ModelError):
                raise error.args[0]
            else:
                item.result()
                running -= 1


def drive(inputs: Sequence[Input], driver: Driver, folder: Folder, progress: Progress) -> None:
    """Run the inputs into the folder, whose ledger and summary follow."""
    planned_inputs = planned = done = ended = failed = 0
    unfitted = []
    summarised_at = time.monotonic()
    for news in driver.each(driver.graph.run, inputs):
        if isinstance(news, Counted):
            planned_inputs += news.inputs
            planned, done = planned + news.planned, done + news.done
            # Inputs that are not yet planned are taken to be like those that are.
            ahead = (len(inputs) - failed - planned_inputs) * planned / max(planned_inputs, 1)
            if planned:
                progress.advance("Tiles", done, planned + max(round(ahead), 0))
            continue
        ended += 1
        outcome, title = news.outcome, news.input.sample.title
        entry = news.input.entry.with_error(outcome if isinstance(outcome, WsikitError) else None)
        folder.record([entry])
        if isinstance(outcome, WsikitError):
            failed += 1
            progress.note(f"Failed: {entry.error}")
        elif outcome.unreadable_tiles:
            progress.note(f"Partial: {title} has {outcome.unreadable_tiles:,} unreadable tiles.")
        elif UNFITTED in outcome.flags and outcome.stain:
            unfitted.append((title, outcome.stain["unfitted_because"]))
        if len(inputs) > 1:
            progress.advance("Slides", ended, len(inputs))
        if time.monotonic() - summarised_at > _SUMMARY_EVERY_S + ended / 20:
            summarise(folder, report=False)
            summarised_at = time.monotonic()
    if failed and planned:
        progress.advance("Tiles", done, done)
    if unfitted:
        others = f" and {len(unfitted) - 1:,} more" if len(unfitted) > 1 else ""
        title, cause = unfitted[0]
        progress.note(f"The stain of {title}{others} was not fitted or normalised: {cause}.")


def _bundles(inputs: Sequence[Input], at_once: int) -> deque[list[Input]]:
    """Small files, and regions of one slide, share tasks: a task costs as much as a few tiles."""
    most = min(_BUNDLE_FILES, max(len(inputs) // (2 * at_once), 1))
    by_file: dict[Path, list[Input]] = {}
    for each in inputs:
        by_file.setdefault(each.sample.path, []).append(each)
    bundles: deque[list[Input]] = deque()
    size = 0.0
    for path, own in by_file.items():
        more = size_of(path)
        for start in range(0, len(own), most):
            part = own[start : start + most]
            if not bundles or len(bundles[-1]) + len(part) > most or size + more > _BUNDLE_BYTES:
                bundles.append([])
                size = 0
            bundles[-1] += part
            size += more
    return bundles
