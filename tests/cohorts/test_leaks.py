"""From a table and its image files to the folds: nothing that belongs together is parted."""

from contextlib import suppress
from itertools import combinations

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from PIL import Image

from tests.cohorts.making import write_images, write_table
from wsikit.cohorts.audit import audit
from wsikit.cohorts.splits import plan_folds
from wsikit.errors import WsikitError

IMAGES = 24
COPIES = ("same.png", "mirrored.png", "turned.jpg")

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=25)
files = st.tuples(st.integers(0, IMAGES - 1), st.sampled_from(COPIES))
patients = st.one_of(
    st.just(""), st.builds("{}{}".format, st.sampled_from("pP"), st.integers(0, 20))
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("copies")
    for number, path in enumerate(write_images(folder, *(f"{n}-same.png" for n in range(IMAGES)))):
        image = Image.open(path)
        image.transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(folder / f"{number}-mirrored.png")
        image.transpose(Image.Transpose.ROTATE_90).save(folder / f"{number}-turned.jpg")
    return folder


def related(first, second):
    """Rows as (image, patient)."""
    return first[0] == second[0] or first[1].lower() == second[1].lower() != ""


@seeded
@given(
    st.dictionaries(files, patients, min_size=20), st.sampled_from([None, 2, 5]), st.integers(0, 9)
)
def test_no_patient_or_copy_is_in_two_parts_of_a_fold(folder, rows, folds, seed):
    lines = (f"{image}-{copy},{image % 2},{patient}" for (image, copy), patient in rows.items())
    cohort = audit([write_table(folder / "t.csv", "path,label,patient", *lines)])
    planned = []
    with suppress(WsikitError):  # There may be too few groups.
        planned = plan_folds(cohort, folds, val_fraction=0.2, seed=seed)
    assume(planned)
    truth = [(image, patient) for (image, _), patient in rows.items()]
    for fold in planned:
        assert sorted([*fold.train, *fold.val, *fold.test]) == list(range(len(rows)))
        for part, other in combinations((fold.train, fold.val, fold.test), 2):
            assert not any(related(truth[a], truth[b]) for a in part for b in other)


@seeded
@given(st.dictionaries(files, st.tuples(patients, st.sampled_from(["train", "test"])), min_size=2))
def test_a_given_split_is_refused_if_and_only_if_it_leaks(folder, rows):
    lines = (f"{image}-{copy},x,{','.join(row)}" for (image, copy), row in rows.items())
    cohort = audit([write_table(folder / "t.csv", "path,label,patient,split", *lines)])
    truth = [(image, *row) for (image, _), row in rows.items()]
    leaks = any(related(a, b) and a[2] != b[2] for a, b in combinations(truth, 2))
    assert any(finding.level == "error" for finding in cohort.findings) == leaks
