"""Which files a URL names, and what is shown of it."""

import pickle

import pytest

import wsikit
from tests import builders
from tests.slides.remote.test_reading import PIXELS, everything, write_zarr
from wsikit.cohorts.inputs import collect_inputs
from wsikit.errors import UsageError, WsikitError
from wsikit.slides.remote.paths import as_path

KEYS = "p/a.svs", "p/b.png", "p/x/c.svs", "p/x/y/d.svs", "p/notes.txt", "q/e.svs"


def bucket_with(upload, tmp_path, contents):
    import s3fs

    (tmp_path / "seed").mkdir()
    (tmp_path / "seed/seed.txt").write_text("seed")
    bucket = upload(tmp_path / "seed")
    system = s3fs.S3FileSystem(skip_instance_cache=True)
    for key, data in contents.items():
        system.call_s3("put_object", Bucket=bucket.removeprefix("s3://"), Key=key, Body=data)
    return bucket


def keys_of(url, bucket):
    return sorted(str(sample.path).removeprefix(f"{bucket}/") for sample in collect_inputs(url))


@pytest.mark.parametrize("field", ["sp", "st", "se", "ss", "policy", "passage", "pass", "secretor"])
def test_a_field_is_part_of_a_signature_only_beside_one(web, field):
    builders.write_svs(web.folder / "a.svs", PIXELS)
    assert len(collect_inputs([f"{web.url}/a.svs?{field}={value}" for value in "12"])) == 2


@pytest.mark.parametrize("query", ["sp=r&se={0}&sig={0}", "Expires={0}&Signature={0}", "pass=x{0}"])
def test_a_url_that_is_signed_again_is_the_same_input(query):
    for number in (1, 2):
        assert str(as_path(f"https://host/a.svs?{query.format(number)}")) == "https://host/a.svs"


@pytest.mark.parametrize(
    "place",
    [
        "x/a.svs;jsessionid=SECRET",
        "x/a.svs;JSESSIONID=SECRET.node1?sig=SECRET",
        "x/a.svs%3Bjsessionid=SECRET",
        "x/a.svs%3bjsessionid%3dSECRET",
        "x;sid=SECRET/a.svs",
        "(S(SECRET))/x/a.svs",
    ],
)
def test_a_session_is_sent_and_never_shown(place):
    url = f"https://host/{place}"
    path = pickle.loads(pickle.dumps(as_path(url)))
    assert (str(path), path.name, path.url) == ("https://host/x/a.svs", "a.svs", url)
    assert str(WsikitError(f"{url} is odd")) == "https://host/x/a.svs is odd"


def test_a_session_reaches_no_output_of_a_run(web, tmp_path):
    builders.write_svs(web.folder / "a.svs", PIXELS)
    write_zarr(web.folder / "b.zarr")
    web.fault = lambda handler: None if handler.path.endswith(";jsessionid=SECRET") else 403
    urls = [f"{web.url}/{name};jsessionid=SECRET" for name in ("a.svs", "b.zarr", "lost.svs")]
    table = tmp_path / "slides.csv"
    table.write_text("path,link\n" + "".join(f"{url},{url}\n" for url in urls))
    wsikit.classify(table, "colorectal_fast", out=tmp_path / "out", workers=0)
    assert len(list((tmp_path / "out").glob("*.zarr"))) == 2
    for file in (tmp_path / "out").rglob("*"):
        assert "SECRET" not in file.name
        assert file.is_dir() or b"SECRET" not in file.read_bytes()


def test_wildcards_find_what_they_match(upload, tmp_path):
    bucket = bucket_with(upload, tmp_path, dict.fromkeys(KEYS, b"pixels"))
    assert keys_of(f"{bucket}/p/*", bucket) == list(KEYS[:4])
    assert keys_of(f"{bucket}/p/*.svs", bucket) == ["p/a.svs"]
    assert keys_of(f"{bucket}/*/?.svs", bucket) == ["p/a.svs", "q/e.svs"]
    assert keys_of(f"{bucket}/p/**/*.svs", bucket) == ["p/a.svs", "p/x/c.svs", "p/x/y/d.svs"]
    assert as_path(f"{bucket}/p/x/c.svs").relative_to(as_path(f"{bucket}/p/*")).parts[0] == "x"
    with pytest.raises(UsageError, match="no such file"):
        collect_inputs(f"{bucket}/p/*.ndpi")


def test_a_key_with_two_slashes_is_a_slide_of_its_own(upload, tmp_path):
    keys = "/c.svs", "a///d/e.svs", "a//b.svs", "a/b.svs"
    files = {
        key: builders.write_svs(tmp_path / f"{number}.svs", PIXELS[number:])
        for number, key in enumerate(keys)
    }
    contents = {key: file.read_bytes() for key, file in files.items()}
    bucket = bucket_with(upload, tmp_path, contents | {"a/": b""})
    assert keys_of(bucket, bucket) == list(keys)
    for key, file in files.items():
        assert everything(f"{bucket}/{key}") == everything(file)
    wsikit.classify(f"{bucket}/a", "colorectal_fast", out=tmp_path / "out", workers=0)
    assert len(list((tmp_path / "out").glob("*.zarr"))) == 3
