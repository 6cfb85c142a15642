import pandas as pd
import pytest

from tests.cohorts.making import finding, write_table
from wsikit.cohorts.inputs import collect_inputs
from wsikit.cohorts.options import DataOptions
from wsikit.cohorts.readers.columns import Columns
from wsikit.cohorts.readers.labelled import read_labelled
from wsikit.errors import WsikitError

SLIDES = pd.DataFrame({"slide": ["a", "b"], "patient": ["P1", "P2"]})
SURVIVAL = {"time_column": "days", "event_column": "status"}


def read(data, **keywords):
    options = DataOptions.taken_from(keywords)
    return read_labelled(data, Columns(options))


def labels(samples):
    return {sample.name: sample.label for sample in samples}


def errors(findings):
    return [item for found in findings if found.level == "error" for item in found.items]


def diagnoses(*rows):
    return pd.DataFrame(rows, columns=["patient", "status", "is_primary", "stage", "days"])


@pytest.mark.parametrize("blank", ["", "'--", "Not Reported", "[Not Available]", "NA", "#N/A"])
@pytest.mark.parametrize("order", [1, -1])
def test_a_patients_rows_fill_each_others_blanks_before_the_filter(blank, order):
    rows = [
        ("P1", "Dead", "false", blank, blank),
        ("P1", blank, "true", "IV", "100"),
        ("P2", "Alive", "true", "II", "200"),
    ]
    patients = diagnoses(*rows[::order])
    samples, findings = read(SLIDES, patients=patients, **SURVIVAL)
    assert (labels(samples), errors(findings)) == ({"a": "100", "b": "200+"}, [])
    assert finding(findings, "several rows").items == ("P1",)
    samples, findings = read(SLIDES, patients=patients, label_column="status", where="stage=IV")
    assert (labels(samples), errors(findings)) == ({"a": "Dead"}, [])
    assert finding(findings, "Kept 1 of 2").items == ("b",)
    columns = Columns(DataOptions.taken_from({"patients": patients, "where": "stage=IV"}))
    assert [sample.name for sample in collect_inputs(SLIDES, columns)] == ["a"]


@pytest.mark.parametrize("flag", ["false", "'--"])
def test_a_conflict_is_refused_only_in_a_column_in_use_and_the_filter_can_settle_it(flag):
    patients = diagnoses(
        ("P1", "Dead", flag, "I", "100"),
        ("P1", "Dead", "true", "IV", "100"),
        ("P2", "Alive", "true", "II", "200"),
        ("P3", "Alive", "true", "II", "1"),
        ("P3", "Dead", "true", "III", "2"),
    )
    samples, findings = read(SLIDES, patients=patients, **SURVIVAL)
    assert (samples[0].extra["stage"], errors(findings)) == ("I | IV", [])
    for keywords in ({"label_column": "stage"}, {"clinical": "stage", **SURVIVAL}):
        findings = read(SLIDES, patients=patients, **keywords)[1]
        assert errors(findings) == ["P1 has 'I' and 'IV' under 'stage'"]
    samples, findings = read(
        SLIDES, patients=patients, label_column="stage", where="is_primary=true"
    )
    assert (labels(samples), errors(findings)) == ({"a": "IV", "b": "II"}, [])
    assert finding(findings, "Only some of the rows").items == ("P1",)


def test_a_slides_blank_is_filled_from_its_patient_and_a_contradiction_is_refused():
    patients = diagnoses(("P1", "Dead", "", "", "100"), ("P2", "Alive", "", "", "200"))
    samples, findings = read(SLIDES.assign(Days=["NA", "200"]), patients=patients, **SURVIVAL)
    assert (labels(samples), errors(findings)) == ({"a": "100", "b": "200+"}, [])
    findings = read(SLIDES.assign(Days=["3", "200"]), patients=patients, **SURVIVAL)[1]
    assert errors(findings) == ["a has the days '3', its patient '100'"]


def test_the_rows_of_one_file_fill_each_others_blanks_too():
    table = diagnoses(("", "Dead", "false", "", ""), ("P1", "", "true", "IV", "100"))
    samples, findings = read(table.assign(path="a"), where="stage=IV", **SURVIVAL)
    assert (labels(samples), samples[0].patient, errors(findings)) == ({"a": "100"}, "P1", [])
    findings = read(table.assign(path="a", stage=["I", "II"]), clinical="stage", **SURVIVAL)[1]
    assert errors(findings) == ["a has 'I' and 'II' under 'stage'"]


