import csv
import json

import numpy as np
import pytest
from PIL import Image

from tests import builders
from wsikit.cohorts.inputs import collect_inputs
from wsikit.pipeline.tiles import tile
from wsikit.slides.discovery import find_slides

PIXELS = builders.tissue_on_glass((600, 400), (200, 0, 400, 200))
HERE_AT_200_PX = "--workers", 0, "--tile-size", 200


def rows_of(out):
    with (out / "tiles.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_tiles_are_the_tissue_and_their_table_is_an_input(cli, tmp_path):
    builders.write_svs(tmp_path / "in/a.svs", PIXELS)
    (tmp_path / "in/deep").mkdir()
    builders.write_ome_tiff(tmp_path / "in/deep/a.tif", PIXELS)
    (tmp_path / "t.csv").write_text(
        "path,label,patient,age\nin/deep/a.tif,x,007,61\nin/a.svs,y,8,\n"
    )
    out = tmp_path / "in/out"
    assert cli("tile", tmp_path / "t.csv", "--out", out, *HERE_AT_200_PX).status == 0
    rows = rows_of(out)
    assert [(row["source_x"], row["source_y"]) for row in rows] == [
        ("200.0", "0.0"),
        ("400.0", "0.0"),
    ] * 2
    assert np.array_equal(Image.open(out / rows[1]["path"]), PIXELS[:200, 400:])
    tiles = collect_inputs([out / "tiles.csv"])
    assert len(tiles) == 4
    first = tiles[0]
    assert (first.label, first.patient, first.slide) == ("x", "007", "in/deep/a.tif")
    assert (first.mpp, first.region, first.extra["age"]) == (0.5, None, "61")
    assert len(find_slides(tmp_path / "in")) == 2


@pytest.mark.parametrize(("options", "labels"), [((), ["T"]), (("--outside", "N"), ["T", "N"])])
def test_outlines_label_the_tissue_tiles(cli, tmp_path, options, labels):
    builders.write_svs(tmp_path / "a.svs", PIXELS)
    outline = {"type": "Polygon", "coordinates": [[[0, 0], [400, 0], [400, 400], [0, 400]]]}
    feature = {"geometry": outline, "properties": {"classification": {"name": "T"}}}
    (tmp_path / "a.json").write_text(json.dumps(feature))
    (tmp_path / "t.csv").write_text("path,annotation\na.svs,a.json\n")
    cli("tile", tmp_path / "t.csv", "--out", tmp_path, *HERE_AT_200_PX, *options)
    assert [row["label"] for row in rows_of(tmp_path)] == labels


def test_each_input_has_its_own_outcome(cli, tmp_path):
    builders.write_svs(tmp_path / "blank.svs", builders.glass((300, 300)))
    builders.corrupt_tile(builders.write_svs(tmp_path / "hurt.svs", PIXELS), (520, 0))
    builders.write_svs(tmp_path / "no-mpp.svs", PIXELS, mpp=None)
    builders.write_image(tmp_path / "photo.jpg", size=(400, 200))
    call = cli("tile", tmp_path, "--out", tmp_path / "out", *HERE_AT_200_PX, "--format", "jpg")
    assert call.status == 1
    outcomes = [line.split(": ")[1] for line in call.out.splitlines()[:4]]
    assert outcomes == ["no_tissue, 0 tiles", "partial, 1 tiles", "failed, 0 tiles", "ok, 2 tiles"]
    assert "--mpp" in call.err
    assert [row["mpp"] for row in rows_of(tmp_path / "out")] == ["0.5", "", ""]


def test_a_labelled_image_gets_no_mask_and_no_tile_of_mostly_padding(cli, tmp_path):
    builders.write_image(tmp_path / "a.png", builders.glass((420, 200)))
    (tmp_path / "t.csv").write_text("path,label\na.png,glass\n")
    cli("tile", tmp_path / "t.csv", "--out", tmp_path, *HERE_AT_200_PX)
    assert [row["label"] for row in rows_of(tmp_path)] == ["glass"] * 2


def test_nothing_is_overwritten(cli, tmp_path):
    (tmp_path / "tiles.csv").write_text("mine")
    assert cli("tile", builders.write_image(tmp_path / "a.png"), "--out", tmp_path).status == 2
    assert (tmp_path / "tiles.csv").read_text() == "mine"


def test_an_interrupted_run_leaves_nothing(tmp_path):
    class Interrupting:
        def advance(self, *_):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tile([builders.write_image(tmp_path / "a.png")], tmp_path / "out", progress=Interrupting())
    assert not list((tmp_path / "out").iterdir())
