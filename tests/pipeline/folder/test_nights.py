"""After any sequence of changes, outages and kills, a folder's tables are those of a fresh run."""

import os
import shutil
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

import wsikit
from tests.builders import tissue_on_glass, write_svs
from tests.pipeline.running import Heard, run, summary
from wsikit.results.corrections.file import correct_regions, read_corrections

EXAMPLES = int(os.environ.get("WSIKIT_NIGHTS_EXAMPLES", "4"))
KINDS = ["stroma", "tumor"] * 4
PLACES = [f"{site}/{patient}_{block}.svs" for site in "ab" for patient in "PQ" for block in "12"]
ANCHORS = "a/R_0.svs", "b/R_9.svs"
"""They stay, since a listing that keeps no slide is another batch, and an empty folder is away."""
OUTLINE = np.array([[0, 0], [128, 0], [128, 128], [0, 128]], float)

picks = st.integers(0, 99)


class Killed(BaseException):
    pass


class KillAt(Heard):
    """Ends a run at its nth report, and keeps the folder as `kill -9` would have left it."""

    def __init__(self, reports, out, kept):
        super().__init__()
        self.reports, self.out, self.kept = reports, out, kept

    def log_event(self, name, facts):
        self.reports -= 1
        if self.reports == 0:
            # Other threads go on writing drafts, which are hidden.
            shutil.copytree(self.out, self.kept, ignore=shutil.ignore_patterns(".*-draft*"))
            raise Killed


