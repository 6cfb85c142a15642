"""The classes that a user has named, each with its colour."""

from collections.abc import Mapping, Sequence

from wsikit.errors import UsageError, suggest
from wsikit.models.card import UNCERTAIN
from wsikit.models.vocabulary import names_cancer
from wsikit.results.corrections.file import class_name
from wsikit.results.corrections.records import Review
from wsikit.results.pictures.colours import Colour
from wsikit.results.pictures.palette import VERMILION, free_colour

_GLASS_NAMES = "glass", "background", "empty"
_GLASS_COLOUR = 187, 187, 187


def is_glass(name: str) -> bool:
    """Such a class counts in no share of the tissue, and is never a slide's label."""
    return name.casefold() in _GLASS_NAMES


class ClassList:
    """Names match in any letter case. `fixed` are a corrected model's classes, which must stay.

    `colours` is replaced and never edited, so another thread can read it with no lock.
    """

    def __init__(self, fixed: Mapping[str, Colour]) -> None:
        self.colours = dict(fixed)
        self._fixed = set(fixed)

    def find(self, name: str) -> str:
        names = list(self.colours)
        if (spelled := class_name(name, names)) not in names:
            raise UsageError(f"There is no class '{name}'. {suggest(name, names)}")
        return spelled

    def spell(self, name: str, but: str | None = None) -> str:
        """As the list has it, or else tidied. `but` is a class that is being renamed."""
        name = class_name(name, [each for each in self.colours if each != but])
        if name.casefold() == UNCERTAIN:
            raise UsageError(f"'{UNCERTAIN}' is what a model says when it abstains. Rename it.")
        return name

    def add(self, name: str, colour: Sequence[int] | None = None) -> str:
        if (name := self.spell(name)) not in self.colours:
            self.set_colour(name, self._colour_for(name) if colour is None else colour)
        return name

    def add_from(self, review: Review) -> None:
        """The classes of a slide's examples, in their own colours where those are free."""
        for name in dict.fromkeys(filter(None, (each.label for each in review.standing))):
            if name.casefold() != UNCERTAIN:
                code = review.colours.get(name)
                colour = tuple(bytes.fromhex(code)) if code else None
                self.add(name, None if colour in self.colours.values() else colour)

    def set_colour(self, name: str, colour: Sequence[int]) -> None:
        try:
            red, green, blue = bytes(list(colour))
        except (TypeError, ValueError):
            raise UsageError(f"A colour is three integers from 0 to 255, not {colour}.") from None
        self.colours = self.colours | {name: (red, green, blue)}

    def require_own(self, name: str) -> None:
        if name in self._fixed:
            raise UsageError(
                f"'{name}' is a class of the model that is being corrected, so it stays."
            )

    def replace(self, old: str, new: str | None) -> None:
        """It keeps its place and colour, unless `new` is another class or `None`."""
        is_gone = new is None or (new != old and new in self.colours)
        kept = {name: rgb for name, rgb in self.colours.items() if name != old or not is_gone}
        self.colours = {str(new) if name == old else name: rgb for name, rgb in kept.items()}

    def _colour_for(self, name: str) -> Colour:
        """Red is kept for cancer, as in every other model's map."""
        taken = list(self.colours.values())
        if is_glass(name):
            return _GLASS_COLOUR
        if names_cancer(name) and VERMILION not in taken:
            return VERMILION
        return free_colour([*taken, VERMILION])
