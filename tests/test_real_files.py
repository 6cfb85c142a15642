"""Each real slide through each command: a right result, or a refusal that names the cause."""

import numpy as np
import pytest

from tests.pipeline.running import summary
from tests.tiny_models import write_tiny_model
from wsikit import open_result
from wsikit.slides.opening import open_slide
from wsikit.tiling.tissue import find_tissue

ZARR, SVS = "CMU-1-Small-Region.ome.zarr", "CMU-1-Small-Region.svs"
FIELD, KI67 = "OS-1-detail.ome.tif", "OS-2-ndpi.ome.tif"
COARSE, BLANK = "dicom-a/jpeg.dicom", "dicom-b/sm_image.dcm"
UNSCALED, INKED = "tcga-cr-7395-01a-01-ts1.svs", "tcga-green-pen.png"
DAPI = "test3-DAPI-2-(387).ndpi"
LOW_POWER, LILAC = "TCGA-A1-A0SB-low-power.jpg", "breast-frozen-section.jpg"

AT_A_RESOLUTION = {
    ZARR: "ok",
    SVS: "ok",
    FIELD: "ok",
    KI67: "ok",
    COARSE: "16.78 µm/px, too coarse",
    BLANK: "no_tissue",
    UNSCALED: "states no resolution",
    INKED: "states no resolution",
    DAPI: "fluorescence",
    LOW_POWER: "states no resolution",
    LILAC: "states no resolution",
}


@pytest.fixture
def slides(real_data):
    return real_data / "slides"


def run_folder(cli, command, slides, model, out, expected):
    """Check each file's status or cause, and give the results."""
    assert cli(command, slides, "--model", model.folder, "--out", out, "--workers", 0).status == 1
    rows = {row["path"].removeprefix(f"{slides}/"): row for row in summary(out)}
    assert rows.keys() == expected.keys()
    for name, row in rows.items():
        assert expected[name] in (row["error"] or row["status"]), name
        assert not (row["error"] and row["label"]), name
    return {name: open_result(out / row["result"]) for name, row in rows.items() if row["result"]}


def test_info_and_check_know_every_file(cli, slides, tmp_path):
    call = cli("info", slides)
    assert call.status == 0
    assert all(name in call.out for name in AT_A_RESOLUTION)
    assert (call.out.count("fluorescence"), call.out.count("not stated")) == (1, 4)
    rows = (f"{slides / name},{'ab'[number % 2]}" for number, name in enumerate(AT_A_RESOLUTION))
    (tmp_path / "labels.csv").write_text("\n".join(["path,label", *rows]))
    call = cli("check", tmp_path / "labels.csv")
    assert all(name in call.out + call.err for name in (f"{DAPI} (fluorescence)", UNSCALED, INKED))


@pytest.mark.parametrize(
    ("name", "mpp", "glass", "share", "pen"),
    [(LILAC, 0.69, (220, 207, 223), 0.28, 0), (LOW_POWER, 4, (245, 245, 245), 0.46, 0.035)],
)
def test_tinted_glass_is_not_tissue_and_blood_is_not_pen(slides, name, mpp, glass, share, pen):
    with open_slide(slides / name, mpp=mpp) as slide:
        tissue = find_tissue(slide)
    assert tissue.glass == pytest.approx(glass, abs=3)
    assert (tissue.mask.mean(), tissue.pen_fraction) == pytest.approx((share, pen), abs=0.008)


def test_tile_cuts_what_it_can(cli, slides, tmp_path):
    call = cli("tile", slides, "--out", tmp_path, "--format", "jpg")
    for name, outcome in (AT_A_RESOLUTION | {INKED: "ok"}).items():
        assert any(name in line and outcome in line for line in (call.out + call.err).splitlines())
    zarr, svs = (
        [
            (tmp_path / row["path"]).read_bytes()
            for row in summary(tmp_path, "tiles.csv")
            if row["source"].endswith(name)
        ]
        for name in (ZARR, SVS)
    )
    assert len(svs) > 50
    assert zarr == svs


def test_classify_labels_only_h_and_e_and_both_copies_alike(cli, slides, tiny_model, tmp_path):
    expected = AT_A_RESOLUTION | {KI67: "immunostain"}
    results = run_folder(cli, "classify", slides, tiny_model, tmp_path / "out", expected)
    zarr, svs = results[ZARR], results[SVS]
    assert (zarr.label, zarr.areas) == (svs.label, pytest.approx(svs.areas))
    np.testing.assert_allclose(zarr.grid.boxes_level0, svs.grid.boxes_level0)
    np.testing.assert_allclose(zarr.probabilities, svs.probabilities, atol=1e-4)
    for number, result in enumerate(results.values()):
        for suffix in "csv", "geojson", "tif":
            assert cli("export", result.path, "--out", tmp_path / f"{number}.{suffix}").status == 0
        assert len(summary(tmp_path, f"{number}.csv")) == result.header.tiles


def test_a_whole_image_model_takes_only_the_two_fields(cli, slides, tmp_path):
    model = write_tiny_model(tmp_path / "model", scale="whole_image")
    expected = dict.fromkeys(AT_A_RESOLUTION, "is a whole slide")
    expected |= {FIELD: "ok", INKED: "ok", DAPI: "fluorescence"}
    results = run_folder(cli, "classify", slides, model, tmp_path / "out", expected)
    assert "pen" in results[INKED].header.flags


def test_embed_takes_the_immunostain_and_flags_it(cli, slides, tiny_model, tmp_path):
    results = run_folder(cli, "embed", slides, tiny_model, tmp_path, AT_A_RESOLUTION)
    assert [name for name in results if "not H&E" in results[name].header.flags] == [KI67]
    np.testing.assert_allclose(results[ZARR].features[:], results[SVS].features[:], atol=1e-4)


@pytest.mark.parametrize(
    ("name", "normalize_cause", "explain_cause"),
    [
        (SVS, None, None),
        (FIELD, None, None),
        (KI67, "immunostain", "immunostain"),
        (COARSE, "no eosin", "too coarse"),
        (BLANK, "too little stained tissue", "no tissue"),
        (UNSCALED, None, "--mpp"),
        (INKED, None, "--mpp"),
        (DAPI, "fluorescence", "fluorescence"),
    ],
)
def test_normalize_and_explain_draw_or_say_why_not(
    cli, slides, tiny_model, tmp_path, name, normalize_cause, explain_cause
):
    for command, cause, *options in (
        ("normalize", normalize_cause),
        ("explain", explain_cause, "--model", tiny_model.folder, "--top", 1),
    ):
        call = cli(
            command, slides / name, "--out", picture := tmp_path / f"{command}.png", *options
        )
        assert (call.status, picture.exists()) == ((1, False) if cause else (0, True))
        assert (cause or "") in call.err
