import torch

import wsikit
from tests.training.cohorts import write_cohort
from wsikit.models.card import TissueCheck
from wsikit.models.folder import save_model


def test_repeating_a_command_does_not_take_a_finished_models_check_away(
    table, tiny_model, tmp_path
):
    call = table, tiny_model, tmp_path / "out"
    settings = {"unscored": True, "mpp": 0.5, "stain": "none", "device": "cpu"}
    plain = wsikit.train(*call, **settings).model
    # 0.2.0 gave a check to a model of one lab, which is too few today.
    head = {"check.weight": plain.network().head.weight[:1], "check.bias": torch.zeros(1)}
    card = plain.card.model_copy(update={"tissue_check": TissueCheck(above=0.5)})
    checked = save_model(plain.folder, card, head, base=plain)

    other = write_cohort(tmp_path / "other", size_px=(128, 128), patients=2, seed=7)
    again = wsikit.train(*call, other_tissue=other, **settings).model
    assert again.card == checked.card
    assert again.digest == checked.digest
