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


class Entry(BaseModel):
    model_config = ConfigDict(frozen=True)

    name: str = Field(pattern=r"^[^./\\][^/\\]*$")
    """Of the result, without `.zarr`."""
    slide: str
    path: str
    region: Box | None = None
    fingerprint: str | None = None
    patient: str | None = None
    table: str | None = None
    """The last table that listed it."""
    error: str | None = None
    """As a template, so that each front end can spell its options."""
    overwrite: str | None = None
    """Names the overwrite that has yet to replace its result. A new store records that name."""

    def store(self, out: Path) -> Path:
        return out / f"{self.name}.zarr"

    def with_error(self, error: object) -> "Entry":
        text = None if error is None else printable(" ".join(template_of(error).splitlines()))
        return self.model_copy(update={"error": text})


def read_ledger(file: Path, out: Path) -> dict[str, Entry]:
    """The entries by name. A run's store that the ledger does not know speaks for itself."""
    entries = {}
    for line in file.read_bytes().splitlines() if file.exists() else ():
        with suppress(ValidationError):  # A full disk can cut a line short.
            entry = Entry.model_validate_json(line)
            entries[entry.name] = entry
    for store in sorted(out.glob("[!.]*.zarr")):
        if store.stem not in entries:
            with suppress(WsikitError, ValidationError):
                if not (header := read_header(store)).provenance.recorded.get("saved"):
                    entries[store.stem] = _entry_of(store.stem, header)
    return entries


def append_entries(file: Path, entries: Iterable[Entry]) -> None:
    if lines := [entry.model_dump_json(exclude_none=True) for entry in entries]:
        with file.open("a", encoding="utf-8") as ledger:
            ledger.write("\n" + "\n".join(lines))


def name_inputs(
    samples: Sequence[Sample],
    fingerprints: Sequence[str | None],
    known: dict[str, Entry],
    out: Path,
) -> list[Entry]:
    """An entry for each sample, under the name that it has in `known` or else a free one."""
    places = [(_place(sample.path), sample.region) for sample in samples]
    at_place = {(entry.path, entry.region): entry for entry in known.values()}
    elsewhere = defaultdict(list)
    for place in sorted(at_place.keys() - set(places), key=str):
        entry = at_place[place]
        elsewhere[as_path(entry.path).name, entry.region, entry.fingerprint].append(entry)
    owners = [
        at_place.get(place) or _take_moved(path, elsewhere[path.name, place[1], fingerprint])
        for place, fingerprint in zip(places, fingerprints, strict=True)
        for path in [as_path(place[0])]
    ]
    taken = {_folded(name) for name in known}
    taken |= {
        _folded(file.stem) for file in out.glob("*") if file.suffix.lower() in (".zarr", ".png")
    }
    stems = [_stem(sample) for sample in samples]
    shared = Counter(map(_folded, stems))
    tables = {each: _place(as_path(each)) for each in {it.source for it in samples} if each}
    entries = []
    for sample, place, fingerprint, owner, stem in zip(
        samples, places, fingerprints, owners, stems, strict=True
    ):
        name = owner.name if owner else _free_name(stem, place, taken, shared[_folded(stem)] > 1)
        taken.add(_folded(name))
        entries.append(
            Entry(
                name=name,
                slide=printable(sample.name),
                path=place[0],
                region=sample.region,
                fingerprint=fingerprint or (owner.fingerprint if owner else None),
                patient=sample.patient or (owner.patient if owner else None),
                table=tables.get(sample.source) or (owner.table if owner else None),
                error=owner.error if owner else None,
            )
        )
    return entries


def withdrawn(samples: Sequence[Sample], left_out: Iterable[Entry], out: Path) -> list[Entry]:
    """Blank entries for the mistyped rows that the samples' tables no longer have.

    Such a row would stay failed for ever, and keep its patient from getting a label. If the
    patient has left the table too, the table is another batch's, and the row stays.
    """
    tables = {_place(as_path(each)) for each in {sample.source for sample in samples} if each}
    patients = {"", *(label_key(sample.patient or "") for sample in samples)}
    return [
        entry.model_copy(update={"error": None, "patient": None, "table": None})
        for entry in left_out
        if entry.table in tables
        and label_key(entry.patient or "") in patients
        and not (_is_real(entry) or entry.store(out).exists())
    ]


def _is_real(entry: Entry) -> bool:
    """A URL that has ever been read was not mistyped. Asking again would need its credentials."""
    return entry.fingerprint is not None if is_url(entry.path) else os.path.lexists(entry.path)


def printable(text: str) -> str:
    """A file name need not be UTF-8, and a ledger must be."""
    return text.encode(errors="backslashreplace").decode()


def _entry_of(name: str, header: Header) -> Entry:
    source = header.source
    return Entry(
        name=name,
        slide=source.name,
        path=_place(as_path(source.path)),
        region=source.part,
        fingerprint=source.fingerprint,
        patient=source.patient,
    )


def _place(path: Path) -> str:
    """A link to a slide is its own place, so that pointing it elsewhere is a changed slide."""
    return printable(str(path if is_url(path) else path.parent.resolve() / path.name))


def _take_moved(path: Path, copies: list[Entry]) -> Entry | None:
    """Of entries with this file's name and content, the one that is this file on another mount.

    A copy that still exists in a folder of another name is a second input, and keeps its result.
    """
    for copy in sorted(copies, key=lambda copy: -_shared_tail(path, as_path(copy.path))):
        before = as_path(copy.path)
        try:
            moved = _shared_tail(path, before) > 1 or before.samefile(path)
        except OSError:
            moved = True
        except WsikitError:  # Its server does not say whether it is still there.
            moved = False
        if moved:
            copies.remove(copy)
            return copy
    return None


def _shared_tail(one: Path, other: Path) -> int:
    pairs = list(zip(reversed(one.parts), reversed(other.parts), strict=False))
    return next((count for count, (a, b) in enumerate(pairs) if a != b), len(pairs))


def _stem(sample: Sample) -> str:
    stem = re.sub(r"\.ome$", "", printable(sample.path.stem), flags=re.IGNORECASE)
    stem = _UNSAFE.sub("_", stem).encode()[:_MAX_STEM_BYTES].decode(errors="ignore")
    if not stem or _WINDOWS_DEVICES.match(stem):
        stem = f"_{stem}"
    if sample.region is None:
        return stem
    return "{}_x{:.0f}_y{:.0f}_{:.0f}x{:.0f}".format(stem, *sample.region)


def _free_name(stem: str, place: object, taken: set[str], contested: bool) -> str:
    name = stem
    while contested or _folded(name) in taken:
        name = f"{stem}-{hashlib.sha256(repr((place, name)).encode()).hexdigest()[:6]}"
        contested = False
    return name


def _folded(name: str) -> str:
    """As macOS and Windows compare names, since results are copied there."""
    return unicodedata.normalize("NFD", name).casefold()
