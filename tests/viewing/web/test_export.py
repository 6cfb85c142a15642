import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
from PIL import Image

import wsikit
from wsikit.errors import UsageError
from wsikit.viewing.web.assets import ASSETS

RELEASED = Path(__file__).parents[2] / "released"
COMMENT = "Mrs Smith's second biopsy"


def content(site):
    """The names and bytes of all files but the page's own."""
    files = [file for file in site.rglob("*") if file.is_file() and file.name not in ASSETS]
    return b"".join(bytes(file.relative_to(site)) + file.read_bytes() for file in files).lower()


def data_of(file):
    return json.loads(file.read_text().removeprefix("deliver(").removesuffix(");\n"))


def test_an_export_names_nobody_and_its_key_lies_outside_it(cli, out, tmp_path):
    wsikit.review(out / "smith.zarr", "accepted", COMMENT, reviewer="Dr Okafor")
    call = cli("export", out, "--format", "web", "--out", tmp_path / "site")
    assert "site.key.csv" in call.out + call.err
    fingerprint = wsikit.open_result(out / "smith.zarr").header.source.fingerprint
    for secret in ("smith", "jones", "onerror", "mrn-", "leeds", "clinic", "okafor", fingerprint):
        assert secret.encode() not in content(tmp_path / "site")

    codes = pd.read_csv(tmp_path / "site.key.csv", index_col="name").code
    rows = {row[0]: row[1:4] for row in data_of(tmp_path / "site/table.js")["rows"]}
    assert rows[codes["smith.scn"]] == [codes["mrn-17"], "tumor", "accepted"]
    assert rows[codes["jones.svs"]] == [codes["mrn-4"], "failed", ""]
    assert list(rows) == sorted(rows)
    assert (tmp_path / "site.key.csv").stat().st_mode & 0o077 == 0


def test_names_and_comments_are_kept_on_request(out, tmp_path):
    wsikit.review(out / "smith.zarr", comment=COMMENT)
    wsikit.export(out / "smith.zarr", tmp_path / "site", "web", keep_names=True, target_mpp=1)
    assert data_of(tmp_path / "site/table.js")["rows"][0][:2] == ["smith.scn", "mrn-17"]
    slide = data_of(tmp_path / "site/slides/1/slide.js")
    assert (slide["reviews"][0]["comment"], slide["levels"]) == (COMMENT, [1, 2])
    assert not (tmp_path / "site/slides/1/tiles/0").exists()
    assert not (tmp_path / "site.key.csv").exists()


def test_only_an_earlier_export_is_replaced_and_only_on_request(out, tmp_path):
    with pytest.raises(UsageError, match="holds other files"):
        wsikit.export(out, out, "web", overwrite=True)
    store = out / "smith.zarr"
    site = tmp_path / "site"
    wsikit.export(store, site, "web")
    first_key = (tmp_path / "site.key.csv").read_text()
    wsikit.export(store, site, "web", overwrite=True)
    assert len(list(site.glob("slides/*"))) == 1
    assert (tmp_path / "site.key.csv").read_text() != first_key

    (site / "letter.txt").write_text("Dear colleague")
    with pytest.raises(UsageError, match="no part of an export"):
        wsikit.export(store, site, "web", overwrite=True)
    shutil.rmtree(site)  # It was sent, and its key is still needed.
    with pytest.raises(UsageError, match=r"site\.key\.csv is of an earlier export"):
        wsikit.export(store, site, "web")


@pytest.mark.parametrize(
    "name",
    [path.name for path in (RELEASED / "format-2/results").iterdir() if path.name != "features"],
)
def test_every_kind_of_released_result_has_its_maps(name, tmp_path):
    source = shutil.copytree(RELEASED / "format-2/results" / name, tmp_path / name)
    wsikit.export(source, tmp_path / "site", "web")
    slides = [data_of(file) for file in tmp_path.glob("site/slides/*/slide.js")]
    mapped = [slide for slide in slides if slide.get("maps")]
    assert mapped
    for slide in mapped:
        folder = tmp_path / "site" / slide["files"]
        maps = [Image.open(folder / f"map-{n}.png") for n in range(len(slide["maps"]))]
        assert any(picture.getbbox() for picture in maps)


@pytest.mark.parametrize("name", ["models/probe", "models/survival", "reports/threshold"])
def test_a_report_keeps_its_figures_and_names_no_file_patient_or_site(name, tmp_path):
    source = shutil.copytree(RELEASED / "format-2" / name, tmp_path / "run")
    metrics = json.loads((source / "metrics.json").read_text())
    metrics["title"] = metrics["about"]["Data"] = "leeds.csv"
    metrics["held_out"] = None
    metrics["caveat"] = "This data shares 1 patient id. [mrn-17]"
    metrics["subgroups"] = {"site": {"Leeds": dict(metrics)}}
    metrics["findings"] += [
        {"level": "warning", "message": "Two files are copies.", "items": ["smith.png"]},
        {"level": "warning", "message": "Leeds has one class.", "items": [], "private": True},
    ]
    (source / "metrics.json").write_text(json.dumps(metrics))
    wsikit.export(source, tmp_path / "site", "web")

    page = (tmp_path / "site/index.html").read_text("utf-8")
    files = pd.read_csv(source / "predictions.csv").path
    for secret in ("leeds.csv", "Leeds", "mrn-17", "smith.png", "image/jpeg", *files):
        assert secret not in page
    figure = metrics.get("accuracy", metrics.get("c_index"))
    for kept in (f"{figure:.3f}", "Two files are copies.", "may not be held out", "more warning"):
        assert kept in page
    assert pd.read_csv(tmp_path / "site.key.csv", index_col="name").code["site: Leeds"] in page
