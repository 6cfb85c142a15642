"""The sheet of each cluster's typical tiles, by which a pathologist can tell what it holds."""

from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from wsikit.errors import WsikitError
from wsikit.files.atomic import replacing
from wsikit.interface.progress import Progress
from wsikit.results.locating import find_slide
from wsikit.results.maps.cells import inside_px
from wsikit.results.pictures.overlay import save_marked, write_line
from wsikit.results.pictures.palette import palette
from wsikit.results.store import Result, open_result
from wsikit.slides.geometry import Box
from wsikit.slides.opening import open_slide
from wsikit.tiling.windows import moved_inside, read_boxes

_PER_CLUSTER, _SIDE_PX, _GAP_PX, _LABEL_PX, _TITLE_PX = 8, 144, 6, 170, 64


class _Candidate(NamedTuple):
    """They sort by their place within their own slide first, so that many slides are shown."""

    place: int
    away: float
    store: Path
    box: Box


class TypicalTiles:
    """The tiles nearest to each cluster's centre, gathered a slide at a time."""

    def __init__(self, names: list[str]) -> None:
        self._names = names
        self._best: list[list[_Candidate]] = [[] for _ in names]
        self._tiles = np.zeros(len(names), int)

    def add(self, features: Result, members: np.ndarray, away: np.ndarray) -> None:
        boxes = features.boxes_level0
        inside = inside_px(boxes, features.header.source.region)
        usable = features.readable & (inside >= inside.max(initial=0) / 2)
        counts = np.bincount(members[features.readable], minlength=len(self._names))
        self._tiles += counts
        for index, best in enumerate(self._best):
            own = np.flatnonzero(usable & (members == index))
            # Only a slide's inner half of a cluster is typical enough to claim a turn.
            turns = len(own) // 2 if counts[index] > 0.02 * counts.sum() else 0
            for place, tile in enumerate(own[np.argsort(away[own])][:_PER_CLUSTER]):
                turn = place if place <= turns and turns else _PER_CLUSTER
                best.append(_Candidate(turn, away[tile], features.path, Box(*boxes[tile])))
            best[:] = sorted(best)[:_PER_CLUSTER]

    def save(self, path: Path, title: str, progress: Progress) -> None:
        step = _SIDE_PX + _GAP_PX
        width = _LABEL_PX + _PER_CLUSTER * step + _GAP_PX
        page = Image.new("RGB", (width, _TITLE_PX + len(self._names) * step + _GAP_PX), "white")
        pen = ImageDraw.Draw(page)
        write_line(pen, (14, 10), f"Typical tiles: {title}", width - 28, 20)
        write_line(
            pen, (14, 38), "A cluster is tiles that look alike. It is not a diagnosis.", width
        )
        places = defaultdict(list)
        shares = self._tiles / max(self._tiles.sum(), 1)
        for row, (name, colour) in enumerate(zip(self._names, palette(len(shares)), strict=True)):
            top = _TITLE_PX + row * step
            pen.rectangle((14, top, 30, top + _SIDE_PX - 1), fill=colour)
            write_line(pen, (40, top + 48), name, _LABEL_PX, 18)
            write_line(pen, (40, top + 74), f"{shares[row]:.1%} of tiles", _LABEL_PX, 14)
            for column, each in enumerate(self._best[row]):
                places[each.store].append(((_LABEL_PX + column * step, top), each.box))
        lost = 0
        for store, own in places.items():
            result, boxes = open_result(store), np.array([box for _, box in own])
            if (tiles := _from_slide(result, boxes)) is None:
                tiles, lost = _from_thumbnail(result, boxes), lost + 1
            for (corner, _), tile in zip(own, tiles, strict=True):
                page.paste(tile, corner)
        if lost:
            progress.note(
                f"{lost:,} of the slides have moved or changed, so their tiles in {path.name} are "
                "blurred: they come from thumbnails."
            )
        with replacing(path) as draft:
            save_marked(page, draft)


def _from_slide(result: Result, boxes: np.ndarray) -> list[Image.Image] | None:
    if (path := find_slide(result.header.source)) is None:
        return None
    try:
        with open_slide(path) as slide:
            pixels, _ = read_boxes(slide, moved_inside(boxes, slide.bounds), (_SIDE_PX, _SIDE_PX))
            pixels = slide.to_srgb(pixels)
    except WsikitError:
        return None
    return list(map(Image.fromarray, pixels))


def _from_thumbnail(result: Result, boxes: np.ndarray) -> list[Image.Image]:
    picture, frame = Image.fromarray(result.thumbnail.values), result.thumbnail.box
    scale, size = np.divide(picture.size, frame[2:]), (_SIDE_PX, _SIDE_PX)
    starts = (boxes[:, :2] - frame[:2]) * scale
    extents = np.hstack([starts, starts + boxes[:, 2:] * scale]).tolist()
    how = Image.Transform.EXTENT
    return [picture.transform(size, how, it, Image.Resampling.BICUBIC) for it in extents]
