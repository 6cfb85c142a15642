"""Apply a rule: from the probabilities of tiles to a slide's label."""

import numpy as np

from wsikit.errors import WsikitError
from wsikit.interface.messages import Option
from wsikit.models.card import UNCERTAIN, ModelCard
from wsikit.results.header import Verdict
from wsikit.results.maps.cells import inside_px
from wsikit.results.maps.foci import Foci, find_foci, is_like_training, with_sure_cells
from wsikit.results.maps.tile_view import marked_probabilities, tiles_to_judge
from wsikit.results.maps.tissue_map import MapInputs, TissueMap, make_map
from wsikit.results.rules import Rule, choose_rule, disease_classes, rule_for_images
from wsikit.slides.geometry import Box
from wsikit.slides.reader import Mpp
from wsikit.tiling.grid import TileGrid

HIGH_RISK = "high risk"
LOW_RISK = "low risk"

# Added to probabilities that are shared out, so that their sum is never 0.
_TINY = 1e-12
# Scores that agree to this many decimals are a tie.
_TIE_DECIMALS = 9
# Under `focus`, a positive slide scores from this up to 1, and an uncertain one from 0.51 up to it.
_LEAST_POSITIVE_SCORE = 0.75
_UNCERTAIN_SCORE_SPAN = 0.24
# An uncertain slide whose largest focus has this many tiles scores in the middle of that span.
_MIDDLING_FOCUS_TILES = 10
# These rules ask whether there is any of a class, and not whether there is a given amount.
_DETECTING_RULES = "focus", "max", "top-k"


def risk_group(risk: float) -> str:
    """Return `high risk` or `low risk`. A risk of 0 is that of the median training patient."""
    return HIGH_RISK if risk > 0 else LOW_RISK


def valued(name: str, value: float, is_risk: bool) -> Verdict:
    """Return the verdict of a model that gives a value. Only a risk has a label."""
    label = risk_group(value) if is_risk else None
    return Verdict(label=label, top=name, scores=[], confidence=0, value=value)


def mean_inside(values: np.ndarray, grid: TileGrid, region: Box) -> np.ndarray:
    """Return each column's mean over the tiles, which count by their part inside `region`."""
    weights = inside_px(grid.boxes_level0, region)
    return np.array([weights @ column for column in values.T]) / weights.sum()


def check_tissue(
    card: ModelCard, unfamiliarity: np.ndarray, probabilities: np.ndarray, windows_per_tile: int
) -> tuple[float | None, bool]:
    """Return the tiles' weighted mean `unfamiliarity`, and whether it is over the card's bar."""
    weights = check_weights(card, probabilities)
    if card.tissue_check is None or not weights.any():
        return None, False
    mean = float(np.average(unfamiliarity, weights=weights))
    return mean, mean > card.tissue_check.bar(float(weights.sum()) * windows_per_tile)


def check_weights(card: ModelCard, probabilities: np.ndarray) -> np.ndarray:
    """Return how much each tile counts in the tissue check, from 0 to 1."""
    if card.tissue_check and card.tissue_check.classes:
        is_telling = np.isin(card.classes, card.tissue_check.classes)
        return probabilities[:, is_telling].sum(1, dtype=float)
    is_tissue = ~np.isin(card.classes, card.non_tissue_classes)
    return is_tissue[probabilities.argmax(1)].astype(float)


def judge_tiles(
    rule: Rule,
    card: ModelCard,
    probabilities: np.ndarray,
    grid: TileGrid,
    region: Box,
    mpp: Mpp | None,
    tissue_map: TissueMap | None = None,
) -> Verdict:
    """Label an image from its tiles' probabilities (N, classes), for N of at least 1.

    A tile counts by its part inside `region`. An image of one tile scores that tile's own
    probabilities under `focus`, and under every rule that names no class. The rules of area read
    `tissue_map`, and without one they take all that lies under the tiles for tissue. The other
    rules see the tiles as that map's marks leave them, and pass over those mostly unexamined.
    """
    if rule.unit == "mm2" and mpp is None:
        raise WsikitError(
            f"The rule '{rule}' needs a resolution, and the image has none. Give {Option('mpp')}, "
            "or a threshold in % or px."
        )
    if card.outcome:
        return judge_slide(rule, card, mean_inside(probabilities, grid, region))
    if tissue_map is None:
        return _by_rule(rule, card, probabilities, grid, region, mpp, None)
    marked_disease = _by_marked_disease(rule, card, tissue_map)
    if marked_disease is not None:
        return marked_disease
    probabilities, grid = _tiles_as_mapped(rule, card, probabilities, grid, tissue_map)
    verdict = _by_rule(rule, card, probabilities, grid, region, mpp, tissue_map)
    if tissue_map.is_edited and not tissue_map.pixel_counts.any():  # All of it is excluded.
        return verdict.model_copy(update={"label": None})
    return verdict


