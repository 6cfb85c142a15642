"""format-1/ is what wsikit 0.1.0 wrote for generated tissue. It is never written again.

Only its paths were changed, to /data/study, and the larger pictures and reports left out.
answers.json is what that release made of the results, and of the three windows in windows.png.
"""

import json
import shutil
from pathlib import Path

import pytest

STORED = Path(__file__).with_name("format-1")


@pytest.fixture
def released(tmp_path):
    """A copy, which a test may change."""
    return Path(shutil.copytree(STORED, tmp_path / "released"))


@pytest.fixture(scope="session")
def answers():
    return json.loads((STORED / "answers.json").read_text())
