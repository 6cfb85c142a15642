import copy

import timm
import torch

from wsikit.training.learners.convolutions import tune_for_cpu_bf16


def test_a_tuned_network_has_the_same_weights_answers_and_gradients():
    torch.manual_seed(0)
    plain = timm.create_model("mobilenetv3_small_050", num_classes=3).eval()
    tune_for_cpu_bf16(tuned := copy.deepcopy(plain))
    images = torch.randn(2, 3, 32, 32) * 50
    answers = [each(images) for each in (plain, tuned)]
    for each in answers:
        each.sum().backward()
    assert list(tuned.state_dict()) == list(plain.state_dict())
    assert (answers[0] - answers[1]).norm() < 1e-4 * answers[0].norm()
    for ours, theirs in zip(tuned.parameters(), plain.parameters(), strict=True):
        assert (ours.grad - theirs.grad).norm() <= 1e-3 * theirs.grad.norm()
    with torch.autocast("cpu", torch.bfloat16):
        assert (tuned(images) - answers[0]).norm() < 0.2 * answers[0].norm()
