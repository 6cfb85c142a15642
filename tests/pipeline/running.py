"""What the tests of runs share."""

import csv

from tests.builders import tissue_on_glass, write_svs
from wsikit.pipeline import classify

IN_PROCESS = {"workers": 0, "device": "cpu", "precision": "fp32"}


def run(inputs, model, out, **options):
    return classify.classify(inputs, model, out, **IN_PROCESS | options)


def small_slide(path, seed=0, **options):
    """Nine tiles of tissue for the tiny model."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return write_svs(path, tissue_on_glass((512, 512), (0, 0, 384, 384), seed=seed), **options)


def summary(out, name="summary.csv"):
    with (out / name).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def statuses(out):
    return {row["path"].rpartition("/")[2]: row["status"] for row in summary(out)}


def stamps(out):
    """Changes if any store is written again."""
    return {file.parent.name: file.stat().st_mtime_ns for file in out.glob("*.zarr/zarr.json")}


def drafts(out):
    return list(out.glob(".*draft*"))


class Heard:
    def __init__(self):
        self.notes, self.steps = [], []

    def advance(self, task, done, total):
        self.steps.append((task, done, total))

    def note(self, message):
        self.notes.append(message)
