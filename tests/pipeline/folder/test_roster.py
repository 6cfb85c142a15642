import json
import os
import shutil
import threading

import pytest

import wsikit
from tests.builders import corrupt_tile
from tests.pipeline.running import Heard, run, small_slide, stamps, statuses, summary
from tests.servers import WebServer
from wsikit.cohorts.samples import Sample
from wsikit.errors import UsageError, WsikitError
from wsikit.pipeline import summary as summaries
from wsikit.planning.selection import Shard
from wsikit.slides.remote import transfers

ALL_OK = {"misfiled.svs": "ok", "normal.svs": "ok", "other.svs": "ok"}


def patients(archive):
    rows = summary(archive / "out", "patient-labels.csv")
    return {row["patient"]: (row["label"], int(row["slides"])) for row in rows}


def list_only(archive, *lines, heading="path,patient"):
    (archive / "slides.csv").write_text("\n".join([heading, *(f"slides/{line}" for line in lines)]))


def test_a_misfiled_slide_counts_nowhere_once_its_row_is_gone_and_can_come_back(archive, night):
    out = archive / "out"
    table = (archive / "slides.csv").read_text()
    before = stamps(out)
    assert patients(archive)["Jones"] == ("tumor", 2)
    list_only(archive, "normal.svs,Jones", "other.svs,")
    night(dry_run=True, progress=(heard := Heard()))
    assert "Would withdraw 1, no longer listed: slides/misfiled.svs." in heard.notes
    night()
    assert patients(archive) == {"Jones": ("not tumor", 1)}
    assert len(wsikit.measure(out, level="slide")) == len(wsikit.info(out)) == 2
    assert "Withdrawn, and not in these counts: 1 slide." in (out / "report.html").read_text()

    (archive / "slides.csv").write_text(table)
    night()
    assert patients(archive)["Jones"] == ("tumor", 2)
    assert stamps(out)["misfiled.zarr"] == before["misfiled.zarr"]


def test_a_slide_that_only_its_folder_still_has_loses_its_patient(archive, night):
    list_only(archive, "normal.svs,Jones", "other.svs,Patel")
    night([archive / "slides.csv", archive / "slides"])
    assert statuses(archive / "out") == ALL_OK
    assert patients(archive)["Jones"] == ("not tumor", 1)


def test_the_table_of_patients_goes_with_the_last_id(archive, night):
    list_only(archive, "misfiled.svs,", "normal.svs,", "other.svs,")
    assert [row.header.source.patient for row in night()] == [None] * 3
    assert not (archive / "out/patient-labels.csv").exists()


def test_a_renamed_slide_keeps_its_result_and_shows_its_new_name(archive, night):
    arrays = archive / "out/normal.zarr/tiles/zarr.json"
    before = arrays.stat().st_mtime_ns, (archive / "out/normal.png").read_bytes()
    renamed = (archive / "slides/normal.svs").rename(archive / "slides/renamed.svs")
    [row] = night(renamed)
    assert (row.result.name, row.header.source.path) == ("normal.zarr", str(renamed))
    assert patients(archive)["Jones"] == ("tumor", 2)
    assert arrays.stat().st_mtime_ns == before[0]
    assert (archive / "out/normal.png").read_bytes() != before[1]


def test_separate_commands_add_up(archive, night):
    list_only(archive, "misfiled.svs,Jones", "normal.svs,Jones", "other.svs,Patel")
    night(where="patient=Patel")
    (archive / "retry.csv").write_text("path\nslides/normal.svs")
    night(archive / "retry.csv")
    small_slide(archive / "slides/next.svs")
    list_only(archive, "next.svs,Jones")
    night(progress=(heard := Heard()))
    assert any("Kept 3 as an earlier batch" in note for note in heard.notes)
    night()
    assert statuses(archive / "out") == ALL_OK | {"next.svs": "ok"}
    assert patients(archive)["Jones"] == ("tumor", 3)


