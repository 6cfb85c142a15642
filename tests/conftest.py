import os
from dataclasses import dataclass
from pathlib import Path
from uuid import uuid4

import pytest

from wsikit.interface.messages import with_flags
from wsikit_cli.app import main


@pytest.fixture(scope="session", autouse=True)
def _environment(tmp_path_factory):
    os.environ["WSIKIT_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["WSIKIT_HOME"] = str(tmp_path_factory.mktemp("home"))
    os.environ["WSIKIT_KEYS"] = str(tmp_path_factory.mktemp("keys"))
    # Converting each test's model would cost seconds. OpenVINO's own tests ask for it.
    os.environ["WSIKIT_BACKEND"] = "torch"


@pytest.fixture(autouse=True)
def _home(tmp_path_factory, monkeypatch):
    """Examples belong to a slide's content, which many tests' slides share."""
    monkeypatch.setenv("WSIKIT_HOME", str(tmp_path_factory.getbasetemp() / "homes" / uuid4().hex))


@pytest.fixture(scope="session")
def real_data():
    """The folder of public slides and labelled images that WSIKIT_TEST_DATA names."""
    if "WSIKIT_TEST_DATA" not in os.environ:
        pytest.skip("WSIKIT_TEST_DATA is not set")
    return Path(os.environ["WSIKIT_TEST_DATA"]).resolve(strict=True)


@dataclass
class Call:
    status: int
    out: str
    err: str


@pytest.fixture
def cli(capsys):
    """Run `wsikit ARGUMENTS...` in this process."""

    def call(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        assert with_flags(out + err) == out + err, "An option was printed unspelled."
        return Call(stop.value.code or 0, out, err)

    return call


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """Sees 128 px at 0.5 µm/px. `tests.tiny_models.write_tiny_model` makes other kinds."""
    from tests.tiny_models import write_tiny_model

    return write_tiny_model(tmp_path_factory.mktemp("tiny-model"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("no CUDA device")
