import itertools
import pickle
import shutil
import traceback

import numpy as np
import pytest

from tests import builders
from tests.slides.making import reduced, write_dicom, write_zarr_image
from tests.slides.test_icc import TRUE
from tests.slides.test_icc import WRITERS as PROFILED
from tests.slides.vendor_files import write_vsi
from wsikit import open_slide, plan_tiles
from wsikit.errors import StorageError, UsageError, WsikitError
from wsikit.files.cache import cache_dir
from wsikit.planning.blocks import OpenSlides
from wsikit.slides.discovery import find_slides
from wsikit.slides.fingerprint import fingerprint
from wsikit.slides.remote.paths import as_path
from wsikit.slides.remote.ranges import merge_ranges
from wsikit.viewing.scene import open_scene

PIXELS = builders.tissue_on_glass((600, 400))


def write_zarr(path, **options):
    write_zarr_image(path, [PIXELS, reduced(PIXELS, 4)], mpps=(0.5, 2), **options)


WRITERS = {
    "a b.svs": lambda path: builders.write_svs(path, PIXELS),
    "a.ome.tif": lambda path: builders.write_ome_tiff(path, PIXELS),
    "strips.tif": lambda path: builders.write_tiff(path, PIXELS),
    "a.zarr": write_zarr,
    "shards.zarr": lambda path: write_zarr(path, zarr_format=3, shards=(256, 256, 3)),
    "a.png": lambda path: builders.write_image(path, PIXELS),
    "a.dcm": lambda path: write_dicom(path, PIXELS),
}


def everything(path):
    with open_slide(path) as slide:
        return (
            slide.mpp,
            slide.level_sizes,
            slide.read_box(slide.bounds, slide.size_level0).tobytes(),
        )


@pytest.mark.parametrize("name", WRITERS)
def test_a_server_that_drops_connections_gives_the_local_pixels(web, name):
    WRITERS[name](web.folder / name)
    seen = set()

    def fail_twice(handler):
        for fault in ("drop", 503):
            if (key := (handler.path, handler.headers["Range"], fault)) not in seen:
                seen.add(key)
                return fault

    web.fault = fail_twice
    assert everything(f"{web.url}/{name}") == everything(web.folder / name)


def test_a_bucket_is_searched_and_read_as_a_folder_is(upload, tmp_path):
    folder = tmp_path / "archive"
    for name, write in WRITERS.items():
        (folder / name[-3:]).mkdir(parents=True, exist_ok=True)
        write(folder / name[-3:] / name)
    write_dicom(folder / "dcm" / "label.dcm", PIXELS[:50, :50], kind="LABEL")
    (folder / "notes.txt").write_text("no slide")
    bucket = as_path(upload(folder))
    found = find_slides(bucket)
    assert [folder / path.relative_to(bucket) for path in found] == find_slides(folder)
    for remote, local in zip(found, find_slides(folder), strict=True):
        assert fingerprint(remote) == fingerprint(local)
        assert everything(remote) == everything(local)
    with pytest.raises(WsikitError, match="No such file"):
        open_slide(f"{bucket}/lost.svs")


def test_glass_is_not_downloaded_and_neighbours_share_requests(web):
    pixels = builders.tissue_on_glass((3000, 3000), (256, 256, 1024, 1024))
    pixels[1500:] -= np.random.default_rng(0).integers(0, 8, (1500, 3000, 1), np.uint8)
    file = builders.write_svs(web.folder / "a.svs", pixels, quality=100, downsamples=(1, 4, 16))
    assert fingerprint(as_path(f"{web.url}/a.svs")) == fingerprint(file)
    plan = plan_tiles(f"{web.url}/a.svs", tile_px=256)
    web.sent.clear()
    assert len(plan.block(np.arange(len(plan))).read_whole(OpenSlides())) >= 16
    ranges = [stop - start for _, start, stop in web.sent if stop - start > 1]
    assert len(ranges) <= 8
    assert sum(ranges) < file.stat().st_size / 3


def test_near_ranges_are_merged_and_far_ones_are_not():
    found = merge_ranges([(50_000, 10), (0, 100), (200, 100), (0, 100)])
    assert [request[:2] for request in found] == [(0, 300), (50_000, 50_010)]


@pytest.mark.parametrize("name", ["a b.svs", "a.ome.tif", "a.zarr"])
def test_an_outage_at_any_request_is_an_error_and_never_damage(web, name):
    WRITERS[name](file := web.folder / name)
    expected = everything(file)
    for first in range(0, 200, 7 if name == "a.zarr" else 1):
        if file.is_file():
            file.touch()  # Or its header would be remembered.
        count = itertools.count()
        web.fault = lambda _, count=count, first=first: 503 if next(count) >= first else None
        try:
            found = everything(f"{web.url}/{name}")
        except StorageError:
            continue
        break
    assert first > 0
    assert found == expected


