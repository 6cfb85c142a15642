import json
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import yaozarrs
import zarr

import wsikit
from tests.builders import write_image
from tests.results.making import (
    MIL,
    TISSUES,
    make_scores,
    make_source,
    quadrants,
    write_result,
)
from wsikit.errors import WsikitError
from wsikit.results.drafts import sweep_drafts
from wsikit.results.header import read_header
from wsikit.results.kinds.features import FEATURES
from wsikit.results.kinds.probabilities import PROBABILITIES
from wsikit.results.store import open_result
from wsikit.results.writer import ResultWriter, relabel
from wsikit.slides.geometry import Box
from wsikit.tiling.grid import TileSpec, lay_grid


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return write_result(tmp_path_factory.mktemp("stored") / "a.zarr", overlap=25)


@pytest.fixture
def copy(stored, tmp_path):
    return Path(shutil.copytree(stored.path, tmp_path / "a.zarr"))


def start(path):
    return ResultWriter(path, PROBABILITIES, 2)


def two_tiles(values=((0, 0, 1), (0, 0, 1))):
    source = make_source()
    return make_scores(source, lay_grid(source.region, None, TileSpec((400, 600))), values)


def test_a_store_is_read_back_by_plain_zarr(stored):
    tiles = zarr.open_group(stored.path, mode="r")["tiles"]
    np.testing.assert_array_equal(tiles["probabilities"][:], quadrants(stored.grid))
    np.testing.assert_array_equal(tiles["corners_level0"][:], stored.grid.boxes_level0[:, :2])
    assert (stored.status, stored.label, stored.card) == ("ok", "stroma", TISSUES)


def test_the_heatmap_is_valid_ome_zarr_placed_by_its_cell_centres(stored):
    yaozarrs.validate_zarr_store(str(stored.path / "heatmap"))
    group = zarr.open_group(stored.path / "heatmap", mode="r")
    image = group.attrs["ome"]["multiscales"][0]
    scale, translation = image["datasets"][0]["coordinateTransformations"]
    assert scale["scale"] == [1, 75 * 0.5, 75 * 0.5]
    assert translation["translation"] == [0, (40 + 37) * 0.5, (120 + 37) * 0.5]
    assert image["axes"][1]["unit"] == "micrometer"
    assert [c["label"] for c in group.attrs["ome"]["omero"]["channels"]] == stored.classes
    assert np.isnan(group["0"][:, -1, -1]).all()
    assert group["0"][2, 0, 0] == pytest.approx(0.9)


def test_the_root_opens_as_the_heatmap_in_other_tools_and_not_as_a_slide(tmp_path):
    path = write_result(tmp_path / "a.zarr").path
    relabel(path, "vote")
    yaozarrs.validate_zarr_store(str(path))
    root = zarr.open_group(path, mode="r")
    [level] = root.attrs["ome"]["multiscales"][0]["datasets"]
    np.testing.assert_array_equal(root[level["path"]][:], root["heatmap/0"][:])
    with pytest.raises(WsikitError, match="result"):
        wsikit.open_slide(path)


def test_an_image_with_no_resolution_is_stored_in_pixels(tmp_path):
    result = write_result(tmp_path / "a.zarr", source=make_source(mpp=None))
    yaozarrs.validate_zarr_store(str(result.path / "heatmap"))
    assert result.header.area_unit == "px"
    assert result.areas["tumor"] == pytest.approx(300 * 200, rel=0.03)  # The map rounds corners.
    assert "micrometer" not in (result.path / "heatmap" / "zarr.json").read_text()


