"""Each `format-N` folder is what a release wrote for generated tissue. It is never written again.

`format-1` is from wsikit 0.1.0. Only its paths were changed, to /data/study, and the larger
pictures and reports left out. Its answers.json is what that release made of the results, and of
the three windows in windows.png.

`format-2` is from wsikit 0.2.0, and also holds the inputs and the user's data folder, `home`. Its
paths were changed to /data/our-study, its pictures left out, its training reports emptied and one
file of weights compressed. Its answers.json has the commands that were run in it, and what that
release made of the results and of one input for each model.
"""

import json
import lzma
import shlex
import shutil
from pathlib import Path

import pytest

STORED = Path(__file__).parent
STUDY_OF_FORMAT_2 = "/data/our-study"


def answers_of(stored_format):
    return json.loads((STORED / stored_format / "answers.json").read_text("utf-8"))


def recorded_command(out):
    """The arguments with which wsikit 0.2.0 wrote this folder of format-2."""
    return shlex.split(answers_of("format-2")["commands"][out])


@pytest.fixture
def stored_format():
    """A test of another format, or of several, parametrises this name."""
    return "format-2"


@pytest.fixture
def released(stored_format, tmp_path, monkeypatch):
    """A copy, which a test may change. It is the working folder, and holds WSIKIT_HOME."""
    copy = Path(shutil.copytree(STORED / stored_format, tmp_path / "released"))
    for packed in copy.rglob("*.xz"):
        packed.with_suffix("").write_bytes(lzma.decompress(packed.read_bytes()))
    monkeypatch.chdir(copy)
    monkeypatch.setenv("WSIKIT_HOME", str(copy / "home"))
    return copy


@pytest.fixture
def in_place(released):
    """The copy of format-2 as if it had been written where it is, so that its slides are found."""
    for pattern in ("*.json", "*.jsonl", "*.csv"):
        for file in released.rglob(pattern):
            stored = file.read_bytes()
            file.write_bytes(
                stored.replace(STUDY_OF_FORMAT_2.encode(), released.as_posix().encode())
            )
    return released


@pytest.fixture
def answers(stored_format):
    return answers_of(stored_format)
