"""Decide for each input whether it is finished, must run, or cannot."""

import hashlib
import os
import uuid
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from wsikit.cohorts.samples import Sample
from wsikit.errors import UsageError, WsikitError
from wsikit.interface.messages import Option, template_of
from wsikit.interface.progress import Progress
from wsikit.pipeline.folder.earlier import needs_check
from wsikit.pipeline.folder.ledger import Entry, name_inputs, printable
from wsikit.pipeline.folder.marker import Marker, other_settings
from wsikit.pipeline.folder.state import Folder
from wsikit.pipeline.settings import RunSettings
from wsikit.planning.stains import stain_groups
from wsikit.results.drafts import measure_store
from wsikit.results.header import Header, SlideSettings, read_header
from wsikit.slides import resolution
from wsikit.slides.fingerprint import fingerprint

_CHECKING_THREADS = 4
_HASH_LENGTH = 32
# The settings that belong to one input, each with the words for a change in it.
_INPUT_SETTINGS = {
    "outlines": "its outline",
    "table_mpp": "its mpp in the table",
    "masked": "whether the table labels it",
    "stain_group": "the group of images that share its stain fit",
}

Fingerprints = dict[Path, str | WsikitError]
"""Each file's fingerprint, or why it has none."""


@dataclass(frozen=True, eq=False)
class RunInput:
    """A sample, with its place in a results folder and what the folder holds of it."""

    sample: Sample
    entry: Entry
    stain_group: str | None
    """A hash of the loose tiles that share its stain fit, since its result depends on them all."""
    outlines: str | None = None
    """A hash of the outlines that it is kept to."""
    finished: Header | None = None
    refusal: str | None = None
    needs_check: bool = False
    """Whether an earlier release `finished` it, so that it is to be planned again."""

    def settings(self, run: RunSettings, unused: Collection[str] = ()) -> SlideSettings:
        """Return all that may decide its result. A store leaves out the keys that were `unused`."""
        fields = {
            "outlines": self.outlines,
            "table_mpp": self.sample.mpp,
            "assumed_mpp": run.tile_options.mpp,
            "masked": self.sample.label is None,
            "stain_group": self.stain_group,
        }
        used = {key: value for key, value in fields.items() if key not in unused}
        return run.shared.model_copy(update=used)


def take_fingerprints(samples: Sequence[Sample], progress: Progress) -> Fingerprints:
    """Return the fingerprints of the samples' files. No decoder runs in this process."""
    paths = list(dict.fromkeys(sample.path for sample in samples))
    fingerprints = {}
    with ThreadPoolExecutor(_CHECKING_THREADS) as pool:
        for path, answer in zip(paths, pool.map(_fingerprint, paths), strict=True):
            fingerprints[path] = answer
            progress.advance("Checking", len(fingerprints), len(paths))
    return fingerprints


def triage(
    samples: Sequence[Sample],
    fingerprints: Fingerprints,
    known: dict[str, Entry],
    folder: Folder,
    settings: RunSettings,
    overwrite: bool,
) -> list[RunInput]:
    """Name the inputs and compare them with their stores. Nothing is written."""
    readable = {path: answer for path, answer in fingerprints.items() if isinstance(answer, str)}
    in_order = [readable.get(sample.path) for sample in samples]
    entries = name_inputs(samples, in_order, known, folder.path)
    replaced = {entry.name for entry in entries} if overwrite else set()
    require_same_settings(folder, settings, known, replaced)
    groups = _stain_group_hashes(samples, readable, settings)
    overwrite_name = _name_overwrite(entries, known) if overwrite else None

    inputs = []
    for sample, entry in zip(samples, entries, strict=True):
        given = RunInput(sample, entry, groups.get(sample))
        try:
            answer = fingerprints[sample.path]
            if isinstance(answer, WsikitError):
                raise answer
            given = replace(given, outlines=_outlines_hash(sample, settings))
            given = _compared_with_store(given, folder, settings, overwrite_name)
        except UsageError:
            raise
        except WsikitError as error:
            given = replace(given, refusal=printable(template_of(error)))
        inputs.append(given)
    return inputs


def require_same_settings(
    folder: Folder, settings: RunSettings, known: dict[str, Entry], replaced: Collection[str] = ()
) -> None:
    """Refuse new settings if any result with the old ones would stay, and not be `replaced`."""
    difference = folder.difference(Marker.of(settings))
    if not difference:
        return
    stores = [entry.store(folder.path) for name, entry in known.items() if name not in replaced]
    staying = sum(_has_other_settings(store, settings) for store in stores)
    if not staying:
        return
    if replaced:
        difference += (
            f"; and {Option('overwrite', True)} would leave {staying:,} of its results as they are"
        )
    raise other_settings(folder.path, difference)


def _has_other_settings(store: Path, settings: RunSettings) -> bool:
    """Return whether a store was made otherwise.

    The marker cannot say, since an overwrite that never ran has changed only the marker.
    """
    try:
        header = read_header(store)
    except WsikitError:
        return store.exists()
    return header.rule != settings.rule or bool(settings.shared.changed(header.provenance.settings))


