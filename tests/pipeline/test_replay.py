import numpy as np
import pytest

import wsikit
from tests.builders import tissue_on_glass, write_svs
from tests.models.converters.test_other_tools import write_wsinfer
from tests.results.making import write_result
from wsikit.errors import WsikitError
from wsikit.inference.explaining import explain_windows
from wsikit.pipeline.replay import explain_tile, model_of
from wsikit.results.header import Provenance
from wsikit.stain.batches import restain_bytes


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


def test_new_bundled_weights_do_not_pass_for_those_of_an_earlier_release(tmp_path, tiny_model):
    folder = str(wsikit.load_model("resnet18").folder)
    with pytest.raises(WsikitError, match="resnet18 that made this result has moved or changed"):
        model_of(made_by(tmp_path / "a.zarr", tiny_model, "resnet18", folder))


def test_an_edge_tile_is_explained_on_the_pixels_that_the_model_saw(
    tmp_path, tiny_model, monkeypatch
):
    path = write_svs(tmp_path / "a.svs", tissue_on_glass((610, 470), (0, 0, 610, 470)))
    (row,) = wsikit.classify(path, tiny_model, tmp_path / "out")
    result = row.open()
    slide = wsikit.open_slide(path)
    tile = len(result.grid) - 1
    assert (result.boxes_level0[tile, :2] + 128 > (610, 470)).all()

    explained = []

    def spy(model, windows, matrix):
        explained.append(restain_bytes(windows.copy(), matrix))
        return explain_windows(model, windows, matrix)

    monkeypatch.setattr("wsikit.inference.explaining.explain_windows", spy)
    _, (placed,) = explain_tile(result, slide, tile)
    seen, _ = wsikit.TileDataset(wsikit.plan_tiles(slide, tiny_model))[tile]
    np.testing.assert_array_equal(explained[0][0], np.moveaxis(np.asarray(seen), 0, -1))
    assert placed.box == pytest.approx((610 - 128, 470 - 128, 128, 128))
