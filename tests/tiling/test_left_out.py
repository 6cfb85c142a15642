"""A shape that labels no tile is counted, and refused where it contradicts a label."""

import pytest

import wsikit
from tests import builders
from tests.tiling.drawing import GRID, asap, feature, halo, layer, layers, picture, square
from wsikit.errors import WsikitError
from wsikit.tiling.annotation_files import parse_annotations
from wsikit.tiling.annotations import keep_outlined

TUMOUR = feature("Tumor", square(0, 0, 200, 300))
RING = square(300, 0, 200)
LOOP = [*RING[:4], [300, 4]]
ARC = RING[:4]


def mark(label, kind, coordinates):
    return feature(label) | {"geometry": {"type": kind, "coordinates": coordinates}}


@pytest.mark.parametrize(
    "lines",
    [
        [mark("Tumor", "LineString", LOOP)],
        [mark("Tumor", "LineString", RING)],
        [mark("Tumor", "MultiLineString", [RING[:3], RING[:1:-1]])],
        [mark("Tumor", "LineString", RING[side : side + 2]) for side in range(4)],
    ],
)
def test_a_loop_that_is_drawn_as_a_line_is_an_outline(read, lines):
    annotations = read([TUMOUR, *lines])
    assert picture(annotations, outside="n") == "TTnTT TTnTT TTnnn"
    assert annotations.notes == ()


@pytest.mark.parametrize(
    ("shape", "cause"),
    [
        (mark("Tumor", "LineString", ARC), "open line of the class 'Tumor'"),
        (mark(None, "LineString", ARC), "open line near"),
        (mark("Tumor", "LineString", [[310, 50], [350, 52], [450, 50]]), "open line"),
        (mark("Tumor", "Point", [350, 50]), "point of the class 'Tumor'"),
        (feature("Focus", RING, objectType="detection"), "detection of the class 'Focus'"),
    ],
)
def test_tissue_that_is_marked_is_never_called_normal(read, shape, cause):
    annotations = read([TUMOUR, shape])
    assert picture(annotations) == "TT... TT... TT..."
    with pytest.raises(WsikitError, match=rf"{cause}.*\(350, 50\).*labelled 'n'"):
        picture(annotations, outside="n")


def test_an_open_line_is_refused_within_another_class_and_as_a_region(read):
    arc = mark("Tumor", "LineString", ARC)
    with pytest.raises(WsikitError, match="labelled 'Stroma'"):
        picture(read([feature("Stroma", square(0, 0, 500, 300)), arc]))
    with pytest.raises(WsikitError, match="would be left out"):
        keep_outlined(GRID, read([TUMOUR, arc]))


def test_classed_tiles_in_a_plain_annotation_do_not_take_the_rows_label(read):
    tiles = [feature(None, RING), feature("Stroma", RING, objectType="tile")]
    with pytest.raises(WsikitError, match="detection of the class 'Stroma'"):
        picture(read(tiles), unnamed="Tumor")


def test_harmless_shapes_are_counted(read):
    shapes = [
        mark("Tumor", "MultiPoint", [[50, 50], [60, 60]]),
        mark("Mitosis", "Point", [450, 250]),
        mark("Tumor", "MultiLineString", [[[300, 10], [490, 10]], [[300, 20], [490, 20]]]),
        mark("Front", "LineString", [[190, 0], [195, 150], [190, 300]]),
        feature("Tumor", [[0, 0], [9, 9]]),
        feature("Tumor", square(400, 0, 10), objectType="cell"),
        feature(None, square(0, 200, 100)),
    ]
    annotations = read([TUMOUR, *shapes])
    assert picture(annotations, outside="n") == "TTnnn TTnnn .Tnn."
    [note] = annotations.notes
    for counted in ("3 points", "2 straight lines", "1 open line", "1 empty outline", "1 cell"):
        assert counted in note
    assert "1 outline with no class" in annotations.class_notes[0]


