"""Awkward names and tables, through whole commands."""

import json

from tests.builders import tissue_on_glass, write_tiff
from tests.cohorts.making import write_images, write_table
from tests.pipeline.running import run, small_slide, stamps, summary
from wsikit.pipeline.execution import tasks


def test_like_and_foreign_names_each_get_their_own_result(cli, tiny_model, tmp_path):
    slides, out = tmp_path / "é 切片 in", tmp_path / "é 結果 out"
    names = "a/1.svs", "b/1.svs", "x.svs", "c/X.svs", "a.1.svs", "a.2.svs", "é 切片.svs"
    paths = [small_slide(slides / name, seed) for seed, name in enumerate(names)]
    paths.append(write_tiff(slides / "x.tif", tissue_on_glass((512, 512)), tile=(256, 256)))
    rows = run(slides, tiny_model, out)
    assert {row.open().header.source.path for row in rows} == set(map(str, paths))
    assert len({row["result"].casefold() for row in summary(out)}) == len(paths)
    assert cli("export", out / "é 切片.zarr", "--out", out / "é 表.csv").status == 0


def test_finished_slides_stay_finished_after_a_library_upgrade(tiny_model, tmp_path, monkeypatch):
    slide = small_slide(tmp_path / "a.svs")
    out = tmp_path / "out"
    with monkeypatch.context() as earlier:
        earlier.setattr(tasks, "_versions", lambda: {"torch": "0.0.1"})
        [old] = run(slide, tiny_model, out)
    before = stamps(out)
    assert old.header.provenance.recorded["versions"]["torch"] == "0.0.1"
    assert ([row.status for row in run(slide, tiny_model, out)], stamps(out)) == (["ok"], before)


def test_every_mismatch_of_rows_and_files_is_listed_before_any_compute(cli, tiny_model, tmp_path):
    write_images(tmp_path, "a.png", "twice.png", "unlisted.png")
    rows = "a.png,x", "twice.png,x", "twice.png,y", "gone.png,y"
    table = write_table(tmp_path / "t.csv", "path,label", *rows)
    for command in ("train", "evaluate"):
        call = cli(command, table, "--model", tiny_model.folder, "--out", tmp_path / "out")
        assert call.status == 1
        assert all(name in call.err for name in ("gone.png", "unlisted.png", "twice.png has"))
        assert not (tmp_path / "out").exists()


def test_ids_blank_patients_and_a_rare_class_go_through_training(cli, tiny_model, tmp_path):
    patients = {"stroma": ["007", "1.10", "1e5", "NA", "", ""], "tumor": ["7", "1.1"]}
    rows = []
    for label, ids in patients.items():
        names = [f"{label}{n}.png" for n in range(len(ids))]
        write_images(tmp_path, *names, kind=label)
        rows += [f"{name},{label},{id_}" for name, id_ in zip(names, ids, strict=True)]
    table = write_table(tmp_path / "t.csv", "path,label,patient", *rows)
    out = tmp_path / "out"
    call = cli("train", table, "--model", tiny_model.folder, "--out", out, "--folds", 4)
    assert call.status == 0, call.err

    scored = summary(out, "predictions.csv")
    assert sorted(f"{row['path']},{row['label']},{row['patient']}" for row in scored) == sorted(
        rows
    )
    assert len({row["fold"] for row in scored}) == 4
    right = [row["label"] == row["predicted"] for row in scored]
    assert json.loads((out / "metrics.json").read_text())["accuracy"] == sum(right) / len(rows)
    assert "The patient is blank for 2 files" in (out / "report.html").read_text("utf-8")