@pytest.fixture(scope="module")
def scans(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scans")
    contents = []
    for number, kind in enumerate([*KINDS, "stroma", "stroma"]):
        pixels = tissue_on_glass((384, 256), (0, 0, 256, 128), kind=kind, seed=number)
        contents.append(write_svs(folder / f"{number}.svs", pixels).read_bytes())
    return contents


def tables(out):
    """Both tables, less the names of results, which are never changed once they are given."""
    slides = [
        {key: cell for key, cell in row.items() if key != "result" and "review" not in key}
        for row in summary(out)
    ]
    has_patients = (out / "patient-labels.csv").exists()
    return slides, summary(out, "patient-labels.csv") if has_patients else []


class Archive(RuleBasedStateMachine):
    def __init__(self, root, model, scans, by_table):
        super().__init__()
        self.root, self.model, self.scans, self.by_table = root, model, scans, by_table
        self.slides, self.out = root / "slides", root / "out"
        self.scan_at = dict(zip(ANCHORS, (-1, -2), strict=True))
        self.patient_at = dict.fromkeys(ANCHORS, "R")
        self.marked = set()
        self.is_settled = False

    @initialize(count=st.integers(1, 3))
    def start(self, count):
        for pick in range(count):
            self.add(pick * 3, pick)
        self.night()

    def lay_out(self):
        shutil.rmtree(self.slides, ignore_errors=True)
        for place, scan in self.scan_at.items():
            (self.slides / place).parent.mkdir(parents=True, exist_ok=True)
            (self.slides / place).write_bytes(self.scans[scan])
        lines = [f"slides/{place},{self.patient_at[place]}" for place in self.scan_at]
        (self.root / "slides.csv").write_text("\n".join(["path,patient", *lines]))

    def classify(self, out, **options):
        if self.by_table:
            return run(self.root / "slides.csv", self.model, out, **options)
        return run(self.slides, self.model, out, patient_pattern=r"(\w)_\d\.svs", **options)

    def used(self, pick):
        places = [place for place in self.scan_at if place not in ANCHORS]
        return places[pick % len(places)]

    def free_place(self, pick):
        places = [place for place in PLACES if place not in self.scan_at]
        return places[pick % len(places)]

    def free_scan(self, pick):
        unused = [scan for scan in range(len(KINDS)) if scan not in self.scan_at.values()]
        return unused[pick % len(unused)]

    def has_slides(self):
        return len(self.scan_at) > len(ANCHORS)

    def put(self, place, scan):
        self.scan_at[place] = scan
        self.patient_at.setdefault(place, place[2])
        self.is_settled = False

    @precondition(lambda self: len(self.scan_at) < 6)
    @rule(place=picks, scan=picks)
    def add(self, place, scan):
        self.put(self.free_place(place), self.free_scan(scan))

    @precondition(has_slides)
    @rule(old=picks, new=picks)
    def rename(self, old, new):
        place = self.free_place(new)
        self.put(place, self.scan_at.pop(self.used(old)))

    @precondition(has_slides)
    @rule(first=picks)
    def swap(self, first):
        one, other = self.used(first), self.used(first + 1)
        scan = self.scan_at[one]
        self.put(one, self.scan_at[other])
        self.put(other, scan)

    @precondition(has_slides)
    @rule(place=picks, scan=picks)
    def rescan(self, place, scan):
        self.put(self.used(place), self.free_scan(scan))

    @precondition(has_slides)
    @rule(place=picks)
    def withdraw(self, place):
        del self.scan_at[self.used(place)]
        self.is_settled = False

    @precondition(lambda self: self.by_table and self.has_slides())
    @rule(place=picks, patient=st.sampled_from(["", "P", "Q"]))
    def refile(self, place, patient):
        self.patient_at[self.used(place)] = patient
        self.is_settled = False

    @precondition(lambda self: self.is_settled and self.has_slides())
    @rule(place=picks)
    def mark_and_review(self, place):
        place = self.used(place)
        store = self.store_of(self.out, place)
        if self.scan_at[place] not in self.marked:
            correct_regions(wsikit.open_result(store), [OUTLINE], "tumor")
        wsikit.review(store, "accepted")
        self.marked.add(self.scan_at[place])

    @precondition(has_slides)
    @rule(place=picks)
    def night_in_mid_copy(self, place):
        self.lay_out()
        file = self.slides / self.used(place)
        os.truncate(file, file.stat().st_size // 2)
        self.classify(self.out)
        self.is_settled = False

    @precondition(lambda self: self.is_settled)
    @rule(part=st.sampled_from(["", "a"]), leaves_mount_point=st.booleans())
    def night_of_outage(self, part, leaves_mount_point):
        slides, patients = tables(self.out)
        away = (self.slides / part).rename(self.root / "away")
        if leaves_mount_point or part:
            (self.slides / part).mkdir()
        shutil.rmtree(away)
        self.classify(self.out)
        slides_now, patients_now = tables(self.out)
        assert patients_now == patients
        for before, now in zip(slides, slides_now, strict=True):
            is_away = f"/slides/{part}" in now["path"]
            assert ("could not be checked" in now["notes"]) == is_away
            assert now | {"notes": ""} == before | {"notes": ""}
        self.night()

    @rule(reports=st.integers(1, 3))
    def killed_night(self, reports):
        self.lay_out()
        kept = self.root / "as-killed"
        with suppress(Killed):
            self.classify(self.out, progress=KillAt(reports, self.out, kept))
        if kept.exists():
            shutil.rmtree(self.out)
            kept.rename(self.out)
        self.is_settled = False

    @precondition(lambda self: not self.is_settled)
    @rule(shards=st.sampled_from([[None], ["1/2", "2/2"], ["2/2", "1/2"]]))
    def night(self, shards=(None,)):
        self.lay_out()
        for shard in shards:
            self.classify(self.out, shard=shard)
        self.is_settled = True
        rows = summary(self.out)
        assert [row["path"] for row in rows] == [
            str(self.slides / at) for at in sorted(self.scan_at)
        ]
        for place, row in zip(sorted(self.scan_at), rows, strict=True):
            is_marked = self.scan_at[place] in self.marked
            result = wsikit.open_result(self.out / row["result"])
            assert len(read_corrections(result)) == is_marked
            assert (row.get("review") == "accepted") == is_marked

    def store_of(self, out, place):
        [row] = [row for row in summary(out) if row["path"] == str(self.slides / place)]
        return out / row["result"]

    def teardown(self):
        if not self.out.exists():
            return
        self.night()
        fresh = self.root / "fresh"
        self.classify(fresh)
        for place, scan in self.scan_at.items():
            if scan in self.marked:
                correct_regions(wsikit.open_result(self.store_of(fresh, place)), [OUTLINE], "tumor")
        assert tables(self.out) == tables(fresh)


@pytest.mark.parametrize("by_table", [True, False])
def test_the_tables_are_those_of_a_fresh_run(by_table, scans, tiny_model, tmp_path_factory):
    @seed(24)
    def archive():
        return Archive(tmp_path_factory.mktemp("archive"), tiny_model, scans, by_table)

    limits = settings(
        max_examples=EXAMPLES,
        stateful_step_count=12,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(archive, settings=limits)
