import numpy as np
import pytest
import torch

from wsikit.models.card import Preprocessing
from wsikit.slides.synthetic import tissue_pixels
from wsikit.training.rows import loss_weights, resample
from wsikit.training.settings import Settings
from wsikit.training.windows.augmentation import draw_changes

COPIES = 64


def augmented(text, pixels, relabels=False):
    preprocessing = Preprocessing(
        scale="pixel", window_px=pixels.shape[1::-1], input_px=32, mean=(0, 0, 0), std=(1, 1, 1)
    )
    amounts = Settings(model="any", augment=text).augmentation
    stains = np.tile(np.eye(3), (COPIES, 1, 1))
    changes = draw_changes(amounts, stains, preprocessing, np.random.default_rng(0), relabels)
    images = changes.apply(torch.tensor(pixels).repeat(COPIES, 1, 1, 1))
    return images.mul(255).round().byte().permute(0, 2, 3, 1).numpy()


@pytest.mark.parametrize(
    ("text", "size_px", "turns", "mirrors"),
    [
        ("none", (32, 32), [0], [1]),
        ("mirror", (32, 32), [0], [1, -1]),
        ("flip", (32, 32), [0, 2], [1, -1]),
        ("flip,turn", (32, 32), [0, 1, 2, 3], [1, -1]),
        ("turn", (48, 32), [0, 2], [1]),
    ],
)
def test_flips_and_turns_move_pixels_and_change_none(text, size_px, turns, mirrors):
    pixels = tissue_pixels(size_px)
    expected = {np.rot90(pixels, k)[:, ::step].tobytes() for k in turns for step in mirrors}
    assert {window.tobytes() for window in augmented(text, pixels)} == expected


def test_a_disc_stays_a_disc_when_an_oblong_window_rotates():
    rows, columns = np.indices((48, 96))
    disc = np.hypot(rows - 23.5, columns - 47.5) < 12
    pixels = np.repeat(np.where(disc, 0, 255)[..., None], 3, axis=2).astype(np.uint8)
    assert ((augmented("rotate=180", pixels)[..., 0] < 128) != disc)[..., 24:72].mean() < 0.01


def test_warping_brings_in_no_blank_corners():
    pixels = np.full((32, 32, 3), 120, np.uint8)
    assert (augmented("rotate=45,shift=0.3,zoom=0.4,shear=20", pixels) == 120).all()


@pytest.mark.parametrize("text", ["stain", "colour"])
def test_colours_vary_about_the_original(text):
    pixels = tissue_pixels((32, 32))
    means = augmented(text, pixels).mean(axis=(1, 2))
    assert means.std(axis=0).min() > 5
    assert means.mean(axis=0) == pytest.approx(pixels.mean(axis=(0, 1)), abs=12)


def test_stain_augmentation_leaves_glass_white():
    assert (augmented("stain=2", np.full((32, 32, 3), 255, np.uint8)) == 255).all()


def test_the_remedies_for_imbalance_make_the_classes_equal():
    labels = np.array([0] * 7 + [1] * 2)
    rng = np.random.default_rng(0)
    over, under = (resample(labels, remedy, rng) for remedy in ("oversample", "undersample"))
    assert (np.bincount(labels[over]).tolist(), set(over)) == ([7, 7], set(range(9)))
    assert (np.bincount(labels[under]).tolist(), len(set(under))) == ([2, 2], 4)
    assert np.bincount(labels, loss_weights(labels, "weights")) == pytest.approx([4.5, 4.5])


@pytest.mark.parametrize(("relabels", "most"), [(False, 0.5), (True, 0.9)])
def test_glass_takes_most_of_a_window_only_where_it_can_be_relabelled(relabels, most):
    images = augmented("glass=0.5", np.full((32, 48, 3), 100, np.uint8), relabels)
    covers = (images > 220).mean((1, 2, 3))
    assert np.count_nonzero(covers) == pytest.approx(COPIES / 2, abs=10)
    assert covers.max() == pytest.approx(most, abs=0.1)


def test_blur_softens_some_windows_and_sharpens_others_at_the_same_brightness():
    pixels = np.random.default_rng(0).integers(90, 160, (32, 48, 3), np.uint8)
    copies = augmented("blur=1.5", pixels)
    contrast = copies.std(axis=(1, 2, 3)) / pixels.std()
    assert contrast.min() < 0.3
    assert contrast.max() > 1.5
    assert copies.mean(axis=(1, 2)) == pytest.approx(np.tile(pixels.mean((0, 1)), (64, 1)), abs=1)


def test_colour_tints_the_glass_as_a_lamp_does():
    glass = augmented("colour", np.full((8, 8, 3), 200, np.uint8))[:, 0, 0]
    assert np.ptp(glass, axis=1).max() > 20


def test_fading_only_lightens_and_reaches_its_amount():
    density = -np.log((augmented("fade=0.6", np.full((8, 8, 3), 63, np.uint8)) + 1.0) / 256)
    assert (density.min(), density.max()) == pytest.approx(np.log(4) * np.array([0.4, 1]), rel=0.05)


def test_sharpening_only_adds_contrast_and_keeps_the_brightness():
    pixels = np.random.default_rng(0).integers(110, 140, (32, 48, 3), np.uint8)
    copies = augmented("sharpen=0.3", pixels)
    contrast = copies.std(axis=(1, 2, 3)) / pixels.std()
    assert (contrast.min(), contrast.max()) == pytest.approx((1, 1.6**2 + 2 * 0.3**2), rel=0.06)
    assert copies.mean() == pytest.approx(pixels.mean(), abs=0.1)


def test_tears_open_gaps_in_some_windows_and_leave_most_of_the_tissue():
    images = augmented("tears=0.5", np.full((32, 48, 3), 100, np.uint8))
    is_torn = (images != 100).any(axis=(1, 2, 3))
    open_shares = (images[is_torn] > 170).mean(axis=(1, 2, 3))
    assert 0.3 < is_torn.mean() < 0.7
    assert 0.1 < open_shares.mean() < 0.3
    assert open_shares.max() < 0.6
    assert images.min() == 100


def test_jpeg_compresses_some_windows_and_loses_their_finest_colour():
    pixels = np.full((16, 24, 3), 128, np.uint8)
    pixels[:, ::2] = 160, 105, 160
    images = augmented("jpeg=0.5", pixels).astype(float)
    is_compressed = (images != pixels).any(axis=(1, 2, 3))
    redness = images[is_compressed, ..., 0] - images[is_compressed, ..., 1]
    assert 0.3 < is_compressed.mean() < 0.7
    assert redness.std(axis=(1, 2)).max() < 6  # It was 27.5.
    assert redness.mean() == pytest.approx(27.5, abs=3)
