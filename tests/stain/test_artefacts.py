"""The same tissue, whatever the tint of its glass and whatever dark specks lie on it."""

import json

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage

from tests import builders
from tests.planning.making import plan_cohort, plan_sample, windows_of
from wsikit.cohorts.samples import Sample
from wsikit.models.preprocess import Preprocessor
from wsikit.planning.options import TileOptions
from wsikit.slides.synthetic import tissue_pixels
from wsikit.stain.group import GroupStain
from wsikit.stain.hues import measure_hues
from wsikit.stain.macenko import fit_macenko, stain_matrix
from wsikit.stain.specks import measure_specks
from wsikit.stain.vahadane import fit_vahadane

seeded = settings(max_examples=8, derandomize=True, database=None, deadline=None)

SECTION = builders.tissue_on_glass((896, 640), (128, 128, 512, 384))
SECTION[128:512, 384:640] = tissue_pixels((256, 384), "stroma")
LILAC = 226, 208, 228


def tinted(pixels, glass):
    return (pixels * np.divide(glass, 245)).clip(0, 255).astype(np.uint8)


def speckled(pixels, grey, size_px, share):
    field = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=pixels.shape[:2]), size_px)
    return np.where((field > np.quantile(field, 1 - share))[..., None], np.uint8(grey), pixels)


@pytest.fixture(scope="module")
def seen(tiny_model, tmp_path_factory):
    """The plan of a slide of some pixels, its windows' colours and their probabilities."""
    folder = tmp_path_factory.mktemp("slides")
    network = tiny_model.network()
    preprocess = Preprocessor(tiny_model.preprocessing)

    @torch.no_grad()
    def see(pixels):
        path = builders.write_svs(folder / f"{len(list(folder.iterdir()))}.svs", pixels, quality=95)
        plan = plan_sample(Sample(path, "a"), tiny_model, TileOptions())
        windows = torch.from_numpy(windows_of(plan))
        matrices = torch.from_numpy(plan.stain.matrix).expand(len(windows), 3, 3)
        colours = preprocess.to_colours(windows, matrices)
        answers = network.answer(network.encoder(preprocess.to_input(colours)))
        return plan, colours.mean((2, 3)).numpy() * 255, answers.numpy()

    return see


@pytest.fixture(scope="module")
def assert_as_plain(seen):
    plain, plain_colours, plain_answers = seen(SECTION)

    def check(pixels):
        plan, colours, answers = seen(pixels)
        assert plan.grid.cells.tolist() == plain.grid.cells.tolist()
        assert stain_matrix(plan.stain.fit, plain.stain.fit) == pytest.approx(np.eye(3), abs=0.15)
        assert colours == pytest.approx(plain_colours, abs=8)
        assert answers.argmax(1).tolist() == plain_answers.argmax(1).tolist()

    return check


@seeded
@given(st.tuples(*[st.integers(170, 245)] * 3), st.booleans())
@example(LILAC, True)
@example((240, 190, 215), False)
@example((130, 130, 130), True)
def test_the_tint_of_the_glass_changes_nothing(assert_as_plain, glass, unscanned):
    pixels = tinted(SECTION, glass)
    if unscanned:
        pixels[:, 768:] = pixels[:48] = 255
    assert_as_plain(pixels)


@seeded
@given(st.integers(0, 140), st.integers(4, 12), st.floats(0.005, 0.1))
@example(18, 4, 0.02)
@example(10, 1, 0.03)
@example((38, 30, 24), 4, 0.03)
@example((55, 42, 34), 6, 0.03)
@example((22, 24, 36), 4, 0.03)
def test_dark_neutral_specks_change_nothing(assert_as_plain, grey, size_px, share):
    assert_as_plain(speckled(SECTION, grey, size_px, share))


def test_a_black_border_may_touch_the_tissue(assert_as_plain):
    pixels = np.zeros_like(SECTION)
    pixels[128:512, 128:640] = SECTION[128:512, 128:640]
    assert_as_plain(pixels)


@pytest.mark.parametrize("fade_px", [10, 120])
def test_a_round_field_has_no_tile_on_its_rim(seen, fade_px):
    field = tissue_pixels((1024, 1024))
    light = np.clip((500 - np.hypot(*np.mgrid[-512:512, -512:512])) / fade_px, 0, 1)[..., None]
    plan, colours, _ = seen((field * light + 6 * (1 - light)).astype(np.uint8))
    assert len(colours) >= 12
    for x, y, width, height in plan.grid.boxes_level0.astype(int):
        assert light[y : y + height, x : x + width].mean() > 0.85
    assert colours.mean(0) == pytest.approx(seen(field)[1].mean(0), abs=8)


@pytest.mark.parametrize("fit", [fit_macenko, fit_vahadane, measure_hues])
def test_no_fit_sees_what_is_neutral_and_dark(fit):
    pixels = tissue_pixels((100, 100)).reshape(-1, 3)
    soot = np.random.default_rng(0).integers(0, 170, (30_000, 1)) + np.array([3, 0, 5])
    assert fit(np.vstack([pixels, soot.astype(np.uint8)])) == fit(pixels)


def test_loose_tiles_lose_the_tint_as_their_slide_does(tiny_model, tmp_path):
    pixels = tinted(SECTION, LILAC)
    samples = []
    for y, x in np.mgrid[:640:160, :800:160].reshape(2, -1).T:
        path = builders.write_image(tmp_path / f"{x}-{y}.png", pixels[y : y + 160, x : x + 160])
        samples.append(Sample(path, path.name, label="tumor", slide="one"))
    plan, *_ = plan_cohort(samples, tiny_model, TileOptions(mpp=0.5))
    assert plan.stain.glass == pytest.approx(LILAC, abs=2)


def test_a_stored_stain_corrects_as_it_did_and_a_released_one_not_at_all(seen):
    pixels = speckled(tinted(SECTION, LILAC), 18, 4, 0.02)
    stain = seen(pixels)[0].stain
    record = json.loads(stain.model_dump_json())
    again = GroupStain.model_validate(record).correct(pixels[None].copy())
    assert (again == stain.correct(pixels[None].copy())).all()
    assert (again != pixels).any()
    del record["glass"], record["specks"]
    assert (GroupStain.model_validate(record).correct(pixels[None].copy()) == pixels).all()


@pytest.mark.parametrize("folder", ["colorectal", "colon-biopsies", "lymph-node", "oral"])
def test_real_nuclei_are_not_specks(real_data, folder):
    files = sorted((real_data / folder).rglob("*.jpg"))
    tiles = [np.asarray(Image.open(file)) for file in files[:: len(files) // 200]]
    shares = [measure_specks(tile[None], None).find(tile).mean() for tile in tiles]
    assert np.mean(np.greater(shares, 0)) < 0.02
