"""A teaching session: some slides, the user's classes, and the head that their examples give."""

import os
import threading
import time
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NoReturn, Self

import numpy as np

from wsikit.errors import UsageError, WsikitError, suggest
from wsikit.inference.compute import Compute
from wsikit.keywords import public
from wsikit.models.card import UNCERTAIN, ModelCard
from wsikit.models.loading import load_model
from wsikit.models.model import Model
from wsikit.pipeline.predict import predict
from wsikit.pipeline.replay import model_of
from wsikit.planning.options import TileOptions
from wsikit.planning.plan import TilePlan
from wsikit.planning.selection import PathLike
from wsikit.planning.stains import other_stain
from wsikit.planning.tiles import SlideLike, plan_one
from wsikit.progress import SILENT, Progress
from wsikit.results.corrections.file import class_name
from wsikit.results.corrections.records import Review
from wsikit.results.locating import find_slide
from wsikit.results.pictures.colours import Colour, as_hex, class_colours
from wsikit.results.pictures.palette import free_colour
from wsikit.results.store import Result
from wsikit.results.table import TileTable
from wsikit.slides.fingerprint import fingerprint
from wsikit.slides.opening import open_slide
from wsikit.slides.slide import MAX_UPSAMPLING, Slide
from wsikit.stain.hues import has_eosin
from wsikit.stain.macenko import REFERENCE
from wsikit.teaching import hints, saving
from wsikit.teaching.encoders import Encoder, backbone_encoder, model_encoder
from wsikit.teaching.features import Features, Status, Worker
from wsikit.teaching.fitting import fit_slides, sampled
from wsikit.teaching.head import Head
from wsikit.teaching.slide import TaughtSlide, Tile

_SAMPLE_TILES = 4096
_POLL_S = 0.05


