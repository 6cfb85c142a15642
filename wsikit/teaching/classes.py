"""The classes that a user has named, each with its colour."""

from collections.abc import Mapping, Sequence
from copy import copy
from typing import Self

from wsikit.errors import UsageError, suggest
from wsikit.models.card import UNCERTAIN
from wsikit.models.vocabulary import is_glass, names_cancer
from wsikit.results.colours import VERMILION, Colour, free_colour
from wsikit.results.corrections.file import class_name

_GLASS_COLOUR = 187, 187, 187


class ClassList:
    """The classes in the order that they were added. Names match in any letter case.

    `fixed` are a corrected model's classes, which cannot be renamed or removed. `colours` is
    replaced and never edited, so another thread can read it with no lock.
    """

    def __init__(self, fixed: Mapping[str, Colour]) -> None:
        self.colours = dict(fixed)
        self._fixed = dict(fixed)

    def follow(self, colours: Mapping[str, Colour]) -> None:
        """Take up a project's classes, which come after the fixed ones."""
        self.colours = {**self._fixed, **colours}

    def draft(self) -> Self:
        """Return a copy on which to try a change."""
        return copy(self)

    def find(self, name: str) -> str:
        """Return the list's spelling of a class, or raise if there is no such class."""
        names = list(self.colours)
        spelled = class_name(name, names)
        if spelled not in names:
            raise UsageError(f"There is no class '{name}'. {suggest(name, names)}")
        return spelled

    def spell(self, name: str, renaming: str | None = None) -> str:
        """Return the list's spelling of a name, or the name tidied if it is new.

        The class `renaming` is not matched, so that its letter case can be changed.
        """
        others = [other for other in self.colours if other != renaming]
        spelled = class_name(name, others)
        if spelled.casefold() == UNCERTAIN:
            raise UsageError(f"'{UNCERTAIN}' is what a model says when it abstains. Rename it.")
        return spelled

    def add(self, name: str, colour: Sequence[int] | None = None) -> str:
        """Add a class unless it exists, and return the list's spelling of it."""
        name = self.spell(name)
        if name not in self.colours:
            self.set_colour(name, self._colour_for(name) if colour is None else colour)
        return name

    def add_stored(self, name: str, code: str | None) -> str:
        """Add a class in its stored hexadecimal colour, unless another class has that."""
        colour = tuple(bytes.fromhex(code)) if code else None
        is_taken = colour in self.colours.values()
        return self.add(name, None if is_taken else colour)

    def set_colour(self, name: str, colour: Sequence[int]) -> None:
        try:
            red, green, blue = bytes(list(colour))
        except (TypeError, ValueError):
            raise UsageError(f"A colour is three integers from 0 to 255, not {colour}.") from None
        self.colours = self.colours | {name: (red, green, blue)}

    def require_changeable(self, name: str) -> None:
        """Raise if the class is one of the corrected model's."""
        if name in self._fixed:
            raise UsageError(
                f"'{name}' is a class of the model that is being corrected, so it stays."
            )

    def _colour_for(self, name: str) -> Colour:
        """Choose a new class's colour. Red is kept for cancer, as in every other model's map."""
        taken = list(self.colours.values())
        if is_glass(name):
            return _GLASS_COLOUR
        if names_cancer(name) and VERMILION not in taken:
            return VERMILION
        return free_colour([*taken, VERMILION])
