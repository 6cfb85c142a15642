"""A valid file, changed at random, gives a result or a WsikitError, and nothing else."""

import copy
import gzip
import io
import json
import os
import re
import zipfile
from contextlib import suppress
from xml.etree import ElementTree

import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.builders import glass, write_tiff
from tests.released.conftest import STORED
from tests.tiling.drawing import asap, feature, halo, imagescope, square
from wsikit.cohorts.inputs import collect_inputs
from wsikit.errors import WsikitError
from wsikit.models.card import read_card
from wsikit.results.marks.records import read_reviews, settled_tiles
from wsikit.slides.opening import open_slide
from wsikit.tiling.annotations import keep_outlined, label_tiles, read_annotations
from wsikit.tiling.grid import TileSpec, lay_grid

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "ignore::UserWarning")

EXAMPLES = int(os.environ.get("WSIKIT_FUZZ_EXAMPLES", 60))
NUMBERS = [0, -1, 1, 2, 0.5, 299, 1e-320, 1e11, 1e308, -1e308, 10**30, 10**400]
NUMBERS += [float("nan"), float("inf")]
WORDS = ["", " ", "x", "\0", "\ud83d", "é\n", "../x", "~x", "x" * 5000, "1,5", "*", "Region*", '"']
WORDS += ["0001-01-01T00:00:00+14:00", "A1:XFD1048576", "XFD1048576", "A0", "d", "s", "b", "e"]
VALUES = [*NUMBERS, *WORDS, None, True, [], {}, [[]], [None], [[0, 0]], {"x": 1}]
TEXTS = [*map(str, NUMBERS), *WORDS]

RING = square(0, 0, 300)
HOLE = square(100, 100, 100)
FEATURES = [
    feature("Tumor", RING, HOLE, objectType="annotation"),
    feature("Region*", RING, childObjects=[feature("Stroma", square(10, 10, 80))]),
    feature("Ignore*", HOLE, isMissing=False),
]
ROWS = [
    ["path", "label", "patient", "annotation", "mpp", "minx", "miny", "width", "height"],
    ["a.svs", "tumor", "007", "a.xml", 0.5, 0, 0, 100, 100],
    ["b.svs", "normal", 8, "", "", 5, 5, 50.5, 50],
]


def workbook():
    book = openpyxl.Workbook()
    file = io.BytesIO()
    for row in ROWS:
        book.active.append(row)
    book.active.merge_cells("B2:B3")
    book.active["C3"].number_format = "000"
    book.active["D3"] = book.properties.created.replace(2020, 1, 2, 0, 0, 0, 0)
    book.save(file)
    with zipfile.ZipFile(file) as archive:
        # The others hold the time of writing, or only colours.
        names = [name for name in archive.namelist() if not re.search("docProps|theme", name)]
        return packed({name: archive.read(name) for name in names})


def packed(members):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return file.getvalue()


def in_bytes(random, data):
    start = random.randrange(len(data) + 1)
    stop = start + random.choice([0, 1, 1, 1, 4, 40, len(data)])
    piece = data[start:stop]
    noise = random.randbytes(min(len(piece), 4) or 1)
    return data[:start] + random.choice([b"", piece * 2, bytes(len(piece)), noise]) + data[stop:]


def in_json(random, data):
    def places(node):
        if isinstance(node, dict | list):
            for key in node if isinstance(node, dict) else range(len(node)):
                yield node, key
                yield from places(node[key])

    root = [json.loads(data)]
    for _ in range(random.randint(1, 3)):
        (node, key), (other, its_key) = random.choices(list(places(root)), k=2)
        if node is not root and random.random() < 0.2:
            del node[key]
        else:
            node[key] = copy.deepcopy(random.choice([*VALUES, *[other[its_key]] * 8]))
    return json.dumps(root[0]).encode()


