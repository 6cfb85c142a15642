"""A file past a limit is refused before it is parsed, in little memory."""

import tracemalloc
import zipfile

import pytest

from tests.cohorts.readers.test_tables import write_workbook
from wsikit.cohorts.inputs import collect_inputs
from wsikit.errors import WsikitError
from wsikit.models.card import read_card
from wsikit.results.marks.records import read_reviews
from wsikit.tiling.annotation_files import parse_annotations
from wsikit.training.compare.recipe import read_recipe

MIB = 2**20


def read_inputs(path):
    return collect_inputs([path])


def peak_of_refusal(read, path, message):
    tracemalloc.start()
    try:
        with pytest.raises(WsikitError, match=message):
            read(path)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("read", "name", "start", "piece", "times", "message"),
    [
        (read_inputs, "a.csv", "path", ",ab", 4_000_000, "characters in a line"),
        (read_inputs, "a.csv", "path" + ",c" * 5000, "\na", 20_001, "100,000,000 cells"),
        (parse_annotations, "a.json", "[", "[1,2],", 2_000_000, "2,000,000 vertices"),
        (parse_annotations, "a.xml", "<Annotations>", "<V/>", 2_000_000, "2,000,000 vertices"),
        (read_card, "model.json", "[", "{},", 2_000_000, "over 4 MiB"),
        (read_card, "model.json", "", "[", 100_000, "nested too deeply"),
        (read_reviews, "a.corrections.json", "", "[", 100_000, "nested too deeply"),
        (read_recipe, "a.toml", "a = ", "[", 100_000, "nested too deeply"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else None,
)
def test_a_swollen_file_is_refused(tmp_path, read, name, start, piece, times, message):
    (tmp_path / name).write_text(start + piece * times)
    assert peak_of_refusal(read, tmp_path / name, message) < 16 * MIB


@pytest.mark.parametrize(
    ("read", "name"),
    [
        (read_inputs, "a.csv"),
        (parse_annotations, "a.geojson"),
        (read_card, "model.json"),
        (read_reviews, "a.corrections.json"),
        (read_recipe, "a.toml"),
    ],
)
def test_a_huge_file_is_refused_unread(tmp_path, read, name):
    with (tmp_path / name).open("wb") as file:
        file.truncate(1025 * MIB)
    assert peak_of_refusal(read, tmp_path / name, "limit") < MIB


def test_a_workbook_that_is_a_zip_bomb_is_refused_still_packed(tmp_path):
    write_workbook(tmp_path / "t.xlsx", cohort=[["path"], ["a"]])
    with (
        zipfile.ZipFile(tmp_path / "t.xlsx") as plain,
        zipfile.ZipFile(tmp_path / "bomb.xlsx", "w", zipfile.ZIP_DEFLATED) as bomb,
    ):
        for name in plain.namelist():
            bomb.writestr(name, plain.read(name).replace(b"</row>", b"<c/>" * MIB + b"</row>"))
    assert peak_of_refusal(read_inputs, tmp_path / "bomb.xlsx", "100 times its size") < MIB
