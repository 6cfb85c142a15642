import http.client
import json
import signal
import subprocess
import sys
from urllib.parse import urlsplit

import psutil
import pytest

import wsikit
from tests.browsers import serving
from tests.builders import write_svs
from wsikit.pipeline.folder.state import Folder
from wsikit.results.corrections.file import correct_regions


def ask(url, path="", body=None, **headers):
    """Send the path as it is written, and return the response with its `content`."""
    address = urlsplit(url)
    connection = http.client.HTTPConnection(address.hostname, address.port)
    target = path if path.startswith("/") else address.path + path
    connection.request("GET" if body is None else "POST", target, body, headers)
    response = connection.getresponse()
    response.content = response.read()
    connection.close()
    return response


def described(viewer, name="smith.scn"):
    table = json.loads(ask(viewer.url, "table").content)
    slide_id = table["ids"][[row[0] for row in table["rows"]].index(name)]
    return json.loads(ask(viewer.url, f"slides/{slide_id}/slide").content)


def test_nothing_is_served_without_this_launch_s_token(viewer, out):
    files = described(viewer)["files"]
    with serving(out) as other:
        wrong_token = urlsplit(other.url).path
    for prefix in ("/", wrong_token, "/%C3%A9/", urlsplit(viewer.url).path[:-2] + "/"):
        for path in ("", "table", "page.js", f"{files}/thumbnail.jpg"):
            assert ask(viewer.url, prefix + path).status == 403
        assert ask(viewer.url, f"{prefix}{files}/review", '{"comment": "x"}').status == 403


def test_only_this_machine_s_names_are_hosts_on_any_port_of_a_tunnel(viewer):
    assert ask(viewer.url, "table", Host="localhost:9000").status == 200
    for host in ("elsewhere.test", "localhost.elsewhere.test", f"elsewhere.test:{viewer.port}"):
        assert ask(viewer.url, "table", Host=host).status == 400


def test_no_request_reaches_a_file_by_its_path(viewer):
    files = described(viewer)["files"]
    paths = "summary.csv", "../summary.csv", "..%2Fsummary.csv", "slides/smith/slide"
    for path in (*paths, f"{files}/..%2F..%2Fsummary.csv", f"{files}/tiles/9/0/0.jpg"):
        assert ask(viewer.url, path).status == 404


def test_the_browser_is_told_to_keep_no_pixels(viewer):
    tile = ask(viewer.url, f"{described(viewer)['files']}/tiles/0/0/0.jpg")
    assert (tile.status, tile.headers["Cache-Control"]) == (200, "no-store")


@pytest.mark.parametrize(
    ("body", "headers", "status"),
    [
        ('{"decision": "accepted"}', {"Origin": "http://elsewhere.test"}, 403),
        ('{"decision": "maybe"}', {}, 400),
        ("{", {}, 400),
        ("{}", {}, 409),
        (json.dumps({"comment": "x" * 20_000}), {}, 409),
        (json.dumps({"comment": "x" * 101_000}), {}, 413),
    ],
    ids=["other origin", "no decision", "no JSON", "empty", "long", "huge"],
)
def test_a_bad_review_is_refused_and_not_stored(viewer, out, body, headers, status):
    assert ask(viewer.url, f"{described(viewer)['files']}/review", body, **headers).status == status
    assert not list(out.glob("*.reviews.json"))


def test_a_result_that_changed_while_on_show_cannot_be_accepted(viewer, out):
    files = described(viewer)["files"]
    outline = [(1300, 400), (1700, 400), (1700, 800)]
    correct_regions(wsikit.open_result(out / "smith.zarr"), [outline], "stroma")
    refusal = ask(viewer.url, f"{files}/review", '{"decision": "accepted"}')
    assert (refusal.status, b"has changed" in refusal.content) == (409, True)
    assert "White line: edited by hand" in described(viewer)["remarks"]
    assert ask(viewer.url, f"{files}/map-0.png").status == 409


def test_a_removed_slide_is_no_longer_served(viewer, out):
    files = described(viewer)["files"]
    wsikit.remove(out, ["smith.scn"])
    assert ask(viewer.url, f"{files}/tiles/0/0/0.jpg").status == 409


def test_a_slide_that_is_withdrawn_while_on_show_is_no_longer_served(viewer, out):
    files = described(viewer)["files"]
    folder = Folder(out)
    folder.record([folder.entries()["smith"].changed(withdrawn=True)])
    assert ask(viewer.url, f"{files}/tiles/0/0/0.jpg").status == 409


def test_a_renamed_slide_is_found_and_another_file_in_its_place_is_not_shown(tiny_model, tmp_path):
    (tmp_path / "slides").mkdir()
    slide = write_svs(tmp_path / "slides/a.svs")
    wsikit.classify(slide.parent, tiny_model, tmp_path / "out", workers=0)
    slide = slide.rename(slide.with_name("b.svs"))
    wsikit.classify(slide.parent, tiny_model, tmp_path / "out", workers=0)
    with serving(tmp_path / "out") as viewer:
        assert described(viewer, "b.svs")["levels"] == [0, 2]
        write_svs(slide, quality=50)
        replaced = described(viewer, "b.svs")
    assert replaced["levels"] is None
    assert "has been replaced since this result" in replaced["warnings"][-1]


def test_one_result_is_served_without_its_neighbours(out):
    with serving(out / "smith.zarr") as viewer:
        assert len(json.loads(ask(viewer.url, "table").content)["rows"]) == 1
        assert described(viewer)["canReview"]


def test_the_command_listens_on_loopback_and_stops_cleanly(out):
    command = [sys.executable, "-m", "wsikit_cli", "view", "--web"]
    with subprocess.Popen(command, cwd=out, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().split()[-1]
            assert ask(url, "table").status == 200
            sockets = psutil.Process(process.pid).net_connections()
            assert {socket.laddr.ip for socket in sockets} == {"127.0.0.1"}
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 0
        finally:
            process.kill()


def test_a_taken_port_and_a_folder_of_no_results_are_refused(cli, viewer, out, tmp_path):
    assert "Choose another --port" in cli("view", out, "--web", "--port", viewer.port).err
    assert "neither a results folder" in cli("view", tmp_path, "--web").err
    assert "only for --web" in cli("view", out, "--port", 1234).err
