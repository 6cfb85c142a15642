from tests import builders
from tests.results.making import write_result


def test_info_shows_a_slide_and_none_of_its_properties(cli, tmp_path):
    options = {"description": "Aperio\n|MPP = 0.25|Patient = Jane Doe", "compression": "jpeg"}
    path = builders.write_tiff(
        tmp_path / "a.svs", builders.glass((400, 300)), tile=(64, 64), **options
    )
    call = cli("info", path)
    assert call.status == 0
    assert "400 × 300 px" in call.out
    assert "0.25 µm/px" in call.out
    assert "Jane" not in call.out + call.err


def test_info_goes_on_past_a_bad_file(cli, tmp_path):
    (tmp_path / "a.svs").touch()
    builders.write_image(tmp_path / "b.png")
    call = cli("info", tmp_path)
    assert call.status == 1
    assert "a.svs is empty" in call.err
    assert "give it with --mpp" in call.out


def test_info_of_nothing_is_a_wrong_call(cli, tmp_path):
    assert cli("info", tmp_path / "a.svs").status == 2


def test_info_knows_models_and_results(cli, tmp_path, tiny_model):
    assert ", ".join(tiny_model.card.classes) in cli("info", tiny_model.folder).out
    write_result(tmp_path / "a.zarr")
    assert "wsikit result" in cli("info", tmp_path / "a.zarr").out
