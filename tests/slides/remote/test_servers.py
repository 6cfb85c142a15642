"""Servers that answer as real archives do."""

import itertools
import pickle
import time
from email.utils import formatdate
from types import SimpleNamespace

import numpy as np
import pytest

from tests import builders
from tests.slides.remote.test_reading import PIXELS, everything
from wsikit import open_slide
from wsikit.errors import StorageError
from wsikit.files.cache import cache_dir
from wsikit.slides.fingerprint import has_changed, stamp
from wsikit.slides.remote import transfers
from wsikit.slides.remote.answers import asked_pause_s
from wsikit.slides.remote.paths import as_path

RANGE_FORMS = {
    "no unit": lambda text: text.removeprefix("bytes "),
    "equals sign": lambda text: text.replace(" ", "="),
    "capital": str.capitalize,
    "no size": lambda text: text.partition("/")[0] + "/*",
    "empty": lambda text: "",
}


def rewrite_ranges(web, form):
    def rewrite(headers):
        del headers["ETag"]
        if "Content-Range" in headers:
            headers["Content-Range"] = RANGE_FORMS[form](headers["Content-Range"])

    web.rewrite = rewrite


@pytest.fixture
def pauses(monkeypatch):
    asked = []
    monkeypatch.setattr(transfers, "time", SimpleNamespace(sleep=asked.append))
    return asked


@pytest.mark.parametrize("form", RANGE_FORMS)
def test_ranges_are_used_however_they_are_stated(web, form, tmp_path, monkeypatch):
    monkeypatch.setenv("WSIKIT_CACHE", str(tmp_path / "cache"))
    file = builders.write_svs(web.folder / "a.svs", PIXELS)
    rewrite_ranges(web, form)
    assert as_path(f"{web.url}/a.svs").stat().st_size == file.stat().st_size
    assert everything(f"{web.url}/a.svs") == everything(file)
    assert not list(cache_dir("remote").rglob("*.svs"))


def test_a_file_with_no_version_is_copied_once_and_pruned(web, tmp_path, monkeypatch):
    monkeypatch.setenv("WSIKIT_CACHE", str(tmp_path / "cache"))
    rewrite_ranges(web, "no unit")
    noise = np.random.default_rng(0).integers(0, 256, (800, 800, 3), np.uint8)
    file = builders.write_image(web.folder / "a.bmp", noise)
    everything(f"{web.url}/a.bmp")
    web.sent.clear()
    everything(f"{web.url}/a.bmp")
    assert sum(stop - start for _, start, stop in web.sent) < file.stat().st_size / 2

    monkeypatch.setenv("WSIKIT_REMOTE_CACHE_GB", "0.003")
    builders.write_image(file, noise[::-1])
    assert everything(f"{web.url}/a.bmp") == everything(file)
    assert len(list(cache_dir("remote").rglob("*.bmp"))) == 1


@pytest.mark.parametrize(
    ("location", "expected"),
    [("/a%27%7e.svs?name=%27a%2Fb%3A%28&sig=x%2B%3D",) * 2, ("/a'~.svs?n=a b", "/a'~.svs?n=a%20b")],
)
def test_a_redirect_is_followed_exactly(web, location, expected):
    file = builders.write_svs(web.folder / "a'~.svs", PIXELS)

    def sign(handler):
        if handler.path == "/data/?id=1":
            return 302, {"Location": web.url + location}, b""
        return None if handler.path == expected else 403

    web.fault = sign
    assert everything(f"{web.url}/data/?id=1") == everything(file)


@pytest.mark.parametrize("code", [429, 503])
@pytest.mark.parametrize("scheme", ["http", "s3"])
def test_a_busy_server_is_given_the_time_that_it_asks_for(web, pauses, code, scheme):
    (web.folder / "bucket").mkdir()
    (web.folder / "bucket/a.txt").write_text("text")
    url = "s3://bucket/a.txt" if scheme == "s3" else f"{web.url}/bucket/a.txt"
    web.fault = lambda _: (code, {"Retry-After": "20"}, b"") if sum(pauses) < 20 else None
    assert as_path(url).read_text() == "text"
    assert pauses == [20]

    web.fault = lambda _: (code, {"Retry-After": "3600"}, b"")
    with pytest.raises(StorageError, match="asks for a wait of 3,600 s"):
        as_path(url).read_text()
    assert pauses == [20]


