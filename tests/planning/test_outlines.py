import gzip
import json

import pytest

from tests.builders import tissue_on_glass, write_svs
from tests.pipeline.running import IN_PROCESS, run
from tests.tiling.drawing import feature, square
from wsikit.cohorts.samples import Sample
from wsikit.errors import WsikitError
from wsikit.pipeline.embed import embed
from wsikit.planning.outlines import outlined_tiles
from wsikit.planning.selection import select
from wsikit.slides.opening import open_slide
from wsikit.tiling.grid import TileSpec


@pytest.mark.parametrize(
    "name",
    ["N\u00e9.annotations", "Ne\u0301.geojson.gz", "n\u00e9.svs.JSON.GZ", "N\u00e9.xml.gz"],
)
def test_a_folder_of_outlines_is_searched_for_every_format(tmp_path, name):
    for file in (name, "N\u00e9.svs", "N\u00e9.tar.gz"):
        (tmp_path / file).touch()
    [sample] = select(tmp_path / "N\u00e9.svs", tmp_path).samples
    assert sample.annotation.samefile(tmp_path / name)


def test_outlines_that_hold_no_tissue_fail_the_slide(tiny_model, tmp_path):
    slide = write_svs(tmp_path / "a.svs", tissue_on_glass((2400, 1600), (1024, 512, 512, 512)))
    outlines = tmp_path / "a.geojson.gz"
    outlines.write_bytes(gzip.compress(json.dumps(feature("T", square(256, 128, 128))).encode()))
    rows = [
        *run(slide, tiny_model, tmp_path / "classified", region=outlines),
        *embed(slide, str(tiny_model.folder), tmp_path / "embedded", region=outlines, **IN_PROCESS),
    ]
    assert [(row.status, "hold no tissue" in row.error) for row in rows] == [("failed", True)] * 2


def tile_labels(folder, ring):
    pixels = tissue_on_glass((2100, 1500), (300, 300, 1200, 900))
    path = write_svs(folder / "a.svs", pixels)
    (folder / "a.geojson").write_text(json.dumps(feature("Tumor", ring)))
    sample = Sample(path, "a", annotation=folder / "a.geojson")
    with open_slide(path) as slide:
        return outlined_tiles(slide, sample, TileSpec((150, 150), mpp=0.5), outside="normal")[1]


@pytest.mark.parametrize(
    ("ring", "cause"),
    [
        (square(0.14, 0.2, 0.3, 0.6), "from 0 to 1"),
        (square(14, 20, 30, 60), "hold no tissue"),
        (square(150, 150, 300, 450), "were µm"),
    ],
)
def test_outlines_in_other_units_do_not_make_the_tumour_normal(tmp_path, ring, cause):
    with pytest.raises(WsikitError, match=cause):
        tile_labels(tmp_path, ring)


@pytest.mark.parametrize(
    ("ring", "tiles"), [(square(0, 0, 900, 1500), 24), (square(400, 400, 4), 0)]
)
def test_a_loose_outline_and_a_tiny_one_are_taken(tmp_path, ring, tiles):
    assert tile_labels(tmp_path, ring).count("Tumor") == tiles
