import json
import shutil

import numpy as np
import pytest

import wsikit
from wsikit.teaching.validation import Score, class_scores, shortfalls

CLASSES = "stroma", "tumor"


def score_of(hits, totals=10, unit="patient"):
    hits = np.array(hits)
    by_class = class_scores(CLASSES, hits, np.broadcast_to(totals, hits.shape))
    return Score(
        accuracy=1, balanced_accuracy=1, samples=1, units=len(hits), unit=unit, by_class=by_class
    )


def test_a_good_score_for_every_class_on_three_patients_is_enough():
    assert shortfalls(score_of([[10, 9], [8, 9], [9, 7]]), CLASSES) == []


@pytest.mark.parametrize(
    ("score", "reason"),
    [
        (None, "unknown"),
        (score_of([[10, 10]] * 2), "Fewer than 3 patients tested stroma, tumor."),
        (score_of([[10, 7]] * 5), "It found only 70% of tumor"),
        (score_of([[10, 10]] * 3, unit="slide"), "name each slide's patient"),
        (score_of([[9, 9], [9, 9], [9, 0]], [[9, 9], [9, 9], [9, 0]]), "patients tested tumor."),
        # One large outline must not hide two patients in whom the class was missed.
        (score_of([[9, 900], [9, 0], [9, 0]], [[9, 900], [9, 9], [9, 9]]), "33% of tumor"),
    ],
)
def test_anything_less_is_not(score, reason):
    [found] = shortfalls(score, CLASSES)
    assert reason in found


def test_a_class_of_a_corrected_model_that_nobody_marked_is_not_tested():
    [found] = shortfalls(score_of([[10, 10]] * 3), [*CLASSES, "mucus"])
    assert found.endswith("tested mucus.")


@pytest.mark.parametrize(
    ("accuracy", "patients", "validated"), [(0.29, 2, False), (0.5, 4, False), (0.95, 4, True)]
)
def test_a_model_that_was_taught_with_an_earlier_release_is_judged_again(
    tiny_model, tmp_path, accuracy, patients, validated
):
    path = shutil.copytree(tiny_model.folder, tmp_path / "old") / "model.json"
    figures = {"balanced_accuracy": accuracy, "units": patients, "unit": "patient", "untested": []}
    path.write_text(json.dumps(json.loads(path.read_text()) | {"figures": figures}))
    model = wsikit.load_model(path.parent)
    assert (model.card.figures.validated, model.digest) == (validated, tiny_model.digest)
