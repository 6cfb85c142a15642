import numpy as np
import pytest
from sklearn.metrics import precision_recall_fscore_support

from wsikit.training.distill.agreement import by_class, shortcomings

STROMA, TUMOUR = 2, 3


def test_found_and_confirmed_are_recall_and_precision():
    taught, said = np.random.default_rng(0).integers(3, size=(2, 200))
    parts = by_class("abcd", taught, said)
    precision, recall, _, support = precision_recall_fscore_support(taught, said)
    ours = [(part.confirmed, part.agreement, part.windows) for part in map(parts.get, "abc")]
    assert np.array(ours) == pytest.approx(np.column_stack([precision, recall, support]))
    assert (parts["d"].windows, parts["d"].agreement) == (0, None)


@pytest.mark.parametrize(
    ("counts", "speed_up", "words"),
    [
        ([950, 5, 5, 40], 20, []),
        ([950, 5, 5, 40], 1.2, ["only 1.2 times"]),
        ([950, 0, 30, 20], 20, ["finds under 80% of what the teacher calls tumor"]),
        ([920, 30, 0, 50], 20, ["confirms only 62%"]),
        ([425, 75, 75, 425], 20, ["agrees on 85.0%"]),
        ([995, 0, 0, 5], 20, ["only 5 windows of tumor", "Fewer than two classes"]),
    ],
)
def test_a_high_overall_agreement_hides_no_shortcoming(tiny_model, counts, speed_up, words):
    card = tiny_model.card.model_copy(update={"positive_class": "tumor"})
    taught = np.repeat([STROMA, STROMA, TUMOUR, TUMOUR], counts)
    said = np.repeat([STROMA, TUMOUR, STROMA, TUMOUR], counts)
    per_class = by_class(card.classes, taught, said)
    found = list(shortcomings(card, np.mean(taught == said), per_class, speed_up))
    assert len(found) == len(words)
    assert all(map(str.__contains__, found, words))
