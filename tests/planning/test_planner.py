import numpy as np
import pytest

from tests.builders import tissue_on_glass, write_image, write_svs, write_tiff
from tests.planning.making import plan_cohort, plan_sample, predict_plans, windows_of
from tests.tiny_models import write_tiny_model
from wsikit.cohorts.samples import Sample
from wsikit.errors import WsikitError
from wsikit.inference.compute import Compute
from wsikit.planning.blocks import OpenSlides
from wsikit.planning.options import TileOptions
from wsikit.slides.geometry import Box
from wsikit.slides.synthetic import tissue_pixels

AT_20X = TileOptions(mpp=0.5)


def sample(path, **columns):
    return Sample(path, path.name, **columns)


def predicted(plan, model):
    (values,) = predict_plans([plan], model, Compute("cpu", "fp32"))
    return values


@pytest.fixture(scope="module")
def slide(tmp_path_factory):
    return write_svs(tmp_path_factory.mktemp("slide") / "a.svs", tissue_on_glass((1536, 1024)))


@pytest.fixture(scope="module")
def whole_image_model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("whole"), scale="whole_image")


def test_a_slide_with_no_resolution_is_refused_with_the_ways_out(tiny_model, tmp_path):
    path = write_svs(tmp_path / "a.svs", mpp=None)
    with pytest.raises(WsikitError, match=r"synthetic tissue.*mpp=") as refusal:
        plan_sample(sample(path), tiny_model, TileOptions())
    assert "oral" not in str(refusal.value)
    assert len(plan_sample(sample(path), tiny_model, AT_20X).grid)


def test_a_whole_slide_is_never_squashed_for_a_whole_image_model(slide, whole_image_model):
    with pytest.raises(WsikitError, match="is a whole slide"):
        plan_sample(sample(slide), whole_image_model, TileOptions())


def test_the_stain_fit_ignores_tile_size_overlap_and_region(slide, tiny_model):
    fit = plan_sample(sample(slide), tiny_model, TileOptions()).stain.fit
    assert fit is not None
    assert plan_sample(sample(slide), tiny_model, TileOptions(300, 100)).stain.fit == fit
    region = sample(slide, region=Box(500, 400, 128, 128), label="tumor")
    assert plan_sample(region, tiny_model, TileOptions()).stain.fit == fit


def test_ink_too_thin_for_the_mask_does_not_move_the_fit(tiny_model, tmp_path):
    pixels = tissue_pixels((1200, 900)).copy()
    clean = write_tiff(tmp_path / "clean.tif", pixels)
    for x in range(100, 400, 50):
        pixels[:, x : x + 4] = (20, 110, 130)
    fits = [
        plan_sample(sample(path), tiny_model, TileOptions()).stain.fit
        for path in (clean, write_tiff(tmp_path / "inked.tif", pixels))
    ]
    np.testing.assert_allclose(fits[1].basis, fits[0].basis, atol=0.02)


def test_loose_tiles_share_their_patients_fit_and_a_lone_tile_gets_none(tiny_model, tmp_path):
    paths = [write_image(tmp_path / f"{n}.png", size=(128, 128), seed=n) for n in range(11)]
    rows = [sample(path, label="tumor", patient="p" if n else None) for n, path in enumerate(paths)]
    alone, *grouped = plan_cohort(rows, tiny_model, AT_20X)
    assert alone.stain.unfitted_because == "too little stained tissue"
    np.testing.assert_array_equal(alone.stain.matrix, np.eye(3))
    assert len({plan.stain.fit for plan in grouped}) == 1
    assert grouped[0].stain.fit is not None
    assert plan_cohort(rows[::-1], tiny_model, AT_20X)[0].stain == grouped[0].stain


def test_a_whole_image_model_fits_each_image_whatever_the_table_says(whole_image_model, tmp_path):
    paths = [write_image(tmp_path / f"{n}.png", size=(224, 224), seed=n) for n in range(2)]
    plans = plan_cohort(
        [sample(path, patient="p") for path in paths], whole_image_model, TileOptions()
    )
    assert len({plan.stain.fit for plan in plans} - {None}) == 2


def test_a_labelled_tile_gets_no_tissue_mask(tiny_model, tmp_path):
    blank = write_image(tmp_path / "a.png", kind="glass", size=(128, 128))
    assert len(plan_sample(sample(blank), tiny_model, AT_20X).grid) == 0
    assert len(plan_sample(sample(blank, label="glass"), tiny_model, AT_20X).grid) == 1


