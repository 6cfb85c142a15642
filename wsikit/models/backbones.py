"""Turn a backbone's name into the part of a card that describes it."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import timm
from pydantic import Field, PositiveFloat
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from timm.models import PretrainedCfg, get_pretrained_cfg

from wsikit.errors import UsageError, WsikitError, suggest
from wsikit.files.documents import Record, read_json
from wsikit.interface.messages import Option
from wsikit.models.card import Backbone, Side, StainMethod
from wsikit.models.plain_cnns import LAYOUTS
from wsikit.models.registry import BACKBONES, Entry
from wsikit.models.sources import hub
from wsikit.models.sources.checkpoints import download_checkpoint, keep_checkpoint

_TIMM_FILES = ("model.safetensors", "pytorch_model.bin")


class _TimmInput(Record):
    input_size: tuple[int, Side, Side] | None = None
    mean: tuple[float, float, float] | None = None
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] | None = None
    license: str | None = None


class _TimmConfig(_TimmInput):
    """Older versions of timm keep the input's facts at the top level."""

    architecture: str = ""
    global_pool: str | None = None
    arguments: dict[str, Any] = Field({}, alias="model_args")
    pretrained_cfg: _TimmInput | None = None


@dataclass(frozen=True)
class ResolvedBackbone:
    """A backbone, and the input that its weights expect."""

    backbone: Backbone
    input_px: int
    mean: tuple[float, float, float]
    std: tuple[float, float, float]
    licence: str

    @property
    def stain(self) -> StainMethod:
        """The default. Pathology encoders learnt unnormalised tissue, so their authors use none.

        A backbone that neither wsikit nor timm knows is taken for one of those.
        """
        name = self.backbone.name
        if name in BACKBONES:
            return "none" if BACKBONES[name].pathology else "macenko"
        return "macenko" if name.startswith("timm/") or timm.is_model(name) else "none"


def resolve_backbone(name: str, *, pretrained: bool = True) -> ResolvedBackbone:
    """Take a short or timm name, `hf-hub:OWNER/NAME`, a folder that timm saved, or `NAME:FILE`.

    Pretrained weights are fetched now, and pinned.
    """
    name, entry, file = _look_up(name)
    config = _timm_config(entry.architecture)
    source: dict[str, str | None] = {}
    repository = entry.repository or config.hf_hub_id
    if pretrained and entry.pretrained and not (file or repository or entry.download_page):
        file = download_checkpoint(str(config.url), name) if config.url else None
    if pretrained and file:
        source = {"checkpoint": keep_checkpoint(file), "filename": file.name}
    elif pretrained:
        if entry.download_page:
            raise UsageError(
                f"The weights of {name} are not on the hub. Get them from {entry.download_page}, "
                f"and pass {Option('model', f'{name}:FILE')}."
            )
        if not (entry.pretrained and repository):
            raise UsageError(
                f"{name} has no pretrained weights. Train it with {Option('mode', 'scratch')}."
            )
        revision = hub.revision_of(hub.download(repository, entry.filename, entry.revision))
        source = {"repository": repository, "revision": revision, "filename": entry.filename}
    shape = ("architecture", "family", "arguments", "swiglu", "pooling")
    return ResolvedBackbone(
        Backbone.checked(
            {"name": name} | {key: getattr(entry, key) for key in shape} | source, name
        ),
        entry.input_px or config.input_size[-1],
        entry.mean or config.mean,  # type: ignore[arg-type]
        entry.std or config.std,  # type: ignore[arg-type]
        entry.licence or config.license or "unstated",
    )


def _look_up(name: str) -> tuple[str, Entry, Path | None]:
    name = re.sub("^hf_hub:", hub.PREFIX, name)  # timm takes both, and encoders' pages use both.
    if name.startswith(hub.PREFIX):
        repository, revision = hub.parse(name)
        for short, entry in BACKBONES.items():
            # The hub ignores letter case.
            if entry.repository and entry.repository.casefold() == repository.casefold():
                return short, replace(entry, revision=revision or entry.revision), None
        config = hub.download(repository, "config.json", revision)
        revision = hub.revision_of(config)
        filename = hub.download_any(repository, _TIMM_FILES, revision).name
        entry = replace(_saved_by_timm(config), repository=repository, revision=revision)
        return repository, replace(entry, filename=filename), None
    stem, _, file = name.partition(":")
    short = stem.lower().replace("-", "_")
    if short in BACKBONES or timm.is_model(stem):
        if file and not Path(file).is_file():
            raise UsageError(f"{file}: no such file of weights.")
        named = BACKBONES.get(short) or Entry(stem, stem, licence="")
        return short if short in BACKBONES else stem, named, Path(file) if file else None
    folder = Path(name)
    weights = next((folder / each for each in _TIMM_FILES if (folder / each).is_file()), None)
    if weights and (folder / "config.json").is_file():
        return folder.resolve().name, _saved_by_timm(folder / "config.json"), weights
    if folder.is_file():
        raise UsageError(f"{name} does not say which network it is for. Write BACKBONE:{name}.")
    raise UsageError(f"No backbone is called '{name}'. {suggest(name, BACKBONES)}")


def _saved_by_timm(path: Path) -> Entry:
    saved = _TimmConfig.checked(read_json(path), path)
    if not timm.is_model(saved.architecture):
        raise WsikitError(f"{path} does not describe a model that this timm knows.")
    expected = saved.pretrained_cfg or saved
    arguments = dict(saved.arguments)
    for ours in ("img_size", "num_classes", "dynamic_img_size"):
        arguments.pop(ours, None)
    # The pooling decides which layers a ViT has, and is the only text that it needs.
    if arguments.pop("global_pool", saved.global_pool) == "avg":
        arguments["average_pool"] = True
    return Entry(
        saved.architecture,
        path.parent.name,
        expected.license or "unstated",
        arguments=arguments,
        input_px=expected.input_size[-1] if expected.input_size else None,
        mean=expected.mean,
        std=expected.std,
    )


def _timm_config(architecture: str) -> PretrainedCfg:
    try:
        config = None if architecture in LAYOUTS else get_pretrained_cfg(architecture)
    except RuntimeError as error:
        raise UsageError(str(error)) from None
    return config or PretrainedCfg(mean=IMAGENET_DEFAULT_MEAN, std=IMAGENET_DEFAULT_STD)