def _fingerprint(path: Path) -> str | WsikitError:
    try:
        if printable(str(path)) != str(path):
            raise WsikitError(f"{path} has a name that is not UTF-8. Rename it.")
        # Opening a pipe or a device would wait for ever.
        if os.path.exists(path) and not (path.is_file() or path.is_dir()):  # noqa: PTH110
            raise WsikitError(f"{path} is not a regular file. Give the slide itself.")
        return fingerprint(path)
    except WsikitError as error:
        return error


def _stain_group_hashes(
    samples: Sequence[Sample], fingerprints: dict[Path, str], settings: RunSettings
) -> dict[Sample, str]:
    """Return for each sample in a stain group a hash of the group's files. Stores hold it."""
    hashes: dict[Sample, str] = {}
    for members in stain_groups(samples, settings.needs, settings.tile_options):
        mpp_by_path = {member.path: member.mpp for member in members}
        contents = [(fingerprints.get(path), mpp_by_path[path]) for path in sorted(mpp_by_path)]
        digest = hashlib.sha256(repr(contents).encode()).hexdigest()
        hashes |= dict.fromkeys(members, digest[:_HASH_LENGTH])
    return hashes


def _outlines_hash(sample: Sample, settings: RunSettings) -> str | None:
    options = settings.tile_options
    if options.shape is not None:
        return hashlib.sha256(options.shape.wkb).hexdigest()[:_HASH_LENGTH]
    if not options.outlined:
        return None
    if sample.annotation is None:
        raise WsikitError(
            f"{sample.title} has no outlines. Draw some, or leave out {Option('region')}."
        )
    return fingerprint(sample.annotation)


def _name_overwrite(entries: Sequence[Entry], known: dict[str, Entry]) -> str:
    """Return a name for this overwrite, which is that of a stopped one if it goes on with that.

    An overwrite that was stopped left its name on the entries that it had not reached.
    """
    for entry in entries:
        unfinished = known[entry.name].overwrite if entry.name in known else None
        if unfinished:
            return unfinished
    return uuid.uuid4().hex


def _compared_with_store(
    given: RunInput, folder: Folder, settings: RunSettings, overwrite_name: str | None
) -> RunInput:
    """Return the input with its finished result, or else marked for the overwrite, if any."""
    store = given.entry.store(folder.path)
    if overwrite_name and not _was_replaced(given, folder.path, settings, overwrite_name):
        return replace(given, entry=given.entry.model_copy(update={"overwrite": overwrite_name}))
    header = _reusable(given, folder.path, settings) if store.exists() else None
    if header is None:
        return given
    return replace(given, finished=header, needs_check=needs_check(header, store, folder))


def _was_replaced(given: RunInput, out: Path, settings: RunSettings, overwrite_name: str) -> bool:
    """Return whether this overwrite has replaced the input's result already."""
    try:
        header = _reusable(given, out, settings)
    except WsikitError:
        return False
    return header is not None and header.provenance.recorded.get("overwrite") == overwrite_name


def _reusable(given: RunInput, out: Path, settings: RunSettings) -> Header | None:
    """Return the stored result's header, or None if the store has lost a part.

    A result that was made from another file, or with other settings, is an error.
    """
    store = given.entry.store(out)
    header = read_header(store)
    change = _change_since(header, given, settings)
    if change:
        raise WsikitError(
            f"{given.sample.title}: {change} has changed since {store.name} was made. That "
            f"result is kept; replace it with {Option('overwrite', True)}."
        )
    _require_same_options(header, out, settings)
    recorded = header.provenance.recorded
    is_whole = all(size >= recorded.get(key, 0) for key, size in measure_store(store).items())
    return header if is_whole else None


def _change_since(header: Header, given: RunInput, settings: RunSettings) -> str | None:
    """Return in words the first thing that has changed since a result was made, if any."""
    stored = header.provenance.settings
    wanted = given.settings(settings)
    if header.source.fingerprint != given.entry.fingerprint:
        return "the file"
    if stored.changed(wanted):
        return "the model or its settings"
    if header.provenance.recorded.get("saved"):
        return "the choice of tiles"
    if _overrules_a_default(header, given, settings):
        return "its resolution"
    for key, words in _INPUT_SETTINGS.items():
        if key in stored.model_fields_set and getattr(stored, key) != getattr(wanted, key):
            return words
    return None


def _overrules_a_default(header: Header, given: RunInput, settings: RunSettings) -> bool:
    """Return whether `mpp` now replaces the 1 µm/px that the result took from its file."""
    source = header.source
    if given.sample.mpp or header.provenance.settings.assumed_mpp or source.from_features:
        return False
    has_mpp = settings.tile_options.mpp not in (None, resolution.DEFAULT_MPP)
    return has_mpp and resolution.is_default(source.mpp)


def _require_same_options(header: Header, out: Path, settings: RunSettings) -> None:
    """Refuse another `mpp` or rule than a result has.

    `mpp` is compared slide by slide, so that it can be added for the slides that lacked it.
    """
    assumed = header.provenance.settings.assumed_mpp
    if assumed and settings.tile_options.mpp and assumed != settings.tile_options.mpp:
        raise other_settings(
            out, f"{Option('mpp')} was {assumed:g}, and is now {settings.tile_options.mpp:g}"
        )
    if header.rule != settings.rule:
        raise UsageError(
            f"{out} holds results labelled by the rule {header.rule}, not {settings.rule}. Change "
            f"them with `wsikit aggregate`, or use a new {Option('out')}."
        )
