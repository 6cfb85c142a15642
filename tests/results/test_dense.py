import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import ndimage, special

import wsikit
from tests.tiny_models import write_dense_model
from wsikit.errors import UsageError, WsikitError
from wsikit.inference.compute import Compute
from wsikit.inference.engine import Engine
from wsikit.models.outputs import CELL_LOGITS
from wsikit.models.preprocess import Preprocessor
from wsikit.pipeline.scores import TileScores
from wsikit.planning import needs
from wsikit.planning.blocks import OpenSlides
from wsikit.results.kinds.dense import CELL_PROBABILITIES, DENSE
from wsikit.results.maps.tissue_map import Gap
from wsikit.slides.synthetic import array_painter, tissue_pixels, write_slide

SIZE = 1500, 1100
"""No whole number of windows, so that the last tiles overhang."""
CONTEXT = 0, 1


def is_strand(xs, ys):
    """Strands of tumour 48 µm wide, which is less than a window. The last touches the edge."""
    return ((xs > 400) & (xs < 496)) | ((ys > 600) & (ys < 696) & (xs > 400)) | (xs > 1404)


@pytest.fixture(scope="module")
def slide(tmp_path_factory):
    ys, xs = np.indices(SIZE[::-1])
    pixels = tissue_pixels(SIZE, "stroma", seed=50)
    pixels[is_strand(xs, ys)] = tissue_pixels(SIZE, "tumor", seed=50)[is_strand(xs, ys)]
    pixels[xs < 200] = 245
    return write_slide(tmp_path_factory.mktemp("dense") / "a.svs", SIZE, array_painter(pixels))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_dense_model(tmp_path_factory.mktemp("dense-model"), context_cells=CONTEXT)


@pytest.fixture(scope="module")
def scores(slide, model):
    return wsikit.predict(slide, model)


def strand_dice(tissue_map):
    raster = tissue_map.raster
    truth = is_strand(raster.xs_level0, raster.ys_level0[:, None])
    found = tissue_map.mask("tumor")
    return 2 * (truth & found).sum() / (truth.sum() + found.sum())


def test_the_map_follows_strands_that_are_thinner_than_a_tile(scores):
    assert strand_dice(scores.map) > 0.85
    assert sum(scores.areas.values()) == pytest.approx(1300 * 1100 / 4e6, rel=0.05)


def test_overlapping_tiles_give_the_same_map(slide, model):
    assert strand_dice(wsikit.predict(slide, model, overlap_px=64).map) > 0.85


def test_the_head_sees_features_that_are_blurred_across_tiles(scores, model):
    plan = scores.plan
    network = model.network()
    windows = torch.from_numpy(plan.block(np.arange(len(plan))).read_whole(OpenSlides()))
    with torch.no_grad():
        images = Preprocessor(model.preprocessing)(windows, torch.eye(3).repeat(len(plan), 1, 1))
        features = network.encoder(images).numpy()
    lattice = np.zeros((36, 48, features.shape[-1]), np.float32)
    places = [np.s_[4 * row : 4 * row + 4, 4 * col : 4 * col + 4] for row, col in plan.grid.cells]
    for place, tile_features in zip(places, features, strict=True):
        lattice[place] = tile_features
    lattice[35:] = lattice[:, 47:] = 0  # These cells are off the slide.
    is_present = lattice.any(axis=2, keepdims=True)

    def blur(values):
        return ndimage.gaussian_filter(values.astype("f4"), (1, 1, 0), mode="constant")

    context = blur(lattice) / np.maximum(blur(is_present), 1e-9)
    with torch.no_grad():
        logits = network.head(torch.from_numpy(np.concatenate([lattice, context], axis=2)))
    expected = special.softmax(logits.numpy(), axis=2)

    for place, stored in zip(places, scores.arrays[CELL_PROBABILITIES], strict=True):
        assert (abs(stored / 255 - expected[place]) * is_present[place]).max() < 0.02


def test_a_tile_has_the_mean_of_its_cells(scores):
    is_inner = (scores.boxes_level0[:, 0] > 250) & (scores.boxes_level0[:, :2] < 900).all(axis=1)
    means = scores.arrays[CELL_PROBABILITIES].mean(axis=(1, 2)) / 255
    np.testing.assert_allclose(scores.probabilities[is_inner], means[is_inner], atol=0.005)


def rescored(scores, logits, readable):
    outputs = {CELL_LOGITS: logits}
    return TileScores.from_outputs(
        scores.plan, outputs, readable, scores.card, None, scores.provenance
    )


def test_what_a_model_says_of_glass_reaches_neither_a_tile_nor_the_map(scores):
    logits = np.zeros((len(scores.plan), 4, 4, 2, 2), np.float16)
    logits[..., 0, 0] = 8
    logits[scores.boxes_level0[:, 0] == 128, :, :2, 0, 1] = 20  # Left of x = 192 is glass.
    on_glass = rescored(scores, logits, scores.readable)
    assert (scores.boxes_level0[:, 0] == 128).any()
    assert on_glass.probabilities[:, 1].max() < 0.01
    assert on_glass.areas["tumor"] < 0.01 * on_glass.areas["stroma"]


