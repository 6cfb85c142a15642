"""Classes that are taught from a few clicks, on a section of small and of large nuclei."""

import json

import numpy as np
import pandas as pd
import pytest

import wsikit
from tests.builders import write_tiff
from tests.drawn_nuclei import draw_nuclei
from wsikit.errors import UsageError
from wsikit.results.corrections.file import undo_correction
from wsikit.results.corrections.nuclei import add_nucleus, teach_nucleus


@pytest.fixture
def result(tmp_path):
    """Nuclei that are larger on the right, and positive at random."""
    pixels = draw_nuclei((320, 320), lambda x, y, rng: rng.choice([0, 3])).pixels
    stretched = np.repeat(pixels, np.resize([1, 2], 320), axis=1)
    slide = write_tiff(tmp_path / "a.tif", np.hstack([pixels, stretched]), tile=(256, 256))
    [row] = wsikit.find_nuclei(slide, tmp_path / "out", workers=0)
    return row.open()


def test_a_few_clicks_sort_every_nucleus_and_reach_the_exports(result, tmp_path):
    frame = result.to_frame()
    # All the examples of one class are positive, which must not be what is learnt.
    small = frame[(frame.x < 320) & (frame.positive == 0)].iloc[::8]
    large = frame[(frame.x > 320) & (frame.positive == 1)].iloc[::8]
    for x, y in small[["x", "y"]].to_numpy():
        teach_nucleus(result, x, y, "=small", publish=False)
    assert result.to_frame()["class"].notna().sum() == len(small)
    for x, y in large[["x", "y"]].to_numpy():
        teach_nucleus(result, x, y, "large", publish=False)
    add_nucleus(result, 48, 48, "positive", publish=False)

    taught = wsikit.open_result(result.path).to_frame()
    assert taught["class"].isna().tolist() == (taught.edited == 1).tolist()
    assert ((taught["class"] == "large") == (taught.x > 320)).mean() > 0.93

    for file_format in ("csv", "parquet", "geojson"):
        wsikit.export(result.path, tmp_path / f"a.{file_format}", file_format)
    assert set(pd.read_csv(tmp_path / "a.csv")["class"].dropna()) == {"'=small", "large"}
    assert pd.read_parquet(tmp_path / "a.parquet")["class"].tolist() == taught["class"].tolist()
    features = json.loads((tmp_path / "a.geojson").read_text())["features"]
    classes = [feature["properties"]["classification"].get("names") for feature in features]
    assert ["large", "3+"] in classes

    x, y = frame[frame.x > 600].iloc[0][["x", "y"]]
    teach_nucleus(result, x, y, " =SMALL ")
    assert result.nuclei.classes[result.nuclei.at(x, y)] == 0
    undo_correction(result)
    assert result.nuclei.classes[result.nuclei.at(x, y)] == 1
    with pytest.raises(UsageError, match="taken"):
        teach_nucleus(result, x, y, "Positive")
