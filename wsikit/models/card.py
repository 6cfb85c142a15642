"""The model card: all that is needed to feed a network and to read its answer."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    JsonValue,
    PositiveFloat,
    ValidationError,
    model_validator,
)

from wsikit.errors import WsikitError, suggest
from wsikit.stain.macenko import StainFit

FORMAT_VERSION = 1
MAX_SIDE_PX = 8192

Side = Annotated[int, Field(ge=1, le=MAX_SIDE_PX)]
Scale = Literal["physical", "pixel", "whole_image"]
StainMethod = Literal["macenko", "none", "vahadane", "reinhard"]
Family = Literal["timm", "transformers", "tiatoolbox"]
Pooling = Literal["own", "mean", "mean_std", "class_and_mean"]


class Strict(BaseModel):
    """Frozen settings read from a user's file, in which an unknown key is an error."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: Any) -> Any:
        for key in data if isinstance(data, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(f"unknown key '{key}'. {suggest(key, cls.model_fields)}")
        return data

    @classmethod
    def checked(cls, data: Any, source: object, error: type[WsikitError] = WsikitError) -> Self:
        """Validate `data`, and word the first fault as a message about `source`."""
        try:
            return cls.model_validate(data)
        except ValidationError as faults:
            fault = faults.errors()[0]
            where = ".".join(map(str, fault["loc"]))
            cause = fault["msg"].removeprefix("Value error, ")
            raise error(": ".join(filter(None, [str(source), where, cause]))) from None


class Backbone(Strict):
    """The network that turns an image into features."""

    name: str
    architecture: Annotated[str, Field(pattern=r"^\w[\w.]*$")]
    """A timm name or one of wsikit's plain CNNs; for TIAToolbox's models, a torchvision name."""
    family: Family = "timm"
    """The library whose names the pretrained weights have."""
    arguments: dict[str, bool | int | float] = {}
    """For the architecture's constructor. No text is allowed, so none can name a file."""
    swiglu: bool = False
    repository: str | None = None
    """On the Hugging Face hub. With none, the model's own file holds every weight."""
    revision: str | None = None
    filename: Annotated[str, Field(pattern=r"^[^/\\]+$")] = "model.safetensors"
    checkpoint: Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")] | None = None
    """The SHA-256 of the user's own file of weights, in place of a repository."""
    pooling: Pooling = "own"
    """`own` is the architecture's pooled output. The others summarise the maps of `stages`."""
    stages: tuple[Annotated[int, Field(ge=1)], ...] = ()
    """Blocks of a ViT or stages of a CNN, counted from 1. Later ones are not run."""

    @model_validator(mode="after")
    def _stages_suit_pooling(self) -> Self:
        if bool(self.stages) != (self.pooling in ("mean", "mean_std")):
            raise ValueError("'stages' goes with the poolings 'mean' and 'mean_std', and no other")
        if list(self.stages) != sorted(set(self.stages)):
            raise ValueError("'stages' must ascend")
        return self


class Preprocessing(Strict):
    """From a slide's pixels to the network's input."""

    scale: Scale
    window_px: tuple[Side, Side] | None = None
    mpp: PositiveFloat | None = None
    fit: Literal["squash", "crop"] = "squash"
    """How a whole image that is not square becomes the input."""
    crop_to_tissue: bool = False
    input_px: Side
    mean: tuple[float, float, float]
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat]
    stain: StainMethod = "macenko"
    stain_target: StainFit | None = None
    brightfield: bool = True
    """Whether grey and fluorescence images are refused. False for photographs."""

    @model_validator(mode="after")
    def _suits_scale(self) -> Self:
        if (self.window_px is None) != (self.scale == "whole_image"):
            raise ValueError("'window_px' goes with the physical and pixel scales, and no other")
        if (self.mpp is None) == (self.scale == "physical"):
            raise ValueError("'mpp' goes with the physical scale, and no other")
        return self

    @property
    def read_px(self) -> tuple[int, int]:
        """The size at which a window is read from the slide."""
        return self.window_px or (self.input_px, self.input_px)

    def describe(self) -> str:
        if self.window_px is None:
            return f"whole images at {self.input_px} px"
        window = "{} × {} px".format(*self.window_px)
        return f"{window} at {self.mpp:g} µm/px" if self.mpp else f"{window} of the file's pixels"


class Calibration(Strict):
    temperature: PositiveFloat = 1.0
    """Divides the logits."""
    uncertain_below: Annotated[float, Field(ge=0, le=1)] | None = None


class SlideHead(Strict):
    """The widths of a head that pools a slide's tiles by attention."""

    features: Annotated[int, Field(ge=1, le=65_536)]
    embedding: Annotated[int, Field(ge=1, le=4096)] = 128
    attention: Annotated[int, Field(ge=1, le=4096)] = 64


class ModelCard(Strict):
    format_version: int = FORMAT_VERSION
    name: str
    backbone: Backbone
    preprocessing: Preprocessing
    classes: Annotated[tuple[str, ...], Field(min_length=2)]
    positive_class: str | None = None
    """The disease class."""
    non_tissue_classes: tuple[str, ...] = ()
    rule: str = "mean"
    """How tiles become a slide's label."""
    slide_head: SlideHead | None = None
    """With one, the model labels slides and gives tiles attention, not probabilities."""
    calibration: Calibration = Calibration()
    organ: str = "unstated tissue"
    training_data: str = ""
    licence: str = "unstated"
    training: dict[str, JsonValue] = {}
    """The settings that made it. Only recorded."""
    figures: dict[str, JsonValue] = {}
    """What was measured, and how. Only recorded."""

    @model_validator(mode="after")
    def _classes_agree(self) -> Self:
        if len(set(self.classes)) < len(self.classes):
            raise ValueError("a class is listed twice")
        if self.slide_head and not self.rule.startswith("attention"):
            raise ValueError("a model with a 'slide_head' takes the rule 'attention'")
        for name in (self.positive_class, *self.non_tissue_classes):
            if name is not None and name not in self.classes:
                raise ValueError(f"'{name}' is not a class. {suggest(name, self.classes)}")
        return self

    def describe(self) -> str:
        return f"{self.name}: trained on {self.organ}; sees {self.preprocessing.describe()}"


def read_json(path: Path) -> dict[str, Any]:
    try:
        data = json.loads(path.read_text(encoding="utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise WsikitError(f"{path}: not JSON in UTF-8 ({error}).") from None
    if not isinstance(data, dict):
        raise WsikitError(f"{path}: expected a JSON object with named keys.")
    return data


def read_card(path: Path) -> ModelCard:
    data = read_json(path)
    version = data.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise WsikitError(
            f"{path}: the model has format {version}, and this wsikit reads up to "
            f"{FORMAT_VERSION}. Upgrade wsikit."
        )
    return ModelCard.checked(data, path)
