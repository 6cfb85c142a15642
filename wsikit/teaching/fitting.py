"""Gather the slides' examples into a head, and test one on patients that it has not seen."""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

import numpy as np

from wsikit.cohorts.labels import label_key
from wsikit.evaluation.intervals import share_interval
from wsikit.files.documents import Record
from wsikit.models.head import Head
from wsikit.teaching.encoders import Encoder
from wsikit.teaching.head import Examples, correct_head, fit_head

if TYPE_CHECKING:
    from wsikit.teaching.slide import TaughtSlide

# These keep a fit well under a second, however much has been outlined.
_MAX_EXAMPLES, _MAX_ANCHORS = 2000, 768
_MIN_PER_CLASS = 50
_MAX_FOLDS = 10

Part = tuple["TaughtSlide", np.ndarray]
"""A slide, and some of its tiles."""


class Score(Record):
    """How the marked tiles were classed by heads that had not seen their patient or slide."""

    accuracy: float
    balanced_accuracy: float
    """The mean over the classes, so that a large outline does not decide it."""
    samples: int
    units: int
    unit: str
    untested: tuple[str, ...] = ()
    """The classes that no patient could be tested on, as no other had examples of them."""
    interval: tuple[float, float] | None = None
    """The balanced accuracy's 95% interval, which counts patients or slides and not tiles."""


def fit_slides(slides: Sequence["TaughtSlide"], classes: int, encoder: Encoder) -> Head | None:
    if not (ready := [each for each in slides if each.features.known.any()]):
        return None
    marked = chosen_examples(ready, classes)
    one_hot = np.eye(classes, dtype=np.float32)
    examples = Examples.joined(
        [Examples(it.features.values[tiles], one_hot[it.labels()[tiles]]) for it, tiles in marked]
    )
    if encoder.base is None:
        return fit_head(examples)
    start = None
    if (weights := encoder.base_head) is not None:
        # A new class starts as the mean of the others, which is never the most probable.
        added = np.tile(weights.mean(0), (classes - len(weights), 1))
        start = Head(np.vstack([weights, added]), tuple(range(len(weights), classes)))

    def said(slide: "TaughtSlide", tiles: np.ndarray) -> Examples:
        features = slide.features.values[tiles]
        if start is not None:
            return Examples(features, start.probabilities(features))
        own = np.full((len(tiles), 1), np.nan) if slide.base_map is None else slide.base_map[tiles]
        return Examples(features, own @ np.eye(own.shape[1], classes))

    others = [(it, tiles[it.labels()[tiles] < 0]) for it, tiles in sampled(ready, _MAX_ANCHORS)]
    anchors, before = (Examples.joined([said(*it) for it in parts]) for parts in (others, marked))
    anchors = anchors.select(np.isfinite(anchors.targets[:, 0]))
    first = np.where(np.isfinite(before.targets[:, 0]), before.targets.argmax(1), -1)
    return correct_head(start, examples, anchors, first)


def sampled(slides: Sequence["TaughtSlide"], count: int) -> list[Part]:
    """About `count` tiles that have their features, the same number from each slide."""
    known = [(each, np.flatnonzero(each.features.known)) for each in slides]
    known = [(slide, tiles) for slide, tiles in known if len(tiles)]
    return [
        (slide, tiles[np.argsort(slide.priority[tiles])[: count // len(known) + 1]])
        for slide, tiles in known
    ]


def chosen_examples(slides: Sequence["TaughtSlide"], classes: int) -> list[Part]:
    """Strokes give tiles in turn, so that a large outline never crowds out a small one."""
    columns = []
    for at, slide in enumerate(slides):
        labels = slide.labels()
        tiles = np.flatnonzero((labels >= 0) & slide.features.known)
        tiles = tiles[np.lexsort((slide.priority[tiles], slide.strokes[tiles]))]
        strokes = slide.strokes[tiles]
        turn = np.arange(len(tiles)) - np.searchsorted(strokes, strokes) + slide.priority[tiles]
        columns.append((np.full(len(tiles), at), tiles, labels[tiles], turn))
    owner, tiles, labels, turn = map(np.concatenate, zip(*columns, strict=True))
    order = np.lexsort((turn, labels))
    place = np.arange(len(order)) - np.searchsorted(labels[order], labels[order])
    kept = order[place < max(_MAX_EXAMPLES // max(classes, 1), _MIN_PER_CLASS)]
    return [(slide, np.sort(tiles[kept[owner[kept] == at]])) for at, slide in enumerate(slides)]


def score_slides(
    slides: Sequence["TaughtSlide"],
    classes: Sequence[str],
    encoder: Encoder,
    seen: Collection["TaughtSlide"] = (),
) -> Score | None:
    """`seen` are slides that the corrected model has learnt from: their patients test nothing."""
    marked = [each for each in slides if (each.labels() >= 0).any()]
    keys = {
        it: label_key(it.patient) if it.patient else it.plan.source.fingerprint for it in slides
    }
    units = sorted({keys[each] for each in marked})
    fresh = [unit for unit in units if unit not in {keys[each] for each in seen}]
    hits = np.zeros((len(units), len(classes)))
    totals = np.zeros_like(hits)
    for fold in range(min(len(fresh), _MAX_FOLDS) if len(units) > 1 else 0):
        held = fresh[fold::_MAX_FOLDS]
        head = fit_slides([it for it in slides if keys[it] not in held], len(classes), encoder)
        if head is None:
            continue
        for slide in (it for it in marked if keys[it] in held):
            labels = slide.labels()
            tiles = np.flatnonzero((labels >= 0) & slide.features.known & head.known[labels])
            if len(tiles):
                said = head.probabilities(slide.features.values[tiles]).argmax(1)
                unit = units.index(keys[slide])
                np.add.at(hits[unit], labels[tiles], said == labels[tiles])
                np.add.at(totals[unit], labels[tiles], 1)
    found = np.flatnonzero(totals.any(axis=0))
    if len(found) < 2:
        return None
    painted = np.unique(np.concatenate([each.labels() for each in marked]))
    return Score(
        accuracy=hits.sum() / totals.sum(),
        balanced_accuracy=np.mean(hits.sum(axis=0)[found] / totals.sum(axis=0)[found]),
        interval=share_interval(hits[:, found], totals[:, found]),
        samples=int(totals.sum()),
        units=int(totals.any(axis=1).sum()),
        unit="patient" if all(each.patient for each in marked) else "slide",
        untested=tuple(classes[it] for it in np.setdiff1d(painted, found) if it >= 0),
    )
