"""Outlines placed on their slide, and the tiles that they label."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import shapely
from shapely import affinity

from wsikit.errors import WsikitError
from wsikit.interface.messages import Option
from wsikit.slides.geometry import Box
from wsikit.slides.slide import Slide
from wsikit.tiling.annotation_files import parse_annotations
from wsikit.tiling.annotation_files.outlines import AnnotationFile, Doubt, Outline, ShapeKind
from wsikit.tiling.grid import TileGrid
from wsikit.tiling.left_out import encircles, merged_doubts, notes_on, notes_on_texts, refusal

MIN_COVERAGE = 0.5
_ROUNDING = 1e-9
_NEGLIGIBLE_COVERAGE = 0.001
_NESTED_SHARE = 0.9
_OVERSHOOT_SHARE = 0.02
_SHAPES_AT_ONCE = 16
_SAME_MPP_RATIOS = 0.9, 1.1
_NM_PER_UM = 1000
_IGNORED = "ignore*"
# Outlines are taken to be in µm if few of their pixels are on tissue, and nearly all would be so.
_FEW_ON_TISSUE = 0.5
_NEARLY_ALL_ON_TISSUE = 0.9


@dataclass(frozen=True)
class SlideFrame:
    """What it takes to place outlines on a slide. A result knows enough of it for most files."""

    path: Path
    size_level0: tuple[int, int]
    bounds: Box
    stated_mpp: tuple[float, float] | None
    scans: int = 0
    """How many scanned regions the file holds, if it holds several."""
    is_turned: bool = False
    centre_nm: tuple[float, float] | None = None

    @classmethod
    def of(cls, slide: Slide) -> "SlideFrame":
        return cls(
            path=slide.path,
            size_level0=slide.size_level0,
            bounds=slide.bounds,
            stated_mpp=slide.reader.mpp,
            scans=len(slide.regions),
            is_turned=slide.reader.is_turned,
            centre_nm=slide.reader.centre_nm,
        )


@dataclass(frozen=True, eq=False)
class Annotations:
    """Areas in level-0 pixels, by class. Outlines that have no class are under `None`."""

    path: Path
    areas: Mapping[str | None, shapely.Geometry]
    ignored: shapely.Geometry
    reviewed: shapely.Geometry = field(default_factory=shapely.Polygon)
    """QuPath's `Region*`: where the annotator looked. Empty if the file does not say."""
    is_one_unnamed_layer: bool = False
    told_apart_by: str | None = None
    """What differs between the outlines of a file that names no classes."""
    doubts: tuple[Doubt, ...] = ()
    notes: tuple[str, ...] = ()
    """Sentences that count the shapes which were left out."""
    class_notes: tuple[str, ...] = ()
    """The same for the outlines that count as an area, and label no tile."""

    @property
    def classes(self) -> list[str]:
        return sorted(label for label in self.areas if label is not None)

    @property
    def names_classes(self) -> bool:
        """Whether the file says what its outlines are. A lone layer's number does not."""
        return bool(self.classes) and not self.is_one_unnamed_layer

    def require_alike(self, label: str) -> None:
        """Refuse to give one label to outlines that have no class, and yet differ."""
        if self.told_apart_by:
            raise WsikitError(
                f"The outlines in {self.path} have no classes, and differ in their "
                f"{self.told_apart_by}, so they may not all be the row's '{label}'. "
                "Give each its class."
            )

    @cached_property
    def outlined(self) -> shapely.Geometry:
        return shapely.union_all([*self.areas.values(), self.reviewed - self.ignored])


