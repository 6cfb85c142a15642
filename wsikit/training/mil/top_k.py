"""Top-k pooling: a bag is judged by the few tiles that linear detectors score highest.

A detector is a matched filter that is refined on the tiles that it picks, after Zare, Jiao and
Glenn (IEEE TPAMI 40:2342, 2018). Each step moves it toward the best tiles of the bags that should
score high, and away from those of the rest. All folds take each step in one pass over the disk.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor
from torch.nn import functional

from wsikit.cohorts.splits import Indices
from wsikit.interface.progress import Progress
from wsikit.models.card import SlideHead
from wsikit.models.slide_head import LinearHead
from wsikit.training.mil.bags import Bags
from wsikit.training.objectives import Objective

_STEPS, _STARTS = 4, 2
_MOST_TOP = 10
# Directions along which tiles vary more than this, in units of a typical feature, are damped.
_SHRINKAGE = 3.0
_AXES, _COVARIANCE_TILES = 48, 2048
_WEIGHT_PRIOR, _LEAST_WEIGHT = 1.0, 1e-3

_Table = TypeVar("_Table", np.ndarray, Tensor)


def top_tiles(bags: Bags) -> int:
    """How many tiles count: 3 of 36, 5 of 100, and 10 of a thousand or more."""
    return int(np.clip(round(np.median(bags.sizes) ** (1 / 3)), 1, _MOST_TOP))


@dataclass(frozen=True)
class Detectors:
    """From each of two starts: one for each class, or for a value one of high and one of low."""

    centre: Tensor
    spread: Tensor
    weights: Tensor
    """(detectors, width). Each one's scores have a deviation of 1 over the training tiles."""
    peaks: np.ndarray
    """(bags, detectors): the mean of each one's highest scores, in every bag of the cohort."""

    def head(self, shape: SlideHead, mixing: "Mixing") -> LinearHead:
        head = LinearHead(shape, mixing.outputs)
        weights = self.weights[mixing.kept] * torch.tensor(mixing.factors[:, None]).float()
        state = {"centre": self.centre, "spread": self.spread, "classify.weight": weights}
        head.load_state_dict(state | {"classify.bias": torch.tensor(mixing.offsets)})
        return head


@dataclass(frozen=True)
class Mixing:
    """How much each detector's peak counts. A class with no tiles of its own gets next to none."""

    kept: Indices
    """Of each detector, the start that did better."""
    factors: np.ndarray
    offsets: np.ndarray
    outputs: int

    def __call__(self, peaks: np.ndarray) -> np.ndarray:
        return _as_outputs(peaks[:, self.kept] * self.factors + self.offsets, self.outputs)

    @classmethod
    def fit(
        cls, peaks: np.ndarray, bags: Indices, weights: np.ndarray, objective: Objective, width: int
    ) -> "Mixing":
        """Give it held-out peaks: a detector scores the bags that it learnt from too high."""
        middle, deviation = peaks.mean(0), peaks.std(0) + 1e-3
        scaled, size = torch.tensor((peaks - middle) / deviation), peaks.shape[1] // _STARTS
        agreement = _pulls(bags, objective, width)[:, None] * scaled.view(-1, _STARTS, size)
        kept = agreement.sum(0).argmax(0).numpy() * size + np.arange(size)
        scaled, middle, deviation = scaled[:, kept], middle[kept], deviation[kept]

        def loss(values: np.ndarray) -> tuple[float, np.ndarray]:
            tracked = torch.tensor(values, requires_grad=True)
            outputs = _as_outputs(scaled * tracked[:size] + tracked[size:], width)
            total = objective.losses(outputs, bags) @ torch.tensor(weights)
            total = total + _WEIGHT_PRIOR / 2 * tracked[:size].square().sum()
            return total.item(), torch.autograd.grad(total, tracked)[0].numpy()

        bounds = [(_LEAST_WEIGHT, None)] * size + [(None, None)] * size
        best = minimize(loss, np.zeros(2 * size), jac=True, bounds=bounds).x
        factors = best[:size] / deviation
        return cls(kept, factors, best[size:] - factors * middle, width)


def _as_outputs(columns: _Table, width: int) -> _Table:
    return columns if width > 1 else columns[:, :1] - columns[:, 1:]


