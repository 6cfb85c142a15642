"""Start and stop a local Dask cluster on loopback, or join the user's."""

import logging
import multiprocessing
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from types import ModuleType
from typing import Any

import dask
from dask.system import cpu_count
from distributed import Client, Nanny, Scheduler, Security, SpecCluster, Worker
from distributed.system import MEMORY_LIMIT

from wsikit.errors import WsikitError
from wsikit.inference.compute import Compute
from wsikit.inference.gpus import processes_per_gpu, usable_gpus
from wsikit.interface.progress import Progress
from wsikit.pipeline.execution.cluster import Cluster
from wsikit.pipeline.execution.executor import task_threads
from wsikit.pipeline.settings import RunSettings

_CORES_PER_WORKER = 4
_BYTES_PER_WORKER, _BYTES_PER_GPU_WORKER = 2 * 2**30, 4 * 2**30
_MAX_WORKERS_PER_GPU = 4
_LOOPBACK = {"host": "127.0.0.1", "dashboard": False, "dashboard_address": "127.0.0.1:0"}
_LOCAL_CONFIG = {
    "distributed.scheduler.allowed-failures": 0,
    # Else Dask closes a nanny for good if its worker is between two restarts 15 s after a death.
    "distributed.deploy.lost-worker-timeout": 10**9,
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    "distributed.worker.profile.enabled": False,
    "distributed.worker.multiprocessing-method": "spawn",
    # Dask's default makes malloc return every tensor to the system, and limits OpenMP to a thread.
    "distributed.nanny.pre-spawn-environ": {},
    "distributed.admin.low-level-log-length": 10,
    "distributed.diagnostics.computations.max-history": 1,
    "distributed.diagnostics.computations.nframes": 0,
    "distributed.diagnostics.nvml": False,
}


@contextmanager
def open_cluster(
    settings: RunSettings,
    workers: int | None,
    address: object,
    timeout_s: float,
    progress: Progress,
    remote: bool = False,
) -> Iterator[Cluster]:
    if address is not None:
        with _join(address) as client:
            progress.note(f"Joined the Dask scheduler at {client.scheduler.address}.")
            yield Cluster(client, settings, timeout_s, local=False)
        return
    gpus, note = usable_gpus(settings.compute.device)
    if note:
        progress.note(note if gpus else f"Running on the CPU. {note}")
    if note and not gpus:  # Else every worker would say it again.
        settings = replace(settings, compute=replace(settings.compute, device="cpu"))
    count = workers or default_workers(settings.compute.device, len(gpus))
    cores = max(cpu_count() // count, 1)
    where = f" on {len(gpus)} GPU{'s' * (len(gpus) > 1)}" if gpus else ""
    progress.note(
        f"Starting {count} worker{'s' * (count > 1)}{where} with {cores} "
        f"core{'s' * (cores > 1)}{' each' * (count > 1)}."
    )
    with _start(count, task_threads(cores, remote), gpus) as client:
        settings = replace(settings, compute=replace(settings.compute, threads=cores))
        yield Cluster(client, settings, timeout_s, local=True)


def default_workers(device: str, gpu_count: int) -> int:
    """A split of the cores and memory that this process may use.

    One process's readers share the GIL, and cannot fill a fast GPU, so each GPU gets several.
    """
    if gpu_count:
        fitting = min(cpu_count() // _CORES_PER_WORKER, MEMORY_LIMIT // _BYTES_PER_GPU_WORKER)
        each = min(fitting // gpu_count, _MAX_WORKERS_PER_GPU, processes_per_gpu())
        return max(each, 1) * gpu_count
    if sys.platform == "darwin" and Compute(device).resolved().device == "mps":
        return 1
    return max(min(cpu_count() // _CORES_PER_WORKER, MEMORY_LIMIT // _BYTES_PER_WORKER), 1)


def _join(address: object) -> Client:
    try:
        return Client(address, set_as_default=False, direct_to_workers=False)
    except (OSError, ValueError) as error:
        raise WsikitError(
            f"No Dask scheduler answers at {address}. Give the address that `dask scheduler` "
            "printed, such as tcp://127.0.0.1:8786."
        ) from error


@contextmanager
def _start(count: int, threads: int, gpus: list[str]) -> Iterator[Client]:
    with ExitStack() as stack:
        stack.enter_context(dask.config.set(_LOCAL_CONFIG))
        stack.enter_context(_main_hidden())
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="wsikit-dask-"))
        # A scheduler runs any code that it is sent, and every user of a server reaches loopback.
        security = Security.temporary()
        shared = _LOOPBACK | {"local_directory": scratch, "protocol": "tls", "security": security}
        # Dask pauses a worker near its memory limit, for ever if it has nothing to spill.
        options = shared | {"nthreads": threads, "memory_limit": 0, "worker_class": _LocalWorker}
        options |= {"silence_logs": logging.CRITICAL}
        workers = {
            index: {
                "cls": Nanny,
                "options": options
                | {"env": {"CUDA_VISIBLE_DEVICES": gpus[index % len(gpus)]} if gpus else {}},
            }
            for index in range(count)
        }
        scheduler = {"cls": Scheduler, "options": shared | {"port": 0}}
        cluster = stack.enter_context(
            SpecCluster(workers, scheduler, security=security, silence_logs=logging.CRITICAL)
        )
        client = stack.enter_context(Client(cluster, set_as_default=False))
        stack.callback(_kill_workers, cluster)
        yield client


def _kill_workers(cluster: SpecCluster) -> None:
    """Workers hold nothing worth saving, and a busy one would keep Dask waiting for it."""
    for nanny in cluster.workers.values():
        nanny.close_gracefully("wsikit-finished")
        if nanny.process is not None and nanny.process.process is not None:
            cluster.sync(nanny.process.process.kill)


class _LocalWorker(Worker):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        # Ctrl-C reaches every process of the terminal, and only the driver should answer it.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        # Nothing forks here. But Blosc and tqdm make semaphores, and under any other method Python
        # complains of them once this process is killed.
        if sys.platform != "win32":
            multiprocessing.set_start_method("fork", force=True)
        super().__init__(*arguments, **options)


@contextmanager
def _main_hidden() -> Iterator[None]:
    """A spawned process runs its parent's script again, unless it cannot tell which that is."""
    main = sys.modules["__main__"]
    if not (getattr(main, "__file__", None) or getattr(main, "__spec__", None)):
        yield
        return
    stand_in = ModuleType("__main__")
    vars(stand_in).update({k: v for k, v in vars(main).items() if not k.startswith("__")})
    sys.modules["__main__"] = stand_in
    try:
        yield
    finally:
        sys.modules["__main__"] = main