def test_a_table_that_keeps_its_patients_was_corrected_unless_it_holds_batches(archive, night):
    def run_with(*lines):
        list_only(archive, *lines)
        night()
        return sorted(statuses(archive / "out"))

    run_with("misfiled.svs,Jones")
    assert run_with("normal.svs,Jones") == ["normal.svs"]
    assert patients(archive) == {"Jones": ("not tumor", 1)}
    assert run_with("other.svs,Patel") == ["normal.svs", "other.svs"]
    assert run_with("misfiled.svs,Patel") == sorted(ALL_OK)


def test_a_table_under_a_new_name_withdraws_only_if_the_old_one_is_gone(archive, night):
    list_only(archive, "normal.svs,Jones", "other.svs,Patel")
    renamed = shutil.copy(archive / "slides.csv", archive / "renamed.csv")
    night(renamed, dry_run=True, progress=(heard := Heard()))
    assert any("slides.csv lists: slides/misfiled.svs" in note for note in heard.notes)
    (archive / "slides.csv").unlink()
    (archive / "part.csv").write_text("path,patient\nslides/other.svs,Patel")
    night(archive / "part.csv")
    assert statuses(archive / "out") == ALL_OK
    night(renamed)
    assert patients(archive)["Jones"] == ("not tumor", 1)


def test_a_cases_only_slide_is_withdrawn_from_its_folder_but_not_the_last_of_all(archive, night):
    slides = archive / "slides"
    for name in ("misfiled", "normal"):
        (slides / name).mkdir()
        (slides / f"{name}.svs").rename(slides / name / f"{name}.svs")
    night(slides)
    (slides / "misfiled/misfiled.svs").unlink()
    assert not any(row.unchecked for row in night(slides))
    assert list(statuses(archive / "out")) == ["normal.svs", "other.svs"]
    (slides / "normal/normal.svs").unlink()
    (slides / "other.svs").unlink()
    assert [bool(row.unchecked) for row in night(slides)] == [True, True]


def test_a_ledger_of_an_earlier_release_withdraws_a_slide_and_keeps_its_batches(archive, night):
    ledger = archive / "out/.wsikit/ledger.jsonl"
    released_keys = "name", "slide", "path", "fingerprint", "patient", "table"
    lines = [json.loads(line) for line in ledger.read_text().splitlines() if line]
    as_released = "\n".join(json.dumps({key: line[key] for key in released_keys}) for line in lines)
    ledger.write_text(as_released)
    list_only(archive, "other.svs,Patel")
    night()
    assert statuses(archive / "out") == ALL_OK
    ledger.write_text(as_released)
    list_only(archive, "normal.svs,Jones")
    night()
    assert list(statuses(archive / "out")) == ["normal.svs", "other.svs"]


def test_ids_keep_their_results_while_their_folder_of_slides_is_empty(archive, night):
    (archive / "slides.csv").write_text("slide_id,patient\nmisfiled,Jones\nnormal,Jones\nother,P")
    night(slides=archive / "slides")
    for slide in list((archive / "slides").iterdir())[:2]:
        slide.unlink()
    assert sum(bool(row.unchecked) for row in night(slides=archive / "slides")) == 2
    assert statuses(archive / "out") == ALL_OK


def test_a_subfolder_that_is_gone_is_withdrawn_unless_it_was_a_mount(archive, night, monkeypatch):
    slides = archive / "slides"
    for name in ("misfiled", "normal"):
        (slides / name).mkdir()
        (slides / f"{name}.svs").rename(slides / name / f"{name}.svs")
    mount = slides / "normal"
    monkeypatch.setattr(os.path, "ismount", lambda path: str(path) == str(mount) and mount.exists())
    night(slides)
    shutil.rmtree(slides / "misfiled")
    shutil.rmtree(mount)
    assert [(row.path.name, bool(row.unchecked)) for row in night(slides)] == [
        ("other.svs", False),
        ("normal.svs", True),
    ]
    assert list(statuses(archive / "out")) == ["normal.svs", "other.svs"]


def test_a_path_that_the_folder_never_had_is_still_refused(archive, night):
    with pytest.raises(UsageError, match="no such file"):
        night([archive / "slides", archive / "slidse"])


