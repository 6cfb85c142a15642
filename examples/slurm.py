"""Classify an archive on SLURM, with one GPU for each job. It has not been run on a real cluster.

    pip install dask-jobqueue cryptography
    wsikit models fetch vit_b16 --to /shared/models/vit_b16
    python examples/slurm.py /shared/archive /shared/models/vit_b16 results

The nodes need this environment, the slides and the model under the same paths. Only this process
writes the results. Run it again after any stop, and it resumes.
"""

import argparse
import sys
from collections import Counter

from dask_jobqueue import SLURMCluster

import wsikit

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
for name in ("archive", "model", "out"):
    parser.add_argument(name)
parser.add_argument("--jobs", type=int, default=4)
parser.add_argument("--queue", default="gpu")
arguments = parser.parse_args()

with SLURMCluster(
    queue=arguments.queue,
    cores=12,
    processes=1,
    memory="32GB",
    walltime="24:00:00",
    job_extra_directives=["--gres=gpu:1"],
    job_script_prologue=["export HF_HUB_OFFLINE=1"],
    # A scheduler runs any code that it is sent. This makes keys for TLS, which only its jobs hold.
    security=True,
    shared_temp_directory=".",
    scheduler_options={"dashboard_address": "127.0.0.1:0"},
) as cluster:
    cluster.scale(jobs=arguments.jobs)
    rows = wsikit.classify(arguments.archive, arguments.model, arguments.out, scheduler=cluster)

print(dict(Counter(row.status for row in rows)))
sys.exit(any(row.went_wrong for row in rows))
