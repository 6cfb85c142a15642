"""Store a backbone's features for the tiles of slides."""

from wsikit.errors import UsageError
from wsikit.inference.compute import Compute
from wsikit.models.loading import Featurizer
from wsikit.pipeline.execution.workers import DEFAULT_TIMEOUT_S, DaskScheduler, Placement
from wsikit.pipeline.featurizing import featurizer_for
from wsikit.pipeline.run import run
from wsikit.pipeline.settings import Work
from wsikit.pipeline.summary import Row
from wsikit.planning.options import Cutting
from wsikit.planning.selection import Inputs, PathLike, Region, select
from wsikit.progress import SILENT, Progress


def embed(
    inputs: Inputs,
    model: str | Featurizer,
    out: PathLike = "wsikit-features",
    *,
    tile_px: int | None = None,
    target_mpp: float | None = None,
    input_px: int | None = None,
    overlap_px: int = 0,
    mpp: float | None = None,
    stain: str | None = None,
    region: Region | None = None,
    device: str = "auto",
    precision: str = "auto",
    batch_size: int | None = None,
    workers: int | None = None,
    scheduler: DaskScheduler | None = None,
    timeout_s: float = DEFAULT_TIMEOUT_S,
    overwrite: bool = False,
    dry_run: bool = False,
    progress: Progress = SILENT,
) -> list[Row]:
    """Like `classify`, but each store holds features: `row.open().features` is (tiles, width).

    `tile_px` at `target_mpp` is the window itself, which is resized to `input_px`.
    """
    compute = Compute(device, precision, batch_size)
    placement = Placement(workers, scheduler, timeout_s)
    selection = select(inputs, region)
    if isinstance(model, str):
        model = featurizer_for(
            model, tile_px=tile_px, target_mpp=target_mpp, input_px=input_px, stain=stain
        )
    elif (tile_px, target_mpp, input_px) != (None, None, None):
        raise UsageError("A featurizer has its own window. Give its sizes to featurizer_for.")
    cutting = Cutting(overlap_px=overlap_px, mpp=mpp, stain=stain)
    work = Work((model,), cutting, compute, outlined=selection.outlined, shape=selection.shape)
    progress.note(f"{model.name}: features of {model.preprocessing.describe()}")
    return run(selection, work, out, placement, overwrite, dry_run, progress)