def test_an_open_slide_recovers_from_an_outage_and_notices_a_new_file(web):
    builders.write_svs(web.folder / "a.svs", PIXELS)
    slide = open_slide(f"{web.url}/a.svs")
    web.fault = lambda _: "drop"
    with pytest.raises(StorageError, match="could not be fetched"):
        slide.thumbnail()
    web.fault = lambda _: None
    assert (slide.thumbnail() == open_slide(web.folder / "a.svs").thumbnail()).all()
    builders.write_svs(web.folder / "a.svs", PIXELS[::-1])
    with pytest.raises(StorageError, match="was changed"):
        slide.thumbnail()


@pytest.mark.parametrize("name", ["a b.svs", "shards.zarr"])
def test_a_server_that_ignores_ranges_still_gives_the_right_pixels(web, name):
    WRITERS[name](web.folder / name)
    web.has_ranges = False
    assert everything(f"{web.url}/{name}") == everything(web.folder / name)


def test_stores_that_cannot_be_listed_are_told_apart_by_their_chunks(web):
    write_zarr_image(web.folder / "a.zarr", [PIXELS])
    write_zarr_image(web.folder / "b.zarr", [PIXELS[::-1]])
    shutil.copytree(web.folder / "a.zarr", web.folder / "c.zarr")
    a, b, c = (fingerprint(as_path(f"{web.url}/{name}.zarr")) for name in "abc")
    assert a == c != b


def test_the_cache_keeps_to_its_limit_but_spares_what_is_open(web, tmp_path, monkeypatch):
    monkeypatch.setenv("WSIKIT_CACHE", str(tmp_path / "cache"))
    for name in "abcd":
        size = builders.write_image(web.folder / f"{name}.png", PIXELS).stat().st_size
    monkeypatch.setenv("WSIKIT_REMOTE_CACHE_GB", str(2.5 * size / 1e9))
    held = open_slide(f"{web.url}/a.png")
    for name in "bcd":
        everything(f"{web.url}/{name}.png")
    assert {file.name for file in cache_dir("remote").rglob("*.png")} == {held.path.name, "d.png"}
    web.sent.clear()
    everything(f"{web.url}/d.png")
    assert sum(stop - start for _, start, stop in web.sent) < 10


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("https://me:SECRET@host/a.svs", "https://host/a.svs"),
        ("https://me:SE/CRET@host:8443/a.svs?X-Amz-Signature=SECRET", "https://host:8443/a.svs"),
        ("https://host:8443/a@b.svs?sv=1&sig=SECRET#top", "https://host:8443/a@b.svs"),
        ("s3:/bucket/a#1.svs", "s3://bucket/a#1.svs"),
    ],
)
def test_a_url_is_shown_without_its_credentials_and_pickled_with_them(given, shown):
    path = as_path(given)
    assert (str(path), path.suffix) == (shown, ".svs")
    assert "CRET" not in repr(path) + str(WsikitError(f"'{given}' is odd"))
    assert pickle.loads(pickle.dumps(path)).url == path.url


def test_a_query_that_names_the_file_keeps_inputs_apart():
    first, other = (as_path(f"https://host/get?id={number}&token=SECRET") for number in (1, 2))
    assert first != other
    assert "SECRET" not in str(first)
    assert as_path(str(first)) == first


@pytest.mark.parametrize("fault", [403, 404, 500, "drop"])
def test_no_traceback_holds_a_credential(web, fault):
    builders.write_svs(web.folder / "a.svs", PIXELS)
    web.fault, url = lambda _: fault, web.url.replace("//", "//me:SECRET@") + "/a.svs?sig=SECRET"
    with pytest.raises(WsikitError, match=f"{web.url}/a.svs") as caught:
        open_slide(url)
    assert "SECRET" not in "".join(traceback.format_exception(caught.value))


def test_a_bucket_url_takes_no_password():
    with pytest.raises(UsageError, match=r"^s3://bucket/a\.svs cannot take a password"):
        as_path("s3://key:SE/CRET@bucket/a.svs")


@pytest.mark.parametrize(
    "name", ["CMU-1-Small-Region.svs", "tcga-cr-7395-01a-01-ts1.svs", "test3-DAPI-2-(387).ndpi"]
)
def test_real_slides_read_as_they_do_locally(web, real_data, name):
    web.folder = real_data / "slides"
    remote = open_slide(f"{web.url}/{name}")
    local = open_slide(web.folder / name)
    assert (remote.format, remote.mpp) == (local.format, local.mpp)
    box = (remote.size_level0[0] // 2, remote.size_level0[1] // 2, 500, 500)
    ours, theirs = (slide.read_box(box, (500, 500)).astype(int) for slide in (remote, local))
    assert abs(ours - theirs).max() <= 2


def test_a_slide_of_several_files_is_copied_whole(upload, tmp_path):
    pytest.importorskip("fastslide")
    path = write_vsi(tmp_path / "a.vsi", {"40x": (PIXELS, 0.25)})
    [remote] = find_slides(as_path(upload(tmp_path)))
    assert everything(remote) == everything(path)


def test_the_viewer_shows_a_url_in_the_colours_of_its_profile(web):
    PROFILED["a.tif"](web.folder / "a.tif")
    scene = open_scene(as_path(f"{web.url}/a.tif?sig=SECRET"))
    assert scene.name == "a.tif"
    assert np.abs(scene.picture(scene.slide.bounds, 640) - TRUE.astype(int)).max() <= 1
