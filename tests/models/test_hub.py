"""The real hub client, against a small hub on loopback."""

import hashlib
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import huggingface_hub
import pytest

from tests.models.test_other_tools import write_wsinfer
from wsikit import load_model
from wsikit.errors import WsikitError
from wsikit.models.backbones import resolve_backbone

COMMIT = "c" * 40


class Hub(SimpleHTTPRequestHandler):
    def send_head(self):
        if "MahmoodLab" in self.path:
            return self.send_error(403)
        _, _, repository, _, _, filename = self.path.split("/")
        self.path = f"/{repository}/{filename}"
        return super().send_head()

    def end_headers(self):
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha1(self.path.encode()).hexdigest())
        if not Path(self.translate_path(self.path)).exists() and "MahmoodLab" not in self.path:
            self.send_header("X-Error-Code", "EntryNotFound")
        super().end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def served(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Hub, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        local = partial(
            huggingface_hub.hf_hub_download,
            endpoint=f"http://127.0.0.1:{server.server_port}",
            cache_dir=tmp_path / "cache",
            token=False,
        )
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", local)
        yield tmp_path
        server.shutdown()


def test_a_wsikit_model_comes_from_the_hub(served, tiny_model):
    shutil.copytree(tiny_model.folder, served / "ours")
    assert load_model("hf-hub:lab/ours").digest == tiny_model.digest


def test_a_model_from_the_hub_brings_its_list_of_training_files(served, tiny_model):
    (shutil.copytree(tiny_model.folder, served / "ours") / "trained-on.txt").write_text("0a1b\n")
    assert (load_model("hf-hub:lab/ours").folder / "trained-on.txt").read_text() == "0a1b\n"


def test_a_wsinfer_model_comes_from_the_hub_only_under_its_own_prefix(served):
    write_wsinfer(served / "theirs")
    assert load_model("wsinfer:lab/theirs").digest == load_model(served / "theirs").digest
    with pytest.raises(WsikitError, match="write wsinfer:lab/theirs"):
        load_model("hf-hub:lab/theirs")


def test_a_gated_encoder_says_how_to_get_access(served):
    with pytest.raises(WsikitError, match=r"Ask for access at .*MahmoodLab/UNI.*hf auth login"):
        resolve_backbone("uni")