def test_an_old_scans_store_is_used_nowhere(archive, night, tmp_path):
    out = archive / "out"
    (archive / "slides/misfiled.svs").write_bytes(b"half a copy")
    night()
    wsikit.export(out, tmp_path, "csv", progress=(heard := Heard()))
    assert sorted(file.stem for file in tmp_path.glob("*.csv")) == ["normal", "other"]
    assert "misfiled.zarr (it is of an earlier scan)" in heard.notes[0]
    assert len(wsikit.aggregate(out)) == len(wsikit.info(out)) == 2
    assert "earlier scan" in wsikit.info(out / "misfiled.zarr")[out / "misfiled.zarr"]["Status"]
    with pytest.raises(WsikitError, match="no longer current"):
        wsikit.export(out / "misfiled.zarr", tmp_path / "one.csv")
    with pytest.raises(WsikitError, match="no longer current"):
        wsikit.aggregate(out / "misfiled.zarr")


def test_a_partial_slide_is_whole_once_its_copy_is(archive, night):
    corrupt_tile(small_slide(archive / "slides/new.svs"), (10, 10))
    assert night(archive / "slides/new.svs")[0].status == "partial"
    assert night(small_slide(archive / "slides/new.svs"))[0].status == "ok"


def test_adding_a_slide_reads_no_other_row_again(archive, night, monkeypatch):
    night()
    opened = []
    read_header = summaries.read_header
    monkeypatch.setattr(summaries, "read_header", lambda at: opened.append(at) or read_header(at))
    night(small_slide(archive / "added.svs"))
    assert len({store.name for store in opened} - {"added.zarr"}) <= 1  # For the maps' caption.
    assert (archive / "out/report.html").read_text().count("data-webp=") == 4


@pytest.fixture
def server(archive, monkeypatch):
    monkeypatch.setattr(transfers, "PAUSES_S", (0,))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with WebServer(archive / "slides") as server:
        yield server


def test_an_expired_url_leaves_its_result_and_a_denied_one_fails_alone(archive, night, server):
    urls = [f"{server.url}/{name}?Signature=old" for name in ALL_OK]
    shutil.move(archive / "slides", server_files := archive / "served")
    server.folder = server_files
    before = [row.label for row in night(urls)]
    server.fault = lambda handler: None if "other" in handler.path else 403
    rows = night([f"{server.url}/denied.svs", *urls])
    assert [row.status for row in rows] == ["failed", "ok", "ok", "ok"]
    assert [row.label for row in rows[1:]] == before
    assert ["access is denied" in " ".join(row.notes) for row in rows] == [False, True, True, False]
    assert wsikit.measure(archive / "out")["status"].tolist().count("ok") == 5


def test_a_portals_sign_in_page_is_no_rescan(night, server):
    url = f"{server.url}/misfiled.svs"
    night(url)
    page = b"<!-- portal -->\n<!DOCTYPE html><title>Sign in</title>"
    server.fault = lambda handler: (200, {"Content-Type": "text/html"}, page)
    [row] = night(url)
    assert (row.status, row.label) == ("ok", "tumor")
    assert "is a web page" in row.unchecked


@pytest.mark.parametrize("is_silent", [False, True])
def test_a_server_that_is_down_is_not_asked_for_every_url(is_silent, archive, night, server):
    asked = set()
    released = threading.Event()

    def down(handler):
        asked.add(handler.path)
        if is_silent:
            released.wait()
        return 503

    server.fault = down
    urls = [f"{server.url}/{number}.svs" for number in range(100)]
    (archive / "urls.csv").write_text("\n".join(["path", *urls, "slides/other.svs"]))
    try:
        rows = night(archive / "urls.csv", timeout_s=0.5 if is_silent else 600)
    finally:
        released.set()
    assert [row.status for row in rows] == ["failed"] * 100 + ["ok"]
    assert len(asked) < 12
    assert "does not answer" in rows[99].error


def test_a_run_can_be_stopped_while_a_server_keeps_it_waiting(night, server):
    class Stop(Heard):
        def advance(self, *_):
            raise KeyboardInterrupt

    released = threading.Event()
    server.fault = lambda handler: released.wait() and 404
    try:
        with pytest.raises(KeyboardInterrupt):
            night(f"{server.url}/other.svs", progress=Stop())
    finally:
        released.set()


