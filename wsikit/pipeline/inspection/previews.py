"""Pictures of where a model looks, and of a stain before and after it is normalised."""

from pathlib import Path

import numpy as np
from PIL import Image

from wsikit.cohorts.inputs import sample_of
from wsikit.errors import UsageError, WsikitError, suggest
from wsikit.inference.compute import Compute
from wsikit.inference.explaining import Explainer
from wsikit.interface.keywords import public
from wsikit.interface.messages import Option
from wsikit.interface.progress import SILENT, Progress
from wsikit.models.loading import load_model
from wsikit.models.model import Model
from wsikit.pipeline.execution.runner import Runner
from wsikit.pipeline.run_options import RunOptions
from wsikit.pipeline.settings import RunSettings
from wsikit.planning.blocks import OpenSlides
from wsikit.planning.needs import Needs
from wsikit.planning.options import TileOptions
from wsikit.planning.selection import PathLike
from wsikit.planning.stain_check import find_other_stain
from wsikit.planning.stains import fit_slide
from wsikit.planning.tiles import SlideLike, plan_one
from wsikit.results.pictures.blending import painted_maps
from wsikit.results.pictures.sheets import Panel, check_new_picture, save_sheet
from wsikit.results.table import Placed
from wsikit.slides.geometry import Box
from wsikit.slides.opening import open_slide
from wsikit.slides.remote.paths import as_path
from wsikit.slides.slide import Slide
from wsikit.stain.batches import restain_bytes
from wsikit.stain.macenko import REFERENCE, StainFit
from wsikit.stain.tint import remove_tint
from wsikit.tiling.grid import TileSpec

_SHOWN_PX, _SIDE_PX = 448, 1024
_MAX_TILES = 64


@public
def explain(
    image: SlideLike,
    model: Model | PathLike,
    out: Path = Path("explanation.png"),
    *,
    class_name: str | None = None,
    top: int = 6,
    mpp: float | None = None,
    device: str = "auto",
    overwrite: bool = False,
    progress: Progress = SILENT,
) -> str:
    """Draw where a model looks in an image or a slide, as the PNG file `out`.

    Parameters
    ----------
    class_name : str, optional
        By default the model's disease class on a slide, and the top class of an image.
    top : int
        How many of that class's best tiles are drawn, each beside its map.

    Returns
    -------
    str
        The method: attention rollout for a ViT, and Grad-CAM for the rest.

    Examples
    --------
    >>> wsikit.explain("slide.svs", "tiny-model", "why.png", class_name="tumor", top=2)
    'Grad-CAM'
    """
    if not 1 <= top <= _MAX_TILES:
        raise UsageError(f"{Option('top')} must be from 1 to {_MAX_TILES}.")
    model, compute = load_model(model), Compute(device)
    card, path = model.card, image.path if isinstance(image, Slide) else as_path(image)
    check_new_picture(out, overwrite)
    if class_name is not None and class_name not in card.classes:
        raise UsageError(f"No class is called '{class_name}'. {suggest(class_name, card.classes)}")
    progress.note(card.describe())
    plan = plan_one(image, Needs.of(model), TileOptions(mpp=mpp), None)
    with Runner(RunOptions.in_process(compute), RunSettings(model), progress) as runner:
        [scored] = runner.score([plan])
    plan, values, overall = scored.plan, scored.values, scored.slide_probabilities
    if not len(plan):
        raise WsikitError(f"{path} shows no tissue, so there is nothing to explain.")
    attention, overall = (None, values.mean(0)) if overall is None else (values[:, 0], overall)
    usual = card.positive_class if len(values) > 1 else None
    class_name = class_name or usual or card.classes[overall.argmax()]
    index = card.classes.index(class_name)
    scores = values[:, index] if attention is None else attention
    measure = class_name if attention is None else scored.kind.title(scored, scored.channels[0])

    panels: list[Panel] = []
    explainer, slides = Explainer(model, compute.resolved().device), OpenSlides()
    for tile in np.argsort(-scores, kind="stable")[:top]:
        block = plan.block(np.array([tile]))
        windows = block.read_whole(slides)
        method, maps = explainer(windows, block.stain.matrix, index)
        shown = windows if block.icc else slides.get(*block.file).to_srgb(windows)
        for pixels, values_01, box in zip(shown, maps, block.windows_level0[0], strict=True):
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


@public
def normalize(
    image: SlideLike,
    out: Path = Path("normalized.png"),
    *,
    model: Model | PathLike | None = None,
    overwrite: bool = False,
) -> StainFit:
    """Draw an image before and after Macenko normalisation, to `model`'s target or the usual one.

    Returns
    -------
    StainFit
        The image's own stain vectors and strengths.

    Examples
    --------
    >>> len(wsikit.normalize("slide.svs", "stain.png").strengths)
    2
    """
    check_new_picture(out, overwrite)
    model = None if model is None else load_model(model)
    path, mpp = (
        (image.path, sample_of(image).mpp) if isinstance(image, Slide) else (as_path(image), None)
    )
    with open_slide(path, override_mpp=mpp) as slide:
        slide.require_brightfield()
        fitted_as = (
            Needs.of(model) if model and slide.mpp else Needs.plain(TileSpec((_SIDE_PX,) * 2))
        )
        stain, *_ = fit_slide(slide, None, fitted_as, TileOptions(stain="macenko"))
        other = find_other_stain(
            slide,
            np.array([slide.bounds]),
            stain.glass,
            is_section=slide.is_whole_slide,
            is_photograph=not slide.is_whole_slide,
        )
        if other:
            raise WsikitError(f"{path} {other.value}. Normalising is for H&E: give an H&E image.")
        stored = slide.overview(slide.bounds, slide.bounds.fitted(_SIDE_PX))[0]
        before = slide.to_srgb(stored)
    if stain.fit is None:
        raise WsikitError(f"{path}: no stain could be fitted: {stain.unfitted_because}.")
    target = model.preprocessing.stain_target if model else None
    matrix = stain.towards(target or REFERENCE).matrix
    fitted = before if fitted_as.preprocessing.icc else stored
    after = restain_bytes(remove_tint(fitted[None], stain.glass), matrix)[0]
    towards = f"the target of {model.name}" if model and target else "the reference target"
    panels = [("Before", before), ("After", after)]
    save_sheet(out, f"{path.name}: Macenko, to {towards}", panels, columns=2)
    return stain.fit
