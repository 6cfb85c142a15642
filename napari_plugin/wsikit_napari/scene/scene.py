"""What is on show: a slide, a result, or both. This is where pixels become napari's world."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from PIL import Image

from wsikit.errors import WsikitError
from wsikit.models.card import ModelCard
from wsikit.results.corrections.file import examples_path
from wsikit.results.corrections.records import read_reviews
from wsikit.results.locating import find_slide
from wsikit.results.store import Result, open_result
from wsikit.results.table import Placed
from wsikit.results.wording import examined
from wsikit.slides.discovery import RUN_MARKER, is_result
from wsikit.slides.fingerprint import fingerprint
from wsikit.slides.geometry import Box
from wsikit.slides.opening import open_slide
from wsikit.slides.slide import Slide
from wsikit_napari.scene.class_map import ClassMap
from wsikit_napari.scene.pyramid import Pyramid

_CLASSIFIED = "probabilities", "attention", "evidence"


@dataclass(frozen=True, eq=False)
class Scene:
    """The world is in µm, or pixels with no resolution. Its origin is the first pixel's centre."""

    pyramid: Pyramid | None  # None when a result's slide has moved
    result: Result | None = None
    folder: Path | None = None  # set when a folder of results was opened

    @property
    def slide(self) -> Slide | None:
        return self.pyramid.slide if self.pyramid else None

    @property
    def name(self) -> str:
        if self.result is not None:
            return self.result.header.source.name
        return self.slide.path.name if self.slide else ""

    @property
    def mpp(self) -> tuple[float, float] | None:
        if self.result is not None:
            return self.result.header.source.mpp
        return self.slide.mpp if self.slide else None

    @cached_property
    def fingerprint(self) -> str | None:
        return fingerprint(self.slide.path) if self.slide else None

    @property
    def card(self) -> ModelCard | None:
        """Clusters and a user's own values come from no classifier."""
        result = self.result
        return (
            result.card
            if result and (result.header.rule or result.header.kind in _CLASSIFIED)
            else None
        )

    @property
    def bounds(self) -> Box:
        if self.slide is not None:
            return self.slide.bounds
        assert self.result is not None
        return self.result.header.source.bounds

    @cached_property
    def class_map(self) -> ClassMap:
        assert self.result is not None
        return ClassMap.of(self.result)

    @cached_property
    def examined(self) -> shapely.Geometry | None:
        """What the result covers, in level-0 pixels, if that is not the whole slide."""
        return examined(self.result.header.source) if self.result else None

    def whole(self) -> Placed:
        """A small picture of all of it, which is never slow to get."""
        if self.pyramid is not None:
            return Placed(self.pyramid.levels[-1][:], self.bounds)
        assert self.result is not None
        return self.result.thumbnail

    def to_world(self, points_level0: Any) -> np.ndarray:
        """(..., 2) of (x, y) become napari's (y, x)."""
        return ((np.asarray(points_level0) - 0.5) * (self.mpp or 1))[..., ::-1]

    def to_level0(self, points_world: Any) -> np.ndarray:
        return np.asarray(points_world)[..., :-3:-1] / (self.mpp or 1) + 0.5

    @property
    def units(self) -> tuple[str, str]:
        return ("µm", "µm") if self.mpp else ("pixel", "pixel")

    def placement(self, box: Box, shape: tuple[int, ...]) -> dict[str, Any]:
        """The arguments that stretch a layer of this shape over a box."""
        cell = np.divide(box[2:], shape[1::-1])
        return {
            "scale": (cell * (self.mpp or 1))[::-1].tolist(),
            "translate": self.to_world(box[:2] + cell / 2).tolist(),
            "units": self.units,
        }

    def picture(self, box: Box, max_px: int, *, icc: bool = True) -> np.ndarray:
        """uint8 RGB of a box, from the slide or else from the stored thumbnail."""
        extent = np.multiply(box[2:], self.mpp or 1)
        width, height = (extent / extent.max() * max_px).round().astype(int).clip(1).tolist()
        if self.slide is not None:
            stored = self.slide.overview(box, (width, height))[0]
            return self.slide.to_srgb(stored) if icc else stored
        assert self.result is not None
        pixels, frame = self.result.thumbnail
        scale = np.divide(pixels.shape[1::-1], frame[2:])
        corner = np.subtract(box[:2], frame[:2]) * scale
        edges = [*corner, *(corner + box[2:] * scale)]
        picture = Image.fromarray(pixels).transform(
            (width, height),
            Image.Transform.EXTENT,
            edges,
            Image.Resampling.BILINEAR,
            fillcolor="white",
        )
        return np.asarray(picture)


def open_scene(path: Path, mpp: float | None = None) -> Scene:
    """Open a slide, a result, or a folder's first result. `mpp` overrules a slide's."""
    path = path.absolute()
    if is_result(path):
        return _with_slide(open_result(path), folder=None)
    if (path / RUN_MARKER).exists():
        return _with_slide(_first_result(path), path)
    slide = open_slide(path, override_mpp=mpp)
    if slide.mpp is None and (mpp := _taught_mpp(path)):
        slide = open_slide(path, mpp=mpp)
    return Scene(Pyramid(slide))


def _taught_mpp(path: Path) -> float | None:
    """The resolution that was given when examples were painted, so that it is typed only once."""
    with suppress(WsikitError):
        for review in read_reviews(examples_path(fingerprint(path))):
            return review.source.mpp[0] if review.source.mpp else None
    return None


def _first_result(folder: Path) -> Result:
    """A damaged one must not shut the whole folder. The cohort panel lists it as failed."""
    for store in sorted(folder.glob("*.zarr")):
        with suppress(WsikitError):
            return open_result(store)
    raise WsikitError(f"{folder} holds no finished result. See its summary.csv.")


def _with_slide(result: Result, folder: Path | None) -> Scene:
    if result.header.kind == "features":
        raise WsikitError(
            f"{result.path} holds features, which have no picture. Classify the slide."
        )
    source = result.header.source
    if (path := find_slide(source)) is None:
        return Scene(None, result, folder)
    if (slide := open_slide(path)).mpp != source.mpp and source.mpp:
        slide = open_slide(path, override_mpp=source.mpp[0])
    return Scene(Pyramid(slide, result.thumbnail), result, folder)
