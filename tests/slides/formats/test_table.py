"""The table of formats, and what takes its suffixes from there."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests import builders
from wsikit.slides.formats import table
from wsikit.slides.formats.suffixes import IMAGE_SUFFIXES, SLIDE_SUFFIXES

ROWS = (*table.FORMATS, table.OME_ZARR)
TIFF_HEAD = b"II*\0"
JPEG_HEAD = b"\xff\xd8\xff\xe0"
DICOM_HEAD = TIFF_HEAD.ljust(128, b"\0") + b"DICM"


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name)
def test_every_opener_in_the_table_exists(row):
    assert callable(table.load_opener(row.opener))
    assert row.range_opener is None or callable(table.load_opener(row.range_opener))


def test_each_suffix_belongs_to_one_row():
    suffixes = [suffix for row in ROWS for suffix in row.suffixes]
    assert len(suffixes) == len(set(suffixes))


@pytest.mark.parametrize("row", table.FORMATS, ids=lambda row: row.name)
def test_no_earlier_row_takes_the_files_of_a_format(row):
    heads = [bytes(row.magic_offset) + magic for magic in row.magic] or [b"anything"]
    for suffix in row.suffixes:
        for head in heads:
            assert table.format_of(suffix, head) is row


@pytest.mark.parametrize(
    ("suffix", "head", "name"),
    [
        (".png", JPEG_HEAD, "JPEG"),
        ("", TIFF_HEAD, "TIFF"),
        (".tif", DICOM_HEAD, "DICOM"),
        (".czi", TIFF_HEAD, "TIFF"),
        (".mrxs", JPEG_HEAD, "MIRAX"),
        (".vsi", TIFF_HEAD, "Olympus VSI"),
    ],
)
def test_the_content_decides_unless_it_is_only_a_preview(suffix, head, name):
    assert table.format_of(suffix, head).name == name


def test_the_manual_lists_the_suffixes_of_the_table():
    page = (Path(__file__).parents[3] / "docs" / "slides.md").read_text("utf-8")
    section = page.partition("\n## Formats\n")[2].partition("\n## ")[0]
    rows = "\n".join(line for line in section.splitlines() if line.startswith("|"))
    listed = set(re.findall(r"`(\.\w+)`", rows))
    assert listed == SLIDE_SUFFIXES | IMAGE_SUFFIXES | set(table.OME_ZARR.suffixes)


def test_a_reader_is_imported_only_for_a_file_that_needs_it(tmp_path):
    path = builders.write_image(tmp_path / "a.png")
    script = (
        "import sys; from wsikit.slides.opening import open_slide; open_slide(sys.argv[1]); "
        "print(*sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", script, path], text=True)
    loaded = set(output.split())
    assert "wsikit.slides.formats.image" in loaded
    assert not loaded & {"openslide", "tifffile", "zarr", "pydicom", "fastslide", "tiatoolbox"}
