import os
import shutil
from pathlib import Path

import pytest
import zarr

from tests import builders
from tests.pipeline.running import run
from tests.slides.making import write_dicom
from wsikit.errors import WsikitError
from wsikit.slides.discovery import RUN_MARKER, find_slides
from wsikit.slides.fingerprint import fingerprint


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)


def found(folder):
    return {path.relative_to(folder).as_posix() for path in find_slides(folder)}


def test_slides_are_found_and_junk_is_not(tmp_path):
    slides = {"a.SVS", "deep/er/b.jpg", "c.mrxs", "d.vsi", "e.isyntax", "v.vms"}
    junk = "._a.SVS", "Thumbs.db", "notes.txt", "c/preview.jpg", "_d_/x.tif", "__MACOSX/f.svs"
    touch(tmp_path, *slides, *junk, ".cache/g.png", "v.jpg")
    (tmp_path / "v.vms").write_text("[Virtual Microscope Specimen]\nImageFile=v.jpg\n")
    builders.write_ome_zarr(tmp_path / "h.ome.zarr", builders.glass((8, 8)))
    assert found(tmp_path) == slides | {"h.ome.zarr"}


def test_earlier_results_are_not_slides_but_their_neighbours_are(tmp_path):
    touch(tmp_path, RUN_MARKER, "a.svs", "a-1.png", "mine.png")
    zarr.open_group(tmp_path / "a-1.zarr", mode="w").attrs["wsikit"] = {}
    assert found(tmp_path) == {"a.svs", "mine.png"}


def test_a_dicom_series_counts_once_and_a_damaged_file_is_listed(tmp_path):
    for name, series in {"a.dcm": "1.1", "b.dcm": "1.1", "IM01": "1.2", "IM02": "1.2"}.items():
        write_dicom(tmp_path / name, builders.glass((8, 8)), series=series)
    touch(tmp_path, "broken.dcm")
    assert found(tmp_path) == {"a.dcm", "IM01", "broken.dcm"}
    assert fingerprint(tmp_path / "a.dcm") == fingerprint(tmp_path / "b.dcm")
    assert fingerprint(tmp_path / "a.dcm") != fingerprint(tmp_path / "IM01")


def test_linked_folders_are_followed_once(tmp_path):
    touch(tmp_path, "in/a.svs", "elsewhere/b.svs")
    (tmp_path / "in/loop").symlink_to(tmp_path / "in")
    (tmp_path / "in/more").symlink_to(tmp_path / "elsewhere")
    assert found(tmp_path / "in") == {"a.svs", "more/b.svs"}


def test_a_folder_or_link_that_cannot_be_read_fails_alone(tiny_model, tmp_path, monkeypatch):
    folder, scandir = tmp_path / "in", os.scandir
    builders.write_svs(folder / "a.svs")
    touch(folder, "locked/b.svs")
    (folder / "circle.txt").symlink_to("circle.txt")
    (folder / "unmounted").symlink_to(tmp_path / "gone")

    def guarded(path):  # File modes would not stop a test that runs as root.
        if not isinstance(path, int) and Path(path).name == "locked":
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", guarded)
    good, locked, unmounted = run(folder, tiny_model, tmp_path / "out")
    assert good.status == "ok"
    assert "locked cannot be listed: Permission denied" in locked.error
    assert "No such file" in unmounted.error


@pytest.mark.parametrize("size", [1_000, 5_000_000])
def test_a_fingerprint_follows_the_content_not_the_path(tmp_path, size):
    (tmp_path / "a.svs").write_bytes(bytes(size))
    shutil.copyfile(tmp_path / "a.svs", tmp_path / "b.svs")
    assert fingerprint(tmp_path / "a.svs") == fingerprint(tmp_path / "b.svs")
    (tmp_path / "b.svs").write_bytes(bytes(size - 1) + b"1")
    assert fingerprint(tmp_path / "a.svs") != fingerprint(tmp_path / "b.svs")


def test_a_fingerprint_covers_a_mirax_data_folder(tmp_path):
    touch(tmp_path, "a.mrxs", "a/Data0000.dat")
    before = fingerprint(tmp_path / "a.mrxs")
    (tmp_path / "a/Data0000.dat").write_text("rescanned")
    assert fingerprint(tmp_path / "a.mrxs") != before


def test_a_missing_file_has_no_fingerprint(tmp_path):
    with pytest.raises(WsikitError, match="cannot be read"):
        fingerprint(tmp_path / "a.svs")
