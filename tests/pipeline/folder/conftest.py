import shutil

import pytest

from tests.builders import tissue_on_glass, write_svs
from tests.pipeline.running import run

TABLE = "path,patient\nslides/misfiled.svs,Jones\nslides/normal.svs,Jones\nslides/other.svs,Patel"


@pytest.fixture(scope="session")
def _first_night(tmp_path_factory, tiny_model):
    root = tmp_path_factory.mktemp("night") / "archive"
    (root / "slides").mkdir(parents=True)
    kinds = {"misfiled": "tumor", "normal": "stroma", "other": "stroma"}
    for seed, (name, kind) in enumerate(kinds.items()):
        pixels = tissue_on_glass((384, 256), (0, 0, 256, 128), kind=kind, seed=seed)
        write_svs(root / "slides" / f"{name}.svs", pixels)
    (root / "slides.csv").write_text(TABLE)
    run(root / "slides.csv", tiny_model, root / "out", rule="area:tumor:1%")
    return root.rename(root.with_name("kept"))


@pytest.fixture
def archive(_first_night):
    """Three slides of two patients, their table and their results, where they were made."""
    root = shutil.copytree(_first_night, _first_night.with_name("archive"))
    yield root
    shutil.rmtree(root)


@pytest.fixture
def night(archive, tiny_model):
    """Runs the archive's table again, or other inputs, into its results."""

    def again(inputs=archive / "slides.csv", **options):
        return run(inputs, tiny_model, archive / "out", rule="area:tumor:1%", **options)

    return again
