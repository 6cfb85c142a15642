"""What 0.2.0 finished is not run again.

Hashed keys decide that, and some are made from the names of classes and fields. If a test here
fails after a rename, users' finished runs would be refused or repeated too.
"""

import json
import re

import pytest

import wsikit
from tests.released.conftest import answers_of, recorded_command
from tests.released.test_results import assert_holds
from wsikit.pipeline.folder.state import folder_for

COMMANDS = answers_of("format-2")["commands"]


def written_by(*verbs):
    return [out for out, command in COMMANDS.items() if command.split()[0] in verbs]


def contents(folder, pattern):
    files = [path for path in folder.glob(pattern) if path.is_file()]
    assert files
    return {path: path.read_bytes() for path in files}


def stamp_with_todays_algorithm(folder):
    """A new algorithm refuses old results on purpose. That must not hide a change of other keys."""
    scores = wsikit.predict("slides/a.svs", "models/probe", device="cpu")
    today = f'"algorithm": {scores.provenance.settings.algorithm}'
    for file in [folder / "wsikit-run.json", *folder.glob("*.zarr/zarr.json")]:
        file.write_text(re.sub(r'"algorithm": ?\d+', today, file.read_text("utf-8")), "utf-8")


@pytest.mark.parametrize("out", written_by("train", "distill"))
def test_a_finished_model_is_not_trained_again(cli, released, out):
    before = contents(released / out, "**/[!.]*")
    call = cli(*recorded_command(out))
    assert call.status == 0, call.err
    assert "already holds this" in call.err
    assert contents(released / out, "**/[!.]*") == before


@pytest.mark.parametrize("out", written_by("classify", "embed"))
def test_finished_slides_are_not_run_again(cli, in_place, out):
    folder = in_place / out
    stamp_with_todays_algorithm(folder)
    columns = ["slide", "status", "label", "result"]
    summary = wsikit.read_summary(folder)[columns]
    partial = set(summary["result"][summary["status"] == "partial"])

    def finished_stores():
        files = contents(folder, "*.zarr/**/*").items()
        return {path: content for path, content in files if partial.isdisjoint(path.parts)}

    stores = finished_stores()

    call = cli(*recorded_command(out))
    has_faulty_slides = out == "results/probabilities"
    assert call.status == (1 if has_faulty_slides else 0), call.err
    assert "has changed" not in call.out + call.err
    assert wsikit.read_summary(folder)[columns].equals(summary)
    now = finished_stores()
    # A result with corrections takes in its marks, and the others then get their maps' areas too.
    if any(folder.glob("*.corrections.json")):
        for header in folder.glob("*.zarr/zarr.json"):
            now.pop(header, None)
            stores.pop(header, None)
    assert now == stores


def test_the_same_clusters_are_taken_as_the_folders_own(cli, released):
    before = wsikit.open_result("results/clusters/a.zarr").values.tolist()
    assert cli(*recorded_command("results/clusters")).status == 0
    assert wsikit.open_result("results/clusters/a.zarr").values.tolist() == before


@pytest.mark.parametrize(
    ("name", "data", "keywords"),
    [
        ("probe", "tiles.csv", {"positive": "tumor"}),
        ("regression", "grades.csv", {"task": "regression", "label_column": "grade"}),
    ],
)
def test_a_finished_run_returns_its_stored_metrics(released, name, data, keywords):
    out = released / "models" / name
    stored = json.loads((out / "metrics.json").read_text("utf-8"))
    shared = {"mpp": 0.5, "input_size": 32, "folds": 2, "stain": "none"}
    trained = wsikit.train(
        data, "models/start", out, organ="generated tissue", **shared, **keywords
    )
    assert_holds(trained.metrics.model_dump(mode="json"), stored)
    assert len(trained.predictions.to_frame()) == 16


def test_the_viewer_finds_its_folder_for_a_model_that_chose_no_rule(released):
    model = wsikit.load_model("models/imported")
    viewer = released / "viewer"
    earlier = viewer / "imported-173694"  # As 0.2.0 named it, by the `mean` in the card.
    new = folder_for(viewer, model, None, given_mpp=None)
    assert new != earlier

    wsikit.classify("slides/a.svs", model, earlier, workers=0, device="cpu")
    assert folder_for(viewer, model, None, given_mpp=None) == earlier

    # The same name is that of a card which chose `mean`, whose results are not this model's.
    wsikit.aggregate(earlier, "mean")
    assert folder_for(viewer, model, None, given_mpp=None) == new