class Session:
    """Slides that one model is being taught on. `teach` makes one, and explains its arguments.

    Any thread may call it. Close it, or use it in a `with` block, to free its network.

    Attributes
    ----------
    slides : list of TaughtSlide
    colours : dict
        Each class's RGB, in the order of `classes`.
    """

    def __init__(
        self,
        slides: SlideLike | Iterable[SlideLike] = (),
        scale: str | float = "glands",
        backbone: PathLike | None = None,
        model: Model | PathLike | None = None,
        device: str = "auto",
        stain: str | None = None,
        mpp: float | None = None,
    ) -> None:
        if model is not None and (scale, backbone) != ("glands", None):
            raise UsageError("A model that is corrected keeps its own scale and backbone.")
        # Features that are kept must not depend on the device that computed them.
        self._compute = Compute(device, "fp32")
        base = None if model is None else load_model(model)
        encoder = model_encoder(base) if base else backbone_encoder(scale, backbone)
        self.encoder: Encoder = encoder.with_stain(stain) if stain else encoder
        self.slides: list[TaughtSlide] = []
        self.colours: dict[str, Colour] = class_colours(base.card) if base else {}
        self.lock = threading.RLock()
        self._own_classes = len(self.colours)
        self._may_skip_stain = stain is None and base is None
        self._worker: Worker | None = None
        self._adding = threading.Lock()
        self._edits = 0
        self._fitted: tuple[object, Head | None] = None, None
        for slide in [slides] if isinstance(slides, Slide | str | os.PathLike) else slides:
            self.add_slide(slide, mpp=mpp)

    @classmethod
    def correcting(
        cls, result: Result, slide: SlideLike | None = None, device: str = "auto"
    ) -> Self:
        """Correct the model that made `result`, starting from that map.

        For an ensemble, TorchScript or a model that has gone, the new one learns from the map.
        """
        source, card = result.header.source, result.card
        try:
            base = model_of(result)
        except WsikitError:
            base = Model(card, "", _no_network)
        stain = result.header.provenance.settings.stain or "+"
        session = cls(model=base, device=device, stain=None if "+" in stain else stain)
        if (slide := slide or find_slide(source)) is None:
            raise WsikitError(f"{source.path} has moved or changed. Locate the slide first.")
        path = slide.path if isinstance(slide, Slide) else Path(slide)
        if fingerprint(path) != source.fingerprint:
            raise UsageError(f"{path} is not the slide that was classified as {source.name}.")
        if (opened := open_slide(path)).mpp != source.mpp and source.mpp:
            opened = open_slide(path, override_mpp=source.mpp[0])
        session.add_slide(opened, source.patient, result=result)
        return session

    def __repr__(self) -> str:
        return f"<Session of {len(self.slides)} slides, with the examples {self.counts()}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop computing. The examples and the features so far are on disk."""
        if self._worker:
            self._worker.close()

    @public
    def add_slide(
        self,
        slide: SlideLike,
        patient: str | None = None,
        mpp: float | None = None,
        result: Result | None = None,
    ) -> TaughtSlide:
        """Find its tissue, and start on its features. Its earlier examples come with it.

        `mpp` is for a file that states none. `result` is the corrected model's map of this slide.
        """
        slide = slide if isinstance(slide, Slide) else open_slide(slide, mpp=mpp)
        with self._adding:
            content = fingerprint(slide.path)
            taught = next((it for it in self.slides if it.plan.source.fingerprint == content), None)
            taught = taught or self._add(slide, result)
        if patient is not None and patient != taught.patient:
            taught.patient = patient
        return taught

    def remove_slide(self, slide: TaughtSlide) -> None:
        """Its examples stay with the slide, and no longer teach this model."""
        with self.lock:
            self.slides = [each for each in self.slides if each is not slide]
            self._edits += 1
        if self._worker:
            self._worker.remove(slide.features)

    def status(self) -> Status:
        return self._worker.status() if self._worker else Status(0, 0)

    @property
    def revision(self) -> int:
        """It rises whenever a map may have changed."""
        return self._edits + (self._worker.batches if self._worker else 0)

    def wait(self, progress: Progress = SILENT, examples_only: bool = False) -> None:
        """Return when every tile has its features, or with `examples_only` every example."""
        while True:
            status, every = self.status(), [each.features for each in self.slides]
            progress.advance("Features", status.done, status.total)
            left = (~(it.known | it.unreadable) & (it.marked | (not examples_only)) for it in every)
            if not any(each.any() for each in left):
                return
            if status.error:
                raise WsikitError(status.error)
            time.sleep(_POLL_S)

    @property
    def classes(self) -> list[str]:
        return list(self.colours)

    def counts(self) -> dict[str, int]:
        """How many tiles are examples of each class."""
        with self.lock:
            labels = np.concatenate([[-1], *(each.labels() for each in self.slides)])
            counts = np.bincount(labels + 1, minlength=len(self.colours) + 1)[1:]
            return dict(zip(self.colours, counts.tolist(), strict=True))

    def add_class(self, name: str, colour: Sequence[int] | None = None) -> str:
        """Return its name as the session spells it. A class that exists is left as it is."""
        with self.lock:
            if (name := self._spelled(name)) not in self.colours:
                chosen = free_colour(self.colours.values()) if colour is None else _rgb(colour)
                self.colours = self.colours | {name: chosen}
                self._edits += 1
            return name

    def set_colour(self, name: str, colour: Sequence[int]) -> None:
        with self.lock:
            name, chosen = self._existing(name), _rgb(colour)
            self.colours = self.colours | {name: chosen}
            for slide in self.slides:
                slide.history.keep({name: as_hex(chosen)})
            self._edits += 1

    def rename_class(self, old: str, new: str) -> None:
        """With the name of another class, the two become one."""
        with self.lock:
            old = self._existing(old)
            self._replace_class(old, self._spelled(new, but=old))

    def remove_class(self, name: str) -> None:
        """Its examples are undone, so each slide's `redo` brings them back."""
        with self.lock:
            self._replace_class(self._existing(name), None)

    def missing(self) -> str | None:
        """Why there is no map yet, or `None` if there is one."""
        if not self.slides:
            return "Open a slide."
        if error := self.status().error:
            return error
        if self.head() is not None or any(it.base_map is not None for it in self.slides):
            return None
        painted = sum(map(bool, self.counts().values()))
        if painted > 1 or self.encoder.base:
            return "The map comes as soon as the examples' features are ready."
        return f"Paint examples of {'a second class' if painted else 'two classes'}."

    def least_sure(self, count: int = 12) -> list[Tile]:
        """Unpainted tiles that the map is torn over, and that are unlike each other."""
        return hints.least_sure(self, count)

    def most_like(self, slide: TaughtSlide, tile: int, count: int = 12) -> list[Tile]:
        """The tiles of all the slides that look most like this one, the closest first."""
        return hints.most_like(self, Tile(slide, tile), count)

    def find_clusters(self, count: int = 8) -> hints.Groups:
        """Group the tiles that are ready by their looks, so that the groups only need names."""
        return hints.Groups(self, count)

    @public
    def save(
        self,
        folder: Path,
        name: str | None = None,
        organ: str | None = None,
        overwrite: bool = False,
        progress: Progress = SILENT,
    ) -> saving.Saved:
        """Write a model folder with which `classify` gives the map that was taught.

        It is scored by patient if the slides are of several, and else marked as not validated.
        """
        self.wait(progress, examples_only=True)
        return saving.save(self, folder, name, organ, overwrite, progress)

    def head(self) -> Head | None:
        """It is fitted again only if the examples, or their features, have changed."""
        with self.lock:
            every = [each.features for each in self.slides]
            ready = (it.known if self.encoder.base else it.known & it.marked for it in every)
            state = self._edits, [np.count_nonzero(each) for each in ready]
            if self._fitted[0] != state:
                self._fitted = state, fit_slides(self.slides, len(self.colours), self.encoder)
            return self._fitted[1]

    def card(self) -> ModelCard:
        """Of the model as it stands, which nothing has tested."""
        return saving.taught_card(self.encoder, self.colours)

    def sample(self) -> np.ndarray:
        """The features of a fixed, even sample of the tiles that are ready."""
        parts = sampled(self.slides, _SAMPLE_TILES)
        if not parts:
            raise UsageError("No tile's features are ready yet. Try again in a moment.")
        return np.concatenate([slide.features.values[tiles] for slide, tiles in parts])

    def adopt(self, review: Review) -> None:
        """Take in the classes of a slide's examples, with the colours that they were given."""
        for name in dict.fromkeys(filter(None, (each.label for each in review.standing))):
            if name.casefold() != UNCERTAIN:
                code = review.colours.get(name)
                colour = tuple(bytes.fromhex(code)) if code else None
                self.add_class(name, None if colour in self.colours.values() else colour)
        self._edits += 1

    def _add(self, slide: Slide, result: Result | None) -> TaughtSlide:
        if result is not None and result.header.source.fingerprint != fingerprint(slide.path):
            raise UsageError(f"{result.path} is not a result of {slide.path}.")
        plan, model = self._plan(slide), self.encoder.model
        base, table = self.encoder.base, result
        if base and table is None and self.encoder.base_head is None and base.digest:
            stain = self.encoder.preprocessing.stain
            table = predict(
                slide, base, device=self._compute.device, stain=None if base.voters else stain
            )  # type: ignore[assignment]
        taught = TaughtSlide(self, slide, Features(plan, model), result.path if result else None)
        if result and taught.review.standing:
            taught.history.keep({})  # They may have come with the result, which can be deleted.
        if base and table is not None and table.classes == list(base.card.classes):
            taught.base_map = _laid_on(taught, table)
        if self._worker is None:
            self._worker = Worker(model, self._compute)
            weakref.finalize(self, self._worker.stop)
        with self.lock:
            self.slides = [*self.slides, taught]
            self._edits += 1
        self._worker.add(taught.features)
        return taught

    def _plan(self, slide: Slide) -> TilePlan:
        """Normalising is for H&E. The first slide tells whether that is what is being taught."""
        seen = self.encoder.preprocessing
        if not self.encoder.base and max(slide.mpp or [0]) > (seen.mpp or 0) * MAX_UPSAMPLING:
            raise WsikitError(
                f"{slide.path} has {max(slide.mpp or [0]):.3g} µm/px, too coarse for tiles that "
                f"are read at {seen.mpp:.3g}. Choose a larger scale, such as regions."
            )
        plan = plan_one(slide, self.encoder.model, TileOptions(), None)
        if not len(plan):
            raise WsikitError(f"No tissue was found in {slide.path}, so there is nothing to paint.")
        reason = other_stain(slide, plan.stain, photograph=seen.mpp is None)
        if reason and seen.stain != "none" and has_eosin(seen.stain_target or REFERENCE):
            if self._worker or not self._may_skip_stain:
                raise WsikitError(
                    f"{slide.path} {reason}, and this model expects H&E. Teach it on its own."
                )
            self.encoder = self.encoder.with_stain("none")
            return self._plan(slide)
        return replace(plan, source=plan.source.model_copy(update={"name": slide.path.name}))

    def _spelled(self, name: str, but: str | None = None) -> str:
        name = class_name(name, [each for each in self.colours if each != but])
        if name.casefold() == UNCERTAIN:
            raise UsageError(f"'{UNCERTAIN}' is what a model says when it abstains. Rename it.")
        return name

    def _existing(self, name: str) -> str:
        if (spelled := class_name(name, self.classes)) not in self.colours:
            raise UsageError(f"There is no class '{name}'. {suggest(name, self.classes)}")
        return spelled

    def _replace_class(self, old: str, new: str | None) -> None:
        if old in self.classes[: self._own_classes]:
            raise UsageError(
                f"'{old}' is a class of the model that is being corrected, so it stays."
            )
        is_gone = new is None or (new != old and new in self.colours)
        kept = {name: rgb for name, rgb in self.colours.items() if name != old or not is_gone}
        for slide in self.slides:
            slide.history.rename(old, new)
        self.colours = {str(new) if name == old else name: rgb for name, rgb in kept.items()}
        for slide in self.slides:
            slide.reload()
        self._edits += 1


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
        is not needed.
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
    return Session(slides, scale, backbone, model, device, stain, mpp)


def _laid_on(slide: TaughtSlide, table: TileTable) -> np.ndarray:
    """A map's probabilities at the centre of each of the slide's tiles, however it was tiled."""
    boxes, region = slide.lattice.boxes, np.array(table.header.source.bounds)
    ends = np.minimum(boxes[:, :2] + boxes[:, 2:], region[:2] + region[2:])
    maps = [table.heatmap(name) for name in table.classes]
    planes = np.pad(
        np.dstack([it.values for it in maps]), ((1, 1), (1, 1), (0, 0)), constant_values=np.nan
    )
    steps = ((boxes[:, :2] + ends) / 2 - table.grid.origin_level0) // table.grid.stride_level0 + 1
    across, down = steps.clip(0, np.subtract(planes.shape[1::-1], 1)).astype(int).T
    return planes[down, across]


def _rgb(colour: Sequence[int]) -> Colour:
    try:
        red, green, blue = bytes(list(colour))
    except (TypeError, ValueError):
        raise UsageError(f"A colour is three whole numbers from 0 to 255, not {colour}.") from None
    return red, green, blue


def _no_network() -> NoReturn:
    raise WsikitError("Only this model's map is at hand, and not its network.")
