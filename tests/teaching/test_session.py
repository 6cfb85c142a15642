import json
import shutil
import threading

import numpy as np
import pytest
import shapely

import wsikit
from tests.teaching.conftest import KINDS, TILE, paint_bands, truth, write_bands
from tests.tiny_models import write_tiny_model
from wsikit.errors import WsikitError
from wsikit.inference.engine import Engine
from wsikit.results.corrections.file import correct_tile
from wsikit.teaching import features
from wsikit.teaching.teach import correct


def mapped(session, slide):
    session.wait()
    return np.array(session.classes)[slide.probabilities().argmax(1)]


def test_a_stroke_for_each_class_maps_the_rest(teach, bands):
    session = teach(bands[0])
    [slide] = session.slides
    assert (slide.scores(), session.missing()) == (None, "Paint examples of two classes.")
    paint_bands(slide, KINDS[:1])
    assert "second class" in session.missing()
    paint_bands(slide, KINDS[1:])
    assert session.counts() == dict.fromkeys(KINDS, 4)
    assert (mapped(session, slide) == truth(slide)).all()
    assert slide.scores().areas == pytest.approx(dict.fromkeys(KINDS, 24 * 0.056**2), rel=0.01)
    assert session.missing() is None


def test_the_map_follows_a_stroke_and_its_undoing(teach, bands):
    session = teach(bands[0])
    [slide] = session.slides
    paint_bands(slide, KINDS[:2])
    session.add_class("unused")
    assert set(mapped(session, slide)) == set(KINDS[:2])
    revision = session.revision
    paint_bands(slide, KINDS[2:])
    assert session.revision > revision
    assert set(mapped(session, slide)) == set(KINDS)
    assert slide.undo()
    assert set(mapped(session, slide)) == set(KINDS[:2])


def test_examples_colours_and_the_way_back_outlive_a_restart_and_a_move(teach, bands, tmp_path):
    first = teach(bands[0])
    paint_bands(first.slides[0])
    first.slides[0].undo()
    first.set_colour("Tumor", (1, 2, 3))
    first.slides[0].patient = "007"
    paint_bands(first.slides[0], KINDS[2:])
    first.slides[0].undo()
    first.close()
    again = teach(shutil.copy(bands[0], tmp_path / "moved.svs"))
    [slide] = again.slides
    assert (again.counts(), again.colours["tumor"]) == ({"stroma": 4, "tumor": 4}, (1, 2, 3))
    assert slide.patient == "007"
    assert (slide.redo(), slide.redo()) == (True, False)
    assert again.counts()["lymphocytes"] == 4
    slide.undo()
    slide.label_tiles([0], "stroma")
    assert not slide.can_redo
    assert [path.name for path in tmp_path.iterdir()] == ["moved.svs"]


def test_examples_carry_over_to_another_scale(teach, bands):
    [slide] = teach(bands[0]).slides
    slide.outline(shapely.box(0, 0, 4 * TILE, 4 * TILE), "stroma")
    slide.label_tiles([slide.tile_at(5 * TILE + 9, 9)], "tumor")
    assert teach(bands[0], scale="glands").counts() == {"stroma": 4, "tumor": 1}
    assert teach(bands[0], scale=28).counts() == {"stroma": 64, "tumor": 4}


def test_erasing_renaming_and_removing(teach, bands):
    session = teach(bands[0])
    [slide] = session.slides
    paint_bands(slide)
    assert slide.paint((1.5 * TILE, 0.5 * TILE), 0, None) == 1
    session.rename_class("tumor", "Carcinoma")
    session.rename_class("lymphocytes", "STROMA")
    assert session.counts() == teach(bands[0]).counts() == {"stroma": 7, "Carcinoma": 4}
    session.remove_class("carcinoma")
    assert session.counts() == {"stroma": 7}
    assert slide.undo()
    assert session.counts() == {"stroma": 7, "Carcinoma": 4}


def test_outlines_from_qupath_are_one_step(teach, bands, tmp_path):
    outer = shapely.box(0, 0, 4 * TILE, 4 * TILE)
    inner = shapely.box(TILE, TILE, 2 * TILE, 2 * TILE)
    drawn = [
        {
            "type": "Feature",
            "geometry": shapely.geometry.mapping(shape),
            "properties": {"classification": {"name": name}},
        }
        for name, shape in (("Stroma", outer), ("Vessel", inner))
    ]
    drawn.append({"type": "Point", "coordinates": [5, 5]})
    (file := tmp_path / "a.geojson").write_text(json.dumps(drawn))
    session = teach(bands[0])
    notes = []
    assert session.slides[0].import_outlines(file, notes.append) == 16
    assert notes == ["Left out of a.geojson: 1 point."]
    assert session.counts() == {"Stroma": 15, "Vessel": 1}
    assert teach(bands[0], scale=28).counts() == {"Stroma": 60, "Vessel": 4}
    session.slides[0].undo()
    assert not any(session.counts().values())


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda slide: slide.paint([(-900, -900)], 5, "a"), "covers no tile"),
        (lambda slide: slide.paint([(np.nan, 0)], 5, "a"), "pairs of numbers"),
        (lambda slide: slide.outline([(0, 0), (9, 9)], "a"), "covers no tile"),
        (lambda slide: slide.label_tiles([-1], "a"), "from 0 to 71"),
        (lambda slide: slide.label_tiles([], "a"), "from 0 to 71"),
        (lambda slide: slide.label_tiles([0], " "), "Name the class"),
        (lambda slide: slide.label_tiles([0], "Uncertain"), "abstains"),
    ],
)
def test_a_mistake_saves_nothing(teach, bands, mistake, message):
    session = teach(bands[0])
    with pytest.raises(WsikitError, match=message):
        mistake(session.slides[0])
    assert (session.classes, session.slides[0].can_undo) == ([], False)


