"""A model's folder: `model.json` and safetensors."""

import os
import re
import shutil
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError

from wsikit.errors import UsageError, WsikitError
from wsikit.files.atomic import replacing
from wsikit.models.card import Backbone, ModelCard, read_card
from wsikit.models.digests import model_digest, sha256_of
from wsikit.models.model import Model, headless
from wsikit.models.registry import BACKBONES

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
# The cards of release 0.1.0 hold every warning. These named the data: a path, a file's name,
# anything in quotes, or a message that goes on to name a table.
_NAMES_DATA = re.compile(r"""\\|/(?!px\b)|\.[^\W\d]|(?<!\w)['"]|[Nn]o row in |^A table in""")
WITHHELD_WARNING = "A warning that names the training data is in the training report only."


def model_folder(path: str | os.PathLike[str]) -> Path | None:
    """The folder with the card: `path` itself, or the one inside it if it is `train`'s `--out`."""
    places = Path(path), Path(path, MODEL_FOLDER)
    # `Path.is_file` raises in a locked folder.
    return next((each for each in places if os.path.isfile(each / CARD_FILE)), None)  # noqa: PTH113


def open_folder(folder: Path) -> Model:
    card = read_card(folder / CARD_FILE)
    if not (folder / WEIGHTS_FILE).is_file():
        raise WsikitError(f"{folder}: {WEIGHTS_FILE} is missing. Copy the whole model folder.")
    if (fetched := folder / BACKBONE_FILE).exists() and sha256_of(fetched) != card.fetched_backbone:
        raise WsikitError(
            f"{fetched} is damaged, or was not fetched with this {CARD_FILE}. Copy the whole model "
            "folder again, or delete that file to use the hub's."
        )
    digest = model_digest(sha256_of(folder / WEIGHTS_FILE), card)
    return Model(card, digest, partial(_network, folder, card, digest), folder)


def require_no_model(folder: Path) -> None:
    if model_folder(folder) or any((folder / it).exists() for it in (WEIGHTS_FILE, BACKBONE_FILE)):
        raise UsageError(f"{folder} holds a model already. Choose a new folder.")


def save_model(folder: Path, card: ModelCard, weights: Mapping[str, "torch.Tensor"]) -> Model:
    """`weights` are the entries of a `Network`'s state that the hub does not supply."""
    if card.backbone.checkpoint:
        encoder = headless(card.backbone, card.preprocessing).network().encoder
        weights = encoder.state_dict(prefix="encoder.") | dict(weights)
    card = shareable(card)
    # A folder is a model once it has a card, so the card goes first and comes back last.
    (folder / CARD_FILE).unlink(missing_ok=True)
    (folder / BACKBONE_FILE).unlink(missing_ok=True)
    _write_weights(folder / WEIGHTS_FILE, weights)
    _write_card(folder, card)
    return open_folder(folder.absolute())


def copy_model(
    model: Model, folder: Path, *, card: ModelCard | None = None, with_backbone: bool = False
) -> Model:
    """Copy into a new folder, with a changed `card`, or with the hub's weights for offline use.

    The copy names no patient and no file, even if it is of a folder that does.
    """
    if model.folder is None:
        raise UsageError(f"{model.name} has no folder to copy. Train or import it to get one.")
    if not (model.folder / WEIGHTS_FILE).exists():
        raise UsageError(f"{model.name} is TorchScript. Copy its folder, {model.folder}, as it is.")
    require_no_model(folder)
    card, fetched = shareable(card or model.card), folder / BACKBONE_FILE
    if card.backbone.repository and (with_backbone or (model.folder / BACKBONE_FILE).exists()):
        _write_weights(fetched, model.network().encoder.state_dict(prefix="encoder."))
        card = card.model_copy(update={"fetched_backbone": sha256_of(fetched)})
    for name in (WEIGHTS_FILE, TRAINED_ON, TRAINED_LOOKS):
        if (model.folder / name).is_file():
            with replacing(folder / name) as draft:
                shutil.copyfile(model.folder / name, draft)
    _write_card(folder, card)
    return open_folder(folder.absolute())


