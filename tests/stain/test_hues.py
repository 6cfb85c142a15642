"""Immunostains get no label from a model of H&E."""

import itertools
from collections import defaultdict
from contextlib import suppress

import numpy as np
import pytest
import simplejpeg
import skimage.data
from PIL import Image
from scipy import ndimage

from tests import builders
from tests.pipeline.running import run, summary
from tests.planning.making import plan_sample
from tests.tiny_models import write_tiny_model
from wsikit.cohorts.samples import Sample
from wsikit.errors import WsikitError
from wsikit.models.folder import save_model
from wsikit.planning.options import TileOptions
from wsikit.slides.opening import open_slide
from wsikit.slides.synthetic import tissue_pixels
from wsikit.stain.hues import DAB, HAEMATOXYLIN, measure_hues
from wsikit.stain.macenko import StainFit

# As fitted on a real Ki67 slide.
COUNTERSTAIN = 0.80, 0.535, 0.271


def browned(pixels, share):
    """With DAB on this share of the area, after JPEG."""
    field = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=pixels.shape[:2]), 5)
    brown = (field > np.quantile(field, 1 - share))[..., None] * np.multiply(DAB, 1.2)
    stained = (pixels * np.exp(-brown)).astype(np.uint8)
    return simplejpeg.decode_jpeg(simplejpeg.encode_jpeg(stained, 80, colorsubsampling="420"))


def immunostain(share, kind="tumor", strength=0.7, blue=HAEMATOXYLIN):
    stains = np.outer((1, 0.2), blue)
    pixels = tissue_pixels((450, 450), kind, stains=stains, strength=strength)
    return browned(pixels, share)


def hues_of(pixels):
    return measure_hues(pixels[::3, ::3].reshape(-1, 3))


def crops(pixels, side=150):
    tops, lefts = (range(0, length - side + 1, side) for length in pixels.shape[:2])
    return [pixels[y : y + side, x : x + side] for y in tops for x in lefts]


def called_immunostain(images, photograph=False):
    """How many were, and how many had enough stain to be judged."""
    judged = list(filter(None, map(hues_of, images)))
    return sum(hues.is_immunostain(photograph=photograph) for hues in judged), len(judged)


def at_20x(path):
    with open_slide(path, mpp=0.5) as slide:
        return slide.thumbnail(int(max(slide.size_level0) * slide.mpp[0] / 0.5))


def test_other_stains_get_no_h_and_e_label_at_any_size(tiny_model, tmp_path):
    inputs = [
        builders.write_svs(tmp_path / "slide.svs", immunostain(0.03)),
        builders.write_image(
            tmp_path / "tile.png", skimage.data.immunohistochemistry()[:128, :128]
        ),
        builders.write_svs(tmp_path / "negative.svs", immunostain(0, blue=COUNTERSTAIN)),
        builders.write_svs(tmp_path / "melanin.svs", browned(tissue_pixels((450, 450)), 0.3)),
    ]
    slide, tile, negative, melanin = run(inputs, tiny_model, tmp_path / "out", mpp=0.5)
    assert all("brown of an immunostain" in row.error for row in (slide, tile))
    assert "blue with no eosin" in negative.error
    assert melanin.status == "ok"
    assert "immunostain" in run(inputs[0], tiny_model, tmp_path / "raw", stain="none")[0].error


@pytest.mark.parametrize(("organ", "status"), [("colon, H&E", "failed"), ("colon", "ok")])
def test_a_model_that_normalises_nothing_goes_by_its_card(tiny_model, tmp_path, organ, status):
    raw = tiny_model.preprocessing.model_copy(update={"stain": "none", "stain_target": None})
    card = tiny_model.card.model_copy(update={"preprocessing": raw, "organ": organ})
    model = save_model(tmp_path / "model", card, tiny_model.network().state_dict())
    slides = builders.write_svs(tmp_path / "a.svs", immunostain(0.1)), tmp_path / "b.svs"
    builders.write_svs(slides[1])
    assert [row.status for row in run(slides, model, tmp_path / "out")] == [status, "ok"]
    assert run(slides[0], model, tmp_path / "forced", stain="none")[0].status == status


def test_a_model_of_photographs_refuses_a_clear_immunostain(tmp_path):
    model = write_tiny_model(tmp_path / "model", scale="whole_image")
    image = builders.write_image(tmp_path / "a.png", skimage.data.immunohistochemistry())
    assert "immunostain" in run(image, model, tmp_path / "out")[0].error


def test_an_immunostain_is_taken_by_its_own_model_and_flagged_by_embed(cli, tiny_model, tmp_path):
    slide = builders.write_svs(tmp_path / "a.svs", immunostain(0.1))
    target = {"stain_target": StainFit(HAEMATOXYLIN, DAB, (1.0, 1.0))}
    preprocessing = tiny_model.preprocessing.model_copy(update=target)
    card = tiny_model.card.model_copy(update={"preprocessing": preprocessing})
    model = save_model(tmp_path / "model", card, tiny_model.network().state_dict())
    assert run(slide, model, tmp_path / "out")[0].status == "ok"
    assert "not H&E" in cli("embed", slide, "--model", model.folder, "--out", tmp_path / "e").out
    assert "immunostain" in cli("normalize", slide, "--out", tmp_path / "a.png").err


@pytest.mark.parametrize("share", [0, 0.003, 0.01, 0.9])
def test_made_immunostains_are_refused_however_little_is_brown(tiny_model, tmp_path, share):
    passed = 0
    for look in itertools.product(("tumor", "stroma", "lymphocytes"), (0.5, 1)):
        path = builders.write_svs(tmp_path / "a.svs", immunostain(share, *look))
        with suppress(WsikitError):
            passed += bool(len(plan_sample(Sample(path, "a"), tiny_model, TileOptions()).grid))
    assert passed == 0


def test_most_crops_of_real_immunostains_are_caught(real_data):
    ki67 = crops(at_20x(real_data / "slides/OS-2-ndpi.ome.tif"))
    colon = crops(skimage.data.immunohistochemistry())
    found = [
        called_immunostain(picture, as_photo)
        for picture in (ki67, colon)
        for as_photo in (False, True)
    ]
    assert found == [(35, 35), (19, 35), (9, 9), (9, 9)]
    assert all(hues.is_blue for hues in filter(None, map(hues_of, ki67 + colon)))


def test_real_h_and_e_is_not_taken_for_another_stain(real_data):
    def read(path):
        return np.asarray(Image.open(path).convert("RGB"))

    groups = defaultdict(list)
    for folder in real_data / "colorectal", real_data / "colorectal-second-lab":
        for row in summary(folder, "labels.csv"):
            groups[folder, row.get("patient"), row["label"]].append(read(folder / row["path"]))
    tiles = [tile for group in groups.values() for tile in group]
    pooled = [np.vstack(group[:128]) for group in groups.values()]
    names = "CMU-1-Small-Region.svs", "OS-1-detail.ome.tif", "tcga-cr-7395-01a-01-ts1.svs"
    slides = [at_20x(real_data / "slides" / name) for name in (*names, "tcga-green-pen.png")]
    cropped = [crop for slide in slides for crop in crops(slide)]
    photographs = list(map(read, real_data.glob("oral/*/*")))
    found = [
        called_immunostain(pictures) for pictures in (tiles, cropped, pooled + slides, photographs)
    ]
    assert found == [(0, 3729), (0, 613), (0, 65), (12, 1224)]
    assert called_immunostain(photographs, photograph=True) == (0, 1224)
    assert not any(hues.is_blue for hues in filter(None, map(hues_of, pooled + slides)))
