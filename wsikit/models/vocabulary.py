"""What the names of a model's classes and organ say about it, however they are worded."""

import re
from collections.abc import Sequence

ANY_ORGAN = "any organ"
ORGANS = {
    "breast": "breast|mamma|brca",
    "colon and rectum": "colo|rect|bowel|intestin|crc",
    "lung": "lung|pulmon|luad",
    "lymph node": "lymph(?!oc)|node|sentinel",
    "mouth": "mouth|oral|oscc|tongue",
    "pancreas": "pancrea|paad",
    "prostate": "prostat|prad",
}
_CANCER = r"tumou?r|cancer|carcinoma|malignan|metasta|mets\b|invasive|in ?situ|neoplas|melanoma"
_BENIGN = re.compile(
    rf"(normal|benign|healthy|other|rest)( tissue)?|(no|non|not) ?({_CANCER}).*"
    rf"|({_CANCER})\w* (negative|free)"
)


def names_cancer(name: str) -> bool:
    """True of `Tumour 2`, and not of `non-tumor`."""
    return bool(re.search(_CANCER, _words(name))) and not _BENIGN.fullmatch(_words(name))


def _words(name: str) -> str:
    return re.sub(r"[\W_]+", " ", name.casefold()).strip("0123456789 ")


def sought_classes(classes: Sequence[str]) -> tuple[str, ...]:
    """The classes that a detector looks for. Empty if the names are not those of a detector.

    Examples
    --------
    >>> sought_classes(["nomets", "mets"])
    ('mets',)
    >>> sought_classes(["grade3", "grade4or5", "benign"])
    ('grade3', 'grade4or5')
    >>> sought_classes(["adipose", "stroma", "tumor"])
    ()
    """
    words = {name: _words(name) for name in classes}
    others = tuple(name for name in classes if not _BENIGN.fullmatch(words[name]))
    cancers = tuple(filter(names_cancer, classes))
    if len(classes) == 2:
        return next((found for found in (others, cancers) if len(found) == 1), ())
    if len(others) == len(classes):
        return ()
    # Beside `benign` the rest are grades or patterns. Beside `normal` they may be any tissue.
    return cancers or (others if "benign" in words.values() else ())


def organ_of(text: str) -> str:
    """The first organ that the text names, or else the text itself."""
    found = (re.search(rf"(?<![a-z])({words})", text.casefold()) for words in ORGANS.values())
    named = [(match.start(), organ) for match, organ in zip(found, ORGANS, strict=True) if match]
    return min(named)[1] if named else text
