import base64
import io
import re

import numpy as np
import pytest
from PIL import Image
from scipy.ndimage import gaussian_filter

from tests.builders import corrupt_tile, tissue_on_glass, write_svs
from tests.pipeline.running import run, small_slide, summary
from wsikit.results.units import format_area


@pytest.fixture(scope="module")
def cohort(tmp_path_factory, tiny_model):
    root = tmp_path_factory.mktemp("cohort")
    size = (640, 640), (0, 0, 384, 640)
    sharp = tissue_on_glass(*size)
    inked = sharp.copy()
    inked[:, 480:560] = 20, 60, 170
    write_svs(root / "sharp.svs", sharp)
    write_svs(root / "soft.svs", gaussian_filter(sharp, (3, 3, 0)))
    write_svs(root / "inked.svs", inked)
    write_svs(root / "pale.svs", tissue_on_glass(*size, strength=0.28))
    corrupt_tile(small_slide(root / "torn.svs"), (10, 10))
    lines = ["path,patient", "sharp.svs,007", "soft.svs,007", "inked.svs,<script>", "pale.svs,"]
    (root / "slides.csv").write_text("\n".join([*lines, "torn.svs,=1+1", "<b>lost.svs,1.10"]))
    return run(root / "slides.csv", tiny_model, root / "out"), root / "out"


def test_each_flaw_raises_its_own_flag(cohort):
    sharp, soft, inked, pale, torn = (row.header.flags for row in cohort[0][:5])
    assert (sharp, soft, inked) == ([], ["blur"], ["pen"])
    assert "stain far from target" in pale
    assert "unreadable tiles" in torn


def test_real_sharp_tissue_is_not_flagged_as_blurred(real_data, tiny_model, tmp_path):
    names = "CMU-1-Small-Region.svs", "OS-1-detail.ome.tif"
    for row in run([real_data / "slides" / name for name in names], tiny_model, tmp_path):
        assert row.header.quality["blurred_fraction"] < 0.15


def test_the_report_puts_failures_first_and_keeps_text_as_text(cohort):
    page = (cohort[1] / "report.html").read_text()
    order = re.findall(r'data-tags="\|status (\w+)', page)
    assert order == ["failed", "partial", "ok", "ok", "ok", "ok"]
    assert (page.count("<script>"), "<b>lost" in page) == (1, False)
    assert "&lt;script&gt;" in page
    pictures = [base64.b64decode(code) for code in re.findall(r'data-webp="(.*?)"', page)]
    assert [np.ptp(Image.open(io.BytesIO(picture))) > 50 for picture in pictures] == [True] * 5


def test_the_report_adds_up_the_tissue_that_was_not_examined(cohort):
    areas = [float(row["area_mm2_unexamined"] or 0) for row in summary(cohort[1])]
    words = f"{format_area(sum(areas), 'mm2')} on {np.count_nonzero(areas)} slides"
    assert words in (cohort[1] / "report.html").read_text("utf-8")


def test_patients_keep_their_ids_and_get_no_label_from_a_failed_slide(cohort):
    patients = {row["patient"]: row for row in summary(cohort[1], "patient-labels.csv")}
    assert patients.keys() == {"007", "<script>", "'=1+1", "1.10"}
    assert (patients["007"]["slides"], patients["1.10"]["label"]) == ("2", "")
    assert patients["<script>"]["label"] == cohort[0][2].label
