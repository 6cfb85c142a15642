"""Run tasks on the workers of a Dask cluster."""

import asyncio
import os
import threading
import time
import uuid
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from dataclasses import dataclass, field, replace

from distributed import Client, KilledWorker, Worker, get_worker

import wsikit
from wsikit.errors import WsikitError
from wsikit.pipeline.execution.executor import WorkerDiedError, task_threads
from wsikit.pipeline.execution.runtime import (
    DeviceFaultError,
    FatalError,
    Runtime,
    T,
    Task,
    UnfitWorkerError,
)
from wsikit.pipeline.execution.watchdog import exit_after
from wsikit.pipeline.settings import RunSettings

_COUNT_EVERY_S = 2
_NOTE_EMPTY_AFTER_S = 30
_RELEASE_TIMEOUT_S = 5
_ABANDONED_AFTER_S = 600
_LOST = "The connection to the Dask scheduler was lost."

_attaching = threading.Lock()


@dataclass(frozen=True)
class _Run:
    """Goes with every task, since a worker may join or restart at any time."""

    settings: RunSettings
    timeout_s: float
    version: str = wsikit.__version__
    key: str = field(default_factory=lambda: uuid.uuid4().hex)


class Cluster:
    """A worker that cannot run the model is retired: it gets no more tasks from this run."""

    def __init__(
        self, client: Client, settings: RunSettings, timeout_s: float, *, local: bool
    ) -> None:
        self.timeout_s, self.workers, self.capacity = timeout_s, 1, 2
        self._client, self._run, self._local = client, _Run(settings, timeout_s), local
        self._threads: dict[str, int] = {}
        self._retired: dict[str, WsikitError] = {}
        self._notes: list[str] = []
        self._most_workers = 0
        self._counted_at = 0.0
        self._manned_at = time.monotonic()
        self._said_empty = False

    def submit(self, task: Task[T]) -> Future[T]:
        loop = self._client.loop.asyncio_loop  # type: ignore[union-attr]
        return asyncio.run_coroutine_threadsafe(self._answer(task), loop)

    def poll(self) -> str | None:
        """Follow workers as they come and go."""
        now = time.monotonic()
        if now - self._counted_at < _COUNT_EVERY_S:
            return self._notes.pop(0) if self._notes else None
        self._counted_at = now
        try:
            self._threads = self._client.nthreads()
        except Exception as error:
            raise _lost(_LOST) from error
        self._most_workers = max(self._most_workers, len(self._threads))
        if fit := self._fit_workers():
            self._manned_at, self._said_empty, self.workers = now, False, len(fit)
            # One task more than a worker can run hides the round trip to the scheduler.
            self.capacity = sum(task_threads(self._threads[each]) + 1 for each in fit)
        elif self._local and now - self._manned_at > max(self.timeout_s, 300):
            raise _lost("The worker processes did not start again.")
        elif now - self._manned_at > _NOTE_EMPTY_AFTER_S and not self._said_empty:
            self._said_empty = True
            return "Waiting for a Dask worker."
        return None

    def close(self) -> None:
        """The user's workers outlive the run, and must not keep its network."""
        if not self._local:
            with suppress(Exception):
                self._client.sync(self._release, callback_timeout=_RELEASE_TIMEOUT_S)

    async def _release(self) -> None:
        await self._client.run(_release_runtime, self._run.key, on_error="ignore")

    def _fit_workers(self) -> list[str]:
        return [address for address in self._threads if address not in self._retired]

    async def _answer(self, task: Task[T]) -> T:
        """Runs on the client's event loop, so no thread waits for a task."""
        while True:
            allowed = self._fit_workers() if self._retired else None
            if allowed == []:
                if len(self._threads) >= self._most_workers:
                    raise FatalError(next(iter(self._retired.values())))
                await asyncio.sleep(_COUNT_EVERY_S)
                continue
            key = task.function.__name__, uuid.uuid4().hex
            future = self._client.submit(_run_on_worker, task, self._run, key=key, workers=allowed)
            answer = asyncio.ensure_future(future)
            try:
                # A task that is kept to workers that have all gone would wait for ever.
                while not answer.done() and (not allowed or self._threads.keys() & allowed):
                    await asyncio.wait([answer], timeout=_COUNT_EVERY_S)
                if answer.done():
                    return answer.result()
            except UnfitWorkerError as error:
                self._retire(*error.args)
            except KilledWorker as error:
                mend = " Copy it again, or convert it." if task.files else ""
                crash = task.failure(f"its worker crashed or ran out of memory.{mend}")
                raise WorkerDiedError(str(crash)) from error
            except (WsikitError, FatalError):
                raise
            except CancelledError as error:
                raise _lost(_LOST) from error
            except Exception as error:
                raise _lost(
                    f"A worker could not run a task ({error!r}). "
                    f"Each needs wsikit {self._run.version}."
                ) from error
            finally:
                answer.cancel()
                future.release()

    def _retire(self, fault: WsikitError, address: str) -> None:
        is_new = address not in self._retired
        self._retired[address] = fault
        if is_new and self._fit_workers():
            self._notes.append(f"The worker at {address} is retired, and the rest go on. {fault}")


def _lost(cause: str) -> FatalError:
    return FatalError(WsikitError(f"{cause} Finished slides are kept: run the command again."))


def _run_on_worker(task: Task[T], run: _Run) -> T:
    worker = get_worker()
    if run.version != wsikit.__version__:
        raise _lost(
            f"The worker at {worker.address} has wsikit {wsikit.__version__}, and this run has "
            f"{run.version}. Install the same version on every worker."
        )
    try:
        return task.run(_runtime(worker, run))
    except UnfitWorkerError as error:
        raise UnfitWorkerError(*error.args, worker.address) from None
    except DeviceFaultError:
        os._exit(1)  # A new process takes this one's place, and can use the GPU.


def _runtimes(worker: Worker) -> dict[str, tuple[Runtime, float]]:
    """Each run's, with when it was last used."""
    return vars(worker).setdefault("wsikit_runtimes", {})


def _runtime(worker: Worker, run: _Run) -> Runtime:
    with _attaching:
        held, now = _runtimes(worker), time.monotonic()
        for key, (_, used_at) in list(held.items()):
            if key != run.key and now - used_at > _ABANDONED_AFTER_S:
                del held[key]  # A run that was killed could not release its own.
        if run.key in held:
            runtime, _ = held[run.key]
        else:
            # On the user's cluster, a thread stands for a core.
            threads = run.settings.compute.threads or worker.state.nthreads
            settings = replace(run.settings, compute=replace(run.settings.compute, threads=threads))
            runtime = Runtime(settings, lambda patience: exit_after(patience * run.timeout_s))
        held[run.key] = runtime, now
        return runtime


async def _release_runtime(key: str, dask_worker: Worker) -> None:
    with _attaching:
        held = _runtimes(dask_worker).pop(key, None)
    if held:
        await asyncio.to_thread(held[0].close)