def amend_model(model: Model, card: ModelCard, added: Mapping[str, "torch.Tensor"]) -> Model:
    """Give a folder's model a changed card and more weights, in place."""
    from safetensors.torch import load

    assert model.folder is not None
    weights = load((model.folder / WEIGHTS_FILE).read_bytes()) | dict(added)
    # The copy of a fetched backbone may have been written anew.
    card = shareable(card).model_copy(update={"fetched_backbone": model.card.fetched_backbone})
    _write_weights(model.folder / WEIGHTS_FILE, weights)
    _write_card(model.folder, card)
    return open_folder(model.folder)


def shareable(card: ModelCard) -> ModelCard:
    """The card less what `train` learnt from names, so that its folder can be shared."""
    if "wsikit" not in card.training:
        return card
    # Release 0.1.0 wrote `run`, a hash of the table's rows with their ids.
    training = {key: each for key, each in card.training.items() if key != "run"}
    figures, backbone = dict(card.figures), card.backbone
    warnings = figures.get("warnings")
    if "run" in card.training and isinstance(warnings, list):
        kept = (
            WITHHELD_WARNING if _NAMES_DATA.search(str(each)) else str(each) for each in warnings
        )
        figures["warnings"] = list(dict.fromkeys(kept))
    if backbone.repository is None:
        # Weights from the user's own disk came with the name of their file or folder.
        is_public = training.get("from_hub") or backbone.name in BACKBONES
        training["model"] = name = backbone.name if is_public else backbone.architecture
        filename = Backbone.model_fields["filename"].default
        backbone = backbone.model_copy(update={"name": name, "filename": filename})
    return card.model_copy(update={"training": training, "figures": figures, "backbone": backbone})


def _network(folder: Path, card: ModelCard, digest: str) -> "Network":
    from safetensors.torch import load_file
    from torch import nn

    from wsikit.models.network import Network, build_encoder
    from wsikit.models.slide_head import NoEncoder, slide_head

    # A worker may start days into a run, or on a machine with other files.
    if open_folder(folder).digest != digest:
        raise WsikitError(f"{folder} is no longer the model that was opened. Restore it.")
    fetched = folder / BACKBONE_FILE
    is_fetched = card.backbone.repository is not None and fetched.exists()
    from_hub = card.backbone.repository is not None and not is_fetched
    encoder: nn.Module = NoEncoder(card)
    if not card.reads:
        encoder = build_encoder(card.backbone, card.preprocessing.input_px, pretrained=from_hub)
    try:
        weights = load_file(fetched) if is_fetched else {}
        weights |= load_file(folder / WEIGHTS_FILE)
        if card.slide_head:
            network = Network(encoder, slide_head(card.slide_head, len(card.classes)), None)
        else:
            head = nn.Linear(weights["head.weight"].shape[1], len(card.classes))
            network = Network(encoder, head, None if card.outcome else card.calibration.temperature)
            if card.tissue_check:
                network.check = nn.Linear(head.in_features, 1)
        network.load_state_dict(
            (encoder.state_dict(prefix="encoder.") if from_hub else {}) | weights
        )
    except (LookupError, RuntimeError, SafetensorError) as error:
        raise WsikitError(
            f"{folder}: the weights are damaged, or are not those of the network and "
            f"classes in {CARD_FILE}. Copy the model again."
        ) from error
    return network.eval()


def _write_weights(path: Path, weights: Mapping[str, "torch.Tensor"]) -> None:
    from safetensors.torch import save

    with replacing(path) as draft:
        draft.write_bytes(
            save({key: each.detach().cpu().contiguous() for key, each in weights.items()})
        )


def _write_card(folder: Path, card: ModelCard) -> None:
    is_new = card.backbone.family == "torchvision" or card.backbone.quarters or card.tissue_check
    if (
        is_new
        or card.outcome
        or (card.slide_head and not card.slide_head.is_format_1)
        or card.rule.startswith("focus")
        or card.preprocessing.read_at != "window"
        or card.preprocessing.icc
    ):
        card = card.model_copy(update={"format_version": 2})
    unknown_to_1: dict[str, Any] = {} if card.backbone.quarters else {"backbone": {"quarters"}}
    unknown_to_1 |= {"tissue_check": True} if card.format_version < 2 else {}
    unknown_to_1 |= {} if card.outcome else {"outcome": True}
    with replacing(folder / CARD_FILE) as draft:
        text = card.model_dump_json(indent=2, exclude=unknown_to_1)
        draft.write_text(text + "\n", encoding="utf-8")
