"""What a run does to each input, and the settings that decide its answer."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from shapely import Geometry

from wsikit.cohorts.samples import Sample
from wsikit.errors import UsageError
from wsikit.inference.compute import Compute
from wsikit.models.card import ModelCard
from wsikit.models.loading import Runnable
from wsikit.planning.options import Cutting
from wsikit.planning.stains import stain_groups
from wsikit.results.header import Kind
from wsikit.results.pictures.colours import as_hex, class_colours

# Raise it when a release changes the tiles or probabilities that the same settings give.
ALGORITHM_VERSION = 2

_WORDS = {
    "model_digest": "the model's weights or card",
    "tile_px": "--tile-size",
    "overlap_px": "--overlap",
    "stain": "--stain",
    "outlined": "--region",
    "rule": "--aggregate",
    "algorithm": "wsikit's algorithm version",
}


@dataclass(frozen=True)
class Work:
    """Small enough to go with every task: the models' weights are not in it."""

    models: tuple[Runnable, ...]
    """More than one are soft-voted."""
    cutting: Cutting
    compute: Compute
    card: ModelCard | None = None
    """`None` stores features."""
    rule: str | None = None
    outlined: bool = False
    shape: Geometry | None = None

    def __post_init__(self) -> None:
        for model in self.models:
            if self.cutting.spec(model.preprocessing) is None and self.outlined:
                raise UsageError(f"{model.name} takes whole images, so it takes no --region.")

    @property
    def name(self) -> str:
        return self.card.name if self.card else self.models[0].name

    @property
    def kind(self) -> Kind:
        if self.card is None:
            return "features"
        return "attention" if self.card.slide_head else "probabilities"

    @property
    def explains(self) -> bool:
        """A whole-image model has no heatmap, so its picture shows where it looked."""
        whole = self.models[0].preprocessing.scale == "whole_image"
        return whole and len(self.models) == 1 and self.kind == "probabilities"

    def stain_groups(self, samples: Sequence[Sample]) -> list[list[Sample]]:
        """The samples that share a stain fit."""
        stainings = (self.cutting.staining(model.preprocessing) for model in self.models)
        return max((stain_groups(samples, staining) for staining in stainings), key=len)

    @cached_property
    def settings(self) -> dict[str, Any]:
        """What every result in one folder shares, as plain JSON."""
        spec = self.cutting.spec(self.models[0].preprocessing)
        stains = (self.cutting.staining(model.preprocessing).stain for model in self.models)
        return {
            "model_digest": "+".join(sorted(model.digest for model in self.models)),
            "tile_px": spec and list(spec.tile_px),
            "overlap_px": self.cutting.overlap_px,
            "stain": "+".join(sorted(set(stains))),
            "outlined": self.outlined,
            "algorithm": ALGORITHM_VERSION,
        }

    @property
    def marker(self) -> dict[str, Any]:
        """What a results folder says of itself: the settings, and what its report needs."""
        marker = {"model": self.name, "kind": self.kind, "rule": self.rule} | self.settings
        if self.card is None:
            return marker | {"classes": []}
        shown = {"classes", "positive_class", "non_tissue_classes", "organ"}
        colours = {name: as_hex(colour) for name, colour in class_colours(self.card).items()}
        return marker | self.card.model_dump(mode="json", include=shown) | {"colours": colours}


def differences(before: dict[str, Any], now: dict[str, Any]) -> str:
    """In words, how the settings in `now` differ from those in `before`. Empty if they do not."""
    changed = [key for key in _WORDS if key in now and before.get(key) != now[key]]
    if changed and before.get("kind") != now.get("kind"):
        return f"it holds {before.get('kind')}, and this run makes {now['kind']}"
    if "model_digest" in changed and before.get("model") != now.get("model"):
        return f"the model was {before.get('model')}, and is now {now.get('model')}"
    if "model_digest" in changed and now.get("kind") == "features":
        return "the backbone's weights, --tile-size, --target-mpp, --input-size or --stain changed"
    return "; ".join(
        f"{_WORDS[key]} changed"
        if key == "model_digest"
        else f"{_WORDS[key]} was {_shown(before.get(key))}, and is now {_shown(now[key])}"
        for key in changed
    )


def other_settings(out: object, difference: str) -> UsageError:
    return UsageError(f"{out} holds results with other settings: {difference}. Use a new --out.")


def _shown(value: object) -> str:
    if isinstance(value, bool):
        return "given" if value else "left out"
    return " × ".join(map(str, dict.fromkeys(value))) if isinstance(value, list) else str(value)
