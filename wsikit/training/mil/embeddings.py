"""Each slide's tile features on disk: another tool's files, or else those of `embed`."""

import hashlib
import json
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from wsikit.cache import cache_dir, stalest
from wsikit.cohorts.findings import Finding, count, refuse_errors, slide_notes
from wsikit.inference.compute import Compute
from wsikit.pipeline.embed import embed
from wsikit.pipeline.folder.state import Folder
from wsikit.pipeline.settings import RunSettings
from wsikit.pipeline.summary import Row
from wsikit.progress import Progress
from wsikit.training.job import Job
from wsikit.training.mil import Embedding
from wsikit.training.mil.bags import Tiles

KEPT_BYTES = 20 * 2**30
_BLOCK_VALUES = 2**22


class StoredFeatures:
    def __init__(self, row: Row) -> None:
        self._array = row.open().features
        self.tiles = self._array.shape[0]

    def blocks(self) -> Iterator[np.ndarray]:
        step = max(_BLOCK_VALUES // self._array.shape[1], 1)
        for start in range(0, self.tiles, step):
            yield np.asarray(self._array[start : start + step])


@contextmanager
def slide_features(
    job: Job, embedding: Embedding, compute: Compute, progress: Progress
) -> Iterator[list[Tiles]]:
    """For each of `job.cohort.slides`. No other run prunes them while this is open."""
    if job.card.reads:
        yield [fact.features for fact in job.cohort.slides.facts if fact.features]
        return
    featurizer = job.pretrained.headless(job.card.backbone, job.card.preprocessing)
    shared = RunSettings(featurizer, job.tile_options).shared
    decisive = shared.model_dump() | {"mpp": job.tile_options.mpp}
    key = hashlib.sha256(json.dumps(decisive, sort_keys=True).encode()).hexdigest()[:16]
    folder = Folder(embedding.folder or cache_dir("embeddings") / key)
    progress.note(f"Tile features are kept in {folder.path}.")
    embedded = partial(
        embed,
        model=featurizer,
        out=folder.path,
        overlap_px=job.tile_options.overlap_px,
        mpp=job.tile_options.mpp,
        device=compute.device,
        precision=compute.precision,
        batch_size=job.settings.batch_size,
        workers=embedding.workers,
        scheduler=embedding.scheduler,
        progress=progress,
    )
    is_cached = embedding.folder is None
    with ExitStack() as stack:
        if is_cached:
            with folder.lock:
                stack.enter_context(folder.in_use())
        rows = _embed_all(job, embedded, is_cached)
        for noted in slide_notes((row.slide, row.notes) for row in rows):
            progress.note(str(noted))
        stores = {row.result for row in rows if row.result and is_cached}
        for store in stores:
            store.touch()
        yield list(map(StoredFeatures, rows))
    if is_cached:
        _prune(stores)


def _embed_all(job: Job, embedded: "partial[list[Row]]", is_cached: bool) -> list[Row]:
    # With no label a small image is masked, as it is in `classify`.
    samples = [replace(each, label=None) for each in job.cohort.slides.samples]
    rows = embedded(samples)
    failed = [index for index, row in enumerate(rows) if row.status == "failed"]
    if failed and is_cached:
        # A slide may have changed since it was cached. The user's own folder is never replaced.
        again = embedded([samples[index] for index in failed], overwrite=True)
        for index, row in zip(failed, again, strict=True):
            rows[index] = row
    if bad := tuple(
        f"{row.title}: {row.error or row.status}" for row in rows if row.status != "ok"
    ):
        stale = "" if is_cached else "renew their features with `wsikit embed --overwrite`, "
        message = f"Could not embed {count(len(bad), 'slide')}. Mend them, {stale}or drop them."
        refuse_errors([Finding("error", message, bad)])
    return rows


def _prune(spared: set[Path]) -> None:
    """The cohort that was just trained on stays whole, however large, as does any in use."""
    for store in stalest(cache_dir("embeddings"), "*/[!.]*.zarr", KEPT_BYTES):
        folder = Folder(store.parent)
        with folder.lock, suppress(FileNotFoundError):
            if not (store.absolute() in spared or folder.is_in_use()):
                (store / "zarr.json").unlink(missing_ok=True)  # Half a store must not pass for one.
                shutil.rmtree(store)
