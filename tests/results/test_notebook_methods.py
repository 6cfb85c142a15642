import base64
import io
import json
import re

import numpy as np
import pandas as pd
import pytest
import tifffile
from matplotlib.figure import Figure
from PIL import Image

import wsikit
from wsikit.errors import UsageError
from wsikit.results.units import format_area
from wsikit.slides.synthetic import write_slide


@pytest.fixture(scope="module")
def scores(tmp_path_factory, tiny_model):
    path = tmp_path_factory.mktemp("slide") / "<b>$\\a{$&.svs"
    return wsikit.predict(write_slide(path, (1536, 1152)), tiny_model)


def test_everything_shows_a_picture_under_an_escaped_name(scores, tmp_path):
    slide = wsikit.open_slide(scores.plan.sample.path)
    custom = scores.with_values(scores.values[:, 0])
    stored = scores.save(tmp_path / "a.zarr"), custom.save(tmp_path / "b.zarr")
    for shown in (slide, wsikit.find_tissue(slide), scores.plan, scores, custom, *stored):
        page = shown._repr_html_()
        assert "<b>" not in page
        content = base64.b64decode(re.search('base64,(.*?)"', page)[1])
        assert np.asarray(Image.open(io.BytesIO(content))).std() > 10


def test_a_plot_lies_where_its_tiles_do(scores):
    axes = (figure := Figure()).subplots(1, 2)
    assert scores.plot("tumor", ax=axes[1]) is figure
    shown = axes[1].images[1]
    box = scores.map.box
    np.testing.assert_array_equal(shown.get_array().filled(np.nan), scores.map.probability("tumor"))
    assert (list(shown.get_extent()), shown.get_clim()) == ([0, box.width, box.height, 0], (0, 1))
    labels = [text.get_text() for text in scores.plot().axes[0].get_legend().texts]
    assert f"tumor, {format_area(scores.areas['tumor'], 'mm2')}" in labels
    assert scores.plot()._repr_png_().startswith(b"\x89PNG")
    with pytest.raises(UsageError, match="Did you mean 'tumor'"):
        scores.plot("tumour")


def test_own_values_are_saved_reopened_and_exported(scores, tmp_path):
    values = scores.boxes_level0[:, :2] * (-1, 1e-12)
    values[0, 0] = np.nan
    custom = scores.with_values(values, names=["x", "y"])
    result = wsikit.open_result(custom.save(tmp_path / "own.zarr").path)
    assert (result.label, result.to_frame().equals(custom.to_frame())) == (None, True)
    assert result.plot().axes[0].images[1].get_clim()[0] == np.nanmin(values)
    for index, table in enumerate((custom, result)):
        for suffix in ("csv", "geojson", "tif"):
            table.export(tmp_path / f"{index}.{suffix}")
        np.testing.assert_allclose(pd.read_csv(tmp_path / f"{index}.csv")[["x", "y"]], values, 1e-6)
        tiles = json.loads((tmp_path / f"{index}.geojson").read_text())["features"]
        assert [list(tile["properties"]["measurements"]) for tile in tiles[:2]] == [
            ["y"],
            ["x", "y"],
        ]
        assert np.nanmin(tifffile.imread(tmp_path / f"{index}.tif")) == np.nanmin(values)
    with pytest.raises(UsageError, match="overwrite=True"):
        scores.export(tmp_path / "0.csv")
    with pytest.raises(UsageError, match="one row for each"):
        scores.with_values(values[1:])


def test_a_slide_with_no_tissue_still_shows_itself(tiny_model, tmp_path):
    Image.new("RGB", (900, 700), "white").save(tmp_path / "glass.png")
    scores = wsikit.predict(tmp_path / "glass.png", tiny_model, mpp=0.5)
    assert (scores.status, len(scores.to_frame())) == ("no_tissue", 0)
    assert all(shown._repr_html_() for shown in (scores, scores.plan, scores.with_values([])))
    assert scores.plot()._repr_png_() != scores.plot("tumor")._repr_png_()