def in_xml(random, data):
    root = ElementTree.fromstring(data)
    for _ in range(random.randint(1, 3)):
        node, other = random.choices(list(root.iter()), k=2)
        key = random.choice([*node.attrib, None])
        match random.randrange(6):
            case 0 if len(node):
                node.remove(random.choice(list(node)))
            case 1:
                node.append(copy.deepcopy(other))
            case 2:
                node.attrib.pop(key, None)
            case _ if key:
                node.set(key, random.choice(TEXTS))
            case _:
                node.text = random.choice(TEXTS)
    return ElementTree.tostring(root)


def in_csv(random, data):
    rows = [line.split(",") for line in data.decode().splitlines()]
    for _ in range(random.randint(1, 3)):
        row = random.choice(rows)
        cell = random.randrange(len(row))
        row[cell : cell + random.choice([0, 1, 1, 1, 2])] = [random.choice([*TEXTS, *ROWS[0]])]
    return "\n".join(map(",".join, rows)).encode(errors="surrogatepass")


def in_workbook(random, data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    name = random.choice([*members, *["xl/worksheets/sheet1.xml"] * 6])
    if random.random() < 0.05:
        del members[name]
    else:
        members[name] = random.choice([in_xml, in_xml, in_bytes])(random, members[name])
    return packed(members)


def in_gzip(random, data):
    return gzip.compress(in_json(random, gzip.decompress(data)), mtime=0)


def outlines(path, slide):
    annotations = read_annotations(path, slide)
    grid = lay_grid(slide.bounds, None, TileSpec((100, 100)))
    "".join(filter(None, label_tiles(grid, annotations, outside="normal"))).encode()
    return len(keep_outlined(grid, annotations))


def card(path, _):
    read = read_card(path)
    return read.describe().encode() and read.model_dump_json()


def corrections(path, _):
    return [
        (settled_tiles(review.corrections), review.model_dump_json())
        for review in read_reviews(path)
    ]


def table(path, _):
    return collect_inputs([path])


STROKES = [
    ("", RING[:3]),
    ('Type="0" Text="a"', RING[2:]),
    ('NegativeROA="1" Type="2"', HOLE[:3:2]),
]
SHAPES = [("Rectangle", 0, RING[:3:2]), ("Polygon", 1, HOLE[:3]), ("Polygon", 1, HOLE[2:])]
FILES = {
    "a.geojson": (outlines, in_json, json.dumps({"features": FEATURES}).encode()),
    "a.geojson.gz": (outlines, in_gzip, gzip.compress(json.dumps(FEATURES).encode(), mtime=0)),
    "asap.xml": (outlines, in_xml, asap(("_0", RING), ("_2", HOLE)).encode()),
    "imagescope.xml": (outlines, in_xml, imagescope(*STROKES).encode()),
    "a.annotations": (outlines, in_xml, halo(*SHAPES).encode()),
    "model.json": (card, in_json, (STORED / "format-1/models/slide-level/model.json").read_bytes()),
    "a.corrections.json": (
        corrections,
        in_json,
        (STORED / "format-1/results/probabilities/a.corrections.json").read_bytes(),
    ),
    "a.csv": (table, in_csv, "\n".join(",".join(map(str, row)) for row in ROWS).encode()),
    "a.xlsx": (table, in_workbook, workbook()),
}


@pytest.fixture(scope="module")
def slide(tmp_path_factory):
    path = write_tiff(tmp_path_factory.mktemp("fuzz") / "a.tif", glass((500, 300)))
    with open_slide(path) as opened:
        yield opened


@pytest.mark.parametrize("name", FILES)
def test_a_changed_file_is_read_or_refused(slide, tmp_path, name):
    read, in_structure, valid = FILES[name]
    path = tmp_path / name
    path.write_bytes(valid)
    assert read(path, slide)

    @settings(max_examples=EXAMPLES, derandomize=True, database=None, deadline=None)
    @given(st.randoms(use_true_random=True))
    def attempt(random):
        for change in (in_bytes, in_structure):
            path.write_bytes(change(random, valid))
            with suppress(WsikitError):
                read(path, slide)

    attempt()
