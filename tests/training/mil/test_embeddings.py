import pandas as pd
import pytest

import wsikit
from tests.builders import tissue_on_glass, write_svs
from tests.feature_files import contents
from wsikit.errors import WsikitError
from wsikit.results.header import write_header

SETTINGS = {"mode": "mil", "folds": 2, "slide_pooling": "mean", "workers": 0, "stain": "none"}
SETTINGS |= {"tile_size": 128, "target_mpp": 0.5}


def write_slide(folder, number, seed):
    pixels = tissue_on_glass((640, 640), kind=["tumor", "stroma"][number % 2], seed=seed)
    return write_svs(folder / f"{number}.svs", pixels)


def test_a_folder_of_features_is_written_to_only_to_add_slides(tiny_model, tmp_path):
    slides = [write_slide(tmp_path, number, number) for number in range(7)]
    table = pd.DataFrame({"path": slides, "label": list("abababa"), "patient": list("pqrstuv")})
    features = tmp_path / "features"
    wsikit.embed(slides[:6], tiny_model, features, tile_px=128, stain="none", workers=0)
    before = contents(features)

    def train(rows, out):
        wsikit.train(rows, tiny_model, tmp_path / out, features=features, **SETTINGS)

    train(table[:6], "first")
    assert contents(features) == before

    write_slide(tmp_path, 0, seed=99)
    with pytest.raises(WsikitError, match="the file has changed"):
        train(table, "failed")
    assert contents(features) == before

    train(table[1:], "more")
    assert pd.read_csv(features / "summary.csv")["status"].tolist() == ["ok"] * 7
    for path, content in before.items():
        assert ".zarr" not in str(path.parent) or not content or path.read_bytes() == content


def test_an_earlier_releases_features_are_checked_and_left_as_they_are(tiny_model, tmp_path):
    slides = [write_slide(tmp_path, number, number) for number in range(4)]
    table = pd.DataFrame({"path": slides, "label": list("abab")})
    features = tmp_path / "features"
    rows = wsikit.embed(slides, tiny_model, features, tile_px=128, stain="none", workers=0)
    for row in rows:
        del row.header.provenance.recorded["reading"]
        write_header(row.result, row.header)
    before = contents(features)
    wsikit.train(table, tiny_model, tmp_path / "out", features=features, **SETTINGS)
    assert contents(features) == before

    misread = row.header.source.model_copy(update={"size_level0": (640, 320)})
    write_header(row.result, row.header.model_copy(update={"source": misread}))
    with pytest.raises(WsikitError, match=r"3\.svs: .* size or resolution"):
        wsikit.train(table, tiny_model, tmp_path / "again", features=features, **SETTINGS)
