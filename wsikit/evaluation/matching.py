"""Match the data's labels to a model's classes by name, merging classes where asked."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from wsikit.cohorts.labels import label_key
from wsikit.errors import UsageError, suggest
from wsikit.interface.messages import Option

_SHOWN_LABELS = 12

_Merges = dict[str, set[str]]
"""The labels that stand for several of the model's classes, each with those classes."""


@dataclass(frozen=True)
class Matching:
    """Which class each label, and each of a model's classes, is scored as."""

    classes: tuple[str, ...]
    """The classes that are scored, in the model's order."""
    merged_into: tuple[int, ...]
    """For each of the model's classes, its place in `classes`."""
    places: dict[str, int]
    """The place in `classes` of every name that is known, by its `label_key`."""

    @classmethod
    def of(
        cls, model_classes: Sequence[str], labels: Iterable[str], against: str | None = None
    ) -> "Matching":
        """Match the labels to the model's classes, or refuse those that it lacks.

        A label `a+b` merges those classes. With `against`, all others merge as `not` that class.
        """
        merges = _merges(model_classes, labels, against)
        owners = _owners(merges, may_nest=bool(against))
        scored_as = []
        for name in model_classes:
            is_merged = name in owners and len(merges[owners[name]]) > 1
            scored_as.append(owners[name] if is_merged else name)
        classes = tuple(dict.fromkeys(scored_as))
        merged_into = tuple(classes.index(name) for name in scored_as)
        class_places = {
            label_key(name): place for name, place in zip(model_classes, merged_into, strict=True)
        }
        merge_places = {
            label_key(label): class_places[label_key(min(members))]
            for label, members in merges.items()
        }
        return cls(classes, merged_into, class_places | merge_places)

    def find(self, name: str) -> str:
        """Return the scored class that a label, or one of the model's classes, counts as."""
        if label_key(name) not in self.places:
            raise UsageError(f"There is no class '{name}'. {suggest(name, self.classes)}")
        return self.classes[self.places[label_key(name)]]

    def merge(self, probabilities: np.ndarray) -> np.ndarray:
        """Return a column per scored class, summed from a column per class of the model."""
        membership = np.eye(len(self.classes))[list(self.merged_into)]
        return probabilities @ membership


def _merges(model_classes: Sequence[str], labels: Iterable[str], against: str | None) -> _Merges:
    """Return the labels that merge classes, and refuse those that name no class."""
    class_by_key = {label_key(name): name for name in model_classes}
    merges: _Merges = {}
    if against is not None:
        merges[f"not {against}"] = set(model_classes) - {against}
    unknown = []
    for label in labels:
        if label_key(label) in class_by_key or label_key(label) in map(label_key, merges):
            continue
        part_keys = [label_key(part) for part in label.split("+")]
        if all(key in class_by_key for key in part_keys):
            merges[label] = {class_by_key[key] for key in part_keys}
        else:
            unknown.append(label)
    if unknown:
        shown = ", ".join(repr(label) for label in unknown[:_SHOWN_LABELS])
        choices = [*model_classes, *(name for name in merges if name.startswith("not "))]
        raise UsageError(
            f"The model has no class {shown}. Pass {Option('map', f'{unknown[0]}=CLASS')} or "
            f"{Option('ignore', unknown[0])}. Its classes are: {', '.join(choices)}."
        )
    return merges


def _owners(merges: _Merges, may_nest: bool) -> dict[str, str]:
    """Return the first label that merges each class, and refuse merges that overlap.

    With `may_nest`, a merge may lie wholly inside an earlier one, as `a+b` does inside `not c`.
    """
    owners: dict[str, str] = {}
    for label, members in merges.items():
        for name in sorted(members):
            owner = owners.setdefault(name, label)
            is_nested = may_nest and members < merges[owner]
            if members != merges[owner] and not is_nested:
                raise UsageError(f"The class '{name}' is in both '{owner}' and '{label}'.")
    return owners
