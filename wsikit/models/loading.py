"""A model is a folder: `model.json` and safetensors. Torch is imported only to run one."""

import hashlib
import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from safetensors import SafetensorError

from wsikit.atomic import replacing
from wsikit.errors import UsageError, WsikitError, suggest
from wsikit.models.card import Backbone, ModelCard, Preprocessing, read_card
from wsikit.models.digests import model_digest, sha256_of
from wsikit.models.privacy import shareable
from wsikit.models.registry import BACKBONES
from wsikit.models.sources import hub

if TYPE_CHECKING:
    import torch

    from wsikit.models.network import Network

CARD_FILE = "model.json"
WEIGHTS_FILE = "weights.safetensors"
BACKBONE_FILE = "backbone.safetensors"
TRAINED_ON = "trained-on.txt"
TRAINED_LOOKS = "trained-looks.bin"
MODEL_FILES = (TRAINED_ON, TRAINED_LOOKS, BACKBONE_FILE, WEIGHTS_FILE, CARD_FILE)
MODEL_FOLDER = "model"
"""Where `train` puts the model inside its `--out`, apart from the report, which names patients."""
TRAINED_PATIENTS = "trained-patients.txt"
"""With the report, and never copied with a model: short ids can be guessed from their hashes."""
_BUNDLED = Path(__file__).with_name("bundled")


class Runnable(Protocol):
    """What inference takes. It is small, and pickles: a worker builds the network itself."""

    @property
    def name(self) -> str: ...

    @property
    def preprocessing(self) -> Preprocessing: ...

    @property
    def digest(self) -> str:
        """Changes when the answer for a tile would."""

    def network(self) -> "Network": ...


@dataclass(frozen=True)
class Model:
    """A trained classifier."""

    card: ModelCard
    folder: Path
    digest: str

    @property
    def name(self) -> str:
        return self.card.name

    @property
    def preprocessing(self) -> Preprocessing:
        return self.card.preprocessing

    def network(self) -> "Network":
        """A new network on the CPU, in evaluation mode."""
        from safetensors.torch import load_file
        from torch import nn

        from wsikit.models.network import Network, build_encoder
        from wsikit.models.slide_head import GatedAttention

        card, fetched = self.card, self.folder / BACKBONE_FILE
        is_fetched = card.backbone.repository is not None and fetched.exists()
        from_hub = card.backbone.repository is not None and not is_fetched
        encoder = build_encoder(card.backbone, card.preprocessing.input_px, pretrained=from_hub)
        try:
            weights = load_file(fetched) if is_fetched else {}
            weights |= load_file(self.folder / WEIGHTS_FILE)
            if card.slide_head:
                network = Network(encoder, GatedAttention(card.slide_head, len(card.classes)), None)
            else:
                head = nn.Linear(weights["head.weight"].shape[1], len(card.classes))
                network = Network(encoder, head, card.calibration.temperature)
            network.load_state_dict(
                (encoder.state_dict(prefix="encoder.") if from_hub else {}) | weights
            )
        except (LookupError, RuntimeError, SafetensorError) as error:
            raise WsikitError(
                f"{self.folder}: the weights are damaged, or are not those of the network and "
                f"classes in {CARD_FILE}. Copy the model again."
            ) from error
        return network.eval()


@dataclass(frozen=True)
class Featurizer:
    """A pretrained backbone with no head. It yields features, and never labels."""

    backbone: Backbone
    preprocessing: Preprocessing

    @property
    def name(self) -> str:
        return self.backbone.name

    @property
    def digest(self) -> str:
        parts = (self.backbone, self.preprocessing)
        text = "".join(part.model_dump_json(exclude_defaults=True) for part in parts)
        return hashlib.sha256(text.encode()).hexdigest()

    def network(self) -> "Network":
        from torch import nn

        from wsikit.models.network import Network, build_encoder

        encoder = build_encoder(self.backbone, self.preprocessing.input_px)
        return Network(encoder, nn.Identity(), temperature=None).eval()


def bundled_names() -> list[str]:
    return sorted(card.parent.name for card in _BUNDLED.glob(f"*/{CARD_FILE}"))


def bundled_models() -> list[Model]:
    return [load_model(_BUNDLED / name) for name in bundled_names()]


def model_folder(path: str | os.PathLike[str]) -> Path | None:
    """The folder with the card: `path` itself, or the one inside it if it is `train`'s `--out`."""
    places = Path(path), Path(path, MODEL_FOLDER)
    # `Path.is_file` raises in a locked folder.
    return next((each for each in places if os.path.isfile(each / CARD_FILE)), None)  # noqa: PTH113


