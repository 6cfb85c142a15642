"""Write what describes a whole results folder: its tables and report.html."""

import base64
import os
import time
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock

import wsikit
from wsikit.errors import WsikitError
from wsikit.files.atomic import replacing
from wsikit.files.pages import load_template
from wsikit.interface.progress import Progress
from wsikit.models.card import UNCERTAIN
from wsikit.pipeline.folder.marker import Marker
from wsikit.pipeline.folder.state import PATIENTS, REPORT, SUMMARY, Folder
from wsikit.pipeline.patients import Patient, label_patients, write_patients
from wsikit.pipeline.summary import (
    STATUSES,
    Row,
    lags_behind_marks,
    require_marker,
    rows_by_name,
    waiting_rows,
    write_summary,
)
from wsikit.results.colours import as_hex
from wsikit.results.header import read_header
from wsikit.results.marks.history import corrections_path
from wsikit.results.rules import Rule
from wsikit.results.units import format_area, format_value
from wsikit.results.wording import headline, score_line

if TYPE_CHECKING:
    from wsikit.results.table import TileTable

_PICTURE_PX = 160
_TRIES = 5
_RETRY_S = 1


def summarise(
    folder: Folder, progress: Progress | None = None, *, report: bool = True
) -> dict[str, Row]:
    """Write a folder's tables and its report, and return its rows by name.

    They are made from the stores as they are now, so that no other run's row is lost.

    On Windows a file that is open in Excel cannot be replaced. It is left for the next time, and
    a run's last call, which gives `progress`, first waits a little for it.
    """
    for tries_left in reversed(range(_TRIES if progress else 1)):
        with folder.lock:
            rows, locked = _write_tables(folder, report)
        if not (locked and progress):
            break
        if tries_left:
            time.sleep(_RETRY_S)
        else:
            progress.note(
                f"{' and '.join(locked)} in {folder.path} could not be brought up to date. Close "
                "the program that has it open, and run the same command: no slide is run again."
            )
    return rows


def publish_marks(store: Path, progress: Progress | None = None) -> None:
    """Bring a result's stored header and picture, and its folder's tables, up to its marks.

    A read-only folder is left as it is. Whatever opens its results still follows the marks.
    """
    if not os.access(store.parent, os.W_OK) or not lags_behind_marks(read_header(store), store):
        return
    try:
        _publish(store, progress)
    except OSError as error:
        raise WsikitError(
            f"The marks are kept, but the picture and tables in {store.parent} could not be "
            f"brought up to date: {error.strerror or error}. Mend that, and run `wsikit aggregate` "
            "on it."
        ) from error


def assume_organ_of(store: Path) -> None:
    """Give a result the label that its tissue check withheld. Its picture and tables follow."""
    try:
        _publish(store, None, assume_organ=True)
    except OSError as error:
        raise WsikitError(
            f"Cannot write in {store.parent}: {error.strerror or error}. Copy the results to a "
            "folder of your own."
        ) from error


def _publish(store: Path, progress: Progress | None, assume_organ: bool | None = None) -> None:
    """Remake one result under its lock, and then its folder's tables."""
    folder = Folder(store.parent)
    is_in_a_run = folder.marker() is not None
    lock = folder.lock if is_in_a_run else FileLock(store.with_name(f".{store.name}.lock"))
    with lock:
        try:
            remake(folder, store, assume_organ)
        finally:
            if is_in_a_run:
                summarise(folder, progress)


def _write_tables(folder: Folder, report: bool) -> tuple[dict[str, Row], list[str]]:
    """Write the files once. Return the rows by name, and the files that could not be replaced."""
    marker = require_marker(folder)
    by_name = rows_by_name(folder, marker)
    if report:
        _publish_all_marks(folder, by_name.values())
    if report and _renew_old_maps(folder, by_name.values()):
        by_name = rows_by_name(folder, marker)
    rows = list(by_name.values())
    writers = {SUMMARY: partial(write_summary, folder, marker, rows)}
    if report and marker.output_kind.takes_rule:
        waiting = waiting_rows(folder, by_name)
        patients, pooling = label_patients([*rows, *waiting], marker)
        if patients:
            writers[PATIENTS] = partial(write_patients, folder.path / PATIENTS, patients, marker)
        writers[REPORT] = partial(
            _write_report, folder, marker, rows, patients, pooling, len(waiting)
        )
    locked = []
    for name, write in writers.items():
        try:
            write()
        except PermissionError:
            locked.append(name)
    return by_name, locked


def report_picture(folder: Folder, store: Path, held: "TileTable | None" = None) -> Path:
    """Return the path of a small WebP of a result's map, which is drawn if the store is newer.

    `held` is what has just been stored, which saves reading it back.
    """
    file = _picture_path(folder, store)
    with suppress(FileNotFoundError):
        stored_at = (store / "zarr.json").stat().st_mtime_ns
        if corrections_path(store).exists():
            stored_at = max(stored_at, corrections_path(store).stat().st_mtime_ns)
        if held is None and file.stat().st_mtime_ns >= stored_at:
            return file
    from wsikit.results.pictures.blending import blended_thumbnail
    from wsikit.results.store import open_result

    with replacing(file) as draft:
        table = open_result(store) if held is None else held
        blended_thumbnail(table, _PICTURE_PX).save(draft, quality=60, method=2)
    return file


