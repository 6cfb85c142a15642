"""Rows for outlines and cores, through the command."""

import json
import math
import shutil

import numpy as np
import pandas as pd
import pytest
import shapely
from PIL import Image

import wsikit
from tests.builders import glass, write_tiff
from tests.results.measures.arrays import Microarray
from wsikit.errors import UsageError, WsikitError
from wsikit.slides.synthetic import tissue_pixels

LEFT = shapely.box(0, 0, 256, 512)
RIGHT = shapely.box(256, 0, 768, 512)
BOX = ((0, 0), (256, 0), (256, 512), (0, 512))


def feature(shape, name=None, label=None):
    properties = {"objectType": "annotation", "name": name, "classification": label}
    return {"type": "Feature", "geometry": shape.__geo_interface__, "properties": properties}


def geojson(path, *features):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    return path


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tiny_model):
    """Slides with tumour in LEFT, stroma in RIGHT, and then glass. They are deleted once run."""
    folder = tmp_path_factory.mktemp("parts")
    bands = [tissue_pixels((256, 512), "tumor"), tissue_pixels((512, 512), "stroma")]
    for name in "ab":
        pixels = np.hstack([*bands, glass((512, 512))])
        write_tiff(folder / "slides" / f"{name}.tif", pixels if name == "a" else pixels[::-1])
    slide = folder / "slides" / "a.tif"
    run = {"stain": "none", "workers": 0}
    wsikit.classify(slide.parent, tiny_model, folder / "both", **run)
    wsikit.classify(slide, tiny_model, folder / "one", **run)
    wsikit.classify(slide, tiny_model, folder / "left", region=LEFT, **run)
    shutil.rmtree(slide.parent)
    return folder


def test_each_outline_gets_a_row_with_its_name_and_class(folder, tmp_path, cli):
    two_pieces = shapely.box(0, 0, 100, 100) | shapely.box(500, 0, 600, 100)
    outlines = geojson(
        tmp_path / "a.geojson",
        feature(LEFT, "=core", "Tumor"),
        feature(shapely.box(256, 0, 1280, 512), label="Stroma"),
        feature(two_pieces, "pair", "Tumor"),
        feature(shapely.box(1000, 0, 1200, 200), "bare"),
        feature(shapely.Point(5, 5), "mitosis"),
    )
    out = tmp_path / "m.csv"
    call = cli("measure", folder / "one", "--out", out, "--region", outlines, "--hot-spot-mm", 0.1)
    assert (call.status, call.out.splitlines()[0]) == (0, "4 regions")
    assert "Left out of a.geojson: 1 point." in call.err
    table = pd.read_csv(out)
    assert list(table.region) == ["'=core", "outline 2", "pair", "bare"]
    assert list(table.region_class.fillna("")) == ["Tumor", "Stroma", "Tumor", ""]
    assert list(table.status) == ["ok", "ok", "ok", "no_tissue"]
    assert list(table.share_tumor[:3]) == pytest.approx([1, 0, 0.5], abs=0.03)
    assert (table.x[0], table.y[0]) == (128, 256)
    summary = wsikit.read_summary(folder / "one").filter(like="area_")
    np.testing.assert_allclose(table[summary.columns][:2].sum(), summary.iloc[0], atol=1e-6)
    assert table["hot_spot_0.1mm_share_tumor"][0] == pytest.approx(1, abs=0.01)
    assert 0 < table["hot_spot_0.1mm_x_tumor"][0] < 256


ASAP = (
    '<ASAP_Annotations><Annotations><Annotation Name="front" Type="Polygon" PartOfGroup="Tumor">'
    + "".join(f'<Coordinate Order="{n}" X="{x}" Y="{y}"/>' for n, (x, y) in enumerate(BOX))
    + "</Annotation></Annotations></ASAP_Annotations>"
)
IMAGESCOPE = (
    '<Annotations><Annotation Name="Tumor"><Regions><Region Type="0" Text="front"><Vertices>'
    + "".join(f'<Vertex X="{x}" Y="{y}"/>' for x, y in BOX)
    + "</Vertices></Region></Regions></Annotation></Annotations>"
)


@pytest.mark.parametrize("xml", [ASAP, IMAGESCOPE])
def test_outlines_in_xml_keep_their_names(folder, tmp_path, xml):
    (tmp_path / "a.xml").write_text(xml)
    [row] = wsikit.measure(folder / "one", region=tmp_path / "a.xml").itertuples()
    assert (row.region, row.region_class) == ("front", "Tumor")
    assert row.area_mm2_tumor == pytest.approx(0.128 * 0.256, rel=0.03)


