import pandas as pd
import pytest

from tests.builders import write_image
from wsikit import check
from wsikit.cohorts.options import DataOptions
from wsikit.cohorts.readers.columns import Columns
from wsikit.cohorts.readers.labelled import read_labelled
from wsikit.errors import WsikitError


def read(events=None, times=None, heading="status", renames=(), patients=None):
    size = len(events or times)
    frame = pd.DataFrame({"path": [f"{n}.png" for n in range(size)]})
    frame["patient"] = patients or [f"p{n}" for n in range(size)]
    frame["months"], frame[heading] = times or list(range(1, size + 1)), events or "1"
    columns = Columns(DataOptions(time_column="Months", event_column=heading, map=dict(renames)))
    samples, findings = read_labelled(frame, columns)
    return [sample.label for sample in samples], [
        found for found in findings if found.level != "note"
    ]


@pytest.mark.parametrize(
    "events",
    [
        ["1:DECEASED", "0:LIVING"],
        ["Dead", "alive "],
        ["TRUE", "FALSE"],
        [True, False],
        [1.0, 0.0],
        ["Yes", "No"],
        ["1:Recurred/Progressed", "0:DiseaseFree"],
        ["1:DEAD WITH TUMOR", "0:ALIVE OR DEAD TUMOR FREE"],
        ["deceased", "Lost to follow-up"],
    ],
)
def test_events_are_read_as_labs_write_them(events):
    assert read(events) == (["1", "2+"], [])


@pytest.mark.parametrize(
    ("heading", "events"),
    [
        ("status", ["1", "2"]),
        ("status", ["0", "1", "2"]),
        ("status", ["-1", "1"]),
        ("status", ["1:LIVING", "0:DECEASED"]),
        ("status", ["Dead", "Transplanted"]),
        ("censorship", ["0", "1"]),
        ("is_alive", ["TRUE", "FALSE"]),
        ("overall_survival", ["0", "1"]),
        ("5-year survival", ["Yes", "No"]),
    ],
)
def test_an_ambiguous_event_column_is_refused_by_name(heading, events):
    with pytest.raises(WsikitError, match=f"column '{heading}' is ambiguous.*map="):
        read(events, heading=heading)


def test_the_map_settles_an_ambiguous_column_once_it_names_every_value():
    turned = {"1": "censored", "0": "event"}
    assert read(["0", "1"], heading="censorship", renames=turned)[0] == ["1", "2+"]
    assert read(["2", "1"], renames={"2": "event", "1": "censored"})[0] == ["1", "2+"]
    assert read(["Dead", "Alive"], heading="censorship")[0] == ["1", "2+"]
    with pytest.raises(WsikitError, match="beside a 2"):
        read(["2", "1"], renames={"2": "event"})


def test_rows_with_no_time_or_no_event_are_left_out_and_listed():
    labels, [finding] = read(["1", "0", "Not Reported", "1", ""], ["0", "2", "3", "'--", "4"])
    assert labels == ["0", "2+"]
    assert (finding.level, finding.items) == ("warning", ("2.png", "3.png", "4.png"))


@pytest.mark.parametrize(
    ("given", "fault"),
    [
        ({"events": ["Dead", "Alive"], "times": ["400", ""]}, "empty for all patients who are"),
        ({"events": ["1", "", "1"]}, "'status' is ambiguous: it marks no one as censored"),
        ({"events": ["Relapse", "None"]}, "has 'None' for some who have a time"),
        ({"events": ["0", "0"]}, "No patient has an event"),
        ({"times": ["3", "-2"]}, "is negative"),
        ({"times": ["3", "4"], "patients": ["a", "A"]}, "A patient has one time"),
    ],
)
def test_outcomes_that_would_mislead_are_errors(given, fault):
    assert any(found.level == "error" and fault in found.message for found in read(**given)[1])


def test_a_comma_is_read_by_its_column_or_refused():
    assert read(times=["1,250", "12,5"])[0] == ["1.25", "12.5"]
    assert read(times=["1,250", "12.5"])[0] == ["1250", "12.5"]
    assert read(times=["1.250", "0.125", "3"])[0] == ["1.25", "0.125", "3"]
    assert read(times=["1.250,5", "12"])[0] == ["1250.5", "12"]
    for times in (["1,250", "300"], ["1.250", "12,5"], ["1.250", "300"]):
        with pytest.raises(WsikitError, match="decimals or thousands"):
            read(times=times)
    with pytest.raises(WsikitError, match="'months' must hold numbers, and holds '2019-03-01'"):
        read(times=["2019-03-01", "3"])


def test_scores_may_be_signed_percentages_or_mapped_words():
    def scores(cells, **renames):
        frame = pd.DataFrame({"path": list("abc"), "label": cells, "score": 7})
        samples, _ = read_labelled(frame, Columns(DataOptions(task="regression", map=renames)))
        return [sample.label for sample in samples]

    assert scores(["\N{MINUS SIGN}0.25", "1e3", "NA"]) == ["-0.25", "1000"]
    assert scores(["35%", "0", "7.5 %"]) == ["35", "0", "7.5"]
    assert scores(["low", "high", "2"], low="0", high="3") == ["0", "3", "2"]
    for cells in (["35%", "0.4", "1"], ["<1", "2", "3"], ["inf", "2", "3"]):
        with pytest.raises(WsikitError, match="the column 'label'"):
            scores(cells)


def test_a_real_workbooks_score_is_read_and_as_classes_gets_advice(real_data):
    slides = real_data / "tables" / "TCGA-PAAD-DX_SLIDE.csv"
    workbook = slides.with_name("TCGA-PAAD-DX_CLINI.xlsx")
    given = {"label_column": "Proliferation", "patients": workbook}
    samples, findings = read_labelled([slides], Columns(DataOptions(task="regression", **given)))
    assert {sample.label for sample in samples if sample.patient == "TCGA-2J-AAB1"} == {"-0.5503"}
    assert all(finding.level != "error" for finding in findings)
    errors = [
        str(finding)
        for finding in read_labelled([slides], Columns(DataOptions(**given)))[1]
        if finding.level == "error"
    ]
    assert "task='regression'" in errors[0]


@pytest.fixture(scope="module")
def frame(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    paths = [write_image(folder / f"{n}.png", size=(32, 32), seed=n) for n in range(24)]
    return pd.DataFrame({"path": paths, "patient": range(24), "time": range(1, 25), "event": 1})


def test_check_counts_events_and_finds_a_site_that_gives_the_outcome_away(frame):
    mixed = check(frame.assign(site=["A", "B"] * 12), task="survival")
    assert "time: from 1 to 24, median 12.5\n24 events, 0 censored" in repr(mixed)
    assert "The site predicts" not in repr(mixed)
    apart = frame.assign(site=["A"] * 12 + ["B"] * 12)
    assert "The site predicts the outcome" in repr(check(apart, task="survival"))
    assert "The site predicts" in repr(check(apart, task="regression", label_column="time"))
    in_days = apart.assign(time=[*range(1, 13), *range(30, 390, 30)])
    assert "different units" in repr(check(in_days, task="survival"))


@pytest.mark.parametrize(
    ("column", "fault"),
    [("time", "the outcome itself"), ("age", "'age' must hold numbers"), ("sex", "no column")],
)
def test_a_clinical_column_that_cannot_serve_is_refused_before_any_work(frame, column, fault):
    with pytest.raises(WsikitError, match=fault):
        check(frame.assign(age=[*range(50, 73), ">89"]), task="survival", clinical=column)
