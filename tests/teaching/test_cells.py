"""Teaching with cells. A tiny dense model's backbone stands in for the default one."""

import json
from dataclasses import replace

import numpy as np
import pytest
import shapely

import wsikit
from tests.teaching.conftest import paint_bands
from tests.tiny_models import write_dense_model
from wsikit.slides.synthetic import array_painter, tissue_pixels, write_slide
from wsikit.teaching import cells, encoders
from wsikit.teaching.features import Urgency
from wsikit.teaching.teach import correct
from wsikit.tiling.dense_grid import DenseGrid

CELL = 32
WIDTH, HEIGHT = 1100, 620  # The last tiles of 128 px overhang both.
CONTEXTS = 0.0, 1.0, 2.0
STRANDS = [(5 * CELL, 7 * CELL), (15 * CELL, 17 * CELL), (26 * CELL, 28 * CELL)]


@pytest.fixture(scope="module")
def strands(tmp_path_factory):
    """Stroma with strands of tumour that are half a tile wide."""
    pixels = tissue_pixels((WIDTH, HEIGHT), "stroma").copy()
    tumour = tissue_pixels((WIDTH, HEIGHT), "tumor")
    for left, right in STRANDS:
        pixels[:, left:right] = tumour[:, left:right]
    path = tmp_path_factory.mktemp("strands") / "strands.svs"
    return write_slide(path, (WIDTH, HEIGHT), array_painter(pixels))


@pytest.fixture(scope="module")
def dense_model(tmp_path_factory):
    return write_dense_model(tmp_path_factory.mktemp("dense") / "model", context_cells=CONTEXTS)


@pytest.fixture
def teach_cells(teach, dense_model, monkeypatch):
    encoder = encoders.model_encoder(dense_model)
    backbone = encoder.backbone.model_copy(update={"cell_colour": True})
    encoder = replace(encoder, backbone=backbone, base=None, base_head=None)
    monkeypatch.setattr(encoders, "_cell_encoder", lambda: encoder)
    return lambda slide: teach(slide, scale=None, backbone=None)


def paint_first_strand(slide):
    slide.paint([(6 * CELL, 40), (6 * CELL, 500)], 25, "tumor")
    slide.paint([(4 * CELL, 40), (4 * CELL, 500)], 25, "stroma")
    slide.paint([(9 * CELL, 40), (9 * CELL, 500)], 50, "stroma")


def strand_dice(scores):
    tissue_map = scores.map
    xs = tissue_map.raster.xs_level0
    truth = np.any([(xs >= left) & (xs < right) for left, right in STRANDS], axis=0)
    found = tissue_map.mask("tumor")
    return 2 * (found & truth).mean() / (found.mean() + truth.mean())


def test_strands_thinner_than_a_tile_are_mapped_and_the_saved_model_agrees(
    teach_cells, strands, tmp_path
):
    session = teach_cells(strands)
    [slide] = session.slides
    paint_first_strand(slide)
    session.add_class("never painted")
    session.wait()
    taught = slide.scores()
    assert strand_dice(taught) > 0.9

    saved = session.save(tmp_path / "taught")
    classified = wsikit.predict(strands, saved.folder)
    assert saved.left_out == ("never painted",)
    assert (taught.map.labels == classified.map.labels).mean() > 0.999
    np.testing.assert_allclose(taught.values[:, :2], classified.values, atol=5e-3)

    with wsikit.teach(model=saved.folder) as correcting:
        correcting.wait()
        reopened = correcting.slides[0].scores()
    assert (reopened.map.labels == classified.map.labels).mean() > 0.99


def test_a_stroke_counts_only_where_it_was_painted(teach_cells, strands):
    [slide] = teach_cells(strands).slides
    assert slide.paint([(6.5 * CELL, 0.5 * CELL), (6.5 * CELL, 2.5 * CELL)], 4, "tumor") == 3
    corners = slide.plan.boxes_level0[slide.labels() >= 0, :2]
    assert (corners / CELL).tolist() == [[6, 0], [6, 1], [6, 2]]


def test_strokes_that_were_painted_on_tiles_count_as_they_were_drawn(teach, teach_cells, strands):
    on_tiles = teach(strands)
    on_tiles.slides[0].paint([(6.5 * CELL, 0.5 * CELL)], 4, "tumor")
    on_tiles.close()
    [slide] = teach_cells(strands).slides
    assert np.flatnonzero(slide.labels() >= 0).tolist() == [slide.tile_at(6.5 * CELL, 0.5 * CELL)]


def test_a_large_outline_is_stored_as_its_shape_and_keeps_every_cell(teach_cells, strands):
    [slide] = teach_cells(strands).slides
    assert slide.outline(shapely.box(0, 0, 32 * CELL, 18 * CELL), "stroma") == 32 * 18
    [mark] = slide.review.standing
    assert len(mark.tiles) < 100
    assert (slide.labels() >= 0).sum() == 32 * 18


