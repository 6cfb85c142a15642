"""Finding a result's model needs no window."""

import pytest

import wsikit
from tests.models.sources.test_other_tools import write_wsinfer
from tests.results.making import write_result
from wsikit.errors import WsikitError
from wsikit.results.header import Provenance
from wsikit_napari.replay import model_of


def made_by(path, model, name, folder):
    result = write_result(path)
    provenance = Provenance(
        model=name, settings={"model_digest": model.digest}, recorded={"model_folder": folder}
    )
    result.header = result.header.model_copy(update={"provenance": provenance})
    return result


def test_a_result_cannot_have_torchscript_loaded(tmp_path):
    folder = tmp_path / "script"
    write_wsinfer(folder)
    result = made_by(tmp_path / "a.zarr", wsikit.load_model(folder), str(folder), str(folder))
    with pytest.raises(WsikitError, match="TorchScript"):
        model_of(result)


def test_a_bundled_model_is_found_for_a_result_from_another_machine(tmp_path):
    model = wsikit.load_model("resnet18")
    assert model_of(made_by(tmp_path / "a.zarr", model, "resnet18", "/elsewhere")) == model
