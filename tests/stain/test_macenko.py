from dataclasses import replace

import numpy as np
import pytest
import torch

from wsikit.slides.opening import open_slide
from wsikit.stain.batches import restain
from wsikit.stain.macenko import REFERENCE, UnfittableError, fit_macenko, stain_matrix

ONE_LAB = np.array([[0.65, 0.70, 0.29], [0.10, 0.95, 0.30]])
ANOTHER_LAB = np.array([[0.52, 0.76, 0.39], [0.25, 0.78, 0.57]])


def stained(vectors, strengths=(1.0, 1.0)):
    """The same tissue every time: a fifth of it pure in each stain, the rest mixed."""
    amounts = np.random.default_rng(0).uniform(0.3, 1.4, (120, 120, 2)) * strengths
    amounts[:24, :, 0] = amounts[24:48, :, 1] = 0
    unit = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    return np.round(256 * np.exp(-amounts @ unit) - 1).clip(0, 255).astype(np.uint8)


def normalised(pixels, fit, target):
    matrix = torch.from_numpy(stain_matrix(fit, target))
    return restain(torch.from_numpy(pixels)[None], matrix[None])[0].numpy() * 255


def degrees_between(first, second):
    cosines = (
        (first * second).sum(1) / np.linalg.norm(first, axis=1) / np.linalg.norm(second, axis=1)
    )
    return np.degrees(np.arccos(cosines.clip(-1, 1)))


@pytest.mark.parametrize("vectors", [ONE_LAB, ANOTHER_LAB])
def test_the_fit_recovers_known_stain_vectors(vectors):
    fit = fit_macenko(stained(vectors, (1.5, 0.8)))
    assert degrees_between(fit.basis[:2], vectors).max() < 1
    np.testing.assert_allclose(fit.strengths, (1.4 * 1.5, 1.4 * 0.8), rtol=0.04)


def test_one_tissue_from_two_labs_looks_the_same_afterwards():
    first = stained(ONE_LAB)
    second = stained(ANOTHER_LAB, (1.5, 1.5))
    assert np.abs(first.astype(int) - second).mean() > 20
    after = [normalised(pixels, fit_macenko(pixels), REFERENCE) for pixels in (first, second)]
    assert np.abs(after[0] - after[1]).mean() < 2


def test_a_field_with_no_pure_eosin_gets_its_density_evened_out_and_keeps_its_hues():
    blue = np.array([[0.75, 0.62, 0.22], [0.60, 0.72, 0.35]])
    fields = stained(blue, (0.5, 0.5)), stained(blue)
    pale, dark = (normalised(pixels, fit_macenko(pixels), REFERENCE) for pixels in fields)
    assert np.abs(fields[0].astype(int) - fields[1]).mean() > 20
    assert np.abs(pale - dark).mean() < 2
    hues = (-np.log((field.reshape(-1, 3) + 1.0) / 256) for field in (fields[1], dark))
    assert degrees_between(*hues).max() < 1


def test_no_fit_changes_no_pixel():
    pixels = np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8)
    np.testing.assert_allclose(normalised(pixels, None, REFERENCE), pixels, atol=1e-3)


def test_white_stays_white_and_every_colour_stays_finite():
    corners = np.indices((2, 2, 2), np.uint8).reshape(3, 1, 8).T.copy() * 255
    after = normalised(corners, fit_macenko(stained(ONE_LAB)), REFERENCE)
    assert ((after >= 0) & (after <= 255)).all()
    np.testing.assert_allclose(after[-1], 255, atol=1e-3)


def noisy(pixels):
    noise = np.random.default_rng(0).normal(0, 4, pixels.shape)
    return (pixels + noise).clip(0, 255).astype(np.uint8)


@pytest.mark.parametrize(
    "pixels",
    [
        np.full((64, 64, 3), 255, np.uint8),
        np.full((64, 64, 3), (200, 90, 160), np.uint8),
        np.zeros((64, 64, 3), np.uint8),
        noisy(stained(ONE_LAB, (0, 1))),
        noisy(stained(ANOTHER_LAB, (0, 1))),
    ],
    ids=["white", "one colour", "black", "eosin only", "other eosin only"],
)
def test_pixels_without_two_stains_get_no_fit(pixels):
    with pytest.raises(UnfittableError):
        fit_macenko(pixels)


@pytest.mark.tiatoolbox
@pytest.mark.parametrize("name", ["CMU-1-Small-Region.svs", "OS-1-detail.ome.tif"])
def test_the_fit_agrees_with_tiatoolbox(real_data, name):
    stainextract = pytest.importorskip("tiatoolbox.tools.stainextract")
    with open_slide(real_data / "slides" / name) as slide:
        pixels = slide.thumbnail(1500)
    theirs = stainextract.MacenkoExtractor().get_stain_matrix(pixels)
    assert degrees_between(fit_macenko(pixels).basis[:2], theirs).max() < 3


def test_a_section_that_is_only_darker_keeps_its_hues():
    darker = replace(REFERENCE, strengths=tuple(2 * strength for strength in REFERENCE.strengths))
    np.testing.assert_allclose(stain_matrix(darker, REFERENCE), np.eye(3) / 2, atol=1e-6)
