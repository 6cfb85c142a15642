import base64
import logging

import numpy as np

import wsikit
from tests import builders
from tests.servers import NO_CLOUD


def assert_nowhere(secrets, folders, *texts):
    files = [file for folder in folders for file in folder.rglob("*") if file.is_file()]
    held = b"".join(bytes(file) + file.read_bytes() for file in files) + "".join(texts).encode()
    assert [secret for secret in secrets if secret.encode() in held] == []


def test_a_prefix_is_classified_resumed_and_described(upload, tmp_path, tiny_model, cli, caplog):
    folder, out = tmp_path / "archive", tmp_path / "out"
    (folder / "batch").mkdir(parents=True)
    builders.write_svs(folder / "batch" / "a.svs")
    builders.write_svs(folder / "batch" / "b.svs", builders.tissue_on_glass(kind="stroma"))
    (folder / "slides.csv").write_text("path,patient\nbatch/a.svs,P1\n")
    bucket = upload(folder)
    caplog.set_level(logging.DEBUG)
    call = "--model", tiny_model.folder, "--out", out, "--workers", 0
    first = cli("classify", f"{bucket}/batch/", *call)
    assert first.status == 0, first.err
    assert list(wsikit.read_summary(out)["slide"]) == [
        f"{bucket}/batch/{stem}.svs" for stem in "ab"
    ]
    local = wsikit.predict(folder / "batch" / "a.svs", tiny_model)
    assert np.allclose(wsikit.open_result(out / "a.zarr").values, local.values, atol=1e-3)
    assert np.allclose(wsikit.predict(f"{bucket}/batch/a.svs", tiny_model).values, local.values)
    assert "Already finished: 1 of 1" in cli("classify", f"{bucket}/slides.csv", *call).err
    assert cli("info", f"{bucket}/batch").out.count("0.5 µm/px") == 2
    secrets = [
        NO_CLOUD[f"AWS_{name}"] for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "SESSION_TOKEN")
    ]
    assert_nowhere(secrets, [out], first.out, first.err, caplog.text)

    builders.write_svs(folder / "batch" / "b.svs", builders.tissue_on_glass(seed=1))
    upload(folder)
    again = cli("classify", f"{bucket}/batch", *call)
    assert "b.svs is run again, because the file has changed" in again.err


def test_signed_rows_reach_workers_and_no_output(web, tmp_path, tiny_model, cli, monkeypatch):
    monkeypatch.setenv("WSIKIT_CACHE", str(cache := tmp_path / "cache"))
    builders.write_svs(web.folder / "a.svs")
    builders.write_image(web.folder / "b.png", size=(128, 128))
    login = f"Basic {base64.b64encode(b'me:SECRET1').decode()}"
    web.fault = lambda handler: (
        None if "=SECRET" in handler.path or handler.headers["Authorization"] == login else 403
    )
    out, table = tmp_path / "out", tmp_path / "slides.csv"

    def classify(signature):
        rows = [f"{web.url}/{name}?X-Amz-Signature={signature}" for name in ("a.svs", "lost.svs")]
        rows.append(web.url.replace("//", "//me:SECRET1@") + "/b.png")
        table.write_text("path,link\n" + "".join(f"{url},{url}\n" for url in rows))
        return cli(
            "classify",
            table,
            "--model",
            tiny_model.folder,
            "--out",
            out,
            "--mpp",
            0.5,
            "--workers",
            1,
        )

    first = classify("SECRET2")
    assert list(wsikit.read_summary(out)["status"]) == ["ok", "ok", "failed"], first.err
    signed_again = classify("SECRET3")
    assert "Already finished: 2 of 3" in signed_again.err
    tiled = cli("tile", table, "--out", tmp_path / "tiles", "--mpp", 0.5)
    described = cli("info", f"{web.url}/a.svs?X-Amz-Signature=SECRET4")
    assert described.out.startswith(f"{web.url}/a.svs\n")
    said = [
        text for done in (first, signed_again, tiled, described) for text in (done.out, done.err)
    ]
    assert_nowhere(["SECRET"], [out, cache, tmp_path / "tiles"], *said)


def test_an_outage_fails_the_slide_and_the_next_run_finishes_it(web, tmp_path, tiny_model):
    (web.folder / "bucket").mkdir()
    builders.write_svs(web.folder / "bucket" / "a.svs")
    web.fault = lambda _: "drop" if len(web.sent) > 6 else None
    call = ["s3://bucket/a.svs"], tiny_model.folder
    [row] = wsikit.embed(*call, out=tmp_path / "out")
    assert (row.status, "could not be fetched" in row.error) == ("failed", True)
    web.fault = lambda _: None
    [row] = wsikit.embed(*call, out=tmp_path / "out")
    assert (row.status, str(row.path)) == ("ok", "s3://bucket/a.svs")


def test_results_go_to_a_local_folder_only(tmp_path, tiny_model, cli, web, monkeypatch):
    monkeypatch.chdir(tmp_path)
    call = cli(
        "classify",
        builders.write_svs(tmp_path / "a.svs"),
        "--model",
        tiny_model.folder,
        "--out",
        "s3://b/out",
    )
    assert (call.status, "is a URL" in call.err) == (2, True)


def test_labelled_rows_may_be_urls(web, tmp_path):
    rows = ["path,label,patient"]
    for number, kind in enumerate(("tumor", "stroma") * 2):
        builders.write_image(web.folder / f"{number}.png", kind=kind, seed=number)
        rows.append(f"{web.url}/{number}.png?sig=SECRET,{kind},P{number}")
    (tmp_path / "tiles.csv").write_text("\n".join(rows))
    checked = wsikit.check(tmp_path / "tiles.csv")
    assert [sample.name for sample in checked.samples] == [
        f"{web.url}/{number}.png" for number in range(4)
    ]
    assert "SECRET" not in repr(checked.samples) + repr(checked.findings)
