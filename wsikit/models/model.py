"""A model: its card, and a way to build its network. Torch is imported only to run one."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from wsikit.models.card import Backbone, ModelCard, Preprocessing

if TYPE_CHECKING:
    from wsikit.models.network import Network


@dataclass(frozen=True)
class Model:
    """A network with all that is needed to feed it and to read its answer.

    It is small, and pickles: a worker builds the network itself.

    Attributes
    ----------
    card : ModelCard
        Its window, resolution, stain and classes. A model with no head has no classes.
    digest : str
        A hash that changes when the answer for a tile would.
    network : callable
        Builds a new torch network on the CPU, in evaluation mode.
    folder : pathlib.Path or None
        Where its files are, if it has any.
    """

    card: ModelCard
    digest: str
    network: Callable[[], "Network"] = field(compare=False)
    folder: Path | None = None
    voters: tuple["Model", ...] = ()
    """An ensemble's models."""

    def __repr__(self) -> str:
        return f"<Model {self.card.describe()}>"

    @property
    def name(self) -> str:
        return self.card.name

    @property
    def preprocessing(self) -> Preprocessing:
        return self.card.preprocessing

    @property
    def kind(self) -> Literal["probabilities", "attention", "features"]:
        """What it gives each tile."""
        if not self.card.classes:
            return "features"
        return "attention" if self.card.slide_head else "probabilities"

    @property
    def members(self) -> tuple["Model", ...]:
        """The models whose networks are run: an ensemble's, or else this one."""
        return self.voters or (self,)


def headless(backbone: Backbone, preprocessing: Preprocessing) -> Model:
    """A pretrained backbone with no head. It yields features, and never labels."""
    text = "".join(it.model_dump_json(exclude_defaults=True) for it in (backbone, preprocessing))
    # A card in a file must have classes, and this one is never written.
    card = ModelCard.model_construct(
        name=backbone.name, backbone=backbone, preprocessing=preprocessing, classes=()
    )
    return Model(card, hashlib.sha256(text.encode()).hexdigest(), partial(_features, card))


def _features(card: ModelCard) -> "Network":
    from torch import nn

    from wsikit.models.network import Network, build_encoder

    encoder = build_encoder(card.backbone, card.preprocessing.input_px)
    return Network(encoder, nn.Identity(), temperature=None).eval()
