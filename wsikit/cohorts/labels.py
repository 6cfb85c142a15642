"""Class names: one spelling for each, and the user's renames."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache

from wsikit.errors import UsageError, suggest
from wsikit.interface.messages import Option

_SPREADSHEET_ERROR = re.compile(
    r"#(N/A|N/D|NV|DIV/0!|[A-Z_]{3,}[!?])|#{3,}|Err:\d{3}",
    re.IGNORECASE,
)
_SIGNS_FOR_NOTHING = re.compile(r"'?[-\u2013\u2014]+|\?+|\.+|\\N|NaT")
_WORDS_FOR_NOTHING = re.compile(
    r"n ?a|nan|null|unk|unkn?own|missing|no (data|value|result|information)|pending|tbd"
    r"|un(available|specified|reported|labell?ed|tested)"
    r"|not (available|applicable|reported|recorded|known|stated|specified|documented|provided"
    r"|collected|evaluated|assessed|examined|tested|done|performed|allowed to collect)"
)
# The X of a grade or a TNM stage, as in `GX` and `pNX`, means that it cannot be assessed.
_WORDS_FOR_NO_VERDICT = re.compile(
    r"uncertain|indeterminate|undetermined|inconclusive|equivocal|discrepancy|n ?d"
    r"|qns|quantity not sufficient|(insufficient|inadequate)( (tissue|material|sample))?"
    r"|(not|non|un) ?(determined|evaluable|assessable|interpretable)"
    r"|can ?not be (assessed|determined|evaluated)|performed but not available"
    r"|(g|grade |stage |y?[cp]?[tnm])x"
)


def label_key(text: str) -> str:
    """Return a key that is equal for `Tumor`, `tumor ` and `TUMOR`, and for `1` and `1.0`."""
    key = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    return key[:-2] if key.endswith(".0") and key[:-2].isdigit() else key


def spellings(texts: Iterable[str]) -> dict[str, str]:
    """Return the commonest spelling of each text."""
    counts = Counter(texts)
    best: dict[str, str] = {}
    for text in sorted(counts, key=lambda text: (-counts[text], text)):
        best.setdefault(label_key(text), " ".join(unicodedata.normalize("NFC", text).split()))
    return {text: best[label_key(text)] for text in counts}


def is_spreadsheet_error(text: str) -> bool:
    """Return whether a cell holds what a failed formula leaves, such as `#REF!`."""
    return bool(_SPREADSHEET_ERROR.fullmatch(text))


@lru_cache(maxsize=4096)
def is_placeholder(text: str) -> bool:
    """Return whether a cell is a way to write a blank, such as `NA` or `[Not Reported]`."""
    if is_spreadsheet_error(text) or _SIGNS_FOR_NOTHING.fullmatch(text):
        return True
    return bool(_WORDS_FOR_NOTHING.fullmatch(_words(text)))


def may_mean_missing(label: str) -> bool:
    """Return whether a label is a placeholder, or says that no verdict was reached."""
    return is_placeholder(label) or bool(_WORDS_FOR_NO_VERDICT.fullmatch(_words(label)))


def _words(text: str) -> str:
    """Return the text in lower case, without the brackets and marks that divide its words."""
    return " ".join(re.sub(r"[][()<>_/.-]", " ", label_key(text)).split())


def parse_renames(given: object) -> object:
    """Return renames as a dict, whether they are given so or as `THEIRS=OURS` texts."""
    if isinstance(given, Mapping):
        return {str(theirs): ours for theirs, ours in given.items()}
    if not isinstance(given, Iterable):
        raise ValueError("should be a dict of labels")
    pairs = [given] if isinstance(given, str) else given
    renames: dict[str, str] = {}
    for pair in pairs:
        theirs, _, ours = (part.strip() for part in str(pair).rpartition("="))
        if not theirs or not ours:
            raise UsageError(f"{Option('map')} takes THEIRS=OURS, such as TUM=tumor, not '{pair}'.")
        if renames.setdefault(theirs, ours) != ours:
            raise UsageError(f"The label '{theirs}' is mapped twice. Name it once.")
    return renames


@dataclass(frozen=True)
class LabelMap:
    """Labels to rename or leave out. Two labels renamed alike are merged."""

    renames: Mapping[str, str] = field(default_factory=dict, hash=False)
    ignored: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        keys = [label_key(name) for name in (*self.renames, *dict.fromkeys(self.ignored))]
        twice = [key for key, times in Counter(keys).items() if times > 1]
        if twice:
            raise UsageError(f"The label '{twice[0]}' is mapped or ignored twice. Name it once.")

    def names(self, label: str) -> bool:
        """Return whether the label is renamed or ignored."""
        return label_key(label) in map(label_key, (*self.renames, *self.ignored))

    def apply(self, label: str) -> str | None:
        """Return the new name, or `None` for an ignored label."""
        key = label_key(label)
        if key in map(label_key, self.ignored):
            return None
        for old, new in self.renames.items():
            if label_key(old) == key:
                return new
        return label

    def unused(self, labels: Iterable[str]) -> list[str]:
        """Return a sentence for each name here that is none of `labels`: most likely a slip."""
        known = {label_key(label): label for label in labels}
        return [
            f"No label is '{name}'. {suggest(name, sorted(known.values()))}"
            for name in (*self.renames, *self.ignored)
            if label_key(name) not in known
        ]