def test_shards_cover_every_input_once_and_keep_patients_whole(tmp_path):
    samples = [
        Sample(tmp_path / f"{n}", f"{n}", patient=f"P{n // 3}" * (n < 300) or None)
        for n in range(900)
    ]
    shares = [list(filter(Shard.parse(f"{number}/3").has, samples)) for number in (1, 2, 3)]
    assert sorted(sample.name for share in shares for sample in share) == sorted(
        map(str, range(900))
    )
    assert all(240 < len(share) < 360 for share in shares)
    assert sum(len({sample.patient for sample in share} - {None}) for share in shares) == 100


@pytest.mark.parametrize("shard", ["0/4", "5/4", "1", "a/b"])
def test_a_shard_is_numbered_from_one(shard, archive, tiny_model):
    with pytest.raises(UsageError, match="from 1"):
        run(archive / "slides", tiny_model, archive / "new", shard=shard)


def test_a_monitor_gets_json_and_a_reader_the_counts(archive, tiny_model, cli):
    (archive / "slides/misfiled.svs").unlink()
    (archive / "slides/damaged.svs").write_bytes(b"damaged")
    (archive / "slides/readme.txt").touch()
    options = "--model", tiny_model.folder, "--out", archive / "out", "--workers", 0
    options += "--log-format", "json"
    call = cli("classify", archive / "slides", *options, "--aggregate", "area:tumor:1%")
    events = {event["event"]: event for event in map(json.loads, call.err.splitlines())}
    assert (call.status, events["slide"]["status"]) == (1, "failed")
    assert events["withdrawn"]["slide"] == "slides/misfiled.svs"
    assert events["finished"]["outcomes"] == {"labelled": 2, "failed": 1}
    skipped = "skipped 2 finished inputs and 1 file of no slide format"
    assert f"2 labelled, 1 failed; {skipped}; withdrew 1" in call.out
    assert skipped in (archive / "out/report.html").read_text()

    refused = cli("classify", archive / "slides", *options)
    assert (refused.status, json.loads(refused.err.splitlines()[-1])["event"]) == (2, "error")


def test_a_review_reaches_the_summary_and_holds_for_that_result_alone(archive, night):
    out = archive / "out"

    def reviews():
        return [(row["review"], row["review_comment"]) for row in summary(out)]

    seen = summaries.read_rows(out)[0].result_key
    wsikit.review(out / "misfiled.zarr", "rejected", "=Not theirs", reviewer="AB", seen=seen)
    wsikit.review(out / "normal.zarr", "accepted")
    wsikit.review(out / "normal.zarr", comment="Pale")
    with pytest.raises(WsikitError, match="null character"):
        wsikit.review(out / "normal.zarr", comment="Cut\0 short")
    assert reviews() == [("rejected", "'=Not theirs"), ("accepted", "Pale"), ("", "")]
    small_slide(archive / "slides/misfiled.svs")
    night()
    assert reviews() == [("outdated", ""), ("accepted", "Pale"), ("", "")]
    with pytest.raises(WsikitError, match="has changed"):
        wsikit.review(out / "misfiled.zarr", "accepted", seen=seen)
    assert "Not theirs" in (out / "misfiled.reviews.json").read_text()


def test_a_review_follows_its_scan_when_two_shards_files_swap_names(archive, night):
    slides = archive / "slides"
    wsikit.review(archive / "out/normal.zarr", "accepted")
    wsikit.review(archive / "out/other.zarr", "rejected")
    for old, new in (("normal", "spare"), ("other", "normal"), ("spare", "other")):
        (slides / f"{old}.svs").rename(slides / f"{new}.svs")
    assert [len(night(shard=shard)) for shard in ("1/2", "2/2")] == [2, 1]
    reviews = {row["result"]: row["review"] for row in summary(archive / "out")}
    assert reviews == {"misfiled.zarr": "", "normal.zarr": "rejected", "other.zarr": "accepted"}
