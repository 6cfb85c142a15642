from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import wsikit
from tests import builders
from wsikit.cohorts.inputs import collect_inputs
from wsikit.cohorts.options import DataOptions
from wsikit.errors import UsageError, WsikitError
from wsikit.slides.synthetic import tissue_pixels

CSV = """path,label,patient,slide,mpp,age
a.png,0,7,007,0.2525,61.5
b.png,1,,NA,,
c.png,1,12345678901,012,1,70
"""


@pytest.fixture(autouse=True)
def _images(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("t.csv").write_text(CSV)
    for seed, name in enumerate("abc"):
        Image.fromarray(tissue_pixels((128, 128), seed=seed)).save(f"{name}.png")


def frame():
    return pd.DataFrame(
        {
            "path": [Path("a.png"), "b.png", "c.png"],
            "label": [0, 1, 1],
            "patient": [7, np.nan, 12345678901],
            "slide": ["007", "NA", "012"],
            "mpp": np.array([0.2525, np.nan, 1], np.float32),
            "age": [61.5, None, 70],
        }
    )


def plain(samples):
    return [replace(sample, source="") for sample in samples]


@pytest.mark.parametrize(
    "changed",
    [
        lambda frame: frame,
        lambda frame: frame.set_index("path"),
        lambda frame: frame.set_index(["patient", "slide"]),
        lambda frame: frame.set_index("slide", drop=False),
        lambda frame: frame.set_axis([9, 9, 2]).astype({"label": "category", "patient": "Int64"}),
        lambda frame: frame.astype({"patient": object, "label": float, "slide": "string"}),
    ],
)
def test_a_frame_reads_as_its_csv_does(changed):
    assert plain(collect_inputs(changed(frame()))) == plain(collect_inputs("t.csv"))
    assert plain(wsikit.check(changed(frame())).samples) == plain(wsikit.check("t.csv").samples)


def test_patients_may_be_a_frame_and_labels_numbers():
    patients = pd.DataFrame({"grade": [2, 3]}, pd.Index([7, 12345678901], name="patient"))
    audit = wsikit.check(
        frame().drop(columns="label"), patients=patients, label_column="grade", map={2: "low"}
    )
    assert [sample.label for sample in audit.samples] == ["low", "3"]


def test_a_second_frame_with_no_split_only_trains():
    audit = wsikit.check([frame()[:2].assign(split=["train", "test"]), frame()[2:]])
    assert [sample.split for sample in audit.samples] == ["train", "test", "train"]


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (frame()[:0], "<DataFrame> has a header and no rows"),
        (pd.DataFrame(), "<DataFrame> has a header and no rows"),
        (frame().drop(columns="label"), "Pass label_column=, or patients="),
        (frame().assign(mpp=[1, 0, 1]), "<DataFrame>, row 1: mpp is '0'"),
        (frame()[["label"]], "no column names the files"),
    ],
)
def test_a_bad_frame_is_refused_in_words(given, words):
    with pytest.raises(WsikitError, match=words):
        wsikit.check(given)


def test_findings_name_keywords():
    audit = wsikit.check(frame().assign(path=["a.png", "b.png", "lost.png"]))
    assert not audit.ok
    assert "pass skip_unreadable=True" in str(audit)


def test_a_keyword_overrules_only_its_part_of_data_options():
    base = DataOptions(map={"TUM": "tumor"}, ignore="DEB", group_by="site")
    assert DataOptions.taken_from({"ignore": "BACK"}, base) == DataOptions(
        map={"TUM": "tumor"}, ignore="BACK", group_by="site"
    )


def test_slides_frames_and_paths_are_taken_in_order_and_once(tiny_model):
    with wsikit.open_slide("c.png", mpp=0.5) as slide:
        inputs = [frame()[["path"]][1:2], slide, "a.png", "c.png"]
        rows = wsikit.classify(inputs, tiny_model, "out", workers=np.int64(0))
        with pytest.raises(UsageError, match="again with another"):
            collect_inputs([slide, frame()])
    assert [row.slide for row in rows] == ["b.png", "c.png", "a.png"]
    assert [row.status for row in rows] == ["failed", "ok", "failed"]
    assert rows[0].error.endswith("with mpp=.")


def test_tile_takes_a_frame_and_a_slide():
    path = builders.write_svs(Path("s.svs"))
    [by_frame] = wsikit.tile(pd.DataFrame({"path": [path], "patient": [3.0]}), "one", workers=0)
    [by_slide] = wsikit.tile(wsikit.open_slide(path), "two")
    assert by_frame.tiles == by_slide.tiles > 0
    assert set(pd.read_csv("one/tiles.csv", dtype=str)["patient"]) == {"3"}