def read_annotations(path: Path, slide: Slide) -> Annotations:
    """Read QuPath GeoJSON, or XML from ASAP, ImageScope, HALO or NDP.view, drawn on `slide`."""
    frame = SlideFrame.of(slide)
    _require_one_frame(path, frame)
    file = parse_annotations(path)
    place = _placing(path, file, frame)
    outlines = []
    regions = []
    ignored = []
    classless: Counter[str | None] = Counter()
    for drawn in file.outlines:
        label = drawn.label
        shape = shapely.transform(drawn.shape, place)
        if not shape.area:
            file.left_out[ShapeKind.FLAT] += 1
        elif is_ignored(drawn):
            ignored.append(shape)
        elif str(label).casefold() == "region*":
            regions.append(shape)
        elif label is None or label.endswith("*"):
            # A star marks a class that QuPath itself leaves out of analysis.
            outlines.append(Outline(None, shape))
            classless[label] += 1
        else:
            outlines.append(Outline(label, shape))
    if not outlines and not regions:
        raise _no_outlines_error(path)
    _require_on_slide(path, file, [outline.shape for outline in outlines] + regions, frame)
    cut_out = shapely.union_all(ignored)
    areas = _merge(outlines)
    if not cut_out.is_empty:
        areas = {label: area - cut_out for label, area in areas.items()}
    has_classes = any(areas)
    told_apart_by = "starred class" if len(classless) > 1 else file.told_apart_by
    notes, class_notes = notes_on(path, file.left_out, classless if has_classes else Counter())
    return Annotations(
        path,
        areas,
        cut_out,
        reviewed=shapely.union_all(regions),
        is_one_unnamed_layer=file.is_one_unnamed_layer,
        told_apart_by=told_apart_by,
        doubts=merged_doubts(file.doubts, place),
        notes=notes,
        class_notes=class_notes + notes_on_texts(path, file.overruled_texts),
    )


def is_ignored(outline: Outline) -> bool:
    """Return whether an outline has QuPath's class `Ignore*`."""
    return str(outline.label).casefold() == _IGNORED


def read_outlines(
    path: Path, slide: SlideFrame, *, of_nuclei: bool = False
) -> tuple[list[Outline], tuple[str, ...]]:
    """Return each outline of a file by itself in level-0 pixels, and notes on what was left out.

    An outline keeps those that lie inside it, and loses only its holes and QuPath's `Ignore*`.
    With `of_nuclei`, detections and the nuclei of cells count too, and `Ignore*` stays an outline.
    """
    _require_one_frame(path, slide)
    file = parse_annotations(path, of_nuclei=of_nuclei)
    place = _placing(path, file, slide)
    wholes: list[list[Outline]] = []
    for piece in file.outlines:
        if piece.continues:
            wholes[-1].append(piece)
        else:
            wholes.append([piece])
    outlines = []
    ignored = []
    for pieces in wholes:
        shape = shapely.transform(shapely.union_all([piece.shape for piece in pieces]), place)
        if not shape.area:
            file.left_out[ShapeKind.FLAT] += 1
        elif is_ignored(pieces[0]) and not of_nuclei:
            ignored.append(shape)
        else:
            outlines.append(pieces[0]._replace(shape=shape))
    if not outlines:
        raise _no_outlines_error(path)
    _require_on_slide(path, file, [outline.shape for outline in outlines], slide)
    cut_out = shapely.union_all(ignored)
    notes, _ = notes_on(path, file.left_out, Counter())
    return [outline._replace(shape=outline.shape - cut_out) for outline in outlines], notes


def _no_outlines_error(path: Path) -> WsikitError:
    return WsikitError(f"{path} holds no outlines. Points and open lines enclose no tissue.")


def label_tiles(
    grid: TileGrid,
    annotations: Annotations,
    *,
    outside: str | None = None,
    unnamed: str | None = None,
) -> list[str | None]:
    """Return each tile's class: the only one that covers half of it or more, or else `None`.

    `outside` is the class of tiles that no outline touches, within the reviewed region if the file
    has one. `unnamed` is the class of the outlines in a file that names none.
    A file is refused if a shape that was left out, such as an open line, contradicts a label.
    """
    areas = _class_areas(annotations, outside, unnamed)
    boxes = grid.boxes_level0
    labels = np.full(len(grid), None, object)
    claims = np.zeros(len(grid), int)
    for label, area in areas.items():
        covered = _is_covered(area, boxes)
        labels[covered] = label
        claims += covered
    labels[claims > 1] = None

    spellings = {label.casefold(): label for label in areas}
    is_outside = np.zeros(len(grid), bool)
    if outside is not None:
        is_outside = _is_outside(annotations, boxes)
        labels[is_outside] = spellings.get(outside.casefold(), outside)

    for doubt in annotations.doubts:
        meant = doubt.label or (None if annotations.names_classes else unnamed)
        disputed = _disputed(doubt, meant, boxes, labels, is_outside)
        if not disputed.any():
            continue
        is_drawn_class = meant is not None and meant.casefold() in spellings
        is_guessed = not annotations.names_classes or is_outside[disputed].any()
        if is_drawn_class or _is_serious(doubt, boxes[disputed], is_guessed):
            first = disputed.argmax()
            outcome = f"would be labelled '{labels[first]}'"
            raise refusal(annotations.path, doubt, boxes[first], outcome)
        if not doubt.shape.area:
            labels[disputed] = None
    return labels.tolist()


