import shutil

import numpy as np

import wsikit
from wsikit.teaching.teach import correct


def test_painted_examples_come_back_and_teach_the_same_map(released, answers):
    options = {"scale": 32, "backbone": "models/start", "stain": "none", "device": "cpu"}
    with wsikit.teach("slides/d.svs", **options) as session:
        session.wait()
        assert session.counts() == answers["taught"]
        assert session.slides[0].patient == "010"
        assert session.colours["tumor"] == (200, 30, 40)
        taught_again = session.slides[0].scores()
    taught_before = wsikit.predict("slides/d.svs", "models/taught", device="cpu")
    assert taught_again.classes == taught_before.classes
    np.testing.assert_allclose(taught_again.values, taught_before.values, atol=1e-2)


def test_a_named_project_gets_earlier_strokes_only_if_it_asks(in_place, answers):
    options = {"scale": 32, "backbone": "models/start", "stain": "none", "device": "cpu"}
    stored = {path: path.read_bytes() for path in in_place.glob("home/examples/*")}
    with wsikit.teach("slides/d.svs", project="New study", **options) as session:
        assert session.counts() == {}
    with wsikit.teach("slides/d.svs", model="models/start", device="cpu") as session:
        assert not any(session.counts().values())
    for _ in range(2):
        with wsikit.teach("slides/d.svs", project="Old", earlier_strokes=True, **options) as old:
            assert old.counts() == answers["taught"]
    with wsikit.teach(project="Old", device="cpu") as session:
        [other] = session.other_painted_slides()
        session.add_painted_slide(other)
        added = session.slides[1]
        assert (added.patient, len(added.review.standing)) == ("007", 2)
        assert session.other_painted_slides() == []
        assert added.redo(), "What was undone then can still be redone."
        assert len(added.review.standing) == 3
    assert {path: path.read_bytes() for path in in_place.glob("home/examples/*")} == stored


def test_earlier_strokes_of_another_study_stay_out_of_a_correction(in_place):
    result = wsikit.classify("slides/d.svs", "models/start", "new", device="cpu")[0].open()
    with correct(result, device="cpu") as session:
        session.wait()
        assert not any(session.counts().values())
        found = session.slides[0].probabilities()
    np.testing.assert_allclose(found, result.probabilities, atol=1e-3)


def test_a_taught_model_hands_its_examples_to_a_colleague(in_place, answers):
    shutil.rmtree(in_place / "home")
    with wsikit.teach(model="models/taught", device="cpu") as session:
        assert not session.lost
        assert session.counts() == answers["taught"]


def test_the_examples_of_a_taught_model_are_still_a_table_to_train_on(cli, in_place):
    call = cli("check", "models/taught/examples.csv")
    assert "stroma" in call.out
    assert "tumor" in call.out
    assert "Error" not in call.err