def test_a_wait_until_a_date_counts_from_the_servers_clock():
    assert asked_pause_s({"date": formatdate(1000), "retry-after": formatdate(1045)}) == 45
    assert asked_pause_s({"retry-after": "soon"}) == 0


def test_a_slide_in_glacier_is_said_to_be_there(upload, tmp_path):
    import s3fs

    file = builders.write_svs(tmp_path / "a.svs", PIXELS)
    url = f"{upload(tmp_path)}/cold.svs"
    system = s3fs.S3FileSystem(skip_instance_cache=True)
    system.pipe_file(url, file.read_bytes(), StorageClass="GLACIER")
    with pytest.raises(StorageError, match=r"archive storage.*Restore it"):
        open_slide(url)


@pytest.mark.parametrize(("code", "name"), [(403, "InvalidObjectState"), (409, "BlobArchived")])
def test_a_signed_url_of_an_archived_slide_is_not_blamed(web, code, name):
    web.fault = lambda _: (code, {}, f"<Error><Code>{name}</Code></Error>".encode())
    with pytest.raises(StorageError, match="archive storage"):
        open_slide(f"{web.url}/a.svs?sig=x")


@pytest.mark.parametrize("name", ["a.svs", "a.png"])
@pytest.mark.parametrize("start", [time.time, lambda: 10**9], ids=["now", "wrong clock"])
def test_the_time_of_a_request_is_no_change_of_the_file(web, name, start):
    write = builders.write_svs if name == "a.svs" else builders.write_image
    file = write(web.folder / name, PIXELS)
    clock = itertools.count(int(start()))

    def rewrite(headers):
        del headers["ETag"]
        headers["Last-Modified"] = formatdate(next(clock), usegmt=True)

    web.rewrite = rewrite
    path = as_path(f"{web.url}/{name}")
    before = stamp(path)
    assert everything(path) == everything(file)
    assert stamp(path) == before


def test_an_etag_that_differs_in_every_answer_is_no_change_and_a_new_one_is(web):
    builders.write_svs(web.folder / "a.svs", PIXELS)
    path = as_path(f"{web.url}/a.svs")
    numbers = itertools.count()
    web.rewrite = lambda headers: headers.update({"ETag": f'"{next(numbers)}"'})
    before = stamp(path)
    assert not has_changed(path, before)
    web.rewrite = lambda headers: headers.update({"ETag": '"replaced"'})
    assert has_changed(path, before)


def test_a_true_time_of_change_is_still_noticed(web):
    builders.write_svs(web.folder / "a.svs", PIXELS)
    web.rewrite = lambda headers: headers.update({"ETag": "", "Last-Modified": formatdate(10**9)})
    slide = open_slide(f"{web.url}/a.svs")
    web.rewrite = lambda headers: headers.update({"ETag": "", "Last-Modified": formatdate()})
    with pytest.raises(StorageError, match="was changed"):
        slide.thumbnail()


def test_a_refusal_is_an_error_of_its_own_kind_in_any_process(web):
    web.fault = lambda _: 403
    with pytest.raises(transfers.AccessDeniedError) as caught:
        open_slide(f"{web.url}/a.svs")
    restored = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(restored, transfers.AccessDeniedError)
    assert str(restored) == str(caught.value)


def test_an_outage_is_no_refusal_whatever_the_file_is_called(web):
    asked = []

    def fail(handler):
        asked.append(handler.path)
        return 500

    web.fault = fail
    with pytest.raises(StorageError, match="HTTP 500"):
        open_slide(f"{web.url}/denied.svs")
    assert set(asked) == {"/denied.svs"}