def load_model(model: str | os.PathLike[str] | Model) -> Model:
    """Open a bundled model, a folder, or a name with a prefix. The weights load on first use."""
    if isinstance(model, Model):
        return model
    # Other tools' models are built on this module, so they are imported late.
    from wsikit.models.sources import tiatoolbox as tiatoolbox_zoo
    from wsikit.models.sources import wsinfer

    if isinstance(model, str) and model.startswith(tiatoolbox_zoo.PREFIX):
        return tiatoolbox_zoo.load(model)
    if isinstance(model, str) and model.startswith(wsinfer.PREFIX):
        return wsinfer.load_from_hub(model)
    if isinstance(model, str) and model.startswith(hub.PREFIX):
        model = _from_hub(model)
    scripted = wsinfer.is_model(Path(model)) and not (Path(model) / CARD_FILE).exists()
    if scripted and model not in bundled_names():
        return wsinfer.load(Path(model))
    folder = _locate(model, scripted).absolute()
    card = read_card(folder / CARD_FILE)
    if not (folder / WEIGHTS_FILE).is_file():
        raise WsikitError(f"{folder}: {WEIGHTS_FILE} is missing. Copy the whole model folder.")
    if (fetched := folder / BACKBONE_FILE).exists() and sha256_of(fetched) != card.fetched_backbone:
        raise WsikitError(
            f"{fetched} is damaged, or was not fetched with this {CARD_FILE}. Copy the whole model "
            "folder again, or delete that file to use the hub's."
        )
    return Model(card, folder, model_digest(folder / WEIGHTS_FILE, card))


def save_model(folder: Path, card: ModelCard, weights: Mapping[str, "torch.Tensor"]) -> Model:
    """`weights` are the entries of a `Network`'s state that the hub does not supply."""
    if card.backbone.checkpoint:
        encoder = Featurizer(card.backbone, card.preprocessing).network().encoder
        weights = encoder.state_dict(prefix="encoder.") | dict(weights)
    card = shareable(card)
    # A folder is a model once it has a card, so the card goes first and comes back last.
    (folder / CARD_FILE).unlink(missing_ok=True)
    (folder / BACKBONE_FILE).unlink(missing_ok=True)
    _write_weights(folder / WEIGHTS_FILE, weights)
    _write_card(folder, card)
    return load_model(folder)


def copy_model(
    model: Model, folder: Path, *, card: ModelCard | None = None, with_backbone: bool = False
) -> Model:
    """Copy into a new folder, with a changed `card`, or with the hub's weights for offline use.

    The copy names no patient and no file, even if it is of a folder that does.
    """
    if not (model.folder / WEIGHTS_FILE).exists():
        raise UsageError(f"{model.name} is TorchScript. Copy its folder, {model.folder}, as it is.")
    if model_folder(folder) or any((folder / it).exists() for it in (WEIGHTS_FILE, BACKBONE_FILE)):
        raise UsageError(f"{folder} holds a model already. Choose a new folder.")
    card, fetched = shareable(card or model.card), folder / BACKBONE_FILE
    if card.backbone.repository and (with_backbone or (model.folder / BACKBONE_FILE).exists()):
        _write_weights(fetched, model.network().encoder.state_dict(prefix="encoder."))
        card = card.model_copy(update={"fetched_backbone": sha256_of(fetched)})
    for name in (WEIGHTS_FILE, TRAINED_ON, TRAINED_LOOKS):
        if (model.folder / name).is_file():
            with replacing(folder / name) as draft:
                shutil.copyfile(model.folder / name, draft)
    _write_card(folder, card)
    return load_model(folder)


def _from_hub(name: str) -> Path:
    repository, revision = hub.parse(name)
    first = hub.download_any(repository, (CARD_FILE, "config.json"), revision)
    if first.name != CARD_FILE:
        raise UsageError(
            f"{repository} has no {CARD_FILE}. For a WSInfer model, write wsinfer:{repository}. "
            "A backbone needs a head: see `wsikit train`."
        )
    revision = hub.revision_of(first)
    for record in (TRAINED_ON, TRAINED_LOOKS):
        with suppress(WsikitError):  # A model need not have one.
            hub.download(repository, record, revision)
    return hub.download(repository, WEIGHTS_FILE, revision).parent


def _locate(model: str | os.PathLike[str], scripted: bool) -> Path:
    path = Path(model)
    folder = model_folder(path)
    if isinstance(model, str) and model in bundled_names():
        if folder or scripted:
            raise UsageError(
                f"'{model}' is both a bundled model and a folder here. Write ./{model} for the "
                "folder, or run from elsewhere for the bundled model."
            )
        return _BUNDLED / model
    if folder:
        return folder
    if path.name == CARD_FILE and path.is_file():
        return path.parent
    if path.is_dir():
        raise UsageError(
            f"{path} is not a model folder: it has no {CARD_FILE}, nor WSInfer's config.json "
            "beside a .pt file."
        )
    if path.is_file():
        raise UsageError(f"{path} is a file, and a model is a folder. Name the folder.")
    if str(model) in BACKBONES:
        raise UsageError(
            f"'{model}' is a backbone with no trained head, so it gives no labels. "
            f"Train one with `wsikit train DATA --model {model} --out DIR`."
        )
    raise UsageError(
        f"No model or folder is called '{model}'. {suggest(str(model), bundled_names())}"
    )


def _write_weights(path: Path, weights: Mapping[str, "torch.Tensor"]) -> None:
    from safetensors.torch import save

    with replacing(path) as draft:
        draft.write_bytes(
            save({key: each.detach().cpu().contiguous() for key, each in weights.items()})
        )


def _write_card(folder: Path, card: ModelCard) -> None:
    if card.rule.startswith("focus"):
        card = card.model_copy(update={"format_version": 2})
    with replacing(folder / CARD_FILE) as draft:
        draft.write_text(card.model_dump_json(indent=2) + "\n", encoding="utf-8")
