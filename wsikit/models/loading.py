"""Find a model by its name, its folder or its place on the hub."""

import os
from contextlib import suppress
from functools import cache
from pathlib import Path

from wsikit.errors import UsageError, WsikitError, suggest
from wsikit.interface.keywords import public
from wsikit.models.card import ModelCard, read_card
from wsikit.models.folder import (
    CARD_FILE,
    TRAINED_LOOKS,
    TRAINED_ON,
    WEIGHTS_FILE,
    model_folder,
    open_folder,
)
from wsikit.models.model import Model
from wsikit.models.registry import BACKBONES
from wsikit.models.sources import hub, tiatoolbox, wsinfer

_BUNDLED = Path(__file__).with_name("bundled")


def bundled_names() -> list[str]:
    return sorted(card.parent.name for card in _BUNDLED.glob(f"*/{CARD_FILE}"))


@cache
def bundled_cards() -> tuple[ModelCard, ...]:
    return tuple(read_card(_BUNDLED / name / CARD_FILE) for name in bundled_names())


@public
def load_model(model: str | os.PathLike[str] | Model) -> Model:
    """Open a model. Its weights load on first use.

    Parameters
    ----------
    model : str, path-like or Model
        A bundled model's name, a model's folder, or a name that starts with `hf-hub:`,
        `tiatoolbox:` or `wsinfer:`.

    Returns
    -------
    Model

    Examples
    --------
    >>> wsikit.load_model("tiny-model")
    <Model tiny: trained on synthetic tissue; sees 128 × 128 px at 0.5 µm/px>
    """
    if isinstance(model, Model):
        return model
    if isinstance(model, str) and model.startswith(tiatoolbox.PREFIX):
        return tiatoolbox.load(model)
    if isinstance(model, str) and model.startswith(wsinfer.PREFIX):
        return wsinfer.load_from_hub(model)
    if isinstance(model, str) and model.startswith(hub.PREFIX):
        model = _from_hub(model)
    scripted = wsinfer.is_model(Path(model)) and not (Path(model) / CARD_FILE).exists()
    if scripted and model not in bundled_names():
        return wsinfer.load(Path(model))
    return open_folder(_locate(model, scripted).absolute())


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
