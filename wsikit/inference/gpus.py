"""Which GPUs torch can use, why it cannot use the others, and the one thread that uses them."""

import json
import os
import re
import shutil
import subprocess
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import TypeVar

from wsikit.errors import UsageError, WsikitError
from wsikit.interface.messages import Option

T = TypeVar("T")

_SURVEY = "import json, wsikit.inference.gpus as gpus; print(json.dumps(gpus.survey_gpus()))"
_BUILDS = "https://pytorch.org/get-started/locally"
_CPU_BUILD = f"This build of torch has no CUDA. To use the GPU, install one that has: {_BUILDS}."
_THREAD_NAME = "wsikit-gpu"
# The largest encoders have 4.5 GiB of weights, and need nearly as much again for a batch.
_MIB_PER_PROCESS = 10 * 1024
_CARD_FIELDS = "index,memory.free,compute_mode,mig.mode.current"
_FULL = re.compile("out of memory|STATUS_ALLOC_FAILED|ALLOCATION_FAILED")
_FAULT = re.compile("(CUDA|HIP) error|STATUS_EXECUTION_FAILED")

GPU_THREAD = ThreadPoolExecutor(1, _THREAD_NAME)
"""Every model of a process shares it, because MPS is not thread-safe. It starts on first use."""


def on_device(device: str, job: Callable[[], T]) -> T:
    """Run `job` on a thread that may use the device, and wait for it."""
    if device == "cpu" or threading.current_thread().name.startswith(_THREAD_NAME):
        return job()
    return GPU_THREAD.submit(job).result()


def usable_gpus(device: str) -> tuple[list[str], str | None]:
    """Return each usable GPU's value of CUDA_VISIBLE_DEVICES, and a note on any that is not.

    This process imports no torch and takes no CUDA context. If `device` is `cuda` and no GPU is
    usable, that is an error.
    """
    if device not in ("auto", "cuda"):
        return [], None
    indices, note = _survey_elsewhere()
    if device == "cuda" and not indices:
        raise no_such_device(device, note)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return [visible.split(",")[index] if visible else str(index) for index in indices], note


def processes_per_gpu() -> int:
    """Return how many processes the fullest GPU has room for: any number, with no nvidia-smi."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "")
    if "MIG-" in visible:
        return 1
    query = ["nvidia-smi", f"--query-gpu={_CARD_FIELDS}", "--format=csv,nounits"]
    try:
        answer = subprocess.run(query, capture_output=True, text=True, timeout=30)
    except OSError:
        return sys.maxsize
    except subprocess.TimeoutExpired:
        return 1
    cards = re.findall(r"^(\d+), (.+), (.+), (.+)$", answer.stdout, re.MULTILINE)
    chosen = [card for card in cards if card[0] in visible.split(",")] or cards
    return min((_room(free_mib, mode, mig) for _, free_mib, mode, mig in chosen), default=1)


def _room(free_mib: str, mode: str, mig: str) -> int:
    """Return how many processes one card takes, from nvidia-smi's words for it.

    Under MIG the memory is the whole card's and not the slice's, or `[Insufficient Permissions]`.
    """
    if mig == "Enabled" or mode != "Default" or not free_mib.isdigit():
        return 1
    return int(free_mib) // _MIB_PER_PROCESS


def is_out_of_memory(error: Exception) -> bool:
    """Return whether a GPU is full. MPS, cuBLAS and cuDNN say so with a plain RuntimeError."""
    if type(error).__name__ == "OutOfMemoryError":  # By name, so as not to import torch.
        return True
    return isinstance(error, RuntimeError) and bool(_FULL.search(str(error)))


def is_device_fault(error: Exception) -> bool:
    """Return whether a GPU has failed in a way that lasts as long as this process."""
    return isinstance(error, RuntimeError) and bool(_FAULT.search(str(error)))


def device_failed(error: Exception) -> WsikitError:
    cause = str(error).splitlines()[0]
    return WsikitError(
        f"The GPU failed ({cause}), and this process cannot use it again. Finished work is kept: "
        "run the command again to resume, or restart Python first."
    )


@contextmanager
def wording_gpu_errors(
    when_full: str = f"Free the GPU, or use {Option('device', 'cpu')}.",
) -> Iterator[None]:
    """Turn a full or a failed GPU into an error that gives the mend. It also decorates."""
    try:
        yield
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise WsikitError(f"The GPU ran out of memory. {when_full}") from None
        if is_device_fault(error):
            raise device_failed(error) from error
        raise


def no_such_device(device: str, note: str | None) -> UsageError:
    cause = f"{note} Or use" if note else "torch finds no such device here. Use"
    return UsageError(f"{Option('device', device)}: {cause} {Option('device', 'cpu')}.")


def survey_gpus() -> tuple[list[int], str | None]:
    """Return the indices of the CUDA devices that torch can use, and what ails the rest."""
    import torch

    # Torch warns of both faults, over many lines and only once.
    with warnings.catch_warnings(record=True, action="always") as warned:
        if not torch.cuda.is_available():
            return [], _why_no_cuda(str(warned[0].message) if warned else None)
        indices = range(torch.cuda.device_count())
        usable = [index for index in indices if _has_kernels(index)]
        others = [_describe_card(index) for index in indices if index not in usable]
    if not others:
        return usable, None
    return usable, (
        f"This torch, built for CUDA {torch.version.cuda}, has no kernels for the "
        f"{' or the '.join(dict.fromkeys(others))}. Install a build that has them, such as the one "
        f"for CUDA 12.6 on an older GPU or the latest on a new one: {_BUILDS}."
    )


def _why_no_cuda(warning: str | None) -> str | None:
    """Return a note for a machine that seems to have a GPU, from torch's warning if it gave one."""
    import torch

    if warning is None and not _expects_nvidia():
        return None
    if torch.version.cuda is None:
        return _CPU_BUILD
    cause = "it finds no GPU" if warning is None else re.split(r"\.\s", warning)[0]
    return (
        f"This torch, built for CUDA {torch.version.cuda}, cannot start ({cause}). Update the "
        "NVIDIA driver, or install a torch built for the CUDA version that nvidia-smi shows: "
        f"{_BUILDS}."
    )


