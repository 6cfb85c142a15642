import gzip
import json

import pytest

from tests.builders import tissue_on_glass, write_svs
from tests.pipeline.running import IN_PROCESS, run
from tests.tiling.drawing import feature, square
from wsikit.pipeline.embed import embed
from wsikit.planning.selection import select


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
