"""Start and watch real processes, whose workers misbehave as `faulty_decoder` says."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

PATIENCE_S = 400
PRELOAD = Path(__file__).with_name("faulty_decoder.py")


def until(condition, process=None):
    deadline = time.monotonic() + PATIENCE_S
    while not (answer := condition()):
        assert time.monotonic() < deadline, "it never happened"
        assert process is None or process.poll() is None, log_of(process)
        time.sleep(0.1)
    return answer


def spawn(*arguments, env=None, **options):
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env=os.environ | {"DASK_DISTRIBUTED__WORKER__PRELOAD": repr([str(PRELOAD)])} | (env or {}),
        start_new_session=True,
        **{"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True} | options,
    )


def end(process):
    with suppress(ProcessLookupError), process:
        os.killpg(process.pid, signal.SIGKILL)


def log_of(process):
    return process.communicate(timeout=PATIENCE_S)[0]


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
