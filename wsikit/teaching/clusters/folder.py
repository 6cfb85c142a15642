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
from wsikit.pipeline.folder.marker import Marker
from wsikit.pipeline.folder.state import TYPICAL_TILES, Folder
from wsikit.pipeline.report import summarise
from wsikit.pipeline.summary import Row, require_marker, rows_by_name
from wsikit.planning.selection import PathLike
from wsikit.results.colours import as_hex, palette
from wsikit.results.header import Provenance, damaged
from wsikit.results.kinds.clusters import CLUSTERS
from wsikit.results.kinds.features import FEATURES
from wsikit.results.ledger import Entry
from wsikit.results.pictures.overlay import check_overlay_replaceable
from wsikit.results.store import Result
from wsikit.results.table import TileTable
from wsikit.results.writer import ResultWriter
from wsikit.teaching.clusters.centres import Centres, cluster_names, fit_centres
from wsikit.teaching.clusters.typical import TypicalTiles

# The sample that the clusters are fitted on is within both of these.
_SAMPLE_TILES = 50_000
_SAMPLE_VALUES = 2**25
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
    names = cluster_names(clusters)
    feature_folder = Folder(Path(features))
    folder = Folder(Path(out))
    if not 0 <= seed < 2**32:
        raise UsageError(f"{Option('seed')} must be 0 or more, and under 2**32.")
    feature_marker = require_marker(feature_folder)
    if feature_marker.output_kind is not FEATURES:
        raise UsageError(f"{features} holds no features. Make some with `wsikit embed`.")
    rows = rows_by_name(feature_folder, feature_marker)
    # In order of content, so that the clusters do not depend on what the slides are called.
    slide_names = sorted(rows, key=lambda name: _content(rows[name]))
    stored = [rows[name] for name in slide_names if rows[name].header]
    marker = _cluster_marker(feature_marker, names, seed, stored)
    _require_free(folder, marker, overwrite)

    centres = fit_centres(_sample(stored, seed, progress), clusters, seed)
    entries = feature_folder.entries()
    typical = TypicalTiles(names)
    with folder.open(marker, alone=True) as start_run:
        start_run()
        (folder.path / TYPICAL_TILES).unlink(missing_ok=True)
        departed = [entry for name, entry in folder.current_entries().items() if name not in rows]
        folder.record(entry.changed(withdrawn=True) for entry in departed)
        for done, name in enumerate(slide_names, 1):
            entry = entries[name].model_copy(update={"overwrite": None})
            folder.record([_write_map(rows[name], entry, folder, marker, centres, typical)])
            progress.advance("Maps", done, len(rows))
        typical.save(folder.path / TYPICAL_TILES, marker.model, progress)
        summarise(folder, progress, report=False)
        return list(rows_by_name(folder, marker).values())


class _ClusteredTiles(TileTable):
    """A slide's tiles with a column for each cluster, which is 1 for the tile's own."""

    kind = CLUSTERS
    explanation = None
    slide_probabilities = None

    def __init__(self, features: Result, clusters: np.ndarray, marker: Marker) -> None:
        self.grid = features.grid
        self.readable = features.readable
        self.thumbnail = features.thumbnail
        self.tissue = features.tissue
        self.artefacts = features.artefacts
        self.values = np.eye(len(marker.classes), dtype=np.float32)[clusters]
        self.values[~self.readable] = np.nan

        settings = features.header.provenance.settings.model_copy(
            update={"model_digest": marker.model_digest}
        )
        header = features.header.model_copy(
            update={
                "format_version": CLUSTERS.format_version,
                "kind": CLUSTERS.name,
                "provenance": Provenance(model=marker.model, settings=settings),
                "classes": marker.classes,
            }
        )
        self.header = self.measured(header)

    @property
    def title(self) -> str:
        return f"The clusters of {self.header.source.name}"


def _content(row: Row) -> tuple[object, ...]:
    """Return what tells a slide's features apart from any other's, whatever it is called."""
    if row.header is None:
        return ("",)
    return row.header.source.fingerprint, row.region or (), row.tiles


