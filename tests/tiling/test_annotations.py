import json
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import shapely
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import builders
from wsikit.errors import WsikitError
from wsikit.slides.geometry import Box
from wsikit.slides.opening import open_slide
from wsikit.tiling import annotation_files
from wsikit.tiling.annotation_files import parse_annotations
from wsikit.tiling.annotations import coverage, keep_outlined, label_tiles, read_annotations
from wsikit.tiling.grid import TileSpec, lay_grid

GRID = lay_grid(Box(0, 0, 500, 300), None, TileSpec((100, 100)))


def square(x, y, width, height=None):
    right, bottom = x + width, y + (height or width)
    return [[x, y], [right, y], [right, bottom], [x, bottom], [x, y]]


def feature(label, *rings, **properties):
    properties |= {"classification": {"name": label}} if label else {}
    geometry = {"type": "Polygon", "coordinates": rings}
    return {"type": "Feature", "geometry": geometry, "properties": properties}


def asap(*groups):
    def points(ring):
        return "".join(
            f'<Coordinate Order="{n}" X="{x},0" Y="{y}"/>' for n, (x, y) in enumerate(ring)
        )

    body = "".join(
        f'<Annotation Type="Polygon" PartOfGroup="{group}">{points(ring)}</Annotation>'
        for group, ring in groups
    )
    return f"<ASAP_Annotations><Annotations>{body}</Annotations></ASAP_Annotations>"


def imagescope(*regions, mpp=0.5):
    def points(ring):
        return "".join(f'<Vertex X="{x}" Y="{y}"/>' for x, y in ring)

    body = "".join(f"<Region {facts}>{points(ring)}</Region>" for facts, ring in regions)
    layer = f'<Annotation Name="Tumor"><Regions>{body}</Regions></Annotation>'
    return f'<Annotations MicronsPerPixel="{mpp}">{layer}</Annotations>'


@pytest.fixture
def read(tmp_path):
    with open_slide(builders.write_tiff(tmp_path / "a.tif", builders.glass((500, 300)))) as plain:

        def call(content, slide=plain):
            text = content if isinstance(content, str) else json.dumps(content)
            (tmp_path / "outlines").write_text(text, "utf-8-sig")
            return read_annotations(tmp_path / "outlines", slide)

        yield call


def picture(annotations, **options):
    letters = "".join(it[0] if it else "." for it in label_tiles(GRID, annotations, **options))
    return " ".join(letters[start : start + 5] for start in (0, 5, 10))


RING, HOLE = square(0, 0, 300), square(100, 100, 100)


@pytest.mark.parametrize(
    "content",
    [
        feature("Tumor", RING, HOLE),
        [feature("Tumor", RING, HOLE), feature("Cell", square(400, 0, 99), objectType="cell")],
        {"type": "FeatureCollection", "features": [feature(None, RING, HOLE, name="Tumor")]},
        feature(None, RING, HOLE) | {"properties": {"name": "ROI 1", "label": "Tumor"}},
        asap(("Tumor", RING), ("Exclusion", HOLE)),
        asap(("_0", RING), ("_2", HOLE)),
        imagescope(('Type="0"', RING), ('NegativeROA="1"', HOLE), ('Type="4"', [(0, 0), (9, 9)])),
        imagescope(('Type="1"', [(0, 0), (300, 300)]), ('NegativeROA="1"', HOLE)),
    ],
)
def test_every_format_gives_the_same_labels_and_holes(read, content):
    assert picture(read(content)) == "TTT.. T.T.. TTT.."
    assert picture(read(content), outside="normal") == "TTTnn TnTnn TTTnn"


def test_a_tile_needs_half_and_a_touched_tile_is_not_outside(read):
    annotations = read(
        [feature("Tumor", square(0, 0, 160, 100)), feature("tumor ", square(0, 200, 140, 100))]
    )
    assert annotations.classes == ["Tumor"]
    assert picture(annotations, outside="n") == "TTnnn nnnnn T.nnn"


def test_an_accent_typed_in_two_ways_is_one_class(read):
    assert read([feature("N\u00e9crose", HOLE), feature("Ne\u0301crose", RING)]).classes == [
        "N\u00e9crose"
    ]


def test_an_inner_outline_wins_and_a_disputed_tile_is_unlabelled(read):
    assert picture(read([feature("S", RING), feature("T", HOLE)])) == "SSS.. STS.. SSS.."
    assert (
        picture(read([feature("S", RING), feature("T", square(200, 0, 300))]))
        == "SS.TT SS.TT SS.TT"
    )


def test_unnamed_and_ignored_outlines_label_nothing(read):
    features = [feature("T", RING), feature("Ignore*", HOLE), feature(None, square(400, 0, 100))]
    assert picture(read(features), outside="n", unnamed="x") == "TTTn. T.Tnn TTTnn"


