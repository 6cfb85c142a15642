"""Organs by name, so that `colon` finds a model that was trained on "colorectal tissue"."""

import re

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


def organ_of(text: str) -> str:
    """The first organ that the text names, or else the text itself."""
    found = (re.search(rf"(?<![a-z])({words})", text.casefold()) for words in ORGANS.values())
    named = [(match.start(), organ) for match, organ in zip(found, ORGANS, strict=True) if match]
    return min(named)[1] if named else text