def require_on_tissue(
    tissue: TileGrid, annotations: Annotations, mpp: tuple[float, float] | None
) -> None:
    """Refuse outlines that miss the tiles of tissue, or that would fit them if they were in µm."""
    drawn = shapely.union_all(list(annotations.areas.values()))
    if drawn.is_empty:
        return
    share = _share_on_tiles(drawn, tissue)
    if not share:
        raise _no_tissue_error(annotations)
    if mpp is None or share >= _FEW_ON_TISSUE:
        return
    from_microns = affinity.scale(drawn, 1 / mpp[0], 1 / mpp[1], origin=(0, 0))
    if _share_on_tiles(from_microns, tissue) > _NEARLY_ALL_ON_TISSUE:
        raise WsikitError(
            f"The outlines in {annotations.path} lie mostly on glass, and would lie on tissue if "
            "their coordinates were µm. Export them in pixels, or draw them closer to the tissue."
        )


def _share_on_tiles(area: shapely.Geometry, grid: TileGrid) -> float:
    """Return the share of an area that lies on a grid's tiles, however they overlap."""
    covered_tiles = coverage(area, grid.boxes_level0).sum()
    return float(covered_tiles * np.prod(grid.stride_level0) / area.area)


def _no_tissue_error(annotations: Annotations) -> WsikitError:
    return WsikitError(
        f"The outlines in {annotations.path} hold no tissue. Check that they were drawn on "
        "this slide, in pixels of its full resolution."
    )


def _is_covered(area: shapely.Geometry, boxes: np.ndarray) -> np.ndarray:
    """Return which of (N, 4) boxes lie half or more in an area."""
    return coverage(area, boxes) >= MIN_COVERAGE - _ROUNDING


def _is_outside(annotations: Annotations, boxes: np.ndarray) -> np.ndarray:
    """Return which of (N, 4) boxes no outline touches, in the reviewed region if there is one."""
    marked = shapely.union_all([*annotations.areas.values(), annotations.ignored])
    is_outside = coverage(marked, boxes) < _NEGLIGIBLE_COVERAGE
    if not annotations.reviewed.is_empty:
        is_outside &= _is_covered(annotations.reviewed, boxes)
    return is_outside


def _is_serious(doubt: Doubt, disputed_boxes: np.ndarray, is_guessed: bool) -> bool:
    """Return whether a shape of a class that no outline has still puts labels in doubt.

    A mitosis or an invasive front may well lie on labelled tissue. `is_guessed` says that the
    labels come from the row or from `outside`, and not from a class that was drawn.
    """
    if not doubt.shape.area:
        return False
    if doubt.kind == ShapeKind.OPEN_LINE:
        return encircles(doubt.shape, disputed_boxes)
    return is_guessed or doubt.kind == ShapeKind.STRAY_HOLE


def _disputed(
    doubt: Doubt, label: str | None, boxes: np.ndarray, labels: np.ndarray, is_outside: np.ndarray
) -> np.ndarray:
    """Return which tiles have another label than the one that a shape left out would give them.

    A point or a line disputes only that a tile is outside everything that was drawn.
    """
    meant = label and label.casefold()
    differs = np.array([name is not None and name.casefold() != meant for name in labels], bool)
    if doubt.kind == ShapeKind.STRAY_HOLE:
        differs &= ~is_outside
    if doubt.shape.area:
        return differs & _is_covered(doubt.shape, boxes)
    shapely.prepare(doubt.shape)
    differs &= is_outside
    differs[differs] = shapely.intersects(doubt.shape, box_polygons(boxes[differs]))
    return differs