def fit_detectors(
    bags: Bags, trains: Sequence[tuple[Indices, Objective]], width: int, progress: Progress
) -> list[Detectors]:
    """For each set of training bags, with `width` outputs. No other bag has a bearing on it."""
    scalings = [bags.scaling(train) for train, _ in trains]
    centres, spreads = (torch.stack(each).to(bags.device) for each in zip(*scalings, strict=True))
    pulls = torch.zeros(len(bags), len(trains), max(width, 2))
    for fit, (train, objective) in enumerate(trains):
        pulls[train, fit] = _pulls(train, objective, width)
    tiles = _UnitTiles(bags, centres, spreads)
    covariances = [_Covariance(tiles, fit, train) for fit, (train, _) in enumerate(trains)]
    top, pulls = top_tiles(bags), pulls.repeat(1, 1, _STARTS).to(bags.device)
    weights, peaks = centres.new_zeros(*pulls.shape[1:], bags.width), torch.zeros_like(pulls)
    for step in range(_STEPS + 2):
        pulled = torch.zeros_like(weights)
        for bag in range(len(bags)):
            if step:
                peaks[bag], pooled = tiles.best(bag, weights, top)
            else:
                pooled = tiles.starts(bag, top).repeat_interleave(pulls.shape[2] // _STARTS, 1)
            pulled += pulls[bag, :, :, None] * pooled
            progress.advance("Top-k pooling", step * len(bags) + bag + 1, (_STEPS + 2) * len(bags))
        if step <= _STEPS:
            steps = zip(covariances, weights, pulled, strict=True)
            weights = torch.stack([each.step(old, toward) for each, old, toward in steps])
    return [
        Detectors(*scaling, weights[fit].cpu(), peaks[:, fit].cpu().double().numpy())
        for fit, scaling in enumerate(scalings)
    ]


def _pulls(bags: Indices, objective: Objective, width: int) -> Tensor:
    """(bags, detectors): how much each bag wants each detector's peak to rise."""
    outputs = torch.zeros(len(bags), width, requires_grad=True)
    slopes = torch.autograd.grad(objective.losses(outputs, bags).sum(), outputs)[0]
    pulls = slopes.mean(0) - slopes
    return pulls if width > 1 else torch.cat([pulls, -pulls], 1)


class _UnitTiles:
    """Tiles as `LinearHead` scales them, for many fits at once and without a copy for each."""

    def __init__(self, bags: Bags, centres: Tensor, spreads: Tensor) -> None:
        self.bags, self._spreads = bags, spreads
        self._origin = centres[0]  # Any point near the data keeps the sums below precise.
        self._centres = centres - self._origin

    def sample(self, fit: int, train: Indices) -> Tensor:
        each = -(-_COVARIANCE_TILES // len(train))
        drawn = [self.bags.sampled[bag] for bag in train]
        tiles = torch.cat([it[:: -(-len(it) // each)] for it in drawn]).to(self.bags.device)
        scaled = (tiles - self._origin - self._centres[fit]) / self._spreads[fit]
        return functional.normalize(scaled) * self.bags.width**0.5

    def starts(self, bag: int, top: int) -> Tensor:
        """(fits, 2, width): the bag's mean, and the way from there to its most unusual tiles.

        A slide's own tint can hide a focus in the first, and folds or ink in the second.
        """
        total, away = torch.zeros_like(self._centres), torch.zeros_like(self._centres)
        middle = self.bags.means[bag].to(self.bags.device) - self._origin
        for block, factors in self._blocks(bag):
            total += factors.T @ block - factors.sum(0)[:, None] * self._centres
            distances = (block - middle).square_() @ self._spreads.square().reciprocal().T
            rows = distances.topk(min(top, len(block)), 0).indices
            away += (block[rows].mean(0) - middle) * len(block)
        return torch.stack([total, away], 1) / self._spreads[:, None] / self.bags.sizes[bag]

    def best(self, bag: int, weights: Tensor, top: int) -> tuple[Tensor, Tensor]:
        """The mean score (fits, detectors) and features (fits, detectors, width) of the top."""
        raw = weights / self._spreads[:, None]
        offsets = (raw * self._centres[:, None]).sum(2)
        peaks, tiles = raw.new_empty(0, *offsets.shape), raw.new_empty(0, *raw.shape)
        for block, factors in self._blocks(bag):
            scores = (block @ raw.flatten(0, 1).T).view(-1, *offsets.shape) - offsets
            scores, rows = (scores * factors[..., None]).topk(min(top, len(block)), 0)
            own = factors[..., None].expand(-1, *offsets.shape).gather(0, rows)
            found = (block[rows] - self._centres[:, None]) * own[..., None]
            peaks, tiles = torch.cat([peaks, scores]), torch.cat([tiles, found])
            if len(peaks) > top:
                peaks, kept = peaks.topk(top, 0)
                tiles = tiles.take_along_dim(kept[..., None], 0)
        return peaks.mean(0), tiles.mean(0) / self._spreads[:, None]

    def _blocks(self, bag: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Some tiles, and the factors (tiles, fits) that bring each to the common length."""
        precisions = self._spreads.square().reciprocal() / self.bags.width
        moved = self._centres * precisions
        for each in self.bags.blocks(bag):
            block = each - self._origin
            squares = block.square() @ precisions.T - 2 * block @ moved.T
            yield block, (squares + (moved * self._centres).sum(1)).clamp(1e-12).rsqrt()


class _Covariance:
    """Of one fit's training tiles. Only the main axes matter beside the shrinkage."""

    def __init__(self, tiles: _UnitTiles, fit: int, train: Indices) -> None:
        sample = tiles.sample(fit, train).cpu()
        sample = (sample - sample.mean(0)) / len(sample) ** 0.5
        torch.manual_seed(0)
        _, deviations, axes = torch.svd_lowrank(sample, min(_AXES, *sample.shape))
        rest = (sample.square().sum() - deviations.square().sum()).clamp(0) / sample.shape[1]
        self._variances, self._axes = (it.to(tiles.bags.device) for it in (deviations**2, axes))
        self._rest = rest.item() + 1e-6

    def step(self, weights: Tensor, pulled: Tensor) -> Tensor:
        """Halfway from the detectors (detectors, width) to the filter that matches `pulled`."""
        damping = self._variances / (self._variances + _SHRINKAGE)
        matched = pulled - pulled @ self._axes * damping @ self._axes.T
        moved = functional.normalize(functional.normalize(weights) + functional.normalize(matched))
        variance = (moved @ self._axes).square() @ self._variances + self._rest
        return moved / variance.sqrt()[:, None]
