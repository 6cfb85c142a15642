"""The ways to start a teaching session: from nothing, from a model, or from a result."""

import os
from collections.abc import Iterable

from wsikit.errors import UsageError
from wsikit.interface.keywords import public
from wsikit.models.loading import load_model
from wsikit.models.model import Model
from wsikit.planning.selection import PathLike
from wsikit.planning.tiles import SlideLike
from wsikit.results.store import Result
from wsikit.slides.slide import Slide
from wsikit.teaching.base_model import model_behind, reopen
from wsikit.teaching.encoders import backbone_encoder, model_encoder
from wsikit.teaching.session import Session


@public
def teach(
    slides: SlideLike | Iterable[SlideLike] = (),
    *,
    scale: str | float = "glands",
    backbone: PathLike | None = None,
    model: Model | PathLike | None = None,
    mpp: float | None = None,
    stain: str | None = None,
    device: str = "auto",
) -> Session:
    """Start teaching a model by marking examples on slides. Features come in the background.

    Parameters
    ----------
    slides : Slide, path-like, or several
        More can be added later. Examples that were marked on them before come with them.
    scale : {"cells", "glands", "regions"} or float
        What one tile should hold: it is 56, 112 or 448 µm wide, or else this many µm.
    backbone : str or path-like, optional
        Any that `train` takes. By default DINO ViT-S/16 at a small input, which suits a CPU.
    model : Model, name or path-like, optional
        Correct this model's map. It keeps its classes, scale and backbone, and its training data
        is not needed. The slides that it was taught or corrected on before are added too.
    mpp : float, optional
        The µm/px of files that state none.
    stain : {"macenko", "vahadane", "reinhard", "none"}, optional
        By default as the backbone expects, and none if the first slide is not H&E.
    device : {"auto", "cpu", "cuda", "mps"}

    Returns
    -------
    Session

    Examples
    --------
    >>> with wsikit.teach("slide.svs", scale="cells", backbone="tiny-model") as session:
    ...     slide = session.slides[0]
    ...     _ = slide.paint([(500, 450), (650, 550)], 40, "tumor")
    ...     _ = slide.paint([(600, 900), (750, 900)], 40, "stroma")
    ...     session.wait()
    ...     scores = slide.scores()
    ...     saved = session.save("my-model", organ="made-up tissue")
    >>> scores.classes, saved.validated
    (['tumor', 'stroma'], False)
    """
    if model is None:
        encoder = backbone_encoder(scale, backbone)
    elif scale != "glands" or backbone is not None:
        raise UsageError("A model that is corrected keeps its own scale and backbone.")
    else:
        encoder = model_encoder(load_model(model))
    session = Session(encoder, device, stain)
    if isinstance(slides, Slide | str | os.PathLike):
        slides = [slides]
    for slide in slides:
        session.add_slide(slide, mpp=mpp)
    session.add_earlier_slides()
    return session


def correct(result: Result, slide: SlideLike | None = None, device: str = "auto") -> Session:
    """Start correcting the model that made `result`, from that map. `slide` is for one that moved.

    For an ensemble, TorchScript or a model that has gone, the new one learns from the map.
    """
    source = result.header.source
    stain = result.header.provenance.settings.stain or None
    if stain is not None and "+" in stain:  # An ensemble's members used several methods.
        stain = None
    session = Session(model_encoder(model_behind(result)), device, stain)
    session.add_slide(reopen(source, slide), source.patient, result=result)
    session.add_earlier_slides()
    return session