def test_sure_strands_that_fill_a_quarter_of_each_tile_are_no_healthy_slide(scores):
    logits = np.zeros((len(scores.plan), 4, 4, 2, 2), np.float16)
    logits[..., 0, 0] = 8
    assert rescored(scores, logits, scores.readable).judge("focus:tumor").label == "stroma"
    rows, cols = scores.grid.cells.T
    logits[rows % 2 == 0, 3, :, 0, 1] = 16
    logits[rows % 2 == 1, 0, :, 0, 1] = 16
    strands = rescored(scores, logits, scores.readable)
    assert strands.probabilities[(cols > 1) & (rows < 8), 1].max() < 0.3
    assert strands.judge("focus:tumor").label != "stroma"


def test_an_unreadable_tile_is_a_gap_and_spoils_no_neighbour(scores):
    logits = np.zeros((len(scores.plan), 4, 4, 2, 2), np.float16)
    logits[..., 1] = 3
    readable = np.arange(len(logits)) != 40
    logits[40] = np.nan
    partial = rescored(scores, logits, readable)
    assert partial.status == "partial"
    assert partial.probabilities[readable, 1].min() > 0.99
    assert partial.map.unexamined[Gap.UNREADABLE] == pytest.approx(0.064**2, rel=0.1)
    assert partial.areas["stroma"] == 0


def test_a_slide_with_too_many_cells_to_map_has_its_neighbours_averaged(scores, monkeypatch):
    monkeypatch.setattr("wsikit.results.kinds.dense._MOST_MAPPED_CELLS", 500)
    coarse = replace(scores).map
    assert coarse.field.cell_level0 == (64, 64)
    assert strand_dice(coarse) > 0.7


def test_a_stored_result_has_the_same_map_and_every_export(cli, slide, model, scores, tmp_path):
    assert cli("classify", slide, "--model", model.folder, "--out", tmp_path / "out").status == 0
    store = tmp_path / "out" / "a.zarr"
    result = wsikit.open_result(store)
    assert result.kind is DENSE
    np.testing.assert_array_equal(result.map.labels, scores.map.labels)
    assert result.judge("area:tumor:10%").label == "tumor"
    assert result.judge("area:tumor:40%").label == "stroma"
    assert cli("measure", tmp_path / "out", "--out", tmp_path / "a.csv").status == 0
    files = {"csv": "b.csv", "geojson": "b.geojson", "geojson-regions": "c.geojson"}
    for name, file in (files | {"ome-tiff": "b.ome.tif"}).items():
        assert cli("export", store, "--format", name, "--out", tmp_path / file).status == 0


def test_a_slide_of_glass_has_no_tissue(model, tmp_path):
    glass = write_slide(tmp_path / "a.svs", SIZE, array_painter(np.full((8, 8, 3), 245, "u1")))
    assert wsikit.predict(glass, model).save(tmp_path / "a.zarr").status == "no_tissue"


def test_only_a_dense_card_has_the_new_format(model, tiny_model):
    dense = json.loads((model.folder / "model.json").read_text())
    plain = json.loads((tiny_model.folder / "model.json").read_text())
    assert (dense["format_version"], plain["format_version"]) == (3, 2)
    assert "context_cells" not in plain
    assert "cell_px" not in plain["backbone"]


def test_openvino_gives_the_same_cells(model):
    windows = np.stack([tissue_pixels((128, 128), kind) for kind in ("stroma", "tumor", "fat")])
    logits = {}
    for backend in ("torch", "openvino"):
        with Engine(model, Compute("cpu", "fp32", backend=backend)) as engine:
            logits[engine.backend] = engine.outputs(windows, np.eye(3, dtype="f4"))[CELL_LOGITS]
    np.testing.assert_allclose(logits["openvino"], logits["torch"], atol=0.01)


def test_what_a_dense_model_cannot_do_is_refused(slide, model, tiny_model, tmp_path):
    with pytest.raises(UsageError, match="Leave out tile_px"):
        wsikit.predict(slide, model, tile_px=256)
    with pytest.raises(UsageError, match="a multiple of 32 px"):
        wsikit.predict(slide, model, overlap_px=50)
    with pytest.raises(UsageError, match="cannot vote"):
        wsikit.predict(slide, [model, tiny_model], ensemble=True)
    with pytest.raises(UsageError, match="its map already shows"):
        wsikit.explain(slide, model, tmp_path / "why.png")
    with pytest.raises(UsageError, match="this plan is for other pixels"):
        wsikit.predict(wsikit.plan_tiles(slide, tile_px=128, stain="none"), model)


def test_a_slide_with_too_many_cells_is_refused_when_it_is_planned(slide, model, monkeypatch):
    monkeypatch.setattr(needs, "MAX_CELL_LOGITS", 1000)
    with pytest.raises(WsikitError, match=r"too large for the dense model .* in parts"):
        wsikit.plan_tiles(slide, model=model)
