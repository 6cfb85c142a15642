"""Classes as other programs write them.

The features follow the writers in QuPath's `QuPathTypeAdapters` and `GsonTools`, and in
large_image's `AnnotationGeoJSON`.
"""

import json
import math

import pytest

from tests.tiling.drawing import feature, picture, square
from wsikit.errors import WsikitError

LEFT = square(0, 0, 200, 300)
RIGHT = square(200, 0, 100, 300)

SPELLINGS = {
    "python text": lambda name: {"classification": repr({"name": name, "color": [200, 0, 0]})},
    "json text": lambda name: {"classification": json.dumps({"name": name, "color": [1, 2, 3]})},
    "list": lambda name: {"classification": [name]},
    "text of a list": lambda name: {"classification": repr([name])},
    "flattened": lambda name: {"classification.name": name, "name": "ROI"},
    "empty cell": lambda name: {"classification": "nan", "Class_Name": name},
    "old qupath": lambda name: {"classification": {"name": name, "colorRGB": -3670016}},
    "archive": lambda name: {"type": "polyline", "label": {"value": name}, "group": name},
    "archive label": lambda name: {"label": {"value": name}, "group": "default"},
    "archive group": lambda name: {"lineColor": "#000", "group": name},
    "archive caption": lambda name: {"label": {"value": f"see {len(name)}"}, "group": name},
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_the_drawn_class_wins_over_the_rows_label(read, spelling):
    drawn = {"Tumor": LEFT, "Stroma": RIGHT, "Ignore*": square(0, 0, 100)}
    features = [feature(None, ring, **SPELLINGS[spelling](name)) for name, ring in drawn.items()]
    annotations = read(features)
    assert annotations.classes == ["Stroma", "Tumor"]
    assert picture(annotations, outside="n", unnamed="Tumor") == ".TSnn TTSnn TTSnn"


@pytest.mark.parametrize(
    "classification",
    [
        {"names": ["Tumor", "Positive"], "color": [1, 2, 3]},
        {"name": "Positive", "parentClass": {"name": "Tumor", "colorRGB": 1}, "colorRGB": 2},
        "Tumor: Positive",
    ],
)
def test_a_derived_class_keeps_its_parent(read, classification):
    assert read(feature(None, LEFT, classification=classification)).classes == ["Tumor: Positive"]


@pytest.mark.parametrize("key", ["childObjects", "children"])
def test_a_whole_hierarchy_is_read_from_its_root(read, key):
    children = [feature("Tumor", LEFT, objectType="annotation"), feature("X", RIGHT, type="cell")]
    root = {"type": "Feature", "geometry": {}, "properties": {"objectType": "root", key: children}}
    assert read(root).classes == ["Tumor"]


def test_the_archives_ellipse_is_not_the_box_that_it_is_written_as(read):
    turned = [[100, 0, 0], [300, 200, 0], [200, 300, 0], [0, 100, 0], [100, 0, 0]]
    ellipse = read(feature(None, turned, type="ellipse", label={"value": "T"})).areas["T"]
    assert ellipse.area == pytest.approx(math.pi / 4 * 40_000, rel=0.001)
    assert ellipse.centroid.coords[0] == pytest.approx((150, 150))


@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        ({"tissue": "Tumor"}, {"tissue": "Stroma"}, "differ in their property 'tissue'"),
        ({"class_id": 1}, {"class_id": 2}, "differ in their property 'classid'"),
        ({"color": [200, 0, 0]}, {"color": [0, 200, 0]}, "differ in their property 'color'"),
        ({"classification": "Fold*"}, {}, "differ in their starred class"),
        ({"classification": {"title": "Stroma"}}, {}, "has no 'name'"),
        ({"classification": "{'name': 'Stroma', 'color': array([1])}"}, {}, "cannot be read"),
        (
            {"group": "Tumor", "label": {"value": "Tumor"}},
            {"group": "Tumor", "label": {"value": "Stroma"}},
            "either could be its class",
        ),
    ],
)
def test_a_class_that_cannot_be_told_is_never_taken_from_the_row(read, first, second, cause):
    features = [feature(None, LEFT, **first), feature(None, RIGHT, **second)]
    with pytest.raises(WsikitError, match=cause):
        picture(read(features), unnamed="Tumor")


def test_ids_and_measurements_are_no_classes(read):
    features = [
        feature(None, ring, id=f"id{number}", area=number, measurements={"Area": number})
        for number, ring in enumerate([LEFT, RIGHT])
    ]
    assert picture(read(features), unnamed="x") == "xxx.. xxx.. xxx.."


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ({"properties": {"type": "Tumor"}}, {"properties": {"type": "Stroma"}}),
        ({"properties": {"term": [101]}}, {"properties": {"term": [102]}}),
        ({"properties": {"findings": ["Tumor"]}}, {"properties": {"findings": ["Stroma"]}}),
        ({"id": "Tumor"}, {"id": "Stroma"}),
        ({"id": "tumor_1"}, {"id": "stroma_1"}),
    ],
)
def test_outlines_that_a_type_a_list_or_an_id_tells_apart_do_not_share_a_label(read, left, right):
    annotations = read([feature(None, LEFT) | left, feature(None, RIGHT) | right])
    with pytest.raises(WsikitError, match="may not all be"):
        picture(annotations, unnamed="Tumor")


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ({"properties": {"type": "polyline"}}, {"properties": {"type": "rectangle"}}),
        ({"properties": {"center": [100, 150]}}, {"properties": {"center": [250, 150]}}),
        ({"id": "roi_1"}, {"id": "roi_2"}),
        (
            {"id": "6f1c2a9e-77b0-4c1d-9a53-0e5d8c1b2f44"},
            {"id": "bead52c1-0a3f-4e7b-8d16-c94f7a20e3b5"},
        ),
    ],
)
def test_shapes_places_and_serial_numbers_do_not_tell_outlines_apart(read, left, right):
    annotations = read([feature(None, LEFT) | left, feature(None, RIGHT) | right])
    assert picture(annotations, unnamed="Tumor") == "TTT.. TTT.. TTT.."


@pytest.mark.parametrize("geometry", [None, {"type": "Polygon", "coordinates": []}])
def test_a_feature_with_no_shape_is_counted(read, geometry):
    annotations = read([feature("Stroma", LEFT), feature("Tumor", RIGHT) | {"geometry": geometry}])
    assert annotations.notes == ("Left out of outlines: 1 empty outline.",)


def test_the_slide_archives_own_json_is_named(read):
    with pytest.raises(WsikitError, match=r"own JSON.*Download them as GeoJSON"):
        read({"name": "a", "elements": [{"type": "polyline", "points": LEFT, "group": "Tumor"}]})
