import gc
import pickle
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import wsikit
from tests.builders import write_svs
from tests.stain.test_hues import immunostain
from wsikit.errors import UsageError
from wsikit.slides.synthetic import array_painter, tissue_pixels, write_slide

MEAN, STD = (0.7, 0.5, 0.6), (0.2, 0.25, 0.15)


@pytest.fixture(scope="module")
def slide(tmp_path_factory):
    """Tissue reaches the edges, which no whole number of tiles fits."""
    pixels = np.hstack([tissue_pixels((650, 1100), kind) for kind in ("tumor", "stroma")])
    pixels[400:700, 500:800] = 245
    path = tmp_path_factory.mktemp("slide") / "a.svs"
    return write_slide(path, (1300, 1100), array_painter(pixels), mpp=0.2527)


@pytest.fixture(scope="module")
def net():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 5, 4), nn.ReLU(), nn.AdaptiveAvgPool2d(4), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(128, 3)).eval()


def model_of(net, **changes):
    options = {"classes": list("abc"), "window_px": 96, "mpp": 0.5, "mean": MEAN, "std": STD}
    return wsikit.Model.from_module(net, **options | changes)


@torch.no_grad()
def own_loop(plan, net, side, scaling=(MEAN, STD)):
    mean, std = (torch.tensor(values).view(3, 1, 1) for values in scaling)
    found = []
    for pixels, boxes in DataLoader(wsikit.TileDataset(plan), batch_size=7):
        images = nn.functional.interpolate(pixels / 255, side, mode="bilinear", antialias=True)
        found.append((net((images - mean) / std).softmax(1), boxes))
    return map(np.concatenate, zip(*found, strict=True))


@pytest.mark.parametrize(
    ("stain", "side", "options"),
    [
        ("none", 96, {}),
        ("none", 96, {"overlap_px": 40}),
        ("none", 64, {"region": (301, 150, 900, 777)}),
        ("macenko", 96, {}),
        ("macenko", 128, {"region": (301, 150, 900, 777), "overlap_px": 16}),
    ],
)
def test_predict_classify_and_an_own_loop_agree(slide, net, tmp_path, stain, side, options):
    model = model_of(net, stain=stain, input_px=side)
    scores = wsikit.predict(slide, model, **options)
    stored = wsikit.classify(slide, model, tmp_path, **options)[0].open()
    assert stored.to_frame().equals(scores.to_frame())
    assert (stored.label, stored.areas) == (scores.label, scores.areas)
    assert (scores.plan.stain.fit is None) == (stain == "none")
    assert scores.values.std(0).max() > 0.01
    plain = wsikit.plan_tiles(slide, tile_px=96, mpp=0.5, stain=stain, **options)
    for plan in (plain, wsikit.plan_tiles(slide, model, **options)):
        values, boxes = own_loop(plan, net, side)
        np.testing.assert_array_equal(boxes, scores.boxes_level0)
        np.testing.assert_allclose(values, scores.values, atol=1e-4 if stain == "none" else 2e-3)
        np.testing.assert_allclose(wsikit.predict(plan, model).values, scores.values, atol=1e-6)


class Regions(Dataset):
    def __init__(self, slide):
        self.slide = slide

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return torch.tensor(self.slide.read_region((index * 700, 0), (96, 96), 0.5)), 0


def test_a_model_that_reads_at_its_input_size_agrees_with_a_loop_too(slide):
    model = wsikit.load_model("colorectal_fast")
    plan = wsikit.plan_tiles(slide, model)
    network = model.network()
    seen, temperature = model.preprocessing, model.card.calibration.temperature
    scaling = seen.mean, seen.std
    expected, _ = own_loop(
        plan, lambda images: network(images) / temperature, seen.input_px, scaling
    )
    np.testing.assert_allclose(wsikit.predict(slide, model).values, expected, atol=1e-4)


def test_a_slide_and_its_tiles_go_to_a_spawned_worker(slide):
    opened = wsikit.open_slide(slide, override_mpp=0.3)
    assert pickle.loads(pickle.dumps(opened)).mpp == (0.3, 0.3)
    tiles = wsikit.TileDataset(wsikit.plan_tiles(opened, tile_px=96, stain="macenko"))
    both = tiles + Regions(opened)
    expected = [both[index][0] for index in range(len(both))]
    loader = DataLoader(both, batch_size=None, num_workers=1, multiprocessing_context="spawn")
    assert all(torch.equal(a, b) for a, (b, _) in zip(expected, loader, strict=True))