def test_a_header_loads_no_zarr_or_scipy_and_a_result_no_torch(stored):
    script = f"""
import sys
from wsikit.results.header import read_header, Path
assert read_header(Path({str(stored.path)!r})).label == "stroma"
assert not {{"zarr", "scipy.ndimage"}} & set(sys.modules)
import wsikit, wsikit.results.writer
assert wsikit.open_result({str(stored.path)!r}).judge("vote").label == "stroma"
assert "torch" not in sys.modules
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_blank_glass_has_no_label(tmp_path):
    result = write_result(tmp_path / "a.zarr", keep=[])
    assert (result.status, result.label, result.header.tiles) == ("no_tissue", None, 0)
    assert result.probabilities.shape == (0, 3)
    assert np.isnan(result.heatmap("tumor").values).all()


def test_unreadable_tiles_keep_the_heatmap_and_take_the_label(tmp_path):
    result = write_result(tmp_path / "a.zarr", unreadable=[0])
    assert (result.status, result.label, result.header.unreadable_tiles) == ("partial", None, 1)
    assert np.isnan(result.probabilities[0]).all()
    assert np.isnan(result.heatmap("tumor").values[0, 0])
    assert result.areas["tumor"] == pytest.approx(5 * 0.05**2, rel=0.03)
    assert relabel(result.path, "mean").label is None


def test_attention_is_never_offered_as_a_probability(tmp_path):
    result = write_result(tmp_path / "a.zarr", card=MIL, kind="attention")
    assert (result.label, result.channels, result.areas) == ("tumor", ["attention"], {})
    assert relabel(result.path, "attention:tumor:0.9").label == "normal"
    with pytest.raises(WsikitError, match="holds attention, not probabilities"):
        result.probabilities.sum()


@pytest.mark.parametrize(
    ("values", "message"), [([[np.nan, 0, 1], [0, 0, 1]], "NaN"), ([[0, 0, 1]], "never came back")]
)
def test_a_failed_write_leaves_the_earlier_result_and_nothing_else(copy, values, message):
    def write():
        with start(copy) as writer:
            writer.add(np.arange(len(values)), np.array(values))
            writer.finish(two_tiles())

    with pytest.raises(WsikitError, match=message):
        write()
    assert list(copy.parent.iterdir()) == [copy]
    assert open_result(copy).label == "stroma"


def test_a_result_is_replaced_only_when_the_new_one_is_whole(copy):
    with start(copy) as writer:
        writer.add(np.arange(2), np.array([[0, 0, 1], [0, 0, 1]]))
        sweep_drafts(copy.parent)
        assert read_header(copy).label == "stroma"
        writer.finish(two_tiles())
    assert read_header(copy).label == "tumor"
    assert sorted(path.name for path in copy.parent.iterdir()) == ["a.png", "a.zarr"]


def test_the_draft_of_a_killed_run_is_swept_away(tmp_path):
    script = f"""
import os, pathlib
from wsikit.results.drafts import Draft
draft = Draft(pathlib.Path({str(tmp_path / "a.zarr")!r}))
os._exit(9)
"""
    subprocess.run([sys.executable, "-c", script])
    assert any(tmp_path.iterdir())
    sweep_drafts(tmp_path)
    assert not any(tmp_path.iterdir())


def test_a_folder_that_wsikit_did_not_write_is_never_replaced(tmp_path):
    zarr.create_group(tmp_path / "a.zarr")
    with pytest.raises(WsikitError, match="is kept"):
        start(tmp_path / "a.zarr")


def test_a_picture_that_wsikit_did_not_draw_is_never_replaced(tmp_path):
    write_image(tmp_path / "a.png")
    with pytest.raises(WsikitError, match="is kept"):
        start(tmp_path / "a.zarr")


def test_another_rule_changes_the_label_and_the_picture_but_no_tile(copy, stored):
    relabel(copy, "area:tumor:0.01mm2")
    result = open_result(copy)
    assert (result.label, result.header.rule) == ("tumor", "area:tumor:0.01mm2")
    assert copy.with_suffix(".png").read_bytes() != stored.path.with_suffix(".png").read_bytes()
    np.testing.assert_array_equal(result.probabilities, stored.probabilities)


def test_a_newer_format_is_refused(copy):
    root = json.loads((copy / "zarr.json").read_text())
    root["attributes"]["wsikit"] = {"format_version": 99}
    (copy / "zarr.json").write_text(json.dumps(root))
    with pytest.raises(WsikitError, match=r"format 99.*Upgrade"):
        open_result(copy)


@pytest.mark.parametrize("name", ["cells", "probabilities"])
@pytest.mark.parametrize("keep_bytes", [None, 30])
def test_a_half_copied_store_is_refused_and_not_read_as_zeros(copy, name, keep_bytes):
    chunk = copy / "tiles" / name / "c.0.0"
    chunk.write_bytes(chunk.read_bytes()[:keep_bytes]) if keep_bytes else chunk.unlink()
    with pytest.raises(WsikitError, match="damaged"):
        open_result(copy).judge("mean")


def test_a_huge_slide_streams_into_a_few_files_in_little_memory(tmp_path):
    source = make_source(Box(0, 0, 200_000, 100_000))
    grid = lay_grid(source.region, None, TileSpec((448, 448)))
    tracemalloc.start()
    with ResultWriter(tmp_path / "a.zarr", FEATURES, len(grid)) as writer:
        for block in np.array_split(np.arange(len(grid)), 100):
            writer.add(block, np.tile(block[:, None], 128))
        writer.finish(make_scores(source, grid, np.zeros(len(grid)), kind="features"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    features = open_result(tmp_path / "a.zarr").features
    assert peak < features.nbytes / 4
    assert features[-3:, 5].tolist() == list(range(len(grid)))[-3:]
    assert sum(path.is_file() for path in tmp_path.rglob("*")) < 24
