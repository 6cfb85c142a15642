import gzip
import tracemalloc
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import shapely
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import builders
from tests.tiling.drawing import (
    GRID,
    asap,
    feature,
    halo,
    imagescope,
    layer,
    layers,
    picture,
    square,
)
from wsikit.errors import WsikitError
from wsikit.slides.geometry import Box
from wsikit.slides.opening import open_slide
from wsikit.tiling import annotation_files
from wsikit.tiling.annotation_files import parse_annotations
from wsikit.tiling.annotation_files.outlines import polygon
from wsikit.tiling.annotations import coverage, keep_outlined
from wsikit.tiling.grid import TileSpec, lay_grid


def sides(ring):
    """As strokes, out of order, and one of them backwards."""
    return [ring[2:4], ring[0:2], ring[3:5], ring[2:0:-1]]


RING = square(0, 0, 300)
HOLE = square(100, 100, 100)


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
        imagescope(
            *(("", side) for side in sides(RING)),
            *(('NegativeROA="1"', side) for side in sides(HOLE)),
        ),
        halo(("Rectangle", 0, [(300, 300), (0, 0)]), ("Ellipse", 1, [(100, 100), (200, 200)])),
        halo(("Polygon", 0, RING), ("Rectangle", 1, HOLE), ("Pin", 0, [(50, 50)])),
        halo(
            *(("Polygon", 0, side) for side in sides(RING)),
            *(("Polygon", 1, side) for side in sides(HOLE)),
            ("Ruler", 0, [(300, 0), (490, 0), (490, 290)]),
        ),
        feature("Region*", square(0, 0, 500, 300), childObjects=[feature("Tumor", RING, HOLE)]),
    ],
)
def test_every_format_gives_the_same_labels_and_holes(read, content):
    assert picture(read(content, pack=gzip.compress)) == "TTT.. T.T.. TTT.."
    assert picture(read(content)) == "TTT.. T.T.. TTT.."
    # An ellipse leaves its tile's corners in the outline.
    hole = "." if "Ellipse" in str(content) else "n"
    assert picture(read(content), outside="normal") == f"TTTnn T{hole}Tnn TTTnn"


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


def test_a_class_holds_no_control_character(read):
    assert read(feature("Tu\0mor\x1b\tcells\ud83d", HOLE)).classes == ["Tumor cells"]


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


def test_an_unnamed_layer_has_one_class_whatever_the_other_layers_hold(read):
    first = layer(("", HOLE), facts='Id="1" Name=""')
    second = layer(("", square(400, 0, 100)), facts='Id="2"')
    empty = layer(facts='Id="2"')
    assert read(layers(first)).classes == read(layers(first, empty)).classes == ["Layer 1"]
    assert read(layers(first, second)).classes == ["Layer 1", "Layer 2"]
    assert read(layers(layer(facts='Id="1"'), second)).classes == ["Layer 2"]
    assert picture(read(layers(first, empty)), unnamed="x") == "..... .L... ....."
    assert picture(read(layers(first)), unnamed="x") == "..... .x... ....."


def test_outside_keeps_to_the_region_that_was_reviewed(read):
    region = feature("Region*", RING)
    assert picture(read([region, feature("T", HOLE)]), outside="n") == "nnn.. nTn.. nnn.."
    assert picture(read([region, feature("Ignore*", HOLE)]), outside="n") == "nnn.. n.n.. nnn.."
    unnamed = read([region, feature(None, HOLE)])
    assert picture(unnamed, outside="n", unnamed="x") == "nnn.. nxn.. nnn.."
    assert len(keep_outlined(GRID, unnamed)) == 9


def test_a_region_alone_takes_the_rows_label_or_the_outside_class_but_not_both(read):
    annotations = read(feature("Region*", HOLE))
    assert picture(annotations, unnamed="x") == "..... .x... ....."
    assert picture(annotations, unnamed="N", outside="n") == "..... .n... ....."
    with pytest.raises(WsikitError, match="could be the row's 'x'"):
        picture(annotations, unnamed="x", outside="n")


def test_missing_cores_are_left_out_on_the_slide_and_off_it(read):
    cores = [
        feature(None, ring, objectType="tmaCore", isMissing=ring is not HOLE)
        for ring in (HOLE, square(300, 0, 100), square(900, 0, 100))
    ]
    assert keep_outlined(GRID, read(cores)).cells.tolist() == [[1, 1]]


def test_a_packed_file_is_refused_when_cut_or_before_it_swells(read, monkeypatch):
    with pytest.raises(WsikitError, match="damaged"):
        read(feature("T", RING), pack=lambda data: gzip.compress(data)[:-9])
    monkeypatch.setattr(annotation_files, "MAX_BYTES", 2**20)
    bomb = gzip.compress(b" " * 2**20) * 200
    tracemalloc.start()
    with pytest.raises(WsikitError, match="1 MiB"):
        read("", pack=lambda _: bomb)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * 2**20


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
    area = polygon(np.array(points) * 20)
    boxes = lay_grid(Box(0, 0, 500, 300), None, TileSpec((60, 60), 20)).boxes_level0
    alone = [(shapely.box(x, y, x + 60, y + 60) & area).area / 3600 for x, y, _, _ in boxes]
    assert np.allclose(coverage(area, boxes), alone)


def test_real_files_give_their_classes(real_data):
    paths = (real_data / "annotations").glob("*/*")
    assert {
        path.stem: {outline.label for outline in parse_annotations(path).outlines} for path in paths
    } == {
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
    areas = [outline.shape.area for outline in parse_annotations(path).outlines]
    assert areas == pytest.approx(stated, 0.01)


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
