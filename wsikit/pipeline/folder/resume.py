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
_CHANGES = {
    "outlines": "its outline",
    "table_mpp": "its mpp in the table",
    "masked": "whether the table labels it",
    "stain_group": "the group of images that share its stain fit",
}


@dataclass(frozen=True, eq=False)
class Input:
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
        """All that may decide its result. A store leaves out the keys that were `unused`."""
        own = {
            "outlines": self.outlines,
            "table_mpp": self.sample.mpp,
            "assumed_mpp": run.options.mpp,
            "masked": self.sample.label is None,
            "stain_group": self.stain_group,
        }
        return run.shared.model_copy(update={k: v for k, v in own.items() if k not in unused})


def take_fingerprints(
    samples: Sequence[Sample], progress: Progress
) -> dict[Path, str | WsikitError]:
    """For each file its fingerprint, or why it has none. No decoder runs in this process."""
    paths = list(dict.fromkeys(sample.path for sample in samples))
    found = {}
    with ThreadPoolExecutor(_CHECKING_THREADS) as pool:
        for path, answer in zip(paths, pool.map(_fingerprint, paths), strict=True):
            found[path] = answer
            progress.advance("Checking", len(found), len(paths))
    return found


def triage(
    samples: Sequence[Sample],
    found: dict[Path, str | WsikitError],
    known: dict[str, Entry],
    folder: Folder,
    settings: RunSettings,
    overwrite: bool,
) -> list[Input]:
    """Name the inputs and compare them with their stores. Nothing is written."""
    prints = {path: each if isinstance(each, str) else None for path, each in found.items()}
    entries = name_inputs(samples, [prints[each.path] for each in samples], known, folder.path)
    require_same_settings(
        folder, settings, known, {it.name for it in entries} if overwrite else None
    )
    groups = _groups(samples, prints, settings)
    # An --overwrite that was stopped left its mark on the inputs that it had not reached.
    marks = [known[it.name].overwrite for it in entries if it.name in known]
    mark = next(filter(None, marks), uuid.uuid4().hex) if overwrite else None
    inputs = []
    for sample, entry in zip(samples, entries, strict=True):
        each = Input(sample, entry, groups.get(sample))
        try:
            if isinstance(fault := found[sample.path], WsikitError):
                raise fault
            each = replace(each, outlines=_outlines(sample, settings))
            if overwrite and not _was_replaced(each, folder.path, settings, mark):
                each = replace(each, entry=entry.model_copy(update={"overwrite": mark}))
            elif entry.store(folder.path).exists():
                each = replace(each, finished=_reusable(each, folder.path, settings))
            if each.finished and needs_check(each.finished, entry.store(folder.path), folder):
                each = replace(each, needs_check=True)
        except UsageError:
            raise
        except WsikitError as error:
            each = replace(each, refusal=printable(template_of(error)))
        inputs.append(each)
    return inputs


def require_same_settings(
    folder: Folder, settings: RunSettings, known: dict[str, Entry], replaced: set[str] | None
) -> None:
    """A folder takes new settings only if none of its results would stay behind."""
    marker = Marker.of(settings)
    if difference := (folder.marker() or marker).differences(marker):
        names = known.keys() - (replaced or ())
        if staying := sum(_is_other(known[name].store(folder.path), settings) for name in names):
            if replaced:
                difference += (
                    f"; and {Option('overwrite', True)} would leave {staying:,} of its results as "
                    "they are"
                )
            raise other_settings(folder.path, difference)


def _is_other(store: Path, settings: RunSettings) -> bool:
    """The stores decide, since an --overwrite that never ran has changed only the marker."""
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


def _groups(
    samples: Sequence[Sample], prints: dict[Path, str | None], settings: RunSettings
) -> dict[Sample, str]:
    groups: dict[Sample, str] = {}
    for members in stain_groups(samples, settings.model, settings.options):
        files = sorted({each.path: (prints[each.path], each.mpp) for each in members}.items())
        digest = hashlib.sha256(repr([content for _, content in files]).encode()).hexdigest()
        groups |= dict.fromkeys(members, digest[:32])
    return groups


def _outlines(sample: Sample, settings: RunSettings) -> str | None:
    if settings.options.shape is not None:
        return hashlib.sha256(settings.options.shape.wkb).hexdigest()[:32]
    if settings.options.outlined and sample.annotation is None:
        raise WsikitError(
            f"{sample.title} has no outlines. Draw some, or leave out {Option('region')}."
        )
    return (
        fingerprint(sample.annotation) if settings.options.outlined and sample.annotation else None
    )


def _was_replaced(each: Input, out: Path, settings: RunSettings, mark: str | None) -> bool:
    try:
        header = _reusable(each, out, settings)
    except WsikitError:
        return False
    return header is not None and header.provenance.recorded.get("overwrite") == mark


def _reusable(each: Input, out: Path, settings: RunSettings) -> Header | None:
    """The stored result's header, or `None` if the store has lost a part."""
    header = read_header(store := each.entry.store(out))
    stored, wanted = header.provenance.settings, each.settings(settings)
    changed = [
        words
        for key, words in _CHANGES.items()
        if key in stored.model_fields_set and getattr(stored, key) != getattr(wanted, key)
    ]
    if header.source.fingerprint != each.entry.fingerprint:
        changed = ["the file"]
    elif stored.changed(wanted):
        changed = ["the model or its settings"]
    elif header.provenance.recorded.get("saved"):
        changed = ["the choice of tiles"]
    elif _overrules_a_default(header, each, settings):
        changed = ["its resolution"]
    if changed:
        raise WsikitError(
            f"{each.sample.title}: {changed[0]} has changed since {store.name} was made. That "
            f"result is kept; replace it with {Option('overwrite', True)}."
        )
    _require_same_options(header, out, settings)
    recorded = header.provenance.recorded
    is_whole = all(now >= recorded.get(key, 0) for key, now in measure_store(store).items())
    return header if is_whole else None


def _overrules_a_default(header: Header, each: Input, settings: RunSettings) -> bool:
    """Return whether `--mpp` now replaces the 1 µm/px that the result took from its file."""
    source = header.source
    if each.sample.mpp or header.provenance.settings.assumed_mpp or source.from_features:
        return False
    is_given = settings.options.mpp not in (None, resolution.DEFAULT_MPP)
    return is_given and resolution.is_default(source.mpp)


def _require_same_options(header: Header, out: Path, settings: RunSettings) -> None:
    """`--mpp` is compared per slide, so that it can be added for the slides that lacked it."""
    assumed = header.provenance.settings.assumed_mpp
    if assumed and settings.options.mpp and assumed != settings.options.mpp:
        raise other_settings(
            out, f"{Option('mpp')} was {assumed:g}, and is now {settings.options.mpp:g}"
        )
    if header.rule != settings.rule:
        raise UsageError(
            f"{out} holds results labelled by the rule {header.rule}, not {settings.rule}. Change "
            f"them with `wsikit aggregate`, or use a new {Option('out')}."
        )
