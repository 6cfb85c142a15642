import csv
import os
from collections import Counter

import pytest

from tests.cohorts.making import finding, touch, write_table
from wsikit.cohorts.options import DataOptions
from wsikit.cohorts.readers.columns import Columns
from wsikit.cohorts.readers.labelled import read_labelled
from wsikit.errors import UsageError, WsikitError
from wsikit.slides.discovery import TILES_MARKER


def told(samples, *roles):
    return [tuple(getattr(sample, role) for role in roles) for sample in samples]


def test_class_folders_give_labels_and_a_loose_file_is_listed(tmp_path):
    touch(tmp_path, "normal/a.png", "tumor/deep/b.JPG", "stray.png", "tumor/Thumbs.db")
    samples, findings = read_labelled([tmp_path])
    assert told(samples, "name", "label") == [
        ("normal/a.png", "normal"),
        ("tumor/deep/b.JPG", "tumor"),
    ]
    assert finding(findings, "no label").items == ("stray.png",)


@pytest.mark.parametrize("layout", ["{split}/{label}/a.png", "{label}/{split}/a.png"])
def test_split_folders_are_a_given_split(tmp_path, layout):
    splits = {"Training set": "train", "valid": "val", "TEST": "test"}
    touch(tmp_path, *(layout.format(split=s, label=label) for s in splits for label in "xy"))
    samples, _ = read_labelled([tmp_path])
    assert set(told(samples, "split", "label")) == {(s, c) for s in splits.values() for c in "xy"}


def test_a_class_folder_that_cannot_be_listed_is_not_left_out(tmp_path, monkeypatch):
    touch(tmp_path, "x/a.png", "y/b.png")

    def scandir(path, real=os.scandir):  # Permissions do not stop root, who may run the tests.
        if path == tmp_path / "y":
            raise PermissionError(13, "Permission denied")
        return real(path)

    monkeypatch.setattr(os, "scandir", scandir)
    with pytest.raises(WsikitError, match="y cannot be listed"):
        read_labelled([tmp_path])


def test_a_split_folder_is_never_taken_for_a_class(tmp_path):
    touch(tmp_path, "train/x/a.png", "tumor/b.png")
    with pytest.raises(WsikitError, match="mixes the split folder 'train' with 'tumor'"):
        read_labelled([tmp_path])


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("labels.csv", ["path,label,patient", "x/a.png,x,P1", "y/b.png,y,P2"]),
        ("metadata.csv", ["Image;Case ID", "a;P1", "b.png;P2"]),
    ],
)
def test_class_folders_keep_the_patients_of_the_table_among_them(tmp_path, name, lines):
    touch(tmp_path, "x/a.png", "y/b.png", "y/new.png")
    write_table(tmp_path / name, *lines)
    samples, findings = read_labelled([tmp_path])
    assert told(samples, "label", "patient") == [("x", "P1"), ("y", "P2"), ("y", None)]
    assert finding(findings, "No row").items == ("y/new.png",)


def test_a_folder_that_wsikit_tile_wrote_is_read_through_its_table(tmp_path):
    touch(tmp_path, f"tiles/{TILES_MARKER}", "tiles/1/a.png")
    write_table(tmp_path / "tiles.csv", "path,label,slide", "tiles/1/a.png,x,1.svs")
    samples, _ = read_labelled([tmp_path])
    assert told(samples, "path", "label", "slide") == [(tmp_path / "tiles/1/a.png", "x", "1.svs")]


def test_a_folders_table_of_patients_that_cannot_be_joined_is_not_passed_over(tmp_path):
    touch(tmp_path, "x/a.png")
    write_table(tmp_path / "meta.csv", "picture,patient", "a.png,P1")
    with pytest.raises(WsikitError, match="path_column="):
        read_labelled([tmp_path])
    assert (
        read_labelled([tmp_path], Columns(DataOptions(path_column="picture")))[0][0].patient == "P1"
    )


def test_a_folders_table_may_rename_its_classes_and_a_map_takes_either_name(tmp_path):
    touch(tmp_path, "MUS/a.png", "STR/b.png")
    write_table(tmp_path / "labels.csv", "path,label", "MUS/a.png,stroma", "STR/b.png,stroma")
    assert told(read_labelled([tmp_path])[0], "label") == [("stroma",), ("stroma",)]
    samples, _ = read_labelled([tmp_path], Columns(DataOptions(map={"MUS": "muscle"})))
    assert told(samples, "label") == [("muscle",), ("stroma",)]


