"""WSInfer's models: a `config.json` beside TorchScript. TorchScript is code, and it is run."""

import hashlib
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from wsikit.errors import WsikitError
from wsikit.models import hub
from wsikit.models.card import ModelCard, read_json
from wsikit.models.loading import Model

if TYPE_CHECKING:
    from wsikit.models.network import Network

PREFIX = "wsinfer:"
_CONFIG = "config.json"
_SCRIPT = "torchscript_model.pt"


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
    try:
        fields = _card_fields(read_json(folder / _CONFIG))
    except KeyError as error:
        raise WsikitError(f"{folder / _CONFIG}: the key {error} is missing.") from None
    except (TypeError, ValueError) as error:
        raise WsikitError(f"{folder / _CONFIG}: {error}") from None
    card = ModelCard.checked({"name": name or folder.resolve().name} | fields, folder / _CONFIG)
    with scripts[0].open("rb") as file:
        digest = hashlib.file_digest(file, "sha256")
    digest.update(repr(fields).encode())
    return ScriptedModel(card, folder, digest.hexdigest(), scripts[0])


def _card_fields(config: dict[str, Any]) -> dict[str, Any]:
    steps = {step["name"]: dict(step.get("arguments") or {}) for step in config["transform"]}
    if unknown := sorted(set(steps) - {"Resize", "ToTensor", "Normalize"}):
        raise ValueError(f"the transform '{unknown[0]}' is not one of WSInfer's.")
    window = config["patch_size_pixels"]
    size = steps.get("Resize", {}).get("size", window)
    if len(sides := set(size) if isinstance(size, list) else {size}) != 1:
        raise ValueError("'Resize' must give a square.")
    normalize = steps.get("Normalize", {"mean": [0] * 3, "std": [1] * 3})
    return {
        "backbone": {"name": "TorchScript", "architecture": "torchscript"},
        "preprocessing": {
            "scale": "physical",
            "window_px": (window, window),
            "mpp": config["spacing_um_px"],
            "input_px": sides.pop(),
            "mean": normalize["mean"],
            "std": normalize["std"],
            "stain": "none",
        },
        "classes": config["class_names"],
        "rule": "largest-area",
    }
