import os
import shutil

import pytest

import wsikit
from tests.browsers import has_chromium, serving, start_chromium
from tests.builders import tissue_on_glass, write_scn, write_svs
from tests.viewing.web.archive import HOSTILE, SCANNED_CORNER, TUMOUR_BOX
from wsikit.files.spreadsheet import write_csv


@pytest.fixture(scope="session")
def archive(tiny_model, tmp_path_factory):
    """Results of a tumour, of stroma under a hostile name, and of a file that is no slide."""
    folder = tmp_path_factory.mktemp("leeds")
    write_scn(
        folder / "smith.scn", tissue_on_glass((1536, 1024), TUMOUR_BOX), corner=SCANNED_CORNER
    )
    write_svs(folder / f"{HOSTILE}.svs", tissue_on_glass(kind="stroma"))
    (folder / "jones.svs").write_text("half a copy")
    rows = [("smith.scn", "mrn-17"), (f"{HOSTILE}.svs", "mrn-17"), ("jones.svs", "mrn-4")]
    write_csv(folder / "slides.csv", ("path", "patient"), rows)
    wsikit.classify(folder / "slides.csv", tiny_model, folder / "clinic", workers=0)
    return folder / "clinic"


@pytest.fixture
def out(archive, tmp_path):
    """A copy of the results that a test may change."""
    return shutil.copytree(archive, tmp_path / "clinic")


@pytest.fixture
def viewer(out):
    with serving(out) as running:
        yield running


@pytest.fixture(scope="session")
def _chromium():
    if not has_chromium():
        stop = pytest.fail if "WSIKIT_REQUIRE_BROWSER" in os.environ else pytest.skip
        stop("These tests need chromium and chromedriver.")
    with start_chromium() as chromium:
        yield chromium


@pytest.fixture
def browser(_chromium):
    """A test fails if its page raises, or tries to load what its policy forbids."""
    yield _chromium
    _chromium.get("about:blank")
    log = _chromium.get_log("browser")
    assert not [entry for entry in log if entry["source"] != "network"]