def _by_marked_disease(rule: Rule, card: ModelCard, tissue_map: TissueMap) -> Verdict | None:
    """Return a positive verdict if the user has marked any of what a detecting rule looks for."""
    if tissue_map.edited is None or rule.name not in _DETECTING_RULES:
        return None
    marked_labels = tissue_map.labels[tissue_map.edited]
    marked_pixels = np.zeros(len(card.classes))
    for name in rule.sought(card.classes):
        index = card.classes.index(name)
        marked_pixels[index] = np.count_nonzero(marked_labels == index)
    if not marked_pixels.any():
        return None
    label = card.classes[marked_pixels.argmax()]
    scores = marked_pixels / marked_pixels.sum()
    return Verdict(label=label, top=label, scores=scores.tolist(), confidence=1, by_marks=True)


def _tiles_as_mapped(
    rule: Rule, card: ModelCard, probabilities: np.ndarray, grid: TileGrid, tissue_map: TissueMap
) -> tuple[np.ndarray, TileGrid]:
    """Return the tiles that a rule goes by, and their probabilities of the card's classes.

    A class that only the marks have can be no label. Where the rule looks for something, it counts
    as tissue that has none of that. Otherwise the tiles that are mostly of it have no say.
    """
    is_judged = tiles_to_judge(grid, tissue_map)
    probabilities = marked_probabilities(probabilities, grid, tissue_map)
    if probabilities.shape[1] > len(card.classes):
        own_share = probabilities[:, len(card.classes) :].sum(axis=1)
        probabilities = probabilities[:, : len(card.classes)] + _TINY
        sought = rule.sought(card.classes)
        is_healthy = ~np.isin(card.classes, [*sought, *card.non_tissue_classes])
        if sought and is_healthy.any():
            healthy = probabilities.sum(axis=0) * is_healthy
            probabilities += np.outer(own_share, healthy / healthy.sum())
        elif (is_judged & (own_share < 0.5)).any():
            is_judged &= own_share < 0.5
        probabilities /= probabilities.sum(axis=1, keepdims=True)
    if is_judged.all():
        return probabilities, grid
    return probabilities[is_judged], grid.select(is_judged)


def _by_rule(
    rule: Rule,
    card: ModelCard,
    probabilities: np.ndarray,
    grid: TileGrid,
    region: Box,
    mpp: Mpp | None,
    tissue_map: TissueMap | None,
) -> Verdict:
    """Return the verdict of a rule on these tiles, for a model of classes."""
    mean = mean_inside(probabilities, grid, region)
    is_single_tile = len(grid) == 1
    applied = rule_for_images(
        rule,
        are_single_tiles=is_single_tile,
        are_like_training=is_like_training(card, region, mpp),
        must_keep=True,
    )
    if applied != rule:
        return _decide(applied, card, mean, mean, may_abstain=True)
    if rule.name == "focus":
        is_sought = np.isin(card.classes, rule.sought(card.classes))
        foci = find_foci(card, is_sought, probabilities, grid, region, mpp)
        if card.is_dense and foci is not None and tissue_map is not None:
            tile_px = float(np.prod(grid.tile_level0))
            foci = with_sure_cells(foci, tissue_map, rule.sought(card.classes), tile_px)
        return _by_foci(rule, card, mean, is_sought, foci)
    if rule.name in ("area", "largest-area"):
        if tissue_map is None:
            inputs = MapInputs(
                probabilities,
                grid,
                card.classes,
                region,
                mpp,
                card.non_tissue_classes,
                disease_classes=disease_classes(card),
            )
            tissue_map = make_map(inputs)
        return _by_area(rule, card, mean, tissue_map, is_single_tile)
    weights = inside_px(grid.boxes_level0, region)
    if rule.name == "vote" and (not is_single_tile or rule.target is not None):
        pooled = np.bincount(probabilities.argmax(axis=1), weights, len(mean)) / weights.sum()
    elif rule.name in ("max", "top-k"):
        k = 1 if rule.name == "max" else rule.k
        pooled = np.array([_top_mean(column, weights, k) for column in probabilities.T])
    else:
        pooled = mean
    # The card's bar for abstaining was chosen on single tiles or under the card's own rule.
    may_abstain = is_single_tile or rule == choose_rule(card)
    return _decide(rule, card, pooled, mean, may_abstain)


def judge_slide(rule: Rule, card: ModelCard, slide_probabilities: np.ndarray) -> Verdict:
    """Label a slide from the probabilities (classes,) that a slide-level head gave it."""
    if card.outcome:  # Its one number is the value.
        is_risk = card.outcome.task == "survival"
        return valued(card.classes[0], float(slide_probabilities[0]), is_risk)
    probabilities = slide_probabilities.astype(np.float64)
    return _decide(rule, card, probabilities, probabilities, may_abstain=True)


def _decide(
    rule: Rule, card: ModelCard, pooled: np.ndarray, mean: np.ndarray, may_abstain: bool
) -> Verdict:
    """Return the verdict from the `pooled` figure of each class. `mean` breaks a tied vote."""
    if rule.target is not None:
        measure = float(pooled[card.classes.index(rule.target)])
        return _over_threshold(rule, card, mean, measure, score=measure, bar=rule.threshold)
    scores = pooled / pooled.sum()
    best = int(np.lexsort((mean, scores.round(_TIE_DECIMALS)))[-1])
    unsure = may_abstain and scores[best] < (card.calibration.uncertain_below or 0)
    return Verdict(
        label=UNCERTAIN if unsure else card.classes[best],
        top=card.classes[best],
        scores=scores.tolist(),
        confidence=scores[best],
    )