def _describe_card(index: int) -> str:
    import torch

    major, minor = torch.cuda.get_device_capability(index)
    return f"{torch.cuda.get_device_name(index)} (compute capability {major}.{minor})"


def _has_kernels(index: int) -> bool:
    """Return whether this build of torch has code for a GPU.

    Machine code runs on later GPUs of its own generation, and PTX on every later GPU.
    """
    import torch

    # An AMD build lists other names, and so matches nothing.
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    capability = torch.cuda.get_device_capability(index)
    return not built or any(
        (int(major), int(minor)) <= capability
        and (kind == "compute" or int(major) == capability[0])
        for kind, major, minor in built
    )


def _expects_nvidia() -> bool:
    """Return whether NVIDIA's driver is here, and its GPUs have not been hidden on purpose."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles")
    return not hidden and (Path("/dev/nvidiactl").exists() or bool(shutil.which("nvidia-smi")))


def may_have_gpu() -> bool:
    """Return False if there is plainly no GPU, without asking torch."""
    return sys.platform == "darwin" or _may_have_cuda()


def _may_have_cuda() -> bool:
    # AMD's driver, the one that WSL passes through, and a Jetson's.
    drivers = "/dev/kfd", "/dev/dxg", "/dev/nvmap"
    return sys.platform == "win32" or any(map(os.path.exists, drivers)) or _expects_nvidia()


def _survey_elsewhere() -> tuple[list[int], str | None]:
    """Return `survey_gpus()` from a process of its own, unless there is plainly no GPU."""
    if version("torch").endswith("+cpu"):
        return [], _CPU_BUILD if _expects_nvidia() else None
    if not _may_have_cuda():
        return [], None
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    command = [sys.executable, "-P", "-c", _SURVEY]
    answer = subprocess.run(command, capture_output=True, text=True, env=environment, check=False)
    if answer.returncode:
        cause = (answer.stderr.strip().splitlines() or ["it crashed"])[-1]
        return [], f"Torch could not look for GPUs ({cause}). Check the driver with nvidia-smi."
    return tuple(json.loads(answer.stdout.splitlines()[-1]))
