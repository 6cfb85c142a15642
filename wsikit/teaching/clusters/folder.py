"""Group the tiles of a folder of features into shared tissue types, with no labels."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from wsikit.errors import UsageError, WsikitError
from wsikit.interface.keywords import public
from wsikit.interface.messages import Option
from wsikit.interface.progress import SILENT, Progress
from wsikit.pipeline.folder.ledger import Entry
from wsikit.pipeline.folder.marker import Marker
from wsikit.pipeline.folder.state import Folder
from wsikit.pipeline.report import summarise
from wsikit.pipeline.summary import Row, require_marker, rows_by_name
from wsikit.planning.selection import PathLike
from wsikit.results.aggregation import class_areas
from wsikit.results.header import Provenance, damaged
from wsikit.results.kinds.clusters import CLUSTERS
from wsikit.results.kinds.features import FEATURES
from wsikit.results.pictures.colours import as_hex
from wsikit.results.pictures.overlay import check_overlay_replaceable
from wsikit.results.pictures.palette import palette
from wsikit.results.store import Result
from wsikit.results.table import TileTable
from wsikit.results.writer import ResultWriter
from wsikit.teaching.clusters.centres import Centres, cluster_names, fit_centres
from wsikit.teaching.clusters.typical import TypicalTiles

# In a folder of its own, since a slide's picture may have any name.
SHEET = Path("clusters", "typical-tiles.png")
_SAMPLE_TILES, _SAMPLE_VALUES = 50_000, 2**25
_VALUES_AT_ONCE = 2**22


@public
def cluster(
    features: PathLike,
    clusters: int,
    out: PathLike,
    *,
    seed: int = 0,
    overwrite: bool = False,
    progress: Progress = SILENT,
) -> list[Row]:
    """Group all the tiles of a folder of features by their looks, into clusters that slides share.

    A cluster is not a diagnosis, so the results have maps and areas, and no label. The clusters are
    fitted on a sample, and memory does not grow with the number of slides.

    Parameters
    ----------
    features : path-like
        The `out` of `embed`.
    clusters : int
        How many, from 2 to 64. `cluster 1` is the largest in the sample.
    out : path-like
        A results folder. It also gets `clusters/typical-tiles.png`.
    seed : int
        The same features and seed give the same clusters.
    overwrite : bool
        Whether to replace other clusters in `out`. Nothing else ever is.

    Returns
    -------
    list of Row

    Examples
    --------
    >>> _ = wsikit.embed("slide.svs", "tiny-model", "features", tile_px=128)
    >>> [row] = wsikit.cluster("features", 3, "types")
    >>> row.label, list(row.open().areas)
    (None, ['cluster 1', 'cluster 2', 'cluster 3'])
    """
    names, source, folder = cluster_names(clusters), Folder(Path(features)), Folder(Path(out))
    if not 0 <= seed < 2**32:
        raise UsageError(f"{Option('seed')} must be 0 or more, and under 2**32.")
    made_by = require_marker(source)
    if made_by.output_kind is not FEATURES:
        raise UsageError(f"{features} holds no features. Make some with `wsikit embed`.")
    # By content, so that the clusters do not depend on what the slides are called.
    rows = dict(sorted(rows_by_name(source, made_by).items(), key=lambda it: _content(it[1])))
    stored = [row for row in rows.values() if row.header]
    facts = made_by.model_digest, clusters, seed, list(map(_content, stored))
    changes = {
        "model": f"{clusters} clusters of {made_by.model}",
        "kind": CLUSTERS.name,
        "model_digest": hashlib.sha256(repr(facts).encode()).hexdigest(),
        "classes": names,
        "colours": dict(zip(names, map(as_hex, palette(clusters)), strict=True)),
    }
    marker = made_by.model_copy(update=changes)
    _require_free(folder, marker, overwrite)
    centres = fit_centres(_sample(stored, seed, progress), clusters, seed)
    entries, typical = source.entries(), TypicalTiles(names)
    with folder.open(marker, alone=True) as start_run:
        start_run()
        (folder.path / SHEET).unlink(missing_ok=True)
        for done, (name, row) in enumerate(rows.items(), 1):
            entry = entries[name].model_copy(update={"overwrite": None})
            folder.record([_write(row, entry, folder, marker, centres, typical)])
            progress.advance("Maps", done, len(rows))
        typical.save(folder.path / SHEET, marker.model, progress)
        return list(summarise(folder, progress, report=False).values())


class _Clustered(TileTable):
    """A slide's tiles with a column for each cluster, which is 1 for the tile's own."""

    kind = CLUSTERS
    explanation = slide_probabilities = None

    def __init__(self, features: Result, members: np.ndarray, marker: Marker) -> None:
        self.grid, self.readable = features.grid, features.readable
        self.thumbnail, self.tissue = features.thumbnail, features.tissue
        names, before = marker.classes, features.header
        self.values = np.eye(len(names), dtype=np.float32)[members]
        self.values[~self.readable] = np.nan
        read, source = self.grid.select(self.readable), before.source
        areas = class_areas(self.values[self.readable], read, source.region, source.mpp)
        settings = before.provenance.settings.model_copy(
            update={"model_digest": marker.model_digest}
        )
        self.header = before.model_copy(
            update={
                "format_version": CLUSTERS.format_version,
                "kind": CLUSTERS.name,
                "provenance": Provenance(model=marker.model, settings=settings),
                "classes": names,
                "areas": dict(zip(names, areas.tolist(), strict=True)),
            }
        )

    @property
    def title(self) -> str:
        return f"The clusters of {self.header.source.name}"


def _content(row: Row) -> tuple[object, ...]:
    return (row.header.source.fingerprint, row.region or (), row.tiles) if row.header else ("",)


def _require_free(folder: Folder, marker: Marker, overwrite: bool) -> None:
    folder.require_usable()
    before = folder.marker()
    if before is None:
        if taken := next(folder.path.glob("[!.]*.zarr"), None):
            raise UsageError(
                f"{folder.path} holds {taken.name} already. Use a new {Option('out')}."
            )
    elif before.output_kind is not CLUSTERS:
        raise UsageError(f"{folder.path} holds {before.kind}. Use a new {Option('out')}.")
    elif before.model_digest != marker.model_digest and not overwrite:
        raise UsageError(
            f"{folder.path} holds other clusters, whose numbers mean other tissue. Use a new "
            f"{Option('out')}, or pass {Option('overwrite', True)}."
        )
    check_overlay_replaceable(folder.path / SHEET)


def _blocks(result: Result) -> Iterator[tuple[slice, np.ndarray]]:
    if result.readable.any():
        stored = result.features
        step = max(_VALUES_AT_ONCE // stored.shape[1], 1)
        for start in range(0, stored.shape[0], step):
            rows = slice(start, start + step)
            try:
                values = np.asarray(stored[rows])
            except (RuntimeError, ValueError) as error:
                raise damaged(result.path) from error
            if not np.isfinite(values[result.readable[rows]]).all():
                raise damaged(result.path)
            yield rows, values


def _sample(rows: Sequence[Row], seed: int, progress: Progress) -> np.ndarray:
    """As many tiles from each slide as from any other, so that a large one does not decide."""
    random = np.random.default_rng(seed)
    sizes = np.array(
        [it.header.tiles - it.header.unreadable_tiles for it in rows if it.header], int
    )
    parts: list[np.ndarray] = []
    room = None
    # The smallest go first, and leave what they cannot fill to the larger ones.
    order = [at for at in np.lexsort((random.random(len(sizes)), sizes)) if sizes[at]]
    for done, at in enumerate(order):
        with suppress(WsikitError):  # It fails on its own when its map is made.
            result = rows[at].open()
            if room is None:
                room = min(_SAMPLE_TILES, _SAMPLE_VALUES // result.features.shape[1])
            if quota := min(int(room / (len(order) - done) + random.random()), room):
                chosen = np.zeros(len(result.readable), bool)
                chosen[random.permutation(np.flatnonzero(result.readable))[:quota]] = True
                parts += [values[chosen[block]] for block, values in _blocks(result)]
                room -= int(chosen.sum())
        progress.advance("Sampling", done + 1, len(order))
    if not parts:
        raise UsageError("There are no features of any tile to cluster. See that summary.csv.")
    return np.concatenate(parts)


def _write(
    row: Row, entry: Entry, folder: Folder, marker: Marker, centres: Centres, typical: TypicalTiles
) -> Entry:
    try:
        result = row.open()
        members, away = np.zeros(len(result.grid), int), np.zeros(len(result.grid))
        for block, values in _blocks(result):
            members[block], away[block] = centres.nearest(np.nan_to_num(values))
        table = _Clustered(result, members, marker)
        with ResultWriter(entry.store(folder.path), CLUSTERS, len(members)) as writer:
            writer.finish(table)
    except WsikitError as error:
        return entry.with_error(error)
    typical.add(result, members, away)
    return entry.with_error(None)