def test_cells_that_two_imported_outlines_claim_are_examples_of_neither(
    teach_cells, strands, tmp_path
):
    outlines = [
        {
            "type": "Feature",
            "geometry": shapely.box(left * CELL, 0, right * CELL, 16 * CELL).__geo_interface__,
            "properties": {"classification": {"name": name}},
        }
        for name, left, right in [("tumor", 0, 12), ("stroma", 10, 20)]
    ]
    (tmp_path / "outlines.geojson").write_text(json.dumps(outlines))
    session = teach_cells(strands)
    session.slides[0].import_outlines(tmp_path / "outlines.geojson")
    assert session.counts() == {"tumor": 10 * 16, "stroma": 8 * 16}


def test_the_head_is_fitted_on_the_contexts_that_the_model_will_see(teach_cells, strands):
    session = teach_cells(strands)
    session.wait()
    features = session.slides[0].features
    grid = DenseGrid(features.plan.grid, 4, features.plan.source.region)
    blurred = [grid.blurred(features.values.astype(np.float32), sigma) for sigma in CONTEXTS]
    expected = np.concatenate(blurred, axis=-1)[grid.is_inside]
    for _ in range(2):  # The second time, they have been kept.
        found = features.head_inputs(np.arange(len(expected)))
        np.testing.assert_allclose(found, expected, atol=1e-4)


def test_an_example_waits_for_its_context_and_then_has_all_of_it(teach_cells, strands, monkeypatch):
    session = teach_cells(strands)
    session.wait()
    whole = session.slides[0].features
    monkeypatch.setattr("wsikit.teaching.features.feature_key", lambda *_: "not cached")
    monkeypatch.setattr(cells, "_MOST_BYTES_IN_MEMORY", 0)
    features = session.encoder.features(whole.plan)
    features.mark(np.arange(len(features.example_plan)) == 0)
    inputs = []
    for urgency, count in (Urgency.EXAMPLES, 1), (Urgency.CONTEXT, 8):
        tiles = features.take(urgency, 100)
        assert len(tiles) == count
        features.put(tiles, whole.values[tiles], np.ones(count, bool))
        inputs.append(features.head_inputs(np.array([0])))
    assert not np.allclose(*inputs)
    np.testing.assert_allclose(inputs[1], whole.head_inputs(np.array([0])), atol=1e-6)


def test_a_dense_model_is_corrected_from_its_own_map(teach, dense_model, strands):
    session = teach(strands, model=dense_model.folder)
    [slide] = session.slides
    session.wait()
    before = wsikit.predict(strands, dense_model)
    assert (slide.scores().map.labels == before.map.labels).mean() > 0.999

    for left, _ in STRANDS[:2]:
        slide.paint([(left + CELL, 40), (left + CELL, 500)], 25, "glands")
    after = slide.scores().areas
    assert after["glands"] == pytest.approx(before.areas["tumor"], rel=0.25)
    assert after["stroma"] == pytest.approx(before.areas["stroma"], rel=0.1)


def test_a_dense_result_is_shown_cell_by_cell_until_its_features_have_come(
    dense_model, strands, tmp_path, monkeypatch
):
    result = wsikit.predict(strands, dense_model).save(tmp_path / "strands.zarr")
    monkeypatch.setattr("wsikit.teaching.features.feature_key", lambda *_: "not cached")
    monkeypatch.setattr(cells.CellFeatures, "take", lambda *_: np.empty(0, np.intp))
    with correct(result) as session:
        [slide] = session.slides
        assert not slide.features.known.any()
        assert (slide.scores().map.labels == result.map.labels).mean() > 0.999


def test_cells_are_scored_on_another_patient_and_their_table_trains_a_model(
    teach_cells, strands, bands, tiny_model, tmp_path
):
    session = teach_cells(strands)
    paint_first_strand(session.slides[0])
    paint_bands(session.add_slide(bands[0]), ["stroma", "tumor"])
    saved = session.save(tmp_path / "taught")
    assert saved.score.samples == sum(session.counts().values())
    assert saved.score.balanced_accuracy > 0.8

    table = saved.folder / "examples.csv"
    wsikit.train(table, model=tiny_model.folder, unscored=True, out=tmp_path / "tiles")
    assert set(wsikit.load_model(tmp_path / "tiles").card.classes) == {"stroma", "tumor"}


def test_the_cells_to_paint_next_lie_apart_and_are_shown_with_their_surroundings(
    teach_cells, strands
):
    session = teach_cells(strands)
    [slide] = session.slides
    paint_first_strand(slide)
    session.wait()
    places = [tile.index for tile in session.least_sure(6)]
    corners = slide.plan.boxes_level0[places, :2]
    assert len(np.unique(corners // (4 * CELL), axis=0)) == 6

    centre = slide.tile_at(15.5 * CELL, 9.5 * CELL)
    assert (slide.features.picture_box(centre) / CELL).tolist() == [13, 7, 5, 5]
    assert slide.tile_pixels(0).shape == (128, 128, 3)
    for tile in session.most_like(slide, centre, 5):
        x = slide.plan.boxes_level0[tile.index, 0]
        assert any(left <= x < right for left, right in STRANDS)


@pytest.mark.hub
def test_with_no_scale_the_default_backbone_teaches_cells(strands):
    with wsikit.teach(strands) as session:
        [slide] = session.slides
        assert slide.plan.grid.tile_level0 == pytest.approx((36, 36))
        paint_first_strand(slide)
        session.wait()
        assert strand_dice(slide.scores()) > 0.8
