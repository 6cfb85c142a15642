import numpy as np
import pytest

import wsikit
from tests.teaching.conftest import KINDS, paint_bands, write_bands
from wsikit.errors import WsikitError
from wsikit.teaching.rounds import saved_models


def painted(teach, slides, patients=(), **options):
    session = teach(slides, **options)
    for slide in session.slides:
        paint_bands(slide)
    for slide, patient in zip(session.slides, patients, strict=False):
        slide.patient = patient
    return session


def test_classify_gives_the_map_that_was_taught(teach, bands, tmp_path):
    session = painted(teach, bands[0], ["Ms Secret"])
    session.add_class("unused")
    session.wait()
    saved = session.save(tmp_path / "mine", organ="skin")
    [row] = wsikit.classify(bands[0], tmp_path / "mine", tmp_path / "out")
    result = row.open()
    taught = session.slides[0].scores()
    assert (result.classes, saved.left_out) == (list(KINDS), ("unused",))
    np.testing.assert_array_equal(result.boxes_level0, taught.boxes_level0)
    np.testing.assert_allclose(result.probabilities, taught.probabilities[:, :3], atol=1e-3)
    assert (saved.validated, result.card.figures["validated"]) == (False, False)
    assert saved.describe().startswith("Not validated")
    assert saved_models() == [tmp_path / "mine"]
    for file in saved.model.folder.iterdir():
        assert not any(private in file.read_bytes() for private in (b"Secret", b"0.svs"))


def test_a_class_for_glass_is_never_the_label(teach, bands):
    session = painted(teach, bands[0])
    session.rename_class("stroma", "Glass")
    session.rename_class("lymphocytes", "glass")
    session.wait()
    scores = session.slides[0].scores()
    assert (max(scores.areas, key=scores.areas.get), scores.label) == ("Glass", "tumor")


def test_only_a_good_score_on_several_patients_validates_a_model(teach, bands, tmp_path):
    session = painted(teach, bands)
    unnamed = session.save(tmp_path / "unnamed")
    assert (unnamed.score.unit, unnamed.model.card.figures["validated"]) == ("slide", False)
    session.slides[0].patient, session.slides[1].patient = "a", "A "
    assert session.save(tmp_path / "one").score is None
    session.slides[1].patient = "b"
    two = session.save(tmp_path / "two")
    assert not two.validated
    assert (two.score.accuracy, two.score.samples, two.score.units) == (1, 24, 2)
    assert "With only 2 patients, its 95% interval is 0.16 to 1.00." in two.describe()

    third = session.add_slide(write_bands(tmp_path / "third.svs", 2), patient="c")
    paint_bands(third)
    three = session.save(tmp_path / "three")
    assert three.validated
    assert "validated" not in three.model.card.figures
    assert "Not validated" not in three.describe()

    third.label_tiles(np.flatnonzero(third.labels() == 0), "tumor")
    third.label_tiles([71], "stroma")
    poor = session.save(tmp_path / "poor")
    assert "It found only" in poor.describe()
    assert "not validated" in wsikit.predict(bands[0], poor.folder).header.flags


def test_the_score_is_of_held_out_patients_and_stands_beside_the_last(teach, bands, tmp_path):
    session = painted(teach, bands, "ab")
    session.save(tmp_path / "first")
    slide = session.slides[1]
    labels = slide.labels()
    for label, name in enumerate(("tumor", "stroma")):
        slide.label_tiles(np.flatnonzero(labels == label), name)
    slide.label_tiles([71], "rare")
    second = teach(bands).save(tmp_path / "second")
    assert second.score.balanced_accuracy < 0.4
    assert (second.previous.accuracy, second.score.untested) == (1, ("rare",))
    assert "(last round 1.00)" in second.describe()


def test_slides_that_the_corrected_model_learnt_from_test_nothing(teach, bands, tmp_path):
    first = painted(teach, bands, "ab").save(tmp_path / "first")
    session = teach(bands, model=first.folder)
    assert session.save(tmp_path / "second").score is None
    with pytest.raises(WsikitError, match="being corrected"):
        session.save(tmp_path / "first", overwrite=True)

    others = [write_bands(tmp_path / f"new-{seed}.svs", seed) for seed in (5, 6)]
    assert (
        painted(teach, others, "ac", model=first.folder).save(tmp_path / "third").score.units == 1
    )


def test_a_round_on_another_slide_keeps_the_last_rounds_examples(
    teach, bands, tiny_model, tmp_path, monkeypatch
):
    session = teach(old := write_bands(tmp_path / "old.svs", 5), model=tiny_model)
    session.slides[0].label_tiles([0, 1, 2], "scar")
    first = session.save(tmp_path / "first")
    monkeypatch.setenv("WSIKIT_HOME", str(tmp_path / "a colleague"))
    assert teach(bands[0], model=first.folder).counts()["scar"] == 3

    old.rename(tmp_path / "away")
    session = teach(bands[0], model=first.folder)
    assert "old.svs has moved" in session.lost[0]
    session.slides[0].label_tiles([5], "tumor")
    second = session.save(tmp_path / "second")
    (tmp_path / "away").rename(old)
    counts = teach(model=second.folder).counts()
    assert (counts["scar"], counts["tumor"]) == (3, 1)


def test_a_model_is_replaced_only_when_asked(teach, bands, tmp_path):
    with pytest.raises(WsikitError, match="nothing to save"):
        teach(bands[0]).save(tmp_path / "mine")
    session = painted(teach, bands[0])
    session.save(tmp_path / "mine")
    with pytest.raises(WsikitError, match="overwrite"):
        session.save(tmp_path / "mine")
    assert session.save(tmp_path / "mine", "again", overwrite=True).model.name == "again"
