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
_GLASS_NAMES = "glass", "background", "empty"
_CANCER = r"tumou?r|cancer|carcinoma|malignan|metasta|mets\b|invasive|in ?situ|neoplas|melanoma"
_BENIGN = re.compile(
    rf"(normal|benign|healthy|other|rest)( tissue)?|(no|non|not) ?({_CANCER}).*"
    rf"|({_CANCER})\w* (negative|free)"
)


def names_cancer(name: str) -> bool:
    """Return whether a class is a cancer. That is true of `Tumour 2`, and not of `non-tumor`."""
    words = _words(name)
    return bool(re.search(_CANCER, words)) and not _BENIGN.fullmatch(words)


def is_glass(name: str) -> bool:
    """Whether a class is named as glass, which is in no share of the tissue and is no label."""
    return name.casefold() in _GLASS_NAMES


def _words(name: str) -> str:
    """Return a name in lower case, without punctuation and without numbers at its ends."""
    return re.sub(r"[\W_]+", " ", name.casefold()).strip("0123456789 ")


def sought_classes(classes: Sequence[str]) -> tuple[str, ...]:
    """Return the classes that a detector looks for, or none if these are no detector's names.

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
    not_benign = tuple(name for name in classes if not _BENIGN.fullmatch(words[name]))
    cancers = tuple(filter(names_cancer, classes))
    if len(classes) == 2:
        if len(not_benign) == 1:
            return not_benign
        return cancers if len(cancers) == 1 else ()
    if len(not_benign) == len(classes):
        return ()
    if cancers:
        return cancers
    # Beside `benign` the rest are grades or patterns. Beside `normal` they may be any tissue.
    return not_benign if "benign" in words.values() else ()


def organ_of(text: str) -> str:
    """Return the first organ that the text names, or else the text itself."""
    mentions = []
    for organ, pattern in ORGANS.items():
        match = re.search(rf"(?<![a-z])({pattern})", text.casefold())
        if match:
            mentions.append((match.start(), organ))
    if not mentions:
        return text
    _, first_organ = min(mentions)
    return first_organ
