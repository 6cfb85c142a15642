"""Which input owns which result name, and why an input failed.

The ledger is a file of JSON lines that only grows. A name's last line counts.
"""

import hashlib
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from wsikit.cohorts.labels import label_key
from wsikit.cohorts.samples import Sample
from wsikit.errors import WsikitError
from wsikit.interface.messages import template_of
from wsikit.results.header import Header, read_header
from wsikit.slides.geometry import Box
from wsikit.slides.remote.paths import as_path, is_url

_MAX_STEM_BYTES = 150
_UNSAFE = re.compile(r'[\x00-\x1f<>:"/\\|?*]|^[. =+@-]+')
_WINDOWS_DEVICES = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\.|$)", re.IGNORECASE)


_Place = tuple[str, Box | None]
"""An input's path, as the ledger spells it, and its region."""


class Entry(BaseModel):
    """One line of the ledger."""

    model_config = ConfigDict(frozen=True)

    name: str = Field(pattern=r"^[^./\\][^/\\]*$")
    """The name of the result, without `.zarr`."""
    slide: str
    path: str
    region: Box | None = None
    fingerprint: str | None = None
    patient: str | None = None
    table: str | None = None
    """The last table that listed it."""
    error: str | None = None
    """Why it failed, as a template, so that each front end can spell its options."""
    overwrite: str | None = None
    """Names the overwrite that has yet to replace its result. A new store records that name."""

    def store(self, out: Path) -> Path:
        """Return the path of its result in the results folder `out`."""
        return out / f"{self.name}.zarr"

    def with_error(self, error: object) -> "Entry":
        """Return the entry with this error on one line, or with none for None."""
        text = None
        if error is not None:
            text = printable(" ".join(template_of(error).splitlines()))
        return self.model_copy(update={"error": text})


def read_ledger(file: Path, out: Path) -> dict[str, Entry]:
    """Return the entries by name. A run's store that the ledger lacks speaks for itself."""
    entries = {}
    lines = file.read_bytes().splitlines() if file.exists() else []
    for line in lines:
        with suppress(ValidationError):  # A full disk can cut a line short.
            entry = Entry.model_validate_json(line)
            entries[entry.name] = entry
    for store in sorted(out.glob("[!.]*.zarr")):
        if store.stem in entries:
            continue
        with suppress(WsikitError, ValidationError):
            header = read_header(store)
            if not header.provenance.recorded.get("saved"):
                entries[store.stem] = _entry_of(store.stem, header)
    return entries


def append_entries(file: Path, entries: Iterable[Entry]) -> None:
    """Add a line for each entry, after ending any line that was cut short."""
    lines = [entry.model_dump_json(exclude_none=True) for entry in entries]
    if lines:
        with file.open("a", encoding="utf-8") as ledger:
            ledger.write("\n" + "\n".join(lines))


def name_inputs(
    samples: Sequence[Sample],
    fingerprints: Sequence[str | None],
    known: dict[str, Entry],
    out: Path,
) -> list[Entry]:
    """Return an entry for each sample, under the name that it has in `known` or else a free one."""
    places = [(_ledger_path(sample.path), sample.region) for sample in samples]
    earlier_entries = _find_earlier(places, fingerprints, known)
    taken = {_folded(name) for name in known}
    for file in out.glob("*"):
        if file.suffix.lower() in (".zarr", ".png"):
            taken.add(_folded(file.stem))
    stems = [_stem(sample) for sample in samples]
    stem_counts = Counter(_folded(stem) for stem in stems)
    tables = _tables_of(samples)

    entries = []
    for sample, place, fingerprint, earlier, stem in zip(
        samples, places, fingerprints, earlier_entries, stems, strict=True
    ):
        path, region = place
        if earlier is None:
            name = _free_name(stem, place, taken, is_contested=stem_counts[_folded(stem)] > 1)
            earlier = Entry(name=name, slide="", path=path)
        taken.add(_folded(earlier.name))
        entry = Entry(
            name=earlier.name,
            slide=printable(sample.name),
            path=path,
            region=region,
            fingerprint=fingerprint or earlier.fingerprint,
            patient=sample.patient or earlier.patient,
            table=tables.get(sample.source) or earlier.table,
            error=earlier.error,
        )
        entries.append(entry)
    return entries


