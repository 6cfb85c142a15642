import pytest
import timm
import torch
from safetensors.torch import save_file

from wsikit.models.sources import hub


@pytest.fixture
def vit_on_hub(tmp_path, monkeypatch):
    """The file that stands for the hub's weights of `test_vit`."""
    torch.manual_seed(0)
    weights = tmp_path / "snapshots" / ("a" * 40) / "model.safetensors"
    weights.parent.mkdir(parents=True)
    save_file(timm.create_model("test_vit", num_classes=0).state_dict(), weights)
    monkeypatch.setattr(hub, "download", lambda *_: weights)
    monkeypatch.setattr(hub, "download_any", lambda *_: weights)
    return weights