def _cluster_marker(features: Marker, names: list[str], seed: int, stored: list[Row]) -> Marker:
    """Return the results folder's marker, whose digest is of all that decides the clusters."""
    facts = features.model_digest, len(names), seed, [_content(row) for row in stored]
    colours = [as_hex(colour) for colour in palette(len(names))]
    return features.model_copy(
        update={
            "model": f"{len(names)} clusters of {features.model}",
            "kind": CLUSTERS.name,
            "model_digest": hashlib.sha256(repr(facts).encode()).hexdigest(),
            "classes": names,
            "colours": dict(zip(names, colours, strict=True)),
        }
    )


def _require_free(folder: Folder, marker: Marker, overwrite: bool) -> None:
    """Raise if writing these clusters to the folder would replace anything unasked."""
    folder.require_usable()
    before = folder.marker()
    if before is None:
        store = next(folder.path.glob("[!.]*.zarr"), None)
        if store is not None:
            raise UsageError(
                f"{folder.path} holds {store.name} already. Use a new {Option('out')}."
            )
    elif before.output_kind is not CLUSTERS:
        raise UsageError(f"{folder.path} holds {before.kind}. Use a new {Option('out')}.")
    elif before.model_digest != marker.model_digest and not overwrite:
        raise UsageError(
            f"{folder.path} holds other clusters, whose numbers mean other tissue. Use a new "
            f"{Option('out')}, or pass {Option('overwrite', True)}."
        )
    check_overlay_replaceable(folder.path / TYPICAL_TILES)


def _feature_blocks(result: Result) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield a result's features a few rows at a time, each with the slice of those rows."""
    if not result.readable.any():
        return
    stored = result.features
    tile_count, width = stored.shape
    step = max(_VALUES_AT_ONCE // width, 1)
    for start in range(0, tile_count, step):
        rows = slice(start, start + step)
        try:
            values = np.asarray(stored[rows])
        except (RuntimeError, ValueError) as error:
            raise damaged(result.path) from error
        if not np.isfinite(values[result.readable[rows]]).all():
            raise damaged(result.path)
        yield rows, values


def _sample(rows: Sequence[Row], seed: int, progress: Progress) -> np.ndarray:
    """Return as many features from each slide as from any other, so no large one decides."""
    random = np.random.default_rng(seed)
    headers = [row.header for row in rows if row.header]
    sizes = np.array([header.tiles - header.unreadable_tiles for header in headers], int)
    # The smallest go first, and leave what they cannot fill to the larger ones.
    smallest_first = np.lexsort((random.random(len(sizes)), sizes))
    with_tiles = [rows[index] for index in smallest_first if sizes[index]]
    parts: list[np.ndarray] = []
    room = None
    for done, row in enumerate(with_tiles):
        with suppress(WsikitError):  # A damaged store is reported when its map is made.
            result = row.open()
            if room is None:
                room = min(_SAMPLE_TILES, _SAMPLE_VALUES // result.features.shape[1])
            even_share = room / (len(with_tiles) - done)
            # Rounded at random, so that a share under one tile is not always none.
            quota = min(int(even_share + random.random()), room)
            if quota:
                chosen = np.zeros(len(result.readable), bool)
                chosen[random.permutation(np.flatnonzero(result.readable))[:quota]] = True
                parts += [values[chosen[block]] for block, values in _feature_blocks(result)]
                room -= int(chosen.sum())
        progress.advance("Sampling", done + 1, len(with_tiles))
    if not parts:
        raise UsageError("There are no features of any tile to cluster. See that summary.csv.")
    return np.concatenate(parts)


def _write_map(
    row: Row, entry: Entry, folder: Folder, marker: Marker, centres: Centres, typical: TypicalTiles
) -> Entry:
    """Store one slide's clusters, offer its tiles to the sheet, and return its ledger entry."""
    try:
        result = row.open()
        clusters = np.zeros(len(result.grid), int)
        distances = np.zeros(len(result.grid))
        for block, values in _feature_blocks(result):
            clusters[block], distances[block] = centres.nearest(np.nan_to_num(values))
        table = _ClusteredTiles(result, clusters, marker)
        with ResultWriter(entry.store(folder.path), CLUSTERS, len(clusters)) as writer:
            writer.finish(table)
    except WsikitError as error:
        return entry.with_error(error)
    typical.add(result, clusters, distances)
    return entry.with_error(None)
