import numpy as np
import pytest
import torch

from tests.tiny_models import write_tiny_model
from wsikit.inference.explaining import explain_windows
from wsikit.models.preprocess import Preprocessor
from wsikit.slides.synthetic import tissue_pixels

UNCHANGED = np.eye(3, dtype=np.float32)


@pytest.fixture(scope="module")
def window():
    """Glass, with lymphocytes in the top right quarter."""
    pixels = tissue_pixels((128, 128), "glass").copy()
    pixels[:64, 64:] = tissue_pixels((64, 64), "lymphocytes")
    return pixels[None]


def test_grad_cam_points_at_the_class_that_it_explains(tiny_model, window):
    index = tiny_model.card.classes.index("lymphocytes")
    method, (found,) = explain_windows(tiny_model, window, UNCHANGED, class_index=index)
    assert method == "Grad-CAM"
    assert found[0, -1] == 1
    assert found[-1, 0] < 0.5


def test_rollout_is_the_product_of_every_blocks_attention(tmp_path, window):
    model = write_tiny_model(tmp_path, architecture="test_vit")
    body = model.network().encoder.body
    with torch.no_grad():
        images = Preprocessor(model.preprocessing)(torch.tensor(window), torch.eye(3)[None])
        tokens = body._pos_embed(body.patch_embed(images))
        product = identity = torch.eye(tokens.shape[1])
        for block in body.blocks:
            heads = block.attn.qkv(block.norm1(tokens))[0].unflatten(
                1, (3, block.attn.num_heads, -1)
            )
            scores = torch.einsum("qhd,khd->hqk", heads[:, 0], heads[:, 1]) * block.attn.scale
            product = (scores.softmax(-1).mean(0) + identity) / 2 @ product
            tokens = block(tokens)
    expected = product[0, 1:].view(4, 4).numpy()

    method, (found,) = explain_windows(model, window, UNCHANGED)
    assert method == "attention rollout"
    np.testing.assert_allclose(found, (expected - expected.min()) / np.ptp(expected), atol=1e-3)
