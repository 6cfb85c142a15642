"""Check a result from an earlier release against the way that its slide is read now."""

import hashlib
from pathlib import Path

import numpy as np

from wsikit.pipeline.folder.state import Folder
from wsikit.pipeline.settings import READING_VERSION
from wsikit.planning.plan import TilePlan
from wsikit.results.header import Header

READING_KEY = "reading"
"""Where a result's `provenance.recorded` keeps its `READING_VERSION`."""

# Two decoders, or two levels of one pyramid, differ by this many grey levels.
_MOST_COLOUR_CHANGE = 3
_MOST_STAIN_CHANGE = 0.02


def needs_check(header: Header, store: Path, folder: Folder) -> bool:
    """Return whether an earlier release made a result from pixels, and it was not checked since."""
    made_by = header.provenance.recorded.get(READING_KEY, 0)
    if header.source.from_features or made_by >= READING_VERSION:
        return False
    return not _receipt(header, store, folder).exists()


def difference(store: Path, plan: TilePlan) -> str | None:
    """Return what this release makes otherwise of the slide, or None if the result still holds."""
    from wsikit.results.store import open_result  # Imports zarr, which most resumes never need.

    result = open_result(store)
    header = result.header
    if (header.source.size_level0, header.source.mpp) != (plan.source.size_level0, plan.source.mpp):
        return "size or resolution"
    stored = result.boxes_level0
    planned = plan.boxes_level0
    if stored.shape != planned.shape or not np.allclose(stored, planned):
        return "tiles"
    if result.thumbnail is not None and plan.thumbnail is not None:
        before = result.thumbnail.values.astype(np.int16)
        if before.shape != plan.thumbnail.shape or _has_other_colours(before, plan.thumbnail):
            return "colours"
    matrix = header.stain.matrix if header.stain else plan.stain.matrix
    if not np.allclose(matrix, plan.stain.matrix, atol=_MOST_STAIN_CHANGE):
        return "stain"
    if set(plan.flags) - set(header.flags):
        return "flags"
    if set(plan.notes) - set(header.notes):
        return "notes"
    return None


def confirm(header: Header, store: Path, folder: Folder) -> None:
    """Remember that a result still holds. The store itself stays as it was written."""
    receipt = _receipt(header, store, folder)
    receipt.parent.mkdir(parents=True, exist_ok=True)
    receipt.touch()


def _receipt(header: Header, store: Path, folder: Folder) -> Path:
    """Return the file whose presence says that this very result has been checked."""
    facts = f"{READING_VERSION} {store.name} {header.provenance.model_dump_json()}"
    return folder.private / "checked" / hashlib.sha256(facts.encode()).hexdigest()[:32]


def _has_other_colours(before: np.ndarray, now: np.ndarray) -> bool:
    """Compare the mean colour of the darker pixels, since most of a slide may be glass."""
    brightness = np.minimum(before.sum(2), now.sum(2))
    darker = brightness <= brightness.mean()
    change = before[darker].mean(0) - now[darker].mean(0)
    return bool(np.abs(change).max() > _MOST_COLOUR_CHANGE)
