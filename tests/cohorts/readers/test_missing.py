import pandas as pd
import pytest

from tests.cohorts.making import finding, write_images
from wsikit import check
from wsikit.cohorts.audit import load_cohort
from wsikit.cohorts.clinical import clinical_table
from wsikit.cohorts.options import DataOptions
from wsikit.cohorts.readers.columns import Columns
from wsikit.cohorts.readers.labelled import read_labelled
from wsikit.cohorts.readers.numbers import missing_codes
from wsikit.errors import WsikitError


def errors(frame, **columns):
    frame = frame.assign(path=[f"{number}.png" for number in range(len(frame))])
    findings = read_labelled(frame, Columns(DataOptions(**columns)))[1]
    return [found.message for found in findings if found.level == "error"]


def survival(dead, dead_untimed, alive, alive_untimed):
    rows = [("Dead", "'--" if number < dead_untimed else 100 + number) for number in range(dead)]
    rows += [("Alive", "" if number < alive_untimed else 400 + number) for number in range(alive)]
    return pd.DataFrame(rows, columns=["event", "time"]).assign(patient=range(dead + alive))


@pytest.mark.parametrize(
    "counts", [(20, 16, 40, 0), (20, 0, 40, 30), (20, 4, 40, 0), (4, 2, 6, 0), (150, 45, 850, 85)]
)
def test_missing_times_that_follow_the_event_are_refused(counts):
    [message] = errors(survival(*counts), task="survival")
    assert f"{counts[1]} of {counts[0]} patients with an event and {counts[3]} of" in message


@pytest.mark.parametrize("counts", [(20, 1, 40, 0), (20, 6, 40, 11), (100, 2, 900, 0)])
def test_a_few_missing_times_or_even_ones_are_not_refused(counts):
    assert errors(survival(*counts), task="survival") == []


@pytest.mark.parametrize(
    ("rows", "words"), [(slice(4, 19), "0 for 16 of 20"), (slice(20, 59), "0 for 40 of 40")]
)
def test_times_that_were_filled_with_zero_are_refused(rows, words):
    patients = survival(20, 0, 40, 0)
    patients.loc[rows, "time"] = 0
    [message] = errors(patients, task="survival")
    assert words in message


def test_a_few_true_zeros_and_blank_events_are_not_refused():
    patients = survival(20, 0, 40, 0)
    patients.loc[[0, 20, 21, 22, 23], "time"] = 0
    patients.loc[56:, "event"] = ""
    assert errors(patients, task="survival") == []


@pytest.mark.parametrize("rows", [slice(24, 59), slice(3, 19)])
def test_blank_events_that_stand_for_one_answer_are_refused(rows):
    patients = survival(20, 0, 40, 0)
    patients.loc[rows, "event"] = ""
    [message] = errors(patients, task="survival")
    assert "Leaving those out would bias" in message


def test_a_patient_with_many_slides_and_no_time_counts_once():
    patients = survival(20, 1, 40, 0)
    assert errors(pd.concat([patients[:1]] * 30 + [patients]), task="survival") == []


@pytest.mark.parametrize(
    "label",
    [
        *("QNS", "Insufficient tissue", "NaT"),
        *("Not Reported", "unknown", "Indeterminate", "not_evaluated", "[Discrepancy]", "n.d."),
        *("Not Allowed To Collect", "GX", "pNX", "Stage X", "-999", "\N{EM DASH}", ".", "#WERT!"),
    ],
)
def test_a_label_that_stands_for_none_is_no_class(label):
    [message] = errors(pd.DataFrame({"label": ["high", "low", label]}))
    assert f"ignore='{label}'" in message


def test_labels_that_only_look_like_those_are_classes():
    labels = ["none", "negative", "other", "NOS", "not tumor", "N0", "+", "1", "unknown primary"]
    assert errors(pd.DataFrame({"label": labels})) == []


@pytest.mark.parametrize(
    ("cells", "codes"),
    [
        ("45 60 81 -999", ["-999"]),
        ("45 60 81 -99.0 999", ["-99.0", "999"]),
        ("45 50 60 70 81 -1", ["-1"]),
        ("-0.5 0.3 1.2 -9999", ["-9999"]),
        ("1 2 3 9", ["9"]),
        ("0 1 99", ["99"]),
        ("45 60 81 99", []),
        ("6 7 8 9", []),
        ("0 1 2 9", ["9"]),
        ("-1 0 1", []),
        ("9 300 310", []),
        ("30 800 999 2400", []),
        ("-30000 -999 -500", []),
    ],
)
def test_a_code_for_a_missing_number_is_told_from_a_true_value(cells, codes):
    assert missing_codes(cells.split()) == codes


def test_a_coded_age_is_refused_by_name_and_a_blank_one_is_listed(tmp_path):
    paths = write_images(tmp_path, *(f"{number}.png" for number in range(4)))
    frame = survival(2, 0, 2, 0).assign(path=paths)
    with pytest.raises(WsikitError, match="'age' holds '-999'"):
        check(frame.assign(age=[50, 61, 72, -999]), task="survival", clinical="age")
    audit = check(frame.assign(age=[50, 61, 72, "Unknown"]), task="survival", clinical="age")
    assert finding(audit.findings, "'age' has no value").items == (str(paths[3]),)


@pytest.mark.parametrize("words", ["None Mild Severe", "Equivocal Positive Negative", "- + ++"])
def test_a_clinical_category_is_kept_apart_from_the_missing(tmp_path, words):
    paths = write_images(tmp_path, *(f"{number}.png" for number in range(4)))
    frame = survival(2, 0, 2, 0).assign(path=paths, result=[*words.split(), "Unknown"])
    audit = check(frame, task="survival", clinical="result")
    assert finding(audit.findings, "'result' has no value").items == (str(paths[3]),)
    cohort = load_cohort(frame, DataOptions(task="survival", clinical=("result",)))
    assert clinical_table(cohort).sum(axis=0).tolist() == [1, 1, 1, 1]


def test_unknown_patients_are_not_taken_for_one_person():
    frame = pd.DataFrame({"path": list("abc"), "label": "x", "patient": ["unknown", "N/A", "NA"]})
    assert [sample.patient for sample in read_labelled(frame)[0]] == [None, None, "NA"]