def test_a_patients_survival_need_be_in_one_of_their_slides_rows_only():
    table = diagnoses(("P1", "", "", "", ""), ("P1", "Dead", "", "", "100"))
    assert labels(read(table.assign(path=["a", "b"]), **SURVIVAL)[0]) == {"a": "100", "b": "100"}


@pytest.mark.parametrize(("of_slides", "of_patients"), [("patient", "who"), ("who", "case_id")])
def test_the_two_tables_may_head_their_patients_differently(of_slides, of_patients):
    slides = SLIDES.rename(columns={"patient": of_slides})
    patients = pd.DataFrame({of_patients: ["P2", "P1"], "label": ["y", "x"]})
    assert labels(read(slides, patients=patients, patient_column="who")[0]) == {"a": "x", "b": "y"}
    with pytest.raises(WsikitError, match=r"No table has the column 'whoo'\. Did you mean 'who'"):
        read(slides, patients=patients, patient_column="whoo")


@pytest.mark.parametrize(
    "top",
    [
        ["cases.case_id\tcases.submitter_id\tstatus\tdays"],
        ["case_id\tcase_submitter_id\tstatus\tdays"],
        [
            "bcr_patient_uuid\tbcr_patient_barcode\tstatus\tdays",
            "bcr_patient_uuid\tbcr_patient_barcode\tvital_status\tdays_to",
            "CDE_ID:\tCDE_ID:2003301\tCDE_ID:5\tCDE_ID:3008273",
        ],
        [
            "#Other Patient ID\tPatient ID\tStatus\tDays",
            "#Legacy identifier\tIdentifier of a patient.\tOverall status.\tOverall survival.",
            "#STRING\tSTRING\tSTRING\tNUMBER",
            "#1\t1\t1\t1",
            "OTHER_PATIENT_ID\tPATIENT_ID\tSTATUS\tDAYS",
        ],
    ],
    ids=["gdc", "older gdc", "biotab", "cbioportal"],
)
def test_public_clinical_files_join_to_barcodes_with_no_option(tmp_path, top):
    rows = "0a1b\tTCGA-A1-0001\tDead\t100", "2c3d\tTCGA-B2-0002\tAlive\t200"
    patients = write_table(tmp_path / "clinical.txt", *top, *rows)
    slides = pd.DataFrame({"slide": ["TCGA-A1-0001-01Z-00-DX1", "TCGA-B2-0002-01Z-00-DX1"]})
    samples, findings = read(slides, patients=patients, **SURVIVAL)
    assert [(sample.site, sample.label) for sample in samples] == [("A1", "100"), ("B2", "200+")]
    assert {found.level for found in findings} == {"note"}


def test_two_columns_that_answer_to_a_heading_in_use_are_refused():
    patients = diagnoses(("P1", "Dead", "", "", "100")).assign(DAYS="3")
    with pytest.raises(WsikitError, match="'days' and 'DAYS' could each be 'days'"):
        read(SLIDES, patients=patients, **SURVIVAL)


def test_rows_that_are_no_data_are_named(tmp_path):
    rows = "Our cohort", "patient,label", "P1,x", ",y", "P2,y", "Total,3"
    findings = read(SLIDES, patients=write_table(tmp_path / "p.csv", *rows))[1]
    assert finding(findings, "no data").items == ("row 1, above the headings", "row 6, of totals")
    assert finding(findings, "with no patient").items == ("row 4",)


@pytest.mark.parametrize("plus", ["+", "3+"])
def test_a_minus_contradicts_a_plus_and_is_never_filled_with_it(plus):
    results = pd.DataFrame({"patient": ["P1", "P1", "P2"], "label": ["-", plus, plus]})
    assert errors(read(SLIDES, patients=results)[1]) == [f"P1 has '{plus}' and '-' under 'label'"]
    findings = read(SLIDES.assign(label=["-", plus]), patients=results[1:])[1]
    assert errors(findings) == [f"a has the label '-', its patient '{plus}'"]
    findings = read(results.assign(path=["a", "a", "b"]))[1]
    assert f"a has the labels '-' and '{plus}'" in errors(findings)
