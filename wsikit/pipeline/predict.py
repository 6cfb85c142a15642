"""Score one slide in this process, with nothing stored."""

from dataclasses import replace

from wsikit.errors import UsageError
from wsikit.interface.keywords import public
from wsikit.interface.progress import SILENT, Progress
from wsikit.pipeline.execution.runner import Runner
from wsikit.pipeline.run_options import RunOptions
from wsikit.pipeline.scores import TileScores
from wsikit.pipeline.settings import Models, RunSettings, choose_model
from wsikit.planning.needs import Needs, require_room_for_cells, require_suitable
from wsikit.planning.options import TileOptions
from wsikit.planning.plan import TilePlan
from wsikit.planning.selection import Region
from wsikit.planning.stain_check import require_same_stain
from wsikit.planning.tiles import SlideLike, plan_one


@public
def predict(
    slide: SlideLike | TilePlan,
    model: Models,
    *,
    tile_px: int | None = None,
    overlap_px: int | None = None,
    mpp: float | None = None,
    stain: str | None = None,
    rule: str | None = None,
    region: Region | None = None,
    ensemble: bool = False,
    assume_organ: bool = False,
    assume_stain: str | None = None,
    device: str = "auto",
    precision: str = "auto",
    batch_size: int | None = None,
    progress: Progress = SILENT,
) -> TileScores:
    """Run a model over one slide, and return its tiles' scores. Nothing is written.

    The probabilities are those that `classify` would store.

    Parameters
    ----------
    slide : Slide, path-like or TilePlan
        A plan must have been made for this model, or with its window and its stain.
    model : Model, name or path-like
        With `ensemble`, several.
    tile_px, overlap_px, mpp, stain, region
        As in `classify`. A plan has settled these already.
    rule, ensemble, assume_organ, device, precision, batch_size, progress
        As in `classify`.
    assume_stain : {"he", "dab"}, optional
        As in `find_nuclei`, for a model that finds nuclei.

    Returns
    -------
    TileScores

    Examples
    --------
    >>> scores = wsikit.predict("slide.svs", "tiny-model", overlap_px=64, device="cpu")
    >>> bool(scores.to_frame()["prob_tumor"].max() > 0.5)
    True
    """
    chosen = choose_model(model, ensemble)
    options = TileOptions(tile_px, overlap_px, mpp, stain, assume_stain=assume_stain)
    settings = RunSettings(chosen, options, rule, assume_organ)
    run_options = RunOptions(device, precision, batch_size, workers=0)
    if not isinstance(slide, TilePlan):
        plan = plan_one(slide, settings.needs, options, region)
    elif tile_px or overlap_px or mpp or stain or assume_stain or region is not None:
        raise UsageError(
            "A plan has settled its tiles and stain. Give those options to plan_tiles."
        )
    else:
        plan = slide
        _require_same_input(plan, settings.needs)
    for note in plan.notes:
        progress.note(f"{plan.source.name}: {note}")
    with Runner(run_options, replace(settings, tile_options=plan.options), progress) as runner:
        [scores] = runner.score([plan], explains=True, allow_unreadable=True)
    return scores


def _require_same_input(plan: TilePlan, needs: Needs) -> None:
    """Refuse a plan for another window or stain, which would give plausible and wrong answers."""
    planned = tuple(feed.preprocessing for feed in plan.feeds)
    wanted = needs.preprocessing
    is_plain = plan.options.always_grid
    is_its_own = not is_plain and planned == needs.preprocessings
    is_same_window = all(
        getattr(planned[0], field) == getattr(wanted, field)
        for field in ("window_px", "read_px", "mpp", "icc")
    )
    is_same_stain = (plan.stain_method, plan.stain.target) == TileOptions().stain_of(wanted)
    is_alike = is_same_window and is_same_stain and wanted.window_px and not needs.voters
    if not (is_its_own or is_alike) or plan.is_dense != needs.is_dense:
        raise UsageError(
            f"{needs.name} sees {wanted.describe()} with its own stain step, and this plan is for "
            "other pixels. Make it with plan_tiles(slide, model=model)."
        )
    require_room_for_cells(plan.grid, needs, plan.sample.path)
    with plan.options.open(plan.sample) as slide:
        require_suitable(slide, plan.sample, needs)
    require_same_stain(plan, needs)
