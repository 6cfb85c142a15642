"""Classify an archive on SLURM, with one GPU for each job.

    pip install dask-jobqueue
    wsikit models fetch vit_b16 --to /shared/models/vit_b16
    python examples/slurm.py /shared/archive /shared/models/vit_b16 results

The nodes need this environment, the slides and the model under the same paths. Only this process
writes the results. Run it again after any stop, and it resumes. It is tested against stand-ins for
SLURM's commands, and has not been run on a real cluster.
"""

import argparse
import subprocess
import sys
import threading
from collections import Counter

from dask_jobqueue import SLURMCluster

import wsikit

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
for name in ("archive", "model", "out"):
    parser.add_argument(name)
parser.add_argument("--jobs", type=int, default=4)
parser.add_argument("--queue", default="gpu")
parser.add_argument("--check-every", type=float, default=60, help="seconds between calls of squeue")
arguments = parser.parse_args()


def replace_ended_jobs(cluster, finished):
    """Dask never replaces a job that is cancelled or reaches its walltime.

    Nor would `cluster.adapt()` do, since wsikit queues only as many tasks as its workers can take.
    """
    while not finished.wait(arguments.check_every):
        jobs = dict(cluster.workers)
        queue = subprocess.run(["squeue", "--me", "-h", "-o", "%i"], capture_output=True, text=True)
        for name, job in jobs.items():
            if queue.returncode == 0 and job.job_id not in queue.stdout.split():
                cluster.workers.pop(name, None)
        cluster.scale(jobs=arguments.jobs)


with SLURMCluster(
    queue=arguments.queue,
    cores=12,
    processes=1,
    memory="32GB",
    walltime="24:00:00",
    job_extra_directives=["--gres=gpu:1"],
    job_script_prologue=["export HF_HUB_OFFLINE=1"],
    worker_extra_args=["--no-dashboard", "--dashboard-address", "127.0.0.1:0"],
    # A scheduler runs any code that it is sent. This makes keys for TLS, which only its jobs hold.
    security=True,
    shared_temp_directory=".",
    scheduler_options={"dashboard_address": "127.0.0.1:0"},
) as cluster:
    cluster.scale(jobs=arguments.jobs)
    finished = threading.Event()
    keeper = threading.Thread(target=replace_ended_jobs, args=(cluster, finished))
    keeper.start()
    try:
        rows = wsikit.classify(arguments.archive, arguments.model, arguments.out, scheduler=cluster)
    finally:
        finished.set()
        keeper.join()

print(dict(Counter(row.status for row in rows)))
sys.exit(any(row.went_wrong for row in rows))
