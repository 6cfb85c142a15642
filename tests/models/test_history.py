import json

import pytest

from tests.tiny_models import write_tiny_model
from wsikit.models.card import FORMAT_VERSION, TissueCheck
from wsikit.models.folder import CARD_FILE, copy_model
from wsikit.models.history import ModelFigures, TrainingRecord
from wsikit.models.loading import load_model

NOTES = {
    "training": {"optimiser": {"name": "lion"}, "model": ["two", "stages"], "rule": None},
    "figures": {"accuracy": "92%", "kappa": None, "tissue_check": {"method": "by eye", "labs": 3}},
}


def test_a_cards_own_notes_survive_a_load_and_a_save_and_decide_nothing(tmp_path):
    plain = write_tiny_model(tmp_path / "model")
    card = json.loads((plain.folder / CARD_FILE).read_text("utf-8"))
    (plain.folder / CARD_FILE).write_text(json.dumps(card | NOTES | {"format_version": 1}))

    noted = load_model(plain.folder)
    assert (noted.card.figures.accuracy, noted.card.training.model) == (None, None)
    assert noted.card.figures["accuracy"] == "92%"

    copy = copy_model(noted, tmp_path / "copy")
    saved = json.loads((copy.folder / CARD_FILE).read_text("utf-8"))
    assert {part: saved[part] for part in NOTES} == NOTES
    assert saved["format_version"] == FORMAT_VERSION
    assert copy.digest == plain.digest


def test_a_record_holds_only_the_keys_that_it_was_given():
    assert dict(TrainingRecord(from_hub=False, headings=None)) == {"from_hub": False}
    assert ModelFigures().validated
    assert not ModelFigures()


def test_a_measured_figure_replaces_a_note_under_its_key():
    noted = ModelFigures.from_stored({"accuracy": "92%", "source": "a paper"})
    assert noted.merged(ModelFigures(accuracy=0.9)) == {"accuracy": 0.9, "source": "a paper"}


def test_code_cannot_give_a_field_a_value_of_another_type():
    with pytest.raises(ValueError, match="validated"):
        ModelFigures(validated="no")


def test_a_check_has_the_format_of_the_keys_that_it_writes(tiny_model):
    plain = TissueCheck(above=0.5)
    by_class = TissueCheck(above=0.5, classes=("tumor",))
    assert plain.model_dump().keys() == {"above", "margin"}  # All that 0.2.0 knows.
    for check, version in ((plain, 2), (by_class, 3)):
        assert tiny_model.card.model_copy(update={"tissue_check": check}).needed_format == version


def test_a_model_of_nuclei_has_a_format_that_earlier_releases_refuse():
    card = load_model("nuclei_unet").card
    assert card.format_version == card.needed_format == 3
