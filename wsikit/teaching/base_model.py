"""The model that is being corrected: how to find it, its map, and what it learnt from before."""

from typing import NoReturn

import numpy as np

from wsikit.errors import UsageError, WsikitError
from wsikit.models.folder import report_folder
from wsikit.models.model import Model
from wsikit.pipeline.replay import model_of
from wsikit.planning.plan import TilePlan
from wsikit.planning.tiles import SlideLike
from wsikit.results.corrections.records import Review, read_reviews
from wsikit.results.corrections.table import ROUNDS_FILE
from wsikit.results.header import Source
from wsikit.results.locating import find_slide
from wsikit.results.store import Result
from wsikit.results.table import TileTable
from wsikit.slides.fingerprint import fingerprint
from wsikit.slides.opening import open_slide
from wsikit.slides.remote.paths import as_path
from wsikit.slides.slide import Slide


def model_behind(result: Result) -> Model:
    """The model that made it, or else a stand-in that has only its card."""
    try:
        return model_of(result)
    except WsikitError:
        return Model(result.card, "", _no_network)


def earlier_examples(model: Model | None) -> list[Review]:
    """The examples that a model was taught or retrained on, if its `out` folder is still there."""
    folder = report_folder(model) if model else None
    return read_reviews(folder / ROUNDS_FILE) if folder else []


def reopen(source: Source, slide: SlideLike | None = None) -> Slide:
    """The very file that was classified or painted, at the resolution that it had then."""
    if (slide := slide or find_slide(source)) is None:
        raise WsikitError(f"{source.path} has moved or changed. Open it where it is now.")
    path = slide.path if isinstance(slide, Slide) else as_path(slide)
    if fingerprint(path) != source.fingerprint:
        raise UsageError(f"{path} is not the slide that was classified as {source.name}.")
    if (opened := open_slide(path)).mpp != source.mpp and source.mpp:
        return open_slide(path, override_mpp=source.mpp[0])
    return opened


def map_on(plan: TilePlan, table: TileTable) -> np.ndarray:
    """A map's probabilities at the centre of each of the plan's tiles, however it was tiled."""
    boxes, region = plan.boxes_level0, np.array(table.header.source.bounds)
    ends = np.minimum(boxes[:, :2] + boxes[:, 2:], region[:2] + region[2:])
    maps = np.dstack([table.heatmap(name).values for name in table.classes])
    planes = np.pad(maps, ((1, 1), (1, 1), (0, 0)), constant_values=np.nan)
    steps = ((boxes[:, :2] + ends) / 2 - table.grid.origin_level0) // table.grid.stride_level0 + 1
    across, down = steps.clip(0, np.subtract(planes.shape[1::-1], 1)).astype(int).T
    return planes[down, across]


def _no_network() -> NoReturn:
    raise WsikitError("Only this model's map is at hand, and not its network.")
