"""WSInfer's models: a `config.json` beside TorchScript. TorchScript is code, and it is run."""

import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import Field, PositiveFloat, model_validator

from wsikit.documents import Record, Strict, read_json
from wsikit.errors import WsikitError
from wsikit.models import hub
from wsikit.models.card import ClassName, ModelCard, Side
from wsikit.models.digests import model_digest
from wsikit.models.loading import Model

if TYPE_CHECKING:
    from wsikit.models.network import Network

PREFIX = "wsinfer:"
_CONFIG = "config.json"
_SCRIPT = "torchscript_model.pt"


class _Step(Strict):
    name: Literal["Resize", "ToTensor", "Normalize"]
    arguments: dict[str, Any] | None = None


class _Resize(Strict):
    size: Side | tuple[Side, Side]

    @model_validator(mode="after")
    def _is_square(self) -> Self:
        if self.size not in (self.side, (self.side, self.side)):
            raise ValueError("'size' must be a square")
        return self

    @property
    def side(self) -> int:
        return self.size if isinstance(self.size, int) else self.size[0]


class _Normalize(Strict):
    mean: tuple[float, float, float]
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat]


class _Config(Record):
    num_classes: int
    class_names: Annotated[tuple[ClassName, ...], Field(min_length=2)]
    patch_size_pixels: Side
    spacing_um_px: PositiveFloat
    transform: list[_Step]

    @model_validator(mode="after")
    def _agrees(self) -> Self:
        if self.num_classes != len(self.class_names):
            raise ValueError(f"'class_names' must list the {self.num_classes} of 'num_classes'")
        if len({step.name for step in self.transform}) < len(self.transform):
            raise ValueError("'transform' has a step twice")
        return self


@dataclass(frozen=True)
class ScriptedModel(Model):
    script: Path

    def network(self) -> "Network":
        import torch

        from wsikit.models.network import Network, feature_width

        try:
            with warnings.catch_warnings(action="ignore"):
                scripted = torch.jit.load(self.script, map_location="cpu")
            outputs = feature_width(scripted, self.preprocessing.input_px)
        except RuntimeError as error:
            raise WsikitError(f"{self.script} is not a TorchScript image classifier.") from error
        if outputs != len(self.card.classes):
            raise WsikitError(
                f"{self.script} has {outputs} outputs, and {_CONFIG} names "
                f"{len(self.card.classes)} classes."
            )
        return Network(scripted, torch.nn.Identity(), temperature=1.0).eval()


def is_model(folder: Path) -> bool:
    return (folder / _CONFIG).is_file() and any(folder.glob("*.pt"))


def load_from_hub(name: str) -> Model:
    repository, revision = hub.parse(name.removeprefix(PREFIX))
    config = hub.download(repository, _CONFIG, revision)
    return load(hub.download(repository, _SCRIPT, hub.revision_of(config)).parent, repository)


def load(folder: Path, name: str | None = None) -> Model:
    folder = folder.absolute()
    scripts = list(folder.glob(_SCRIPT)) or sorted(folder.glob("*.pt"))
    if len(scripts) > 1:
        raise WsikitError(f"{folder} holds several .pt files. Name the one to run {_SCRIPT}.")
    card = _read_card(folder / _CONFIG, name or folder.resolve().name)
    return ScriptedModel(card, folder, model_digest(scripts[0], card), scripts[0])


def _read_card(path: Path, name: str) -> ModelCard:
    config = _Config.checked(read_json(path), path)
    steps = {step.name: step.arguments or {} for step in config.transform}
    window = config.patch_size_pixels
    resize = _Resize.checked(steps.get("Resize", {"size": window}), f"{path}: Resize")
    unchanged = {"mean": (0, 0, 0), "std": (1, 1, 1)}
    normalize = _Normalize.checked(steps.get("Normalize", unchanged), f"{path}: Normalize")
    fields = {
        "name": name,
        "backbone": {"name": "TorchScript", "architecture": "torchscript"},
        "preprocessing": {
            "scale": "physical",
            "window_px": (window, window),
            "mpp": config.spacing_um_px,
            "input_px": resize.side,
            "mean": normalize.mean,
            "std": normalize.std,
            "stain": "none",
        },
        "classes": config.class_names,
        "rule": "largest-area",
    }
    return ModelCard.checked(fields, path)
