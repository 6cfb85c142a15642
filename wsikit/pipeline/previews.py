"""Show where a model looks in an image, or in a slide's top tiles."""

from pathlib import Path

import numpy as np
from PIL import Image

from wsikit.cohorts.samples import Sample
from wsikit.errors import UsageError, WsikitError, suggest
from wsikit.inference.compute import Compute
from wsikit.inference.explaining import Explainer
from wsikit.models.loading import Model
from wsikit.models.slide_head import pool_slide
from wsikit.pipeline.predict import predict_plans
from wsikit.planning.options import Cutting
from wsikit.planning.planner import plan_sample
from wsikit.progress import SILENT, Progress
from wsikit.results.pictures.blending import painted_maps
from wsikit.results.pictures.sheets import Panel, check_new_picture, save_sheet
from wsikit.results.store import Placed
from wsikit.slides.geometry import Box

_SHOWN_PX = 448


def explain(
    path: Path,
    model: Model,
    out: Path,
    *,
    class_name: str | None = None,
    top: int = 6,
    mpp: float | None = None,
    compute: Compute | None = None,
    overwrite: bool = False,
    progress: Progress = SILENT,
) -> str:
    """Draw the `top` windows for a class, each beside its map, and return the method's name.

    The class is by default the model's disease class on a slide, and the top class of an image.
    """
    card, compute = model.card, compute or Compute()
    check_new_picture(out, overwrite)
    if class_name is not None and class_name not in card.classes:
        raise UsageError(f"No class is called '{class_name}'. {suggest(class_name, card.classes)}")
    progress.note(card.describe())
    plan = plan_sample(Sample(path.absolute(), str(path)), model, Cutting(mpp=mpp))
    if not len(plan.grid):
        raise WsikitError(f"{path} shows no tissue, so there is nothing to explain.")
    (values,) = predict_plans([plan], model, compute, progress)
    attention, overall = pool_slide(values, card) if card.slide_head else (None, values.mean(0))
    usual = card.positive_class if len(values) > 1 else None
    class_name = class_name or usual or card.classes[overall.argmax()]
    index = card.classes.index(class_name)
    scores = values[:, index] if attention is None else attention
    measure = class_name if attention is None else "attention"

    panels: list[Panel] = []
    explainer = Explainer(model, compute.resolved().device)
    for tile in np.argsort(-scores, kind="stable")[:top]:
        block = plan.block(np.array([tile]))
        windows = np.concatenate([pixels for pixels, _ in block.read()])
        method, maps = explainer(windows, block.stain_matrix, index)
        for pixels, values_01, box in zip(windows, maps, block.windows_level0[0], strict=True):
            picture = Image.fromarray(pixels).resize(
                (_SHOWN_PX, round(_SHOWN_PX * box[3] / box[2]))
            )
            painted = painted_maps(picture, Box(*box), [Placed(values_01, Box(*box))])
            place = f"({box[0]:.0f}, {box[1]:.0f}): {measure} {scores[tile]:.2g}"
            panels += [(place, picture), (method, painted)]
    title = (
        f"{path.name}, by {card.name} ({card.organ})\n"
        "Bright is where the network looked. It is not a probability."
    )
    save_sheet(out, title, panels, columns=2 if len(panels) == 2 else 4)
    return method