@pytest.mark.parametrize(
    "content",
    [
        halo(("Polygon", 0, square(0, 0, 99)), ("Pin", 0, [(350, 50)]), ("Ruler", 0, RING[:2])),
        asap(("Tumor", square(0, 0, 99)), ("Tumor", [(350, 50)]), ("Tumor", RING[:2]))
        .replace("Polygon", "Spline", 1)
        .replace("Polygon", "Dot", 1)
        .replace("Polygon", "Measurement", 1),
    ],
)
def test_points_and_rulers_in_xml_are_counted_and_refused_alike(read, content):
    annotations = read(content)
    assert annotations.notes == ("Left out of outlines: 1 point, 1 straight line.",)
    with pytest.raises(WsikitError, match="point of the class 'Tumor'"):
        picture(annotations, outside="n")


def test_a_hole_in_a_layer_of_its_own_is_refused(read):
    holes = layer(('NegativeROA="1"', square(300, 0, 100)), facts='Name="Holes"')
    with pytest.raises(WsikitError, match="negative region"):
        picture(read(layers(layer(("", RING)), holes)))


def test_the_texts_of_regions_win_over_a_layers_default_name(read):
    regions = ('Text="Tumor"', RING), ('Text="Stroma"', square(0, 0, 100))
    assert read(layers(layer(*regions, facts='Name="Layer 1"'))).classes == ["Stroma", "Tumor"]


@pytest.mark.parametrize("attribute", ["Color", "Name"])
def test_ungrouped_outlines_that_differ_do_not_take_the_rows_label(read, attribute):
    content = asap(("None", RING), ("None", square(0, 0, 100)))
    for value in ("red", "green"):
        content = content.replace("<Annotation Type", f'<Annotation {attribute}="{value}" Type', 1)
    with pytest.raises(WsikitError, match="differ in their"):
        picture(read(content), unnamed="Tumor")


def test_ndp_views_loops_are_outlines_and_its_other_marks_are_counted(tmp_path):
    def view(drawn):
        return f"<ndpviewstate><title>T</title><annotation type={drawn}</annotation></ndpviewstate>"

    def line(points):
        listed = "".join(f"<point><x>{x}</x><y>{y}</y></point>" for x, y in points)
        return view(f'"freehand"><closed>0</closed><pointlist>{listed}</pointlist>')

    ruler = view('"linearmeasure"><x1>0</x1><y1>0</y1><x2>9</x2><y2>9</y2>')
    marks = line(LOOP) + line(square(0, 0, 100)[:4]) + view('"pin"><x>1</x><y>1</y>') + ruler
    (tmp_path / "a.ndpa").write_text(f"<annotations>{marks}</annotations>")
    file = parse_annotations(tmp_path / "a.ndpa")
    assert [outline.shape.area for outline in file.outlines] == [40_000]
    assert +file.left_out == {"open line": 1, "point": 1, "straight line": 1}


def test_the_commands_say_what_was_left_out(read, tmp_path):
    slide = builders.write_svs(tmp_path / "a.svs", builders.tissue_on_glass((900, 900)))
    read(
        [feature("Tumor", square(0, 0, 900)), mark(None, "Point", [5, 5])], wsikit.open_slide(slide)
    )
    (tmp_path / "table.csv").write_text("path,annotation\na.svs,outlines\n")
    note = "Left out of outlines: 1 point."
    [tiled] = wsikit.tile(tmp_path / "table.csv", tmp_path / "tiles", workers=0)
    assert tiled.notes == (note,)
    [row] = wsikit.classify(
        slide, "colorectal_fast", out=tmp_path / "out", region=tmp_path / "outlines"
    )
    assert note in row.notes
    assert note in str(wsikit.check(tmp_path / "table.csv"))


def test_a_text_that_names_another_layer_is_refused(read):
    tumour = layer(("", square(0, 0, 100)), ('Text="stroma"', square(200, 0, 100)))
    stroma = layer(("", square(0, 200, 100)), facts='Name="Stroma"')
    with pytest.raises(WsikitError, match="layer 'Tumor' has the text 'stroma'"):
        read(layers(tumour, stroma))


def test_texts_that_a_layers_name_overrules_are_counted(read):
    texts = "Necrosis", "12", "Tumor 2"
    regions = [(f'Text="{text}"', square(150 * place, 0, 100)) for place, text in enumerate(texts)]
    [note] = read(layers(layer(*regions))).class_notes
    assert "not the text that is written on 1 outline." in note
