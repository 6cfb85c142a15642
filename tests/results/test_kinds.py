"""A kind of output that wsikit has never heard of goes the whole route with no other change."""

import csv
import json
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import wsikit
from tests.builders import tissue_on_glass, write_svs
from tests.results.making import write_result
from wsikit.errors import UsageError, WsikitError
from wsikit.models.network import Network
from wsikit.results import kinds
from wsikit.results.flags import Flag
from wsikit.results.kinds.base import Finished, OutputKind

TILE_PX = 256
"""Twice the tiny model's window, so a tile has four."""


class SpotNetwork(Network):
    """Gives each window the chance that it has a spot, as an output with a name of its own."""

    def outputs(self, features):
        return super().outputs(features) | {"chance": self.answer(features)[:, 3]}


def spot_network(classifier):
    network = classifier.network()
    return SpotNetwork(network.encoder, network.head, network.temperature).eval()


def write_spots(table, path):
    path.write_text(json.dumps(table.arrays["centres"].tolist()))


class SpotKind(OutputKind):
    """A table of objects: a spot at the centre of each window that is likely to have one."""

    name = "spots"
    arrays = ("centres",)
    totals = ("spots",)
    formats = ("csv", "geojson", "json")
    exporters = {"json": write_spots}  # noqa: RUF012
    is_pictured = True

    def is_given_by(self, card):
        return card.name == "spot finder"

    def reduce(self, outputs, windows_level0):
        centres = windows_level0[..., :2] + windows_level0[..., 2:] / 2
        return {"centres": np.where(outputs["chance"][..., None] > 0.5, centres, np.nan)}

    def finish(self, outputs, readable, card):
        is_spot = np.isfinite(outputs["centres"][..., 0])
        counts = is_spot.sum(axis=1, keepdims=True).astype(np.float32)
        return Finished(counts, names=["count"], arrays={"centres": outputs["centres"][is_spot]})

    def count_totals(self, table):
        return {"spots": len(table.arrays["centres"])}

    def describe(self, header):
        return f"{header.totals['spots']:.0f} spots"


def read_csv(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def spot_finder(tiny_model):
    kinds.KINDS.append(SpotKind())
    card = tiny_model.card.model_copy(update={"name": "spot finder"})
    yield replace(tiny_model, card=card, digest="spots", network=partial(spot_network, tiny_model))
    kinds.KINDS.pop()


def test_a_new_kind_goes_through_a_run_the_store_the_summary_and_the_exports(
    spot_finder, tiny_model, tmp_path
):
    slide = write_svs(tmp_path / "a.svs", tissue_on_glass((1024, 768), (0, 0, 640, 768)))
    out = tmp_path / "results"
    [row] = wsikit.classify(slide, spot_finder, out, tile_px=TILE_PX, device="cpu")
    result = wsikit.open_result(row.result)
    centres = result.arrays["centres"]

    # The plain classifier, at one window a tile, knows where the spots must be.
    classified = wsikit.predict(slide, tiny_model, device="cpu")
    boxes = classified.boxes_level0[classified.probabilities[:, 3] > 0.5]
    expected = boxes[:, :2] + boxes[:, 2:] / 2
    assert len(expected) > 4
    assert sorted(centres.tolist()) == sorted(expected.tolist())

    assert (result.header.kind, result.label, result.status) == ("spots", None, "ok")
    assert row.describe().endswith(f": {len(expected)} spots")
    assert np.nansum(result.heatmap("count").values) == len(expected)
    assert row.result.with_suffix(".png").exists()

    [line] = read_csv(out / "summary.csv")
    assert float(line["spots"]) == len(expected)
    assert wsikit.read_summary(out)["spots"].tolist() == [len(expected)]

    wsikit.export(row.result, tmp_path / "tiles.csv")
    assert sum(float(tile["count"]) for tile in read_csv(tmp_path / "tiles.csv")) == len(expected)
    wsikit.export(out, tmp_path / "own", "json")
    [exported] = (tmp_path / "own").glob("*.json")
    assert json.loads(exported.read_text()) == centres.tolist()
    with pytest.raises(UsageError, match="holds spots, which the format ome-tiff cannot show"):
        result.export(tmp_path / "map.tif")


def test_a_result_of_an_unknown_kind_is_refused_by_name(tmp_path):
    root = write_result(tmp_path / "a.zarr").path / "zarr.json"
    root.write_text(root.read_text().replace('"kind": "probabilities"', '"kind": "spots"'))
    with pytest.raises(WsikitError, match=r"a\.zarr holds 'spots'.*Upgrade wsikit"):
        wsikit.open_result(root.parent)


def test_a_flag_of_a_later_release_is_kept(tmp_path):
    result = write_result(tmp_path / "a.zarr", flags=("blur", "bubbles"))
    assert result.header.flags == ["blur", "bubbles"]
    assert result.header.flags[0] is Flag.BLUR
