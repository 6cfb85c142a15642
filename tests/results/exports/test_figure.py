import re
from xml.etree import ElementTree

import numpy as np
import pytest
import shapely
from PIL import Image

import wsikit
from tests.builders import write_tiff
from tests.results.making import MEAN_POOLED, TISSUES, make_card, write_result
from wsikit.results.flags import Flag
from wsikit.results.header import Source
from wsikit.results.maps.tissue_map import Mark
from wsikit.slides.fingerprint import fingerprint

SVG = "{http://www.w3.org/2000/svg}"


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return write_result(tmp_path_factory.mktemp("stored") / "a.zarr")


def texts_of(path):
    return [text.text for text in ElementTree.parse(path).iter(f"{SVG}text")]


def test_a_figure_has_the_size_and_the_dpi_that_were_asked_for(cli, stored, tmp_path):
    out = tmp_path / "a.png"
    arguments = "--format", "figure", "--size-mm", "101.6x127", "--dpi", "150"
    assert cli("export", stored.path, "--out", out, *arguments).status == 0
    with Image.open(out) as picture:
        assert picture.size == (600, 750)
        assert picture.info["dpi"] == pytest.approx((150, 150), abs=0.1)


def test_a_pdf_is_as_wide_as_asked_and_is_the_same_each_time(stored, tmp_path):
    for _ in range(2):  # Other bytes would need overwrite=True.
        stored.export(tmp_path / "a.pdf", size_mm=127, dpi=72)
    assert re.search(rb"/MediaBox \[ 0 0 360 ", (tmp_path / "a.pdf").read_bytes())


def test_an_svg_has_lines_for_outlines_and_text_for_names_areas_and_doubts(tmp_path):
    card = make_card(TISSUES, classes=["background", "<b>$x^$ & co", "tumor"])
    result = write_result(tmp_path / "a.zarr", card=card, flags=(Flag.NOT_VALIDATED,))
    result.marks = [Mark(shapely.box(620, 140, 820, 340), excludes=True)]
    result.export(tmp_path / "a.svg", dpi=72)
    texts = texts_of(tmp_path / "a.svg")
    assert {"tumor, 0.015 mm²", "excluded by hand, 0.010 mm²", "100 µm"} <= set(texts)
    assert any(text.startswith("<b>$x^$ & co, ") for text in texts)
    assert "edited by hand" in " ".join(texts)
    assert "not validated" in " ".join(texts)
    paths = ElementTree.parse(tmp_path / "a.svg").iter(f"{SVG}path")
    assert any("fill: none; stroke: #d55e00" in path.get("style", "") for path in paths)


def test_the_legend_names_no_absent_class_but_the_one_that_is_looked_for(tmp_path):
    result = write_result(tmp_path / "a.zarr", card=make_card(TISSUES, positive_class="tumor"))
    result.marks = [Mark(shapely.box(0, 0, 2000, 2000), "necrosis")]
    result.export(tmp_path / "a.svg", dpi=72)
    listed = [text for text in texts_of(tmp_path / "a.svg") if text.endswith("mm²")]
    assert [text.partition(",")[0] for text in listed] == ["tumor", "necrosis"]


def test_the_scale_bar_is_as_long_as_it_says(stored, tmp_path):
    stored.export(tmp_path / "a.png", size_mm=103.632, dpi=100)  # The picture is 400 px for 400 µm.
    is_black = (np.asarray(Image.open(tmp_path / "a.png"))[..., :3] < 40).all(axis=2)
    assert is_black[250:305].sum(axis=1).max() == pytest.approx(100, abs=1)


def test_a_figure_of_evidence_has_its_ramp_in_words(tmp_path):
    write_result(tmp_path / "a.zarr", card=MEAN_POOLED, kind="evidence").export(tmp_path / "a.svg")
    assert {"Evidence for tumor", "-4 against", "+4 for"} <= set(texts_of(tmp_path / "a.svg"))


def test_the_slide_itself_gives_the_pixels_while_it_is_there(cli, tmp_path):
    stripes = np.zeros((600, 800, 3), np.uint8)
    stripes[:, np.arange(800) % 8 < 4] = 255
    path = write_tiff(tmp_path / "a.tif", stripes, mpp=0.5)
    with wsikit.open_slide(path) as slide:
        source = Source.of(slide, "a.tif", fingerprint(path))
    result = write_result(tmp_path / "a.zarr", source=source)

    def contrast_and_words(name):
        call = cli("export", result.path, "--out", tmp_path / name, "--dpi", "120")
        grey = np.asarray(Image.open(tmp_path / name).convert("L"))
        return grey[50, 400:700].std(), call.out + call.err

    sharp, words = contrast_and_words("sharp.png")
    assert "thumbnail" not in words
    path.unlink()
    blurred, words = contrast_and_words("blurred.png")
    assert "thumbnail" in words
    assert sharp > 3 * blurred


def test_blank_glass_and_a_folder_give_figures(cli, tmp_path):
    write_result(tmp_path / "a.zarr")
    write_result(tmp_path / "b.zarr", keep=[]).export(tmp_path / "b.pdf", dpi=50)
    wsikit.export(tmp_path, tmp_path / "figures", "figure", size_mm=50.8, dpi=50)
    assert Image.open(tmp_path / "figures" / "a.png").width == 100


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--out a.png --size-mm 7x5", "from 40 to 2,000 mm"),
        ("--out a.png --size-mm nan", "from 40 to 2,000 mm"),
        ("--out a.png --size-mm wide", "like 180 or 180x120"),
        ("--out a.png --dpi 0", "--dpi must be"),
        ("--out a.png --size-mm 2000", "Lower --size-mm or --dpi"),
        ("--out a.csv --dpi 300", "only for --format figure"),
        ("--out a.jpg --format figure", "must end in .png, .pdf or .svg"),
    ],
)
def test_a_wrong_call_says_what_to_do(cli, stored, tmp_path, monkeypatch, arguments, words):
    monkeypatch.chdir(tmp_path)
    call = cli("export", stored.path, *arguments.split())
    assert (call.status, list(tmp_path.iterdir())) == (2, [])
    assert words in " ".join(call.err.split())