def test_a_table_that_contradicts_the_class_folders_is_an_error(tmp_path):
    touch(tmp_path, "x/a.png", "y/b.png")
    write_table(tmp_path / "labels.csv", "path,label", "x/a.png,y", "y/b.png,y")
    found = finding(read_labelled([tmp_path])[1], "disagrees")
    assert (found.level, found.items) == ("error", ("x/a.png is labelled 'y'",))


def test_spellings_of_a_label_are_one_class(tmp_path):
    labels = ["Tumor", "tumor ", "TUMOR", "tumor", "HER2+", "HER2-", "1", "1.0"]
    rows = (f"{n}.png,{label}" for n, label in enumerate(labels))
    samples, _ = read_labelled([write_table(tmp_path / "t.csv", "path,label", *rows)])
    assert Counter(s.label for s in samples) == {"tumor": 4, "HER2+": 1, "HER2-": 1, "1": 2}


def test_classes_that_differ_in_punctuation_are_named(tmp_path):
    labels = ["tumor", "tumor.", "Non-tumor", "non tumor", "HER2+", "HER2-", "1-2", "12"]
    rows = (f"{number}.png,{label}" for number, label in enumerate(labels))
    findings = read_labelled([write_table(tmp_path / "t.csv", "path,label", *rows)])[1]
    similar = "'Non-tumor' and 'non tumor'", "'tumor' and 'tumor.'"
    assert finding(findings, "punctuation").items == similar


def test_labels_are_merged_and_ignored_and_every_row_is_accounted_for(tmp_path):
    table = write_table(tmp_path / "t.csv", "path,label", "a,MUS", "b,str", "c,DEB", "d,")
    options = DataOptions(map=["MUS=stroma", "STR = stroma", "TUN=tumor"], ignore=["deb"])
    samples, findings = read_labelled([table], Columns(options))
    assert told(samples, "name", "label") == [("a", "stroma"), ("b", "stroma")]
    assert finding(findings, "1 row labelled 'DEB'").level == "note"
    assert finding(findings, "with no label").items == ("d",)
    assert finding(findings, "No label is 'TUN'").level == "warning"


@pytest.mark.parametrize(
    ("pairs", "ignored"), [(["a"], []), (["a=b", "A=c"], []), (["a=b"], ["a"])]
)
def test_an_unclear_map_is_a_wrong_call(pairs, ignored):
    with pytest.raises(UsageError):
        DataOptions(map=pairs, ignore=ignored)


def test_a_label_that_may_mean_missing_needs_a_decision(tmp_path):
    table = write_table(tmp_path / "t.csv", "path,label", "a,NA", "b,x")
    assert finding(read_labelled([table])[1], "ignore='NA'").level == "error"
    samples, findings = read_labelled([table], Columns(DataOptions(map={"NA": "NA"})))
    assert (told(samples, "label"), findings) == ([("NA",), ("x",)], [])


def test_a_column_of_ids_is_not_taken_for_classes(tmp_path):
    table = write_table(tmp_path / "t.csv", "path,label", *(f"{n},id{n}" for n in range(1001)))
    with pytest.raises(WsikitError, match=r"1,001 different labels.*the right column"):
        read_labelled([table])


def test_a_file_with_two_labels_is_an_error_and_a_repeated_row_counts_once(tmp_path):
    table = write_table(tmp_path / "t.csv", "path,label", "a,x", "./a,y", "b,x", "b,X")
    samples, findings = read_labelled([table])
    assert len(samples) == 2
    assert finding(findings, "disagree").items == ("a has the labels 'x' and 'y'",)
    assert finding(findings, "more than once").items == ("b",)


def test_a_split_must_be_complete_but_a_source_without_one_trains(tmp_path):
    first = write_table(tmp_path / "t.csv", "path,label,split", "a,x,Testing", "b,x,", "c,x,3")
    second = write_table(tmp_path / "u.csv", "path,label", "d,x")
    samples, findings = read_labelled([first, second])
    assert [sample.split for sample in samples] == ["test", None, None, "train"]
    assert finding(findings, "split must be").items == ("b has ''", "c has '3'")


def test_options_name_other_columns_and_a_wrong_name_gets_the_nearest(tmp_path):
    table = write_table(tmp_path / "t.csv", "scan,label,Grade,Who", "a,x,II,P1")
    samples, _ = read_labelled(
        [table],
        Columns(DataOptions(path_column="scan", label_column="grade", patient_column="who")),
    )
    assert told(samples, "name", "label", "patient") == [("a", "II", "P1")]
    with pytest.raises(UsageError, match="Did you mean 'Who'"):
        read_labelled([table], Columns(DataOptions(path_column="scan", patient_column="Woh")))


