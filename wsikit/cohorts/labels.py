"""Class names: one spelling for each, and the user's renames."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from wsikit.errors import UsageError, suggest

SPREADSHEET_ERRORS = {"#N/A", "#VALUE!", "#REF!", "#DIV/0!", "#NAME?", "#NUM!", "#NULL!", "#SPILL!"}
_MAYBE_MISSING = {
    *("na", "n/a", "n.a.", "nan", "null", "<na>", "-", "--", "'--", "?", "uncertain"),
    *("[not available]", "[not applicable]", "[not evaluated]", "[unknown]"),
    *map(str.casefold, SPREADSHEET_ERRORS),
}


def label_key(text: str) -> str:
    """`Tumor`, `tumor ` and `TUMOR` are one class, as are `1` and `1.0`. So too for patients."""
    key = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    return key[:-2] if key.endswith(".0") and key[:-2].isdigit() else key


def spellings(texts: Iterable[str]) -> dict[str, str]:
    """Each text's commonest spelling."""
    counts = Counter(texts)
    best: dict[str, str] = {}
    for text in sorted(counts, key=lambda text: (-counts[text], text)):
        best.setdefault(label_key(text), " ".join(unicodedata.normalize("NFC", text).split()))
    return {text: best[label_key(text)] for text in counts}


def may_mean_missing(label: str) -> bool:
    return label_key(label) in _MAYBE_MISSING


@dataclass(frozen=True)
class ClassMap:
    """Labels to rename or leave out. Two labels renamed alike are merged."""

    renames: Mapping[str, str] = field(default_factory=dict, hash=False)
    ignored: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        keys = [label_key(name) for name in (*self.renames, *dict.fromkeys(self.ignored))]
        if twice := [key for key, times in Counter(keys).items() if times > 1]:
            raise UsageError(f"The label '{twice[0]}' is mapped or ignored twice. Name it once.")

    @classmethod
    def parse(cls, pairs: Any = (), ignored: Any = ()) -> "ClassMap":
        """From a dict or `THEIRS=OURS` texts, and one label or several. A label may be a number."""
        ignored = tuple(map(str, [ignored] if isinstance(ignored, str | int) else ignored))
        if isinstance(pairs, Mapping):
            return cls({str(theirs): ours for theirs, ours in pairs.items()}, ignored)
        renames: dict[str, str] = {}
        for pair in [pairs] if isinstance(pairs, str) else pairs:
            theirs, _, ours = (part.strip() for part in pair.rpartition("="))
            if not theirs or not ours:
                raise UsageError(f"--map takes THEIRS=OURS, such as TUM=tumor, not '{pair}'.")
            if renames.setdefault(theirs, ours) != ours:
                raise UsageError(f"The label '{theirs}' is mapped twice. Name it once.")
        return cls(renames, ignored)

    def names(self, label: str) -> bool:
        return label_key(label) in map(label_key, (*self.renames, *self.ignored))

    def apply(self, label: str) -> str | None:
        """The new name, or `None` for an ignored label."""
        key = label_key(label)
        if key in map(label_key, self.ignored):
            return None
        return next((new for old, new in self.renames.items() if label_key(old) == key), label)

    def unused(self, labels: Iterable[str]) -> list[str]:
        """A sentence for each name here that is none of `labels`: most likely a slip."""
        known = {label_key(label): label for label in labels}
        return [
            f"No label is '{name}'. {suggest(name, sorted(known.values()))}"
            for name in (*self.renames, *self.ignored)
            if label_key(name) not in known
        ]
