"""Match the data's labels to a model's classes by name, merging classes where asked."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from wsikit.cohorts.labels import label_key
from wsikit.errors import UsageError, suggest
from wsikit.interface.messages import Option


@dataclass(frozen=True)
class Matching:
    classes: tuple[str, ...]
    """The classes that are scored, in the model's order."""
    merged_into: tuple[int, ...]
    """For each of the model's classes, its place in `classes`."""
    places: dict[str, int]

    @classmethod
    def of(
        cls, model_classes: Sequence[str], labels: Iterable[str], against: str | None = None
    ) -> "Matching":
        """A label `a+b` merges those classes. With `against`, all others merge as `not` it."""
        known = {label_key(name): name for name in model_classes}
        merges: dict[str, set[str]] = {}
        if against is not None:
            rest = set(model_classes) - {against}
            merges[f"not {against}"] = rest
        unknown = []
        for label in labels:
            parts = [label_key(part) for part in label.split("+")]
            if label_key(label) in known or label_key(label) in map(label_key, merges):
                continue
            if all(part in known for part in parts):
                merges[label] = {known[part] for part in parts}
            else:
                unknown.append(label)
        if unknown:
            choices = [*model_classes, *(name for name in merges if name.startswith("not "))]
            raise UsageError(
                f"The model has no class {', '.join(map(repr, unknown[:12]))}. Pass "
                f"{Option('map', f'{unknown[0]}=CLASS')} or {Option('ignore', unknown[0])}. Its "
                f"classes are: {', '.join(choices)}."
            )

        owners: dict[str, str] = {}
        for label, members in merges.items():
            for name in sorted(members):
                other = owners.setdefault(name, label)
                if merges[other] != members and not (against and members < merges[other]):
                    raise UsageError(f"The class '{name}' is in both '{other}' and '{label}'.")
        scored = [
            owners[name] if len(merges.get(owners.get(name, ""), ())) > 1 else name
            for name in model_classes
        ]
        classes = tuple(dict.fromkeys(scored))
        into = tuple(map(classes.index, scored))
        places = dict(zip(known, into, strict=True))
        places |= {label_key(label): places[label_key(min(own))] for label, own in merges.items()}
        return cls(classes, into, places)

    def find(self, name: str) -> str:
        """The scored class that a label, or one of the model's classes, counts as."""
        if label_key(name) not in self.places:
            raise UsageError(f"There is no class '{name}'. {suggest(name, self.classes)}")
        return self.classes[self.places[label_key(name)]]

    def merge(self, probabilities: np.ndarray) -> np.ndarray:
        """From a column per class of the model to a column per scored class."""
        return probabilities @ np.eye(len(self.classes))[list(self.merged_into)]
