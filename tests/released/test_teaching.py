import shutil

import numpy as np

import wsikit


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
