"""The lines of a table of measures: for a slide, a patient, an outline or a core."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from wsikit.pipeline.measure.columns import Columns
from wsikit.pipeline.measure.parts import PART_COLUMNS, SlidePart
from wsikit.pipeline.summary import Row

SLIDE_HEADINGS = "level", "slide", "patient", "slides", "status", "flags"
PART_HEADINGS = "level", "slide", "patient", *PART_COLUMNS, "status", "flags"


@dataclass(frozen=True)
class Measured:
    """A slide or a part of one, with its measures or the status that says why it has none."""

    row: Row
    status: str
    flags: Sequence[str]
    measures: Any = None
    """What the table's `Columns` measured."""
    part: SlidePart | None = None


def slides_line(
    level: str, slides: Sequence[Measured], columns: Columns, units: Sequence[str]
) -> dict[str, object]:
    """Return the line of one slide, or of a patient's slides, by column."""
    their_units: set[str] = {slide.row.header.area_unit for slide in slides if slide.row.header}
    status = _joint_status(slides, their_units)
    flags = dict.fromkeys(flag for slide in slides for flag in slide.flags)
    line: dict[str, object] = {
        "level": level,
        "slide": slides[0].row.title if level == "slide" else None,
        "patient": slides[0].row.patient,
        "slides": len(slides),
        "status": status,
        "flags": "; ".join(flags),
    }
    measures = None
    unit = None
    if status in ("ok", "no_tissue"):
        of_slides = [slide.measures for slide in slides if slide.measures]
        measures = of_slides[0] if level == "slide" else columns.joined(of_slides)
        [unit] = their_units
    return line | columns.cells(measures, unit, units)


def part_line(
    level: str, measured: Measured, columns: Columns, units: Sequence[str]
) -> dict[str, object]:
    """Return the line of an outline or a core by column, or that of a slide which has none."""
    row = measured.row
    part = measured.part
    line: dict[str, object] = {"level": level, "slide": row.title, "patient": row.patient}
    line |= part.cells if part else dict.fromkeys(PART_COLUMNS)
    line["status"] = measured.status
    line["flags"] = "; ".join([*measured.flags, *(part.flags if part else ())])
    unit = row.header.area_unit if row.header else None
    return line | columns.cells(measured.measures, unit, units)


def _joint_status(slides: Sequence[Measured], units: set[str]) -> str:
    """Return `ok` or `no_tissue`, or else the first reason why slides cannot be added up."""
    for slide in slides:
        if slide.measures is None:
            return slide.status
    if len(units) > 1:
        return "mixed units"
    return "ok" if any(slide.status == "ok" for slide in slides) else "no_tissue"