def test_a_file_with_no_classes_takes_the_given_one_or_is_refused(read):
    assert picture(read(feature(None, HOLE)), unnamed="x") == "..... .x... ....."
    with pytest.raises(WsikitError, match="has a class"):
        picture(read(feature(None, HOLE)))


def test_a_self_crossing_outline_keeps_both_loops(read):
    bow = [[0, 0], [200, 200], [200, 0], [0, 200]]
    assert read(feature("T", bow)).areas["T"].area == pytest.approx(20_000)


def test_an_ellipse_and_an_island_in_a_hole_have_their_areas(read):
    ellipse = read(imagescope(('Type="2"', [(0, 0), (200, 100)])))
    assert ellipse.outlined.area == pytest.approx(np.pi * 100 * 50, rel=0.001)
    island = read(asap(("T", RING), ("Exclusion", HOLE), ("T", square(120, 120, 10))))
    assert island.outlined.area == 300**2 - 100**2 + 10**2


def test_only_qupath_counts_from_the_scanned_bounds(read, tmp_path):
    with open_slide(builders.write_scn(tmp_path / "a.scn", builders.glass((500, 300)))) as slide:
        assert read(feature("T", HOLE), slide).outlined.bounds == (612, 356, 712, 456)
        assert read(asap(("T", HOLE)), slide).outlined.bounds == (100, 100, 200, 200)


def test_a_region_keeps_its_tiles_and_a_tiny_outline_keeps_one(read):
    annotations = read([feature(None, square(0, 0, 230, 100)), feature("T", square(395, 250, 20))])
    assert keep_outlined(GRID, annotations).cells.tolist() == [[0, 0], [0, 1], [2, 4]]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (feature("T", square(400, 0, 200)), "off .*a.tif of 500 × 300"),
        (imagescope(("", RING), mpp=0.25), "drawn at 0.25"),
        ({"type": "Point", "coordinates": [1, 1]}, "no outlines"),
        (feature("T", [[0, 0], [9, float("nan")], [9, 9]]), "not a number"),
        ('{"type": "Feat', "damaged"),
        ("", "is empty"),
        ("// exported\n[]", "JSONDecodeError"),
        ("[" * 100_000, "damaged"),
        ("<html/>", "not QuPath"),
        ('<!DOCTYPE a [<!ENTITY b "c">]><Annotations>&b;</Annotations>', "entities"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_wrong_file_is_refused_with_the_cause(read, content, cause):
    with pytest.raises(WsikitError, match=cause):
        read(content)


def test_too_many_vertices_are_refused(read, monkeypatch):
    monkeypatch.setattr(annotation_files, "MAX_VERTICES", 9)
    with pytest.raises(WsikitError, match="limit of 9 vertices"):
        read(feature("T", RING, HOLE))


@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(0, 25), st.integers(0, 15)), min_size=3, max_size=12))
def test_coverage_equals_each_tile_measured_alone(points):
    area = annotation_files.polygon(np.array(points) * 20)
    boxes = lay_grid(Box(0, 0, 500, 300), None, TileSpec((60, 60), 20)).boxes_level0
    alone = [(shapely.box(x, y, x + 60, y + 60) & area).area / 3600 for x, y, _, _ in boxes]
    assert np.allclose(coverage(area, boxes), alone)


def test_real_files_give_their_classes(real_data):
    paths = (real_data / "annotations").glob("*/*")
    assert {path.stem: {it.label for it in parse_annotations(path).outlines} for path in paths} == {
        "TCGA-EJ-5518-01Z-00-DX1": {"CaP", "Layer 3", "Layer 4"},
        "CMU-1_classification": {"benign", "malignant"},
        "patient_004_node_4": {"Tumor"},
        "geojson_example": {"Tumor", "Invborder"},
        "holed": {None},
        "qupath05": {"I", "UT"},
    }


def test_real_areas_match_those_that_imagescope_measured(real_data):
    path = next(Path(real_data, "annotations/aperio").iterdir())
    stated = [float(region.get("Area")) for region in ElementTree.parse(path).iter("Region")]
    assert [it.shape.area for it in parse_annotations(path).outlines] == pytest.approx(stated, 0.01)


@pytest.mark.parametrize(
    "cell",
    [
        feature("Immune cells", square(10, 10, 20), object_type="cell"),
        feature("Immune cells", square(10, 10, 20)) | {"id": "PathCellObject"},
    ],
)
def test_the_cells_of_older_qupaths_are_no_outlines(read, cell):
    areas = read([feature("Tumor", square(0, 0, 100)), cell]).areas
    assert {label: area.area for label, area in areas.items()} == {"Tumor": 10_000}