def test_painted_then_visible_tiles_come_first_from_one_network(teach, tmp_path, monkeypatch):
    order = []
    engines = []
    go = threading.Event()
    take, build = features.SlideFeatures.take, Engine.__init__

    def taking(self, *wish):
        go.wait(60)
        order.extend(tiles := take(self, *wish))
        return tiles

    monkeypatch.setattr(features.SlideFeatures, "take", taking)
    monkeypatch.setattr(Engine, "__init__", lambda *args: engines.append(build(*args)))
    session = teach(write_bands(tmp_path / "a.svs", 7))
    [slide] = session.slides
    slide.label_tiles([70, 71], "a")
    slide.look_at((1, 1, 2 * TILE, 10))
    go.set()
    session.wait()
    assert order[:5] == [70, 71, 0, 1, 2]
    assert sorted(order) == list(range(72))
    session.add_slide(write_bands(tmp_path / "b.svs", 8))
    session.wait()
    assert len(engines) == 1


def test_features_are_kept_and_a_damaged_file_is_made_again(teach, bands, tmp_path, monkeypatch):
    monkeypatch.setenv("WSIKIT_CACHE", str(tmp_path))
    with teach(bands[0]) as first:
        first.wait()
    with teach(bands[0]) as again:
        assert again.status()[:2] == (72, 72)
    assert again.revision == teach(bands[0]).revision
    files = list(tmp_path.glob("features/*"))
    assert files
    for file in files:
        file.write_bytes(file.read_bytes()[:-99])
    third = teach(bands[0])
    third.wait()
    expected = first.slides[0].features.values
    np.testing.assert_allclose(third.slides[0].features.values, expected, atol=1e-5)


def test_hints(teach, bands):
    session = teach(bands)
    first, second = session.slides
    session.wait()
    like = session.most_like(first, first.tile_at(5.5 * TILE, TILE + 9), 30)
    assert {truth(tile.slide)[tile.index] for tile in like} == {"tumor"}
    assert {tile.slide for tile in like} == {first, second}

    groups = session.find_clusters(3)
    assert groups.shares == pytest.approx([1 / 3] * 3)
    for cluster in range(3):
        [typical] = groups.typical(cluster, 1)
        assert groups.name(cluster, str(truth(typical.slide)[typical.index]))
    assert (mapped(session, second) == truth(second)).all()
    assert len(np.unique(groups.map(first).values[:, :4])) == 1

    unsure = session.least_sure(5)
    assert len(set(unsure)) == 5
    assert all(tile.slide.labels()[tile.index] < 0 for tile in unsure)
    tops = [tile.slide.probabilities()[tile.index].max() for tile in unsure]
    assert np.mean(tops) < first.probabilities().max(1).mean()


@pytest.mark.parametrize("kind", ["own", "ensemble", "gone"])
def test_a_correction_keeps_the_classes_that_it_did_not_touch(bands, tmp_path, kind):
    models = [write_tiny_model(tmp_path / f"m{seed}", seed=seed) for seed in range(2)]
    models = models[: 1 + (kind == "ensemble")]
    [row] = wsikit.classify(bands[0], models, tmp_path / "out", ensemble=True)
    result = row.open()
    if kind == "gone":
        shutil.rmtree(models[0].folder)
    before = np.array(result.classes)[result.probabilities.argmax(1)]
    assert {"stroma", "tumor", "lymphocytes"} <= set(before)
    for tile in np.flatnonzero(before == "tumor")[:4]:
        correct_tile(result, tile, "carcinoma")
    with pytest.MonkeyPatch.context() as patch:
        spare = write_tiny_model(tmp_path / "spare").folder
        patch.setattr("wsikit.teaching.encoders.DEFAULT_BACKBONE", str(spare))
        patch.setattr("wsikit.teaching.encoders._DEFAULT_STAGES", (3, 4))
        session = correct(result)
    with session:
        after = mapped(session, session.slides[0])
        saved = session.save(tmp_path / "better")
    assert (after[before == "tumor"] == "carcinoma").mean() > 0.7
    assert (after == before)[before != "tumor"].mean() > 0.9
    if kind == "own":
        assert saved.model.card.classes == (*result.classes, "carcinoma")
    else:
        assert "glass" in saved.left_out
    again = wsikit.predict(bands[0], saved.folder)
    assert (np.array(again.classes)[again.probabilities.argmax(1)] == after).all()


def test_a_model_that_overlaps_its_tiles_is_corrected_where_it_is_painted(teach, bands, tmp_path):
    session = teach(bands[0], model=write_tiny_model(tmp_path, overlap_px=64))
    [slide] = session.slides
    assert slide.paint([(200, 200)], 0, "tumor") == 1
    x, y, width, height = slide.plan.boxes_level0[slide.tile_at(200, 200)]
    assert (x + width / 2, y + height / 2) == (192, 192)
    assert slide.label_map().values.shape == (6, 11)


def test_with_no_correction_the_map_is_the_models_own(teach, bands, tiny_model):
    session = teach(bands[0], model=tiny_model)
    session.wait()
    expected = wsikit.predict(bands[0], tiny_model).probabilities
    np.testing.assert_allclose(session.slides[0].probabilities(), expected, atol=1e-3)
    with pytest.raises(WsikitError, match="so it stays"):
        session.remove_class("tumor")