def test_a_larger_tile_is_the_mean_of_the_windows_that_cover_it(tiny_model, tmp_path):
    pixels = np.vstack([tissue_pixels((512, 128), kind) for kind in ("tumor", "stroma")])
    row = sample(write_tiff(tmp_path / "a.tif", pixels), label="x")
    windows, tiles = (
        predicted(plan_sample(row, tiny_model, TileOptions(size)), tiny_model)
        for size in (128, 256)
    )
    np.testing.assert_allclose(tiles, windows.reshape(2, 2, 2, -1).mean((0, 2)), atol=1e-5)


def test_tissue_cut_by_the_edge_is_not_taken_for_glass_or_fat(tiny_model, tmp_path):
    path = write_tiff(tmp_path / "a.tif", tissue_pixels((384 + 40, 256), "lymphocytes"))
    values = predicted(plan_sample(sample(path), tiny_model, TileOptions(stain="none")), tiny_model)
    assert [tiny_model.card.classes[index] for index in values.argmax(1)] == ["lymphocytes"] * 8


@pytest.mark.parametrize("tile_px", [None, 64, 200])
def test_every_window_holds_only_the_images_own_pixels(tiny_model, tmp_path, tile_px):
    pixels = tissue_pixels((384 + 20, 256 + 9), "stroma")
    row = sample(write_tiff(tmp_path / "a.tif", pixels), label="x")
    plan = plan_sample(row, tiny_model, TileOptions(tile_px, stain="none"))
    block = plan.block(np.arange(len(plan.grid)))
    windows = block.read_whole(OpenSlides())
    corners = block.windows_level0.reshape(-1, 4)[:, :2].round().astype(int)
    for window, (x, y) in zip(windows, corners, strict=True):
        np.testing.assert_array_equal(window, pixels[y : y + 128, x : x + 128])


def test_an_image_far_smaller_than_the_window_is_refused_by_name(tiny_model, tmp_path):
    small, tiny = (write_image(tmp_path / f"{n}.png", size=(n, n)) for n in (100, 40))
    assert len(plan_sample(sample(small), tiny_model, AT_20X).grid) == 1
    with pytest.raises(WsikitError, match=r"40\.png is under half"):
        plan_sample(sample(tiny), tiny_model, AT_20X)


@pytest.mark.parametrize("seed", range(3))
def test_probabilities_do_not_depend_on_the_blocks(slide, tiny_model, seed):
    plan = plan_sample(sample(slide), tiny_model, TileOptions(140, 30))
    part = np.random.default_rng(seed).permutation(len(plan.grid))[:7]
    alone = predicted(plan.select(part), tiny_model)
    np.testing.assert_allclose(alone, predicted(plan, tiny_model)[part], atol=1e-4)


def test_an_immunostain_is_refused_and_h_and_e_is_not(tiny_model, real_data):
    with pytest.raises(WsikitError, match="immunostain"):
        plan_sample(sample(real_data / "slides/OS-2-ndpi.ome.tif"), tiny_model, TileOptions())
    for name in ("OS-1-detail.ome.tif", "CMU-1-Small-Region.svs", "tcga-green-pen.png"):
        assert plan_sample(sample(real_data / "slides" / name), tiny_model, AT_20X).stain.fit


def test_a_region_is_cut_to_the_slide_unless_it_is_one_edge_tile(slide, tiny_model):
    large, edge = (sample(slide, region=Box(1500, 700, n, n), label="x") for n in (1024, 128))
    assert plan_sample(large, tiny_model, TileOptions()).source.region == (1500, 700, 36, 324)
    assert plan_sample(edge, tiny_model, TileOptions()).source.region == edge.region


def test_a_card_may_have_its_windows_read_at_the_input_size(tiny_model, slide, tmp_path):
    small = write_tiny_model(tmp_path / "small", read_at="input")
    usual, plan = (
        plan_sample(sample(slide), model, TileOptions()) for model in (tiny_model, small)
    )
    assert np.array_equal(plan.boxes_level0, usual.boxes_level0)
    assert plan.window_level0 == usual.window_level0
    assert windows_of(plan).shape[1:] == (64, 64, 3)
    same = predicted(plan, small).argmax(1) == predicted(usual, tiny_model).argmax(1)
    assert same.mean() > 0.8
