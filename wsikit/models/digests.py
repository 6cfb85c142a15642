"""Hashes that say whether two files of weights, or two models, are the same."""

import hashlib
import json
from pathlib import Path

from wsikit.models.card import ModelCard

# The rule is compared on its own, because a run may overrule it.
_DECISIVE = {
    *("backbone", "preprocessing", "slide_head", "calibration", "tissue_check"),
    *("classes", "positive_class", "non_tissue_classes", "outcome"),
}


def sha256_of(path: Path) -> str:
    """Return the SHA-256 of a file's content."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def model_digest(weights_sha256: str, card: ModelCard) -> str:
    """Return a hash that changes when an answer would, and not with how the card was typed."""
    # Defaults are left out, so that a field added in a later release keeps old digests.
    fields = card.model_dump(mode="json", include=_DECISIVE, exclude_defaults=True)
    text = weights_sha256 + json.dumps(fields, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()