def _class_areas(
    annotations: Annotations, outside: str | None, unnamed: str | None
) -> dict[str, shapely.Geometry]:
    """Return the area of each class, and refuse outlines whose class cannot be told."""
    if not annotations.areas and outside is not None:
        if unnamed is not None and unnamed.casefold() != outside.casefold():
            raise WsikitError(
                f"{annotations.path} has only a Region*, which could be the row's '{unnamed}' or "
                f"{Option('outside', outside)}. Outline the {unnamed} in it, or give the region a "
                "class."
            )
        return {}
    if unnamed is not None and not annotations.names_classes:
        annotations.require_alike(unnamed)
        return {unnamed: next(iter(annotations.areas.values()), annotations.outlined)}
    if not annotations.classes:
        raise WsikitError(
            f"No outline in {annotations.path} has a class. Give them classes, or give the "
            "slide's row a label."
        )
    return {label: area for label, area in annotations.areas.items() if label is not None}


def keep_outlined(grid: TileGrid, annotations: Annotations) -> TileGrid:
    """Keep the tiles that are half or more inside outlines of any class.

    An outline too small or thin for that keeps the tile that holds most of it. Outlines that hold
    no tile are refused: that is no finding about the slide, but a sign of the wrong outlines.
    """
    boxes = grid.boxes_level0
    outlined = annotations.outlined
    shares = coverage(outlined, boxes)
    keep = shares >= MIN_COVERAGE - _ROUNDING
    touched = np.flatnonzero(shares > 0)
    tree = shapely.STRtree(box_polygons(boxes[touched]))
    for part in shapely.get_parts(outlined):
        near = touched[tree.query(part, "intersects")]
        if len(near) and not keep[near].any():
            fullest = near[coverage(part, boxes[near]).argmax()]
            keep[fullest] = True
    for doubt in annotations.doubts:
        if doubt.kind == ShapeKind.OPEN_LINE and doubt.shape.area:
            lost = ~keep & _is_covered(doubt.shape, boxes)
            if lost.any() and encircles(doubt.shape, boxes[lost]):
                raise refusal(annotations.path, doubt, boxes[lost][0], "would be left out")
    if not keep.any():
        raise _no_tissue_error(annotations)
    return grid.select(keep)


def coverage(area: shapely.Geometry, boxes: np.ndarray) -> np.ndarray:
    """Return the exact share of each of (N, 4) boxes that lies in `area`."""
    corners = np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])
    return _shares_inside(area, corners, lambda chosen: box_polygons(boxes[chosen]))


def box_polygons(boxes: np.ndarray) -> np.ndarray:
    """Return the shapes of (N, 4) boxes."""
    return shapely.box(*boxes[:, :2].T, *(boxes[:, :2] + boxes[:, 2:]).T)


