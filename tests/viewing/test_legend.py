import shapely

from tests.viewing.marked import write_marked
from wsikit.results.header import read_header, write_header
from wsikit.results.maps.tissue_map import Mark
from wsikit.slides.geometry import Box
from wsikit.viewing.legend import class_rows, legend_lines
from wsikit.viewing.maps import MapStyle
from wsikit.viewing.scene import open_scene


def remarks(scene, shown, **options):
    lines = legend_lines(scene, shown, MapStyle(), **options)
    return [line.words for line in lines if line.colour is None]


def test_the_table_gives_areas_and_shares_of_the_tissue(tmp_path):
    rows = class_rows(open_scene(write_marked(tmp_path)).result)
    assert [row.name for row in rows] == ["All classes", "background", "stroma", "tumor"]
    assert [row.channel for row in rows] == [None, "background", "stroma", "tumor"]
    assert [row.share for row in rows] == ["", "", "79%", "21%"]
    assert rows[-1].area == "0.045 mm²"


def test_the_key_says_what_limits_the_picture(tmp_path):
    store = write_marked(tmp_path, region=Box(300, 150, 1650, 1200))
    write_header(store, read_header(store).model_copy(update={"flags": ["unfamiliar tissue"]}))
    (tmp_path / "marked.tif").unlink()
    scene = open_scene(store)
    assert remarks(scene, scene.class_map) == [
        "Unfamiliar tissue: do not rely on this",
        "Darkened: not examined",
        "Thumbnail only: the slide has moved",
    ]
    assert remarks(scene, scene.class_map, is_of_result=False) == [
        "Faint: the model is unsure",
        "Thumbnail only: the slide has moved",
    ]


def test_the_table_and_the_key_follow_the_marks(tmp_path):
    scene = open_scene(write_marked(tmp_path))
    scene.result.marks = [
        Mark(shapely.box(900, 600, 1200, 900), "necrosis"),
        Mark(shapely.box(1200, 600, 1320, 900), excludes=True),
    ]
    rows = class_rows(scene.result)[-3:]
    assert [(row.name, row.channel) for row in rows] == [
        ("tumor", "tumor"),
        ("necrosis", None),
        ("excluded by hand", None),
    ]
    assert rows[-1].area == "0.0090 mm²"
    assert "necrosis" in scene.class_map.colours
    assert remarks(scene, scene.class_map)[-2:] == [
        "Hatched: not examined",
        "White line: edited by hand",
    ]


def test_a_long_key_counts_the_classes_that_it_leaves_out(tmp_path):
    scene = open_scene(write_marked(tmp_path))
    many = scene.class_map._replace(colours={str(n): (n, n, n) for n in range(20)}, faint=None)
    lines = legend_lines(scene, many, MapStyle())
    assert [line.words for line in lines[-2:]] == ["14", "and 5 more"]