def _picture_path(folder: Folder, store: Path) -> Path:
    return folder.private / "pictures" / f"{store.stem}.webp"


def remake(folder: Folder, store: Path, assume_organ: bool | None = None) -> None:
    """Make a stored result's map, header and pictures again."""
    from wsikit.results.writer import relabel  # Imports zarr, which most resumes never need.

    relabel(store, None, assume_organ)
    _picture_path(folder, store).unlink(missing_ok=True)


def _publish_all_marks(folder: Folder, rows: Collection[Row]) -> None:
    """Remake the stores that lag behind their marks, as one that was just overwritten does."""
    for row in rows:
        if row.result is None or row.header is None:
            continue
        with suppress(WsikitError):  # A damaged store is reported by whatever opens it.
            if read_header(row.result).marks_digest != row.header.marks_digest:
                remake(folder, row.result)


def _renew_old_maps(folder: Folder, rows: Collection[Row]) -> bool:
    """Make an earlier release's maps again, if newer ones have joined them. Return whether so.

    One table must never mix areas that were measured in two ways.
    """
    versions = {row.result: row.header.map_version for row in rows if row.result and row.header}
    if len(set(versions.values())) < 2:
        return False
    from wsikit.results.writer import relabel  # Imports zarr, which most resumes never need.

    newest = max(versions.values())
    for store, version in versions.items():
        if version < newest:
            with suppress(WsikitError):  # A damaged store is reported by whatever opens it.
                relabel(store, None)
    return True


def _redraw_old_pictures(folder: Folder, rows: Sequence[Row]) -> None:
    """Draw again, once, the pictures that an earlier release drew wrongly."""
    from wsikit.results.writer import redraw

    done = folder.private / "rankings-redrawn"
    if done.exists():
        return
    has_redrawn = False
    sound_kinds = set()  # A folder's results are all of one model, so one speaks for its kind.
    for row in rows:
        if row.header is None or row.header.kind in sound_kinds:
            continue
        with suppress(WsikitError):
            result = row.open()
            if not result.kind.is_drawn_wrongly(result):
                sound_kinds.add(row.header.kind)
                continue
            _picture_path(folder, result.path).unlink(missing_ok=True)
            redraw(result)
            has_redrawn = True
    if has_redrawn:
        done.touch()


def _with_drawn_colours(marker: Marker, rows: Sequence[Row]) -> Marker:
    """Return the marker with the colours of the maps, which may be newer than the folder."""
    for row in rows:
        if row.header and row.header.map_version:
            with suppress(WsikitError):
                drawn = {name: as_hex(colour) for name, colour in row.open().colours.items()}
                return marker.model_copy(update={"colours": marker.colours | drawn})
    return marker


def _write_report(
    folder: Folder,
    marker: Marker,
    rows: Sequence[Row],
    patients: Sequence[Patient],
    pooling: str,
    waiting: int,
) -> None:
    _redraw_old_pictures(folder, rows)
    headers = [row.header for row in rows if row.header]
    rules = sorted({header.rule for header in headers if header.rule} or [str(marker.rule)])
    page = load_template(Path(__file__).with_name("report.html.jinja")).stream(
        marker=_with_drawn_colours(marker, rows),
        rows=sorted(rows, key=_urgency),
        statuses=Counter(row.status for row in rows),
        outcomes=Counter(row.outcome for row in rows),
        waiting=waiting,
        labels=Counter(row.answer for row in rows if row.label).most_common(),
        patient_outcomes=Counter(map(_patient_outcome, patients)).most_common(),
        captions=_map_captions(rows),
        flags=Counter(flag for header in headers for flag in header.flags).most_common(),
        noted=sum(bool(row.notes) for row in rows),
        rules={rule: Rule.parse(rule).describe() for rule in rules if not marker.gives_value},
        patients=patients,
        pooling=pooling,
        picture=partial(_embedded, folder),
        headline=headline,
        score_line=score_line,
        format_area=format_area,
        format_value=format_value,
        version=wsikit.__version__,
    )
    with replacing(folder.path / REPORT) as draft, draft.open("w", encoding="utf-8") as file:
        file.writelines(page)


def _patient_outcome(patient: Patient) -> str:
    if patient.label is None:
        return "with no answer" if patient.value is None else "with a value"
    return UNCERTAIN if patient.label == UNCERTAIN else "labelled"


def _map_captions(rows: Sequence[Row]) -> list[str]:
    """Return a sentence for each kind of map in the folder that needs one."""
    examples = {row.header.kind: row for row in rows if row.header}
    sentences = []
    for _, row in sorted(examples.items()):
        with suppress(WsikitError):
            result = row.open()
            sentences.append(result.kind.map_sentence(result))
    return list(filter(None, sentences))


def _urgency(row: Row) -> tuple[int, bool]:
    """Return a key that sorts failures first, and then rows with notes or flags."""
    needs_a_look = row.notes or (row.header and row.header.flags)
    return STATUSES.index(row.status), not needs_a_look


def _embedded(folder: Folder, store: Path) -> str:
    """Return a result's small picture in base 64, or nothing if its store is damaged."""
    try:
        return base64.b64encode(report_picture(folder, store).read_bytes()).decode()
    except WsikitError:
        return ""
