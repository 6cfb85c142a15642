"""Know training data by its looks, whatever file it is in now.

An image is known by its whole picture. A slide is known by its regions and by some of the model's
windows on it, which also ties it to the tiles that were cut from it.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from wsikit.cohorts.cohort import Cohort
from wsikit.cohorts.files import map_files, small_picture
from wsikit.cohorts.pictures.duplicates import SIDE_PX, are_textured
from wsikit.cohorts.pictures.looks import LOOK_BYTES, Looks, are_known, as_looks, looks_of
from wsikit.cohorts.samples import Sample
from wsikit.errors import WsikitError
from wsikit.interface.progress import Progress
from wsikit.models.card import Preprocessing
from wsikit.models.folder import TRAINED_LOOKS
from wsikit.models.model import Model
from wsikit.planning.needs import is_loose_tile
from wsikit.planning.outlines import tissue_tiles
from wsikit.slides.opening import open_slide
from wsikit.tiling.grid import TileSpec
from wsikit.tiling.windows import read_boxes

# Of each slide. More are searched than recorded, to meet the few that were cut out as tiles.
_RECORDED_WINDOWS, _SEARCHED_WINDOWS, _REGIONS = 256, 1024, 1024
_READ_PX = 2 * SIDE_PX


def training_looks(
    preprocessing: Preprocessing,
    cohort: Cohort,
    earlier: list[Model],
    mpp: float | None,
    progress: Progress,
) -> bytes:
    """Return the looks of a cohort and of earlier models' data, sorted to hide their order."""
    _, images = _pictures(cohort)
    looks = [looks_of(images)]
    for _, pictures in _parts(cohort, preprocessing, mpp, _RECORDED_WINDOWS, progress):
        looks.append(looks_of(pictures))
    looks += map(_recorded, earlier)
    return np.unique(np.concatenate(looks), axis=0).tobytes()


def look_familiar(
    model: Model, cohort: Cohort, mpp: float | None, progress: Progress
) -> NDArray[np.bool_]:
    """Marks the samples whose file is a copy of training data, or holds some, or is part of it."""
    familiar = np.zeros(len(cohort), bool)
    if not len(known := _recorded(model)):
        return familiar
    indices, pictures = _pictures(cohort)
    matched = are_known(pictures, known, turned=True)
    # Glass may look alike through a scanner's own pattern, so it counts only beside other copies.
    if are_textured(pictures[matched]).any():
        familiar[indices] = matched
    for rows, parts in _parts(cohort, model.preprocessing, mpp, _SEARCHED_WINDOWS, progress):
        familiar[rows] |= are_known(parts, known, turned=False).any()
    return familiar


def are_faint(cohort: Cohort) -> NDArray[np.bool_]:
    """Marks the images that are too nearly blank to be known for sure, and so to be called new."""
    faint = np.array([fact.digest is None for fact in cohort.facts], bool)
    indices, pictures = _pictures(cohort)
    faint[indices] = ~are_textured(pictures)
    return faint


def _recorded(model: Model) -> Looks:
    path = model.folder and model.folder / TRAINED_LOOKS
    stored = path.read_bytes() if path and path.is_file() else b""
    if len(stored) % LOOK_BYTES:
        raise WsikitError(f"{path} is damaged. Copy the whole model folder again.")
    return as_looks(stored)


def _pictures(cohort: Cohort) -> tuple[list[int], np.ndarray]:
    """The samples whose file is an image that is not blank, and their pictures."""
    facts = cohort.facts
    indices = [i for i, fact in enumerate(facts) if fact.digest and fact.picture is not None]
    return indices, _stacked([facts[index].picture for index in indices])


def _parts(
    cohort: Cohort, seen: Preprocessing, mpp: float | None, windows: int, progress: Progress
) -> Iterator[tuple[list[int], np.ndarray]]:
    """For each file that is more than one tile: its samples, and textured pictures of its parts."""
    spec = TileSpec(seen.window_px, mpp=seen.mpp) if seen.window_px else None
    files: dict[Path, list[int]] = defaultdict(list)
    for index, (sample, fact) in enumerate(zip(cohort.samples, cohort.facts, strict=True)):
        own_mpp = fact.mpp_across(sample.mpp, mpp)
        zoom = own_mpp / seen.mpp if own_mpp and seen.mpp else 1
        size = fact.size_px[0] * zoom, fact.size_px[1] * zoom
        if sample.region or (spec and not is_loose_tile(size, spec.tile_px)):
            files[sample.path].append(index)

    def read(rows: list[int]) -> tuple[list[int], np.ndarray]:
        try:
            pictures = _read_parts([cohort.samples[row] for row in rows], spec, mpp, windows)
        except WsikitError:
            pictures = _stacked([])  # The run itself says what is wrong with this file.
        return rows, pictures[are_textured(pictures)]

    return map_files(read, list(files.values()), "Recognising slides", progress)


def _read_parts(
    samples: list[Sample], spec: TileSpec | None, mpp: float | None, windows: int
) -> np.ndarray:
    regions = np.array([each.region for each in samples if each.region], float).reshape(-1, 4)
    boxes = [regions[:: len(regions) // _REGIONS + 1]]
    with open_slide(samples[0].path, mpp=mpp, override_mpp=samples[0].mpp) as slide:
        if spec is not None:
            grid = tissue_tiles(slide, replace(samples[0], region=None), spec).grid
            # By place and not by count, so that a copy with a slightly other mask gives the same.
            order = np.argsort(grid.cells @ np.array([0.7548776662, 0.5698402910]) % 1)
            boxes.append(grid.select(np.sort(order[:windows])).boxes_level0)
        pixels, readable = read_boxes(slide, np.concatenate(boxes), (_READ_PX, _READ_PX))
    return _stacked([small_picture(each) for each in pixels[readable]])


def _stacked(pictures: list) -> np.ndarray:
    return np.array(pictures, np.uint8).reshape(-1, SIDE_PX, SIDE_PX)
