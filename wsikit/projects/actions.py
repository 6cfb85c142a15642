"""What a project holds, and the actions that change it. Doing them in order gives its contents."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import Field

from wsikit.files.documents import Strict
from wsikit.models.card import ClassName
from wsikit.results.colours import Colour
from wsikit.results.header import Source
from wsikit.results.marks.records import Correction

_Byte = Annotated[int, Field(ge=0, le=255)]


class BaseModelRecord(Strict):
    """The model that a project corrects, and the places where it may be found again."""

    name: str
    digest: str
    folder: str | None = None
    result: str | None = None


class ProjectSettings(Strict):
    """How a project's features are made. `None` stands for the default."""

    scale: str | float | None = None
    backbone: str | None = None
    stain: str | None = None
    base: BaseModelRecord | None = None


@dataclass
class Contents:
    """A project at one moment. Slides are known by their fingerprints."""

    settings: ProjectSettings = field(default_factory=ProjectSettings)
    colours: dict[str, Colour] = field(default_factory=dict)
    """The classes, in the order that they were added."""
    sources: dict[str, Source] = field(default_factory=dict)
    """Every slide that has been in the project, in the order that they were added."""
    members: set[str] = field(default_factory=set)
    """The slides that are in it now."""
    patients: dict[str, str | None] = field(default_factory=dict)
    strokes: dict[str, list[Correction]] = field(default_factory=dict)
    inherited: set[object] = field(default_factory=set)
    """The keys of the strokes that the corrected model has already learnt from."""
    base_results: dict[str, str] = field(default_factory=dict)
    """The corrected model's result for each slide that has one."""
    models: list[str] = field(default_factory=list)
    organ: str | None = None
    results: dict[str, str] = field(default_factory=dict)


class Configure(Strict):
    do: Literal["configure"] = "configure"
    settings: ProjectSettings

    def apply(self, contents: Contents) -> None:
        contents.settings = self.settings


class AddClass(Strict):
    """Add a class, unless the project has it already."""

    do: Literal["add-class"] = "add-class"
    name: ClassName
    colour: tuple[_Byte, _Byte, _Byte]

    def apply(self, contents: Contents) -> None:
        contents.colours.setdefault(self.name, self.colour)


class SetColour(Strict):
    do: Literal["set-colour"] = "set-colour"
    name: ClassName
    colour: tuple[_Byte, _Byte, _Byte]

    def apply(self, contents: Contents) -> None:
        contents.colours[self.name] = self.colour


class ReplaceClass(Strict):
    """Rename a class, join it to another, or with no `new` remove it and its examples."""

    do: Literal["replace-class"] = "replace-class"
    old: ClassName
    new: ClassName | None

    def apply(self, contents: Contents) -> None:
        colours = {}
        for name, colour in contents.colours.items():
            if name != self.old:
                colours[name] = colour
            elif self.new == self.old or (self.new and self.new not in contents.colours):
                colours[self.new] = colour
        contents.colours = colours
        for slide, strokes in contents.strokes.items():
            kept = filter(self._keeps, strokes)
            contents.strokes[slide] = [self._renamed(stroke) for stroke in kept]

    def _keeps(self, stroke: Correction) -> bool:
        return self.new is not None or stroke.label != self.old

    def _renamed(self, stroke: Correction) -> Correction:
        return stroke.model_copy(update={"label": self.new}) if stroke.label == self.old else stroke


class LocateSlide(Strict):
    """Say where a slide is, at what resolution it is read, and where its base result is."""

    do: Literal["locate-slide"] = "locate-slide"
    source: Source
    result: str | None = None

    def apply(self, contents: Contents) -> None:
        contents.sources[self.source.fingerprint] = self.source
        if self.result is not None:
            contents.base_results[self.source.fingerprint] = self.result


class IncludeSlide(Strict):
    """Take a slide in or leave it out. Its strokes stay in the project either way."""

    do: Literal["include-slide"] = "include-slide"
    slide: str
    included: bool = True

    def apply(self, contents: Contents) -> None:
        if self.included:
            contents.members.add(self.slide)
        else:
            contents.members.discard(self.slide)


class NamePatient(Strict):
    do: Literal["name-patient"] = "name-patient"
    slide: str
    patient: str | None

    def apply(self, contents: Contents) -> None:
        contents.patients[self.slide] = self.patient


class AddStrokes(Strict):
    do: Literal["add-strokes"] = "add-strokes"
    slide: str
    strokes: list[Correction]
    inherited: bool = False

    def apply(self, contents: Contents) -> None:
        contents.strokes.setdefault(self.slide, []).extend(self.strokes)
        if self.inherited:
            contents.inherited.update(stroke.key for stroke in self.strokes)


class AddModel(Strict):
    do: Literal["add-model"] = "add-model"
    folder: str
    organ: str | None = None

    def apply(self, contents: Contents) -> None:
        others = [folder for folder in contents.models if folder != self.folder]
        contents.models = [*others, self.folder]
        contents.organ = self.organ or contents.organ


class AddResult(Strict):
    do: Literal["add-result"] = "add-result"
    slide: str
    path: str

    def apply(self, contents: Contents) -> None:
        contents.results[self.slide] = self.path


Action = Annotated[
    Configure
    | AddClass
    | SetColour
    | ReplaceClass
    | LocateSlide
    | IncludeSlide
    | NamePatient
    | AddStrokes
    | AddModel
    | AddResult,
    Field(discriminator="do"),
]
