import re

import numpy as np
import pandas as pd
import pytest

import wsikit
from tests.feature_files import bag, write_features
from wsikit.cohorts.options import DataOptions
from wsikit.cohorts.readers.columns import Columns
from wsikit.cohorts.readers.labelled import read_labelled
from wsikit.errors import UsageError, WsikitError

NAMES = ["TCGA-AA-0001-01Z-00-DX1", "TCGA-AA-0001-11A-01-TS1", "TCGA-BB-0002-01A-01-TS1"]
UUID = ".0a1b2c3d-0a1b-0a1b-0a1b-0a1b2c3d4e5f"
TABLE = pd.DataFrame(
    {"FILENAME": NAMES, "PATIENT": [1, 1, 2], "label": list("aab"), "Stage": ["I", "II", "III"]}
)


def found(audit, words):
    return [finding.items for finding in audit.findings if words in finding.message]


@pytest.mark.parametrize(
    ("where", "kept"),
    [
        ("filename=*-dx*", [0]),
        ("FILENAME=TS", [1, 2]),
        ("stage=I", [0]),
        ("stage=I|III", [0, 2]),
        (["stage=I", "Stage=II"], [0, 1]),
        ({"patient": "1", "path": "*TCGA-??-????-0*"}, [0]),
    ],
)
def test_where_keeps_some_rows(where, kept):
    samples, _ = read_labelled(TABLE, Columns(DataOptions.taken_from({"where": where})))
    assert [sample.name for sample in samples] == [NAMES[row] for row in kept]


@pytest.mark.parametrize(
    ("where", "words"),
    [("stage", "COLUMN=PATTERN"), ("stag=I", "Did you mean 'Stage'"), ("stage=V", "holds 'I', ")],
)
def test_a_condition_that_keeps_nothing_says_why(where, words):
    with pytest.raises(UsageError, match=words):
        wsikit.check(TABLE, where=where)


def test_tcga_normals_are_pointed_out_only_under_a_patients_label():
    assert found(wsikit.check(TABLE), "TCGA normal") == [(NAMES[1],)]
    assert not found(wsikit.check(TABLE.assign(label=["tumor", "normal", "tumor"])), "TCGA normal")


def test_each_condition_that_the_warning_offers_leaves_the_normals_out():
    names = ["TCGA-HV-A7OL-01Z-00-DX1", "TCGA-HV-A7OL-11Z-00-DX1"]
    table = pd.DataFrame({"slide_id": names, "label": "mutant"})
    [warning] = (noted.message for noted in wsikit.check(table).findings if "TCGA" in noted.message)
    kept = (wsikit.check(table, where=pattern) for pattern in re.findall(r"path=[\w*?-]+", warning))
    assert [found(audit, "missing") for audit in kept] == [[(names[0],)]] * 2


def test_a_test_set_that_only_the_names_show_is_pointed_out():
    table = pd.DataFrame({"slide_id": ["normal_001", "tumor_001", "test_001"], "label": [0, 1, 1]})
    assert found(wsikit.check(table), "official test set") == [("test_001",)]
    assert not found(wsikit.check(table[:2]), "official")


def test_an_official_split_is_pointed_out_until_it_is_used():
    table = TABLE.assign(fold_0=["Train", "Train", "Test"])
    assert found(wsikit.check(table), "'fold_0' looks like an official split")
    assert not found(wsikit.check(table, split_column="fold_0"), "official")


def test_ten_missing_files_are_listed_unless_all_are_asked_for():
    table = pd.DataFrame({"path": [f"{number}.svs" for number in range(550)], "label": "a"})
    assert [str(wsikit.check(table, all=whole)).count(".svs") for whole in (False, True)] == [
        10,
        550,
    ]


@pytest.mark.parametrize("tool", ["trident", "clam", "stamp", "pt"])
@pytest.mark.parametrize("option", ["features", "slides"])
def test_features_are_found_by_their_slides_names(tmp_path, tool, option):
    rng = np.random.default_rng(0)
    files = [write_features(tmp_path, name + UUID, bag(rng), tool) for name in NAMES]
    files[0].with_suffix(".jpg").touch()  # STAMP's picture of the tiles that it rejected
    table = TABLE.assign(FILENAME=[NAMES[0], f"D:\\slides\\{NAMES[1]}{UUID}.svs", files[2].name])
    audit = wsikit.check(table, **{option: tmp_path})
    assert (audit.ok, [sample.path for sample in audit.samples]) == (True, files)


def test_two_encoders_are_never_mixed(tmp_path):
    rng = np.random.default_rng(0)
    for name, encoder in zip(NAMES, ["uni_v1", "uni_v1", "gigapath"], strict=True):
        write_features(tmp_path / f"features_{encoder}", name, bag(rng), encoder=encoder)
    [items] = found(wsikit.check(TABLE, features=tmp_path), "different features")
    assert ("gigapath" in items[0], NAMES[2] in items[0]) == (True, True)
    write_features(tmp_path / "features_gigapath", NAMES[0], bag(rng), encoder="gigapath")
    with pytest.raises(WsikitError, match="folder of one encoder"):
        wsikit.check(TABLE, features=tmp_path)