def _by_area(
    rule: Rule,
    card: ModelCard,
    mean: np.ndarray,
    tissue_map: TissueMap,
    is_single_tile: bool,
) -> Verdict:
    """Return the verdict of `largest-area` or `area`. A slide with no tissue gets no label."""
    # Classes that only the user's marks have follow the card's. They are tissue, and no label.
    all_areas_px = tissue_map.pixel_counts * tissue_map.pixel_px
    areas_px, marked_px = np.split(all_areas_px, [len(card.classes)])
    counts = [name not in card.non_tissue_classes or name == rule.target for name in card.classes]
    tissue_px = areas_px * counts
    if rule.target is None:
        has_tissue = tissue_px.any()
        goes_by_area = has_tissue and (tissue_map.is_edited or not is_single_tile)
        pooled = tissue_px if goes_by_area else mean
        verdict = _decide(rule, card, pooled, mean, may_abstain=is_single_tile)
        return verdict if has_tissue else verdict.model_copy(update={"label": None})
    area = float(areas_px[card.classes.index(rule.target)])
    if rule.unit == "%":
        share = area / (tissue_px.sum() + marked_px.sum()) if area else 0.0
        return _over_threshold(rule, card, mean, 100 * share, share, rule.threshold / 100)
    if rule.unit == "mm2":
        area = tissue_map.areas[rule.target]
    # An area has no upper end, so it scores a half at the threshold and approaches 1.
    half = rule.threshold or 1.0
    bar = 0.5 if rule.threshold else 0.0
    return _over_threshold(rule, card, mean, area, area / (area + half), bar)


def _by_foci(
    rule: Rule, card: ModelCard, mean: np.ndarray, is_sought: np.ndarray, foci: Foci | None
) -> Verdict:
    """Return the verdict of `focus`.

    A healthy slide scores under 0.5, an uncertain one under 0.75, and a positive one more.
    """
    if foci is None:
        no_tissue = _decide(Rule("mean"), card, mean, mean, may_abstain=False)
        return no_tissue.model_copy(update={"label": None})
    is_tissue = ~np.isin(card.classes, card.non_tissue_classes)
    disease = (mean + _TINY) * is_sought
    healthy = (mean + _TINY) * (~is_sought & is_tissue)
    if not healthy.any():
        healthy = mean * ~is_sought + _TINY
    top = card.classes[disease.argmax()]
    if foci.beyond_false_alarms:
        label = top
        score = _LEAST_POSITIVE_SCORE + foci.share * (1 - _LEAST_POSITIVE_SCORE)
    elif foci.is_suspicious or disease.sum() > healthy.sum():
        label = UNCERTAIN
        shortfall = _UNCERTAIN_SCORE_SPAN / (1 + foci.largest / _MIDDLING_FOCUS_TILES)
        score = _LEAST_POSITIVE_SCORE - shortfall
    else:
        top = card.classes[healthy.argmax()]
        label = top if rule.target is None or len(card.classes) == 2 else f"not {rule.target}"
        score = float(disease.sum() / (disease.sum() + healthy.sum()))
    scores = disease / disease.sum() * score + healthy / healthy.sum() * (1 - score)
    return Verdict(
        label=label,
        top=top,
        scores=scores.tolist(),
        confidence=max(score, 1 - score),
        measure=100 * foci.share,
    )


def _over_threshold(
    rule: Rule, card: ModelCard, mean: np.ndarray, measure: float, score: float, bar: float
) -> Verdict:
    """Return whether the rule's class is over its threshold.

    `score` and `bar` are the measure and the threshold on a scale from 0 to 1.
    """
    assert rule.target is not None
    target = card.classes.index(rule.target)
    others = np.where(np.arange(len(mean)) == target, 0, mean + _TINY)
    scores = others / others.sum() * max(0.0, 1 - score)
    scores[target] = score
    if measure > rule.threshold:
        top = label = rule.target
        margin = (score - bar) / (1 - bar) if bar < 1 else 1.0
    else:
        top = card.classes[others.argmax()]
        label = top if len(card.classes) == 2 else f"not {rule.target}"
        margin = (bar - score) / bar if bar else 1.0
    confidence = 0.5 + 0.5 * margin
    return Verdict(
        label=label, top=top, scores=scores.tolist(), confidence=confidence, measure=measure
    )


def _top_mean(values: np.ndarray, weights: np.ndarray, k: int) -> float:
    """Return the mean over the highest k whole tiles' worth of area. A sliver is no whole tile."""
    order = np.argsort(-values, kind="stable")
    taken = np.diff(np.minimum(weights[order].cumsum(), k * weights.max()), prepend=0)
    return float(np.average(values[order], weights=taken))
