import colorsys
import re
from itertools import islice

import numpy as np
import pytest
import shapely
from PIL import Image

import wsikit
from tests.teaching.conftest import paint_bands
from wsikit.results.colours import all_colours, class_colours
from wsikit.results.pictures.blending import blended_thumbnail
from wsikit.results.wording import examined, headline


def everywhere(cli, row, out):
    yield from (row.describe(), headline(row.header), cli("info", row.result).out)
    yield from ((out / name).read_text() for name in ("summary.csv", "report.html"))


def test_every_result_of_an_untested_model_says_so(cli, teach, bands, tiny_model, tmp_path):
    session = teach(bands[0])
    paint_bands(session.slides[0])
    session.set_colour("tumor", (9, 99, 9))
    saved = session.save(tmp_path / "mine")
    [row] = wsikit.classify(bands[1], saved.folder, out := tmp_path / "out")
    assert all("not validated" in text for text in everywhere(cli, row, out))
    assert "not validated" in cli("info", saved.folder).out
    assert row.open().colours == session.colours
    assert re.search("has 3[34]% of the tissue", (out / "report.html").read_text())
    assert "not validated" in headline(wsikit.aggregate(out, "vote")[0].header)
    assert wsikit.predict(bands[1], tiny_model).header.flags == []


@pytest.mark.parametrize("region", [(128, 128, 512, 384), shapely.Point(600, 330).buffer(250)])
def test_a_regions_result_says_that_the_rest_was_not_examined(
    cli, bands, tiny_model, tmp_path, region
):
    [row] = wsikit.classify(bands[0], tiny_model, tmp_path, region=region)
    assert all("region only" in text for text in everywhere(cli, row, tmp_path))
    result = row.open()
    shape = shapely.box(128, 128, 640, 512) if isinstance(region, tuple) else region
    assert (examined(result.header.source) ^ shape).area < 0.001 * shape.area
    picture = blended_thumbnail(result, 800)
    frame = result.thumbnail.box
    x, y = np.subtract(shape.bounds[:1] + shape.centroid.coords[0][1:], frame[:2]) * 800 / frame[2]
    assert picture.getpixel((int(x), int(y))) == (0, 0, 0)
    assert Image.open(row.result.with_suffix(".png")).width > 800


def test_an_intricate_outline_keeps_the_header_small(bands, tiny_model):
    source = wsikit.plan_tiles(bands[0], tiny_model).source
    specks = shapely.buffer(shapely.points(np.random.default_rng(0).random((3000, 2)) * 600), 2)
    kept = source.outlined(shapely.union_all(specks))
    assert len(kept.outline) < 80_000
    assert shapely.intersects(examined(kept), specks).all()


def test_no_class_is_coloured_like_eosin_or_haematoxylin(tiny_model):
    card = tiny_model.card.model_copy(update={"classes": tuple(map(str, range(64)))})
    assert list(class_colours(card).values())[:5] == list(islice(all_colours(), 5))
    assert len(set(class_colours(card).values())) == 64
    for colour in class_colours(card).values():
        assert 20 < 360 * colorsys.rgb_to_hsv(*colour)[0] < 210
