"""A head that labels a slide from its tiles' features, by gated attention.

Ilse, Tomczak and Welling, "Attention-based deep multiple instance learning", ICML 2018.
"""

import numpy as np
import torch
from scipy.special import softmax
from torch import nn

from wsikit.models.card import ModelCard, SlideHead


class GatedAttention(nn.Module):
    """Features (N, D) to (N, 1 + classes): each tile's attention score, then its logits.

    The classifier is linear, so pooling the tiles' logits equals classifying their pooled
    embedding. Tiles can therefore go through in blocks, with `pool_slide` at the end.
    """

    centre: torch.Tensor
    spread: torch.Tensor

    def __init__(self, shape: SlideHead, classes: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(shape.features))
        self.register_buffer("spread", torch.ones(shape.features))
        self.embed = nn.Sequential(
            nn.Dropout(dropout), nn.Linear(shape.features, shape.embedding), nn.ReLU()
        )
        self.content = nn.Linear(shape.embedding, shape.attention)
        self.gate = nn.Linear(shape.embedding, shape.attention)
        self.score = nn.Linear(shape.attention, 1, bias=False)
        # Attention starts even, and is scaled up because it must find a focus before the
        # classifier has learnt the training slides by heart.
        nn.init.zeros_(self.score.weight)
        self._gain = shape.attention**0.5
        self.classify = nn.Linear(shape.embedding, classes)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        embedded = self.embed((features - self.centre) / self.spread)
        scores = self.score(self.content(embedded).tanh() * self.gate(embedded).sigmoid())
        return torch.cat([scores * self._gain, self.classify(embedded)], dim=1)


def pool_logits(outputs: torch.Tensor) -> torch.Tensor:
    """One slide's logits (classes,) from the head's outputs for all of its tiles."""
    return outputs[:, 0].softmax(0) @ outputs[:, 1:]


def pool_slide(outputs: np.ndarray, card: ModelCard) -> tuple[np.ndarray, np.ndarray]:
    """The tiles' attention (N,), which sums to 1, and the slide's calibrated probabilities."""
    logits = pool_logits(torch.tensor(outputs, dtype=torch.float64)).numpy()
    attention = softmax(outputs[:, 0].astype(np.float64)).astype(np.float32)
    if card.outcome:
        return attention, card.outcome.value(logits)
    return attention, softmax(logits / card.calibration.temperature)