def _shares_inside(
    area: shapely.Geometry, extents: np.ndarray, shapes_at: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """Return the share in `area` of each shape, given their (N, 4) left, top, right and bottom.

    The shapes are halved again and again, and the area clipped to each half, so that no shape is
    measured against more than its own piece of a long outline.
    """
    shares = np.zeros(len(extents))
    pending = [(area, np.arange(len(extents)))] if len(extents) else []
    while pending:
        piece, members = pending.pop()
        low = extents[members, :2].min(axis=0)
        high = extents[members, 2:].max(axis=0)
        frame = shapely.box(*low, *high)
        piece = _areal(piece & frame)
        if piece.area >= frame.area * (1 - 1e-12):
            shares[members] = 1
        elif piece.area and len(members) <= _SHAPES_AT_ONCE:
            shapes = shapes_at(members)
            shares[members] = shapely.area(shapely.intersection(shapes, piece))
            shares[members] /= shapely.area(shapes)
        elif piece.area:
            longer_axis = np.argmax(high - low)
            order = members[np.argsort(extents[members, longer_axis])]
            pending += [(piece, half) for half in np.array_split(order, 2)]
    return shares


def _areal(shape: shapely.Geometry) -> shapely.Geometry:
    """Drop the lines and points that a clip leaves where edges only touch."""
    if shape.geom_type != "GeometryCollection":
        return shape
    parts = shapely.get_parts(shapely.get_parts(shape))
    return shapely.multipolygons(parts[shapely.area(parts) > 0])


def _merge(outlines: list[Outline]) -> dict[str | None, shapely.Geometry]:
    """Join each class's outlines. One drawn inside an outline of another class is cut out of it.

    So is one with no class, since it may have been meant as another.
    """
    spellings: dict[str, str] = {}
    written = [outline.label for outline in outlines]
    labels = [label and spellings.setdefault(label.casefold(), label) for label in written]
    shapes = np.array([outline.shape for outline in outlines], object)
    sizes = shapely.area(shapes)
    tree = shapely.STRtree(shapes)
    pieces = defaultdict(list)
    for label, shape, size in zip(labels, shapes, sizes, strict=True):
        near = tree.query(shape)
        smaller = near[sizes[near] <= _NESTED_SHARE * size]
        others = shapes[[index for index in smaller if labels[index] != label]]
        nested = others[_shares_inside(shape, shapely.bounds(others), others.take) >= _NESTED_SHARE]
        pieces[label].append(shape - shapely.union_all(nested) if len(nested) else shape)
    return {label: shapely.union_all(parts) for label, parts in pieces.items()}


def _require_one_frame(path: Path, slide: SlideFrame) -> None:
    """Refuse a slide whose coordinates differ from one viewer to another."""
    if slide.scans:
        raise WsikitError(
            f"{slide.path} holds {slide.scans} scanned regions, and {path} does not say "
            "which it was drawn on. Export that region as a file of its own."
        )
    if slide.is_turned:
        raise WsikitError(
            f"{slide.path} has a tag that turns or mirrors it, which only some viewers obey, and "
            f"{path} does not say which way it was drawn. Save the image without the tag, as it "
            "looked when you drew on it."
        )


def _placing(
    path: Path, file: AnnotationFile, slide: SlideFrame
) -> Callable[[np.ndarray], np.ndarray]:
    """Return what turns the file's points (N, 2) into level-0 pixels."""
    if not file.in_nanometres:
        corner = slide.bounds[:2] if file.from_bounds else (0, 0)
        return lambda points: points + corner
    centre = slide.centre_nm
    mpp = slide.stated_mpp
    if centre is None or mpp is None:
        raise WsikitError(
            f"{path} counts from the centre of the glass, and {slide.path} does not say where "
            "that is. Give the scanner's own NDPI file, or export the outlines as GeoJSON."
        )

    def placed(points: np.ndarray) -> np.ndarray:
        return (points - centre) / np.multiply(mpp, _NM_PER_UM) + np.divide(slide.size_level0, 2)

    return placed


def _require_on_slide(
    path: Path, file: AnnotationFile, shapes: list[shapely.Geometry], slide: SlideFrame
) -> None:
    """Refuse outlines that were drawn on another slide, or at another scale."""
    stated = slide.stated_mpp
    least_ratio, most_ratio = _SAME_MPP_RATIOS
    if file.mpp and stated and not least_ratio < file.mpp / stated[0] < most_ratio:
        raise WsikitError(
            f"{path} was drawn at {file.mpp:.4g} µm/px, and {slide.path} has {stated[0]:.4g}. "
            "Check that they belong together."
        )
    size = np.array(slide.size_level0)
    extents = shapely.bounds(shapes)
    low = extents[:, :2]
    high = extents[:, 2:]
    if (np.abs(extents) <= 1 + _OVERSHOOT_SHARE).all():
        raise WsikitError(
            f"The coordinates in {path} run from 0 to 1, like shares of the slide's width and "
            "height. Export them in pixels of its full resolution."
        )
    # A hand may overshoot the edge a little.
    slack = size * _OVERSHOOT_SHARE
    overshoots = (low < -slack) | (high > size + slack)
    misses = (low >= size) | (high <= 0)
    off = (overshoots | misses).any(axis=1)
    if off.any():
        left, top, right, bottom = extents[off.argmax()]
        raise WsikitError(
            f"An outline in {path} spans ({left:.0f}, {top:.0f}) to ({right:.0f}, {bottom:.0f}), "
            f"off {slide.path} of {size[0]:,} × {size[1]:,} px. Check that they belong together."
        )
