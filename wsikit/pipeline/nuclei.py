"""Find the nuclei of slides, images, folders or tables, and write a results folder."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from wsikit.cohorts.labels import label_key
from wsikit.cohorts.readers.columns import Columns
from wsikit.cohorts.samples import Sample
from wsikit.errors import UsageError, suggest
from wsikit.interface.keywords import public
from wsikit.interface.messages import Option
from wsikit.interface.progress import SILENT, Progress
from wsikit.models.card import NUCLEI_UNET
from wsikit.models.loading import load_model
from wsikit.models.model import Model
from wsikit.pipeline.folder.resume import take_fingerprints
from wsikit.pipeline.maps import MapFolder
from wsikit.pipeline.run import run
from wsikit.pipeline.run_options import DEFAULT_TIMEOUT_S, DaskScheduler, RunOptions
from wsikit.pipeline.settings import RunSettings
from wsikit.pipeline.summary import Row
from wsikit.planning.options import TileOptions
from wsikit.planning.selection import Inputs, PathLike, Region, Selection, select_for_run
from wsikit.results.nuclei.table import checked_thresholds


@public
def find_nuclei(
    inputs: Inputs,
    out: PathLike = "wsikit-nuclei",
    *,
    mpp: float | None = None,
    region: Region | None = None,
    within: str | tuple[PathLike, str] | None = None,
    thresholds: float | Sequence[float] | None = None,
    assume_stain: str | None = None,
    model: PathLike | Model = NUCLEI_UNET,
    device: str = "auto",
    precision: str = "auto",
    batch_size: int | None = None,
    workers: int | None = None,
    scheduler: DaskScheduler | None = None,
    timeout_s: float = DEFAULT_TIMEOUT_S,
    overwrite: bool = False,
    dry_run: bool = False,
    shard: str | None = None,
    progress: Progress = SILENT,
) -> list[Row]:
    """Outline and measure every nucleus, and score DAB. Other keywords are as for `classify`.

    Parameters
    ----------
    inputs : path-like, Slide, DataFrame, or a list of them
        In H&E, or in haematoxylin with DAB.
    out : path-like
        The results folder. A second call resumes.
    within : str or (path-like, str), optional
        As `"results:tumor"`: count only where the slide's map in that folder has that class.
    thresholds : float or three floats, optional
        The optical density of DAB from which a nucleus is 1+, 2+ and 3+. Finished results take
        them too, with no new run. By default each keeps its own, and new ones get 0.2, 0.4, 0.6.
    assume_stain : {"he", "dab"}, optional
        By default, each slide's colours decide.
    model : path-like or Model
        A model that was trained on your own nuclei, in place of the bundled one.

    Returns
    -------
    list of Row
        `row.header.totals` has the figures of summary.csv, and `row.open().nuclei` the nuclei.

    Examples
    --------
    >>> [row] = wsikit.find_nuclei("slide.svs", out="counted")
    >>> row.header.totals["nuclei"] == len(row.open().to_frame())
    True
    """
    chosen = load_model(model)
    if not chosen.card.finds_nuclei:
        raise UsageError(f"{chosen.name} does not find nuclei. Leave out {Option('model')}.")
    checked = None if thresholds is None else checked_thresholds(thresholds)
    run_options = RunOptions(device, precision, batch_size, workers, scheduler, timeout_s)
    selection = select_for_run(inputs, region, Columns(), timeout_s, progress)
    options = TileOptions(mpp=mpp, assume_stain=assume_stain)
    if within is not None:
        maps, name = _parse_within(within)
        selection = replace(selection, samples=_with_maps(selection, maps, timeout_s, progress))
        options = replace(options, within=name)
    settings = RunSettings(chosen, selection.options(options), thresholds=checked)
    rows = run(
        selection,
        settings,
        out,
        run_options,
        overwrite=overwrite,
        dry_run=dry_run,
        shard=shard,
        progress=progress,
    )
    _note_mixed_thresholds(rows, progress)
    return rows


def _parse_within(within: str | tuple[PathLike, str]) -> tuple[MapFolder, str]:
    """Return the maps and the class in `RESULTS:CLASS`, either of which may hold a colon."""
    if isinstance(within, tuple):
        readings = [within]
    else:
        text = os.fspath(within)
        colons = [place for place, sign in enumerate(text) if sign == ":" and place]
        readings = [(text[:place], text[place + 1 :]) for place in colons]
    for path, name in readings:
        if Path(path).is_dir():
            maps = MapFolder(Path(path), Option("within"))
            known = {label_key(known): known for known in maps.classes}
            if label_key(name) not in known:
                raise UsageError(f"{path} maps no class {name!r}. {suggest(name, maps.classes)}")
            return maps, known[label_key(name)]
    raise UsageError(
        f"{Option('within')} takes a results folder and a class, as in results:tumor, and "
        f"'{within}' names no such folder and class."
    )


def _with_maps(
    selection: Selection, maps: MapFolder, timeout_s: float, progress: Progress
) -> list[Sample]:
    """Return each sample with the store that maps it. One that has none fails alone, later."""
    fingerprints = take_fingerprints(selection.samples, selection, timeout_s, progress)
    paired = []
    for sample in selection.samples:
        fingerprint = fingerprints[sample.path]
        if isinstance(fingerprint, str):
            sample = replace(sample, within=maps.store_of(fingerprint, sample.region))
        paired.append(sample)
    return paired


def _note_mixed_thresholds(rows: Sequence[Row], progress: Progress) -> None:
    used = {row.header.thresholds for row in rows if row.header} - {None}
    if len(used) > 1:
        progress.note(
            f"These slides are scored with {len(used)} different thresholds, which "
            f"summary.csv lists. To score all alike, give {Option('thresholds')}."
        )