def test_a_folder_of_outlines_is_paired_by_name_and_a_slide_with_none_says_so(folder, tmp_path):
    file = geojson(tmp_path / "outlines" / "b.geojson", feature(LEFT), feature(RIGHT))
    table = wsikit.measure(folder / "both", region=file.parent)
    assert list(table.slide.str[-5:]) == ["a.tif", "b.tif", "b.tif"]
    assert list(table.status) == ["no outlines", "ok", "ok"]
    assert table.filter(like="area_").iloc[0].isna().all()
    with pytest.raises(UsageError, match="outlines one slide, and there are 2"):
        wsikit.measure(folder / "both", region=file)
    with pytest.raises(WsikitError, match=r"no outlines for .*a\.tif, such as a\.geojson"):
        wsikit.measure(folder / "one", region=file.parent)
    with pytest.raises(UsageError, match="Give one of them"):
        wsikit.measure(folder / "both", region=file.parent, cores=True)


def test_outlines_of_another_slide_are_refused(folder, tmp_path):
    file = geojson(tmp_path / "a.geojson", feature(shapely.box(5000, 5000, 6000, 6000)))
    with pytest.raises(WsikitError, match="Check that they belong together"):
        wsikit.measure(folder / "one", region=file)


def test_a_folders_only_file_is_refused_for_its_own_fault(folder, tmp_path):
    file = geojson(tmp_path / "b.geojson", feature(shapely.box(5000, 5000, 6000, 6000)))
    with pytest.raises(WsikitError, match=r"b\.geojson .* Check that they belong together"):
        wsikit.measure(folder / "both", region=file.parent)


def test_an_outline_beyond_what_was_classified_has_no_figures(folder, tmp_path):
    file = geojson(tmp_path / "a.geojson", feature(LEFT), feature(RIGHT), feature(LEFT | RIGHT))
    table = wsikit.measure(folder / "left", region=file)
    assert list(table.status) == ["ok", "not classified", "not classified"]
    assert table.filter(like="area_")[1:].isna().all(axis=None)


def test_a_slide_that_is_no_array_is_refused_and_nothing_is_written(folder, tmp_path, cli):
    call = cli("measure", folder / "one", "--out", tmp_path / "m.csv", "--cores")
    assert call.status != 0
    assert "a.tif does not look like a tissue microarray" in " ".join(call.err.split())
    assert not list(tmp_path.iterdir())


def test_an_array_has_a_row_for_each_place_and_a_picture(tmp_path, tiny_model, cli):
    array = Microarray(2, 4, diameter=0.36, pitch=(0.52, 0.52), missing={"A2"}, broken={"B3"})
    pixels = array.pixels(tissue_pixels((256, 256), "stroma"), mpp=0.5)
    x, y = (array.centres["B1"] * 2000).astype(int) - 448
    core = pixels[y : y + 896, x : x + 896]
    is_tissue = (core != 244).any(axis=2)
    core[is_tissue] = np.tile(tissue_pixels((128, 128), "tumor"), (7, 7, 1))[is_tissue]
    write_tiff(tmp_path / "slides" / "tma.tif", pixels, tile=(256, 256))
    write_tiff(tmp_path / "slides" / "whole.tif", tissue_pixels((512, 512), "stroma"))
    wsikit.classify(tmp_path / "slides", tiny_model, tmp_path / "out", stain="none", workers=0)

    call = cli("measure", tmp_path / "out", "--out", tmp_path / "m.csv", "--cores")
    assert (call.status, call.out.splitlines()[0]) == (0, "8 cores")
    table = pd.read_csv(tmp_path / "m.csv")
    assert list(table.region[:8]) == array.names
    assert list(table.status) == ["ok", "missing", *["ok"] * 6, "no array"]
    cores = table[:8].set_index("region")
    assert list(cores.index[cores["flags"].fillna("").str.contains("broken core")]) == ["B3"]
    assert list(cores.index[cores.share_tumor > 0.5]) == ["B1"]
    assert cores.filter(like="area_").loc["A2"].isna().all()
    assert cores.filter(like="area_").loc["A1"].sum() == pytest.approx(math.pi * 0.18**2, rel=0.15)
    assert min(Image.open(tmp_path / "m-tma.png").size) > 500