def test_slide_ids_are_found_in_a_folder_and_slides_with_no_row_are_listed(tmp_path):
    uuid = "0f2b7c1e-1111-2222-3333-444455556666"
    names = "2019/a.1.svs", "a.2.SVS", "b.ome.tif", f"TCGA-1.{uuid}.svs", "unlisted.svs"
    touch(tmp_path / "slides", *names)
    rows = "a.1,x", "a.2,x", "B,y", "TCGA-1,y"
    table = write_table(tmp_path / "t.csv", "Slide ID,label", *rows)
    samples, findings = read_labelled([table], Columns(DataOptions(slides=tmp_path / "slides")))
    assert [sample.path for sample in samples] == [tmp_path / "slides" / n for n in names[:4]]
    assert finding(findings, "No row").items == ("unlisted.svs",)


def test_a_slide_id_that_fits_two_files_is_never_guessed(tmp_path):
    touch(tmp_path, "a/1.svs", "b/1.svs")
    columns = Columns(DataOptions(slides=tmp_path))
    with pytest.raises(WsikitError, match=r"'1' could be a.1\.svs or b.1\.svs"):
        read_labelled([write_table(tmp_path / "t.csv", "slide,label", "1,x")], columns)
    samples, _ = read_labelled([write_table(tmp_path / "t.csv", "slide,label", "b/1,x")], columns)
    assert samples[0].path == tmp_path / "b/1.svs"


def test_a_patient_table_joins_to_a_slide_table(tmp_path):
    slides = write_table(tmp_path / "s.csv", "FILENAME,PATIENT", "a,P1", "b,p1", "c,P2", "d,P3")
    rows = "P1,MUT,Leeds,f", "P2,WT,Bern,m", "P4,WT,Bern,m"
    patients = write_table(tmp_path / "p.csv", "PATIENT,KRAS,Hospital,sex", *rows)
    samples, findings = read_labelled(
        [slides], Columns(DataOptions(label_column="KRAS", patients=patients))
    )
    assert told(samples, "label", "site") == [("MUT", "Leeds"), ("MUT", "Leeds"), ("WT", "Bern")]
    assert samples[2].extra == {"sex": "m"}
    assert finding(findings, "No row in").items == ("P3",)
    assert finding(findings, "No slide").items == ("P4",)


def test_a_patient_with_two_labels_in_the_patient_table_is_an_error(tmp_path):
    slides = write_table(tmp_path / "s.csv", "path,patient", "a,P1")
    patients = write_table(tmp_path / "p.csv", "patient,label", "P1,x", "P1,y")
    _, findings = read_labelled([slides], Columns(DataOptions(patients=patients)))
    assert finding(findings, "at odds").level == "error"


def test_the_tcga_workbook_labels_its_slides(real_data):
    slides = real_data / "tables/TCGA-PAAD-DX_SLIDE.csv"
    patients = slides.with_name("TCGA-PAAD-DX_CLINI.xlsx")
    columns = Columns(DataOptions(label_column="KRAS driver", patients=patients))
    samples, findings = read_labelled([slides], columns)
    with slides.open() as file:
        rows = {row["FILENAME"] for row in csv.DictReader(file)}
    assert {s.name for s in samples} | set(finding(findings, "no label").items) == rows
    assert {sample.label for sample in samples} == {"DRIVER", "NODRIVER"}
    assert {s.label for s in samples if s.patient == "TCGA-2J-AAB1"} == {"DRIVER"}


def test_a_clam_table_reads_with_no_options(real_data):
    samples, _ = read_labelled([real_data / "tables/camelyon16.csv"])
    assert len(samples) == 399
    assert told(samples[:1], "name", "label", "patient") == [("normal_145", "0", "patient_0")]


def test_camelyon17_gives_patients_by_pattern_once_its_stage_rows_are_ignored(real_data):
    options = DataOptions(
        path_column="patient",
        label_column="stage",
        patient_pattern=r"patient_\d+",
        ignore=("pN0", "pN0(i+)", "pN1mi", "pN1", "pN2"),
    )
    samples, _ = read_labelled([real_data / "tables/stage_labels.csv"], Columns(options))
    assert set(Counter(sample.patient for sample in samples).values()) == {5}
    assert {sample.label for sample in samples} == {"negative", "itc", "micro", "macro"}