@pytest.mark.parametrize("kind", ["folder", "module"])
def test_predict_leaves_nothing_behind(slide, net, tiny_model, tmp_path, monkeypatch, kind):
    def state():
        settings = torch.get_num_threads(), torch.is_grad_enabled(), torch.backends.cudnn.benchmark
        return settings, torch.get_rng_state().tolist(), sorted(slide.parent.iterdir())

    def watched():
        built.extend(map(weakref.ref, (network := model.network()).modules()))
        return network

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WSIKIT_CACHE", str(tmp_path / "cache"))
    before = state()
    built = []
    model = tiny_model if kind == "folder" else model_of(net)
    scores = wsikit.predict(slide, replace(model, network=watched))
    gc.collect()
    assert (scores.status, state()) == ("ok", before)
    assert built
    assert not any(network() for network in built)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("other", [{"tile_px": 128}, {"mpp": 1.0}, {"stain": "macenko"}])
def test_a_plan_for_other_pixels_is_refused(slide, net, other):
    plan = wsikit.plan_tiles(slide, **{"tile_px": 96, "mpp": 0.5} | other)
    with pytest.raises(UsageError, match="other pixels"):
        wsikit.predict(plan, model_of(net))


def test_a_plan_is_no_way_round_what_the_model_refuses(slide, net, tmp_path):
    brown = write_svs(tmp_path / "brown.svs", immunostain(0.1))
    model = model_of(net, organ="colon, H&E")
    for plan in (wsikit.plan_tiles(brown, tile_px=96), wsikit.plan_tiles(brown, model_of(net))):
        with pytest.raises(wsikit.WsikitError, match="immunostain"):
            wsikit.predict(plan, model)
    with pytest.raises(wsikit.WsikitError, match="immunostain"):
        wsikit.predict(wsikit.plan_tiles(brown, tile_px=96, stain="none"), model)
    normalised = wsikit.plan_tiles(slide, tile_px=96, stain="macenko")
    with pytest.raises(UsageError, match="other pixels"):
        wsikit.predict(normalised, model_of(net, mean=0, std=1))


def test_a_plan_selects_one_tile_and_refuses_a_mask_of_another_length(slide):
    plan = wsikit.plan_tiles(slide, tile_px=96, stain="none")
    np.testing.assert_array_equal(plan.select(3).boxes_level0, plan.boxes_level0[3:4])
    with pytest.raises(UsageError, match=f"plan's {len(plan)} tiles"):
        plan.select([True, False])


def test_scores_saved_in_a_results_folder_do_not_pass_for_a_finished_slide(slide, net, tmp_path):
    plan = wsikit.plan_tiles(slide, model := model_of(net))
    few = wsikit.predict(plan.select(slice(2)), model)
    few.save(tmp_path / "a.zarr")
    few.with_values([1, 2]).save(tmp_path / "own.zarr")
    [row] = wsikit.classify(slide, model, tmp_path)
    assert (row.tiles, len(wsikit.read_summary(tmp_path))) == (len(plan), 1)
    few.save(row.result, overwrite=True)
    assert "choice of tiles" in wsikit.classify(slide, model, tmp_path)[0].error


def test_a_plan_whose_stain_was_overruled_is_run_as_it_was_planned(slide, tiny_model):
    plan = wsikit.plan_tiles(slide, tiny_model, stain="none")
    expected = wsikit.predict(slide, tiny_model, stain="none")
    scores = wsikit.predict(plan, tiny_model)
    np.testing.assert_array_equal(scores.values, expected.values)
    assert scores.header.provenance.settings == expected.header.provenance.settings


def test_the_summary_is_a_frame_with_the_columns_of_the_file(slide, tiny_model, tmp_path):
    (broken := tmp_path / "b.svs").write_bytes(b"no slide")
    samples = [wsikit.Sample(path, path.name, patient="007") for path in (slide, broken)]
    rows = wsikit.classify(samples, tiny_model, out := tmp_path / "out", workers=0)
    frame = wsikit.read_summary(out).set_index("status", drop=False)
    assert ",".join(frame) == (out / "summary.csv").read_text().splitlines()[0]
    assert list(frame.patient) == ["007", "007"]
    assert frame.area_mm2_tumor["ok"] == pytest.approx(rows[0].header.areas["tumor"], abs=1e-6)
    assert np.isnan(frame.confidence["failed"])
