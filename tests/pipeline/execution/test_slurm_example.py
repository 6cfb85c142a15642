"""examples/slurm.py against stand-ins for SLURM's commands, which run each job on loopback."""

import os
import signal
from contextlib import suppress
from pathlib import Path

import pytest

from tests.pipeline.execution.spawning import end, log_of, spawn, until
from tests.pipeline.running import small_slide, statuses

pytest.importorskip("dask_jobqueue")

EXAMPLE = Path(__file__).parents[3] / "examples/slurm.py"
# The first job never leaves the queue by itself.
COMMANDS = {
    "sbatch": """cp "$1" "job$$.sh"; [ -s jobs ] || echo "sleep 999" > "job$$.sh"
        setsid bash "job$$.sh" >/dev/null 2>&1 & echo $! | tee -a jobs""",
    "squeue": "for job in $(cat jobs); do [ -e ended$job ] || echo $job; done",
    "scancel": 'touch "ended$1"; kill -9 -- "-$1"; true',
}


def test_a_job_that_is_cancelled_while_queued_or_running_is_replaced(tiny_model, tmp_path):
    for name, text in COMMANDS.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{text}\n")
        (tmp_path / name).chmod(0o755)
    (stall := small_slide(tmp_path / "in/a.svs").with_suffix(".shut")).touch()
    (listed := tmp_path / "jobs").touch()
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "DASK_JOBQUEUE__SLURM__INTERFACE": "lo"}

    def cancel_last():
        job = listed.read_text().split()[-1]
        until(lambda: os.getpgid(int(job)) == int(job))
        os.killpg(int(job), signal.SIGKILL)
        (tmp_path / f"ended{job}").touch()

    options = "--jobs", 1, "--check-every", 0.5
    driver = spawn(EXAMPLE, "in", tiny_model.folder, "out", *options, env=env, cwd=tmp_path)
    try:
        until(listed.read_text, driver)
        cancel_last()
        until((tmp_path / "in/a.reached").exists, driver)
        cancel_last()
        stall.unlink()
        log = log_of(driver)
    finally:
        end(driver)
        for job in listed.read_text().split():
            with suppress(ProcessLookupError):
                os.killpg(int(job), signal.SIGKILL)
    assert (driver.returncode, statuses(tmp_path / "out")) == (0, {"a.svs": "ok"}), log
    # Dask itself cancels a replacement that takes over 15 s to start, which is then replaced too.
    assert len(listed.read_text().split()) >= 3
