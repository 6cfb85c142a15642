"""What a results folder says of itself, and how two sets of settings differ, in words."""

from typing import Any

from pydantic import Field

from wsikit.errors import UsageError
from wsikit.interface.messages import Option
from wsikit.pipeline.settings import RunSettings
from wsikit.results.header import SharedSettings
from wsikit.results.kinds import kind_named
from wsikit.results.kinds.base import OutputKind
from wsikit.results.pictures.colours import as_hex, class_colours

FORMAT_VERSION = 1
_WORDS = {
    "model_digest": "the model's weights or card",
    "tile_px": Option("tile_px"),
    "overlap_px": Option("overlap_px"),
    "stain": Option("stain"),
    "outlined": Option("region"),
    "rule": Option("rule"),
    "algorithm": "wsikit's algorithm version",
}


class Marker(SharedSettings):
    """The settings of a folder's results, and what its summary and report need of the model."""

    format_version: int
    model: str
    kind: str
    rule: str | None
    classes: list[str]
    positive_class: str | None = None
    non_tissue_classes: tuple[str, ...] = ()
    organ: str | None = None
    colours: dict[str, str] = Field(default_factory=dict)

    @property
    def gives_value(self) -> bool:
        """A model of a score or a risk has that one class."""
        return len(self.classes) == 1

    @property
    def output_kind(self) -> OutputKind:
        return kind_named(self.kind, "The results folder")

    @classmethod
    def of(cls, settings: RunSettings) -> "Marker":
        model, card = settings.model, settings.model.card
        fields: dict[str, Any] = {
            "model": model.name,
            "kind": settings.kind.name,
            "rule": settings.rule,
            "classes": [],
        }
        if not model.is_headless:
            colours = {name: as_hex(colour) for name, colour in class_colours(card).items()}
            shown = {"classes", "positive_class", "non_tissue_classes", "organ"}
            fields |= card.model_dump(include=shown) | {"colours": colours}
        return cls(format_version=FORMAT_VERSION, **fields, **settings.shared.model_dump())

    def differences(self, now: "Marker") -> str:
        """In words, how `now` differs from this. Empty if their results would be the same."""
        changed = self.changed(now) + ["rule"] * (self.rule != now.rule)
        if changed and self.kind != now.kind:
            return f"it holds {self.kind}, and this run makes {now.kind}"
        if "model_digest" in changed and self.model != now.model:
            return f"the model was {self.model}, and is now {now.model}"
        if "model_digest" in changed and not now.classes:
            options = (
                f"{Option('tile_px')}, {Option('target_mpp')}, {Option('input_px')} or "
                f"{Option('stain')}"
            )
            return f"the backbone's weights, {options} changed"
        return "; ".join(
            f"{words} changed"
            if key == "model_digest"
            else f"{words} was {_shown(getattr(self, key))}, and is now {_shown(getattr(now, key))}"
            for key, words in _WORDS.items()
            if key in changed
        )


def other_settings(out: object, difference: str) -> UsageError:
    return UsageError(
        f"{out} holds results with other settings: {difference}. Use a new {Option('out')}."
    )


def _shown(value: object) -> str:
    if isinstance(value, bool):
        return "given" if value else "left out"
    return " × ".join(map(str, dict.fromkeys(value))) if isinstance(value, tuple) else str(value)
