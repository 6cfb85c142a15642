"""Attention pooling: a small network learns which tiles count, by gradient descent."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from wsikit.cohorts.splits import Indices
from wsikit.models.card import SlideHead
from wsikit.models.slide_head import GatedAttention
from wsikit.training.job import Job
from wsikit.training.learners.loop import Defaults
from wsikit.training.learners.rows import Rows
from wsikit.training.mil.bags import Bags
from wsikit.training.objectives import Objective

_DROPOUT = 0.25
# A bag that is never the same twice cannot be known by its mean features.
_SHOWN_SHARE, _SHOWN_TILES = 0.7, 256
_BAGS_SEEN, _LEAST_EPOCHS, _MOST_EPOCHS = 4000, 5, 20
_LEARNING_RATE = 1e-3


class BagDataset:
    """It learns from each bag's sample of tiles, and is scored on all of them."""

    noun = "bags"
    batch_size = 4

    def __init__(self, job: Job, bags: Bags, objective: Objective) -> None:
        self.rows = Rows(np.ones(len(bags), np.intp))
        epochs = int(np.clip(_BAGS_SEEN // len(bags), _LEAST_EPOCHS, _MOST_EPOCHS))
        self.defaults, self.loss = Defaults(epochs, _LEARNING_RATE), objective.losses
        self._job, self._bags = job, bags

    def network(self, train: Indices) -> nn.Module:
        dropout, outputs = self._job.settings.dropout, len(self._job.card.classes)
        shape = SlideHead(features=self._bags.width)
        head = GatedAttention(shape, outputs, _DROPOUT if dropout is None else dropout)
        head.centre, head.spread = self._bags.scaling(train)
        return head.to(self._bags.device)

    def logits(
        self, network: nn.Module, rows: Indices, rng: np.random.Generator | None = None
    ) -> Iterator[Tensor]:
        for start in range(0, len(rows), self.batch_size):
            batch = rows[start : start + self.batch_size]
            if rng is None:
                outputs = [torch.cat(list(map(network, self._bags.blocks(it)))) for it in batch]
            else:
                shown = [_some(self._bags.sampled[bag], rng) for bag in batch]
                joined = network(torch.cat(shown).to(self._bags.device))
                outputs = joined.split(list(map(len, shown)))
            yield torch.stack([each[:, 0].softmax(0) @ each[:, 1:] for each in outputs])


def _some(tiles: Tensor, rng: np.random.Generator) -> Tensor:
    size = min(max(round(_SHOWN_SHARE * len(tiles)), 1), _SHOWN_TILES)
    return tiles[rng.choice(len(tiles), size, replace=False)]
