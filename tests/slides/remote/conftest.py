from uuid import uuid4

import pytest

from tests.servers import NO_CLOUD, WebServer
from wsikit.slides.remote import transfers


@pytest.fixture(autouse=True)
def _loopback_only(monkeypatch):
    pytest.importorskip("s3fs")
    for name, value in NO_CLOUD.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("AWS_PROFILE", raising=False)
    monkeypatch.setattr(transfers, "PAUSES_S", (0,) * len(transfers.PAUSES_S))


@pytest.fixture
def web(tmp_path, monkeypatch):
    """Serves `web.folder`. An s3:// URL reaches it too, with a subfolder as the bucket."""
    (tmp_path / "served").mkdir()
    with WebServer(tmp_path / "served") as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3", server.url)
        yield server


@pytest.fixture(scope="session")
def _moto():
    server = pytest.importorskip("moto.server").ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield "http://{}:{}".format(*server.get_host_and_port())
    server.stop()


@pytest.fixture
def upload(_moto, monkeypatch):
    """Copies a folder to a new bucket of an S3 server on loopback, and gives the bucket's URL."""
    import s3fs

    monkeypatch.setenv("AWS_ENDPOINT_URL", _moto)
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", _moto)
    system = s3fs.S3FileSystem(endpoint_url=_moto)
    bucket = uuid4().hex
    system.mkdir(bucket)

    def copy(folder):
        files = (file for file in folder.rglob("*") if file.is_file())
        system.pipe(
            {f"{bucket}/{file.relative_to(folder).as_posix()}": file.read_bytes() for file in files}
        )
        return f"s3://{bucket}"

    return copy