def withdrawn(samples: Sequence[Sample], left_out: Iterable[Entry], out: Path) -> list[Entry]:
    """Return blank entries for the mistyped rows that the samples' tables no longer have.

    Such a row would stay failed for ever, and keep its patient from getting a label. If the
    patient has left the table too, the table is another batch's, and the row stays.
    """
    tables = set(_tables_of(samples).values())
    patients = {"", *(label_key(sample.patient or "") for sample in samples)}
    blanks = []
    for entry in left_out:
        is_of_this_batch = entry.table in tables and label_key(entry.patient or "") in patients
        if is_of_this_batch and not (_is_real(entry) or entry.store(out).exists()):
            blanks.append(entry.model_copy(update={"error": None, "patient": None, "table": None}))
    return blanks


def printable(text: str) -> str:
    """Return the text with escapes for what is not UTF-8, as a file's name may not be."""
    return text.encode(errors="backslashreplace").decode()


def _is_real(entry: Entry) -> bool:
    """Return whether the entry's path names a file, and so was not mistyped."""
    if is_url(entry.path):
        # It is enough that it was once read. Asking again would need its credentials.
        return entry.fingerprint is not None
    return os.path.lexists(entry.path)


def _entry_of(name: str, header: Header) -> Entry:
    source = header.source
    return Entry(
        name=name,
        slide=source.name,
        path=_ledger_path(as_path(source.path)),
        region=source.part,
        fingerprint=source.fingerprint,
        patient=source.patient,
    )


def _ledger_path(path: Path) -> str:
    """Return a path as the ledger spells it.

    A link to a slide is not followed, so that pointing it elsewhere counts as a changed slide.
    """
    if not is_url(path):
        path = path.parent.resolve() / path.name
    return printable(str(path))


def _tables_of(samples: Sequence[Sample]) -> dict[str, str]:
    """Return the ledger's path for each source that lists some of the samples."""
    sources = {sample.source for sample in samples}
    return {source: _ledger_path(as_path(source)) for source in sources if source}


def _find_earlier(
    places: Sequence[_Place], fingerprints: Sequence[str | None], known: dict[str, Entry]
) -> list[Entry | None]:
    """Return each input's entry in `known`: the one at its place, or the one it has moved from."""
    entry_by_place = {(entry.path, entry.region): entry for entry in known.values()}
    copies_elsewhere = defaultdict(list)
    for place in sorted(entry_by_place.keys() - set(places), key=str):
        entry = entry_by_place[place]
        copies_elsewhere[as_path(entry.path).name, entry.region, entry.fingerprint].append(entry)

    found = []
    for (text, region), fingerprint in zip(places, fingerprints, strict=True):
        path = as_path(text)
        copies = copies_elsewhere[path.name, region, fingerprint]
        found.append(entry_by_place.get((text, region)) or _take_moved(path, copies))
    return found


def _take_moved(path: Path, copies: list[Entry]) -> Entry | None:
    """Remove and return the entry that is this file on another mount, if one of `copies` is.

    `copies` have the file's name and content. One that still exists in a folder of another name is
    a second input, and keeps its result.
    """
    for copy in sorted(copies, key=lambda copy: -_shared_tail(path, as_path(copy.path))):
        before = as_path(copy.path)
        try:
            has_moved = _shared_tail(path, before) > 1 or before.samefile(path)
        except OSError:
            has_moved = True
        except WsikitError:  # Its server does not say whether it is still there.
            has_moved = False
        if has_moved:
            copies.remove(copy)
            return copy
    return None


def _shared_tail(first: Path, second: Path) -> int:
    """Return how many of their last parts two paths have in common."""
    shared = 0
    for first_part, second_part in zip(first.parts[::-1], second.parts[::-1], strict=False):
        if first_part != second_part:
            break
        shared += 1
    return shared


def _stem(sample: Sample) -> str:
    """Return the name that a sample's result would like, made safe for any file system."""
    stem = re.sub(r"\.ome$", "", printable(sample.path.stem), flags=re.IGNORECASE)
    stem = _UNSAFE.sub("_", stem)
    stem = stem.encode()[:_MAX_STEM_BYTES].decode(errors="ignore")
    if not stem or _WINDOWS_DEVICES.match(stem):
        stem = f"_{stem}"
    if sample.region is None:
        return stem
    x, y, width, height = sample.region
    return f"{stem}_x{x:.0f}_y{y:.0f}_{width:.0f}x{height:.0f}"


def _free_name(stem: str, place: _Place, taken: set[str], is_contested: bool) -> str:
    """Return the stem, with a hash of the place if it is taken or another input wants it too."""
    name = stem
    while is_contested or _folded(name) in taken:
        suffix = hashlib.sha256(repr((place, name)).encode()).hexdigest()[:6]
        name = f"{stem}-{suffix}"
        is_contested = False
    return name


def _folded(name: str) -> str:
    """Return a name as macOS and Windows compare it, since results are copied there."""
    return unicodedata.normalize("NFD", name).casefold()
