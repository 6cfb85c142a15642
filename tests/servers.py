"""A web server on loopback that sends ranges of a folder's files, slowly or badly on request."""

import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

NO_CLOUD = {
    "AWS_ACCESS_KEY_ID": "DUMMYKEYID",
    "AWS_SECRET_ACCESS_KEY": "dummy-secret",
    "AWS_SESSION_TOKEN": "dummy-token",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": "no-such-file",
    "AWS_SHARED_CREDENTIALS_FILE": "no-such-file",
    "NO_GCE_CHECK": "true",
    "no_proxy": "127.0.0.1",
}
"""With AWS_ENDPOINT_URL, these keep an S3 client from looking beyond the test's server."""


class WebServer(ThreadingHTTPServer):
    """`fault(handler)` may give a status to answer with, or "drop" to hang up in mid-answer.

    It may also give a status, headers and a body. `rewrite(headers)` may change those of a file.
    """

    request_queue_size = 128

    def __init__(self, folder, delay_s=0.0):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.delay_s, self.has_ranges = folder, delay_s, True
        self.fault = lambda handler: None
        self.rewrite = lambda headers: None
        self.sent = []
        """The name, start and stop of each answer."""
        self.url = f"http://127.0.0.1:{self.server_port}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """A client may hang up."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_GET(self):
        time.sleep(self.server.delay_s)
        name = unquote(re.sub(r";[^/]*", "", self.path.partition("?")[0])).lstrip("/")
        file = self.server.folder / name
        fault = self.server.fault(self)
        if isinstance(fault, tuple):
            status, headers, body = fault
            self._begin(status, len(body), headers)
            return self.wfile.write(body if self.command == "GET" else b"")
        if isinstance(fault, int) or not file.is_file():
            return self._begin(fault if isinstance(fault, int) else 404, 0)
        status = 200
        facts = file.stat()
        start, stop, headers = 0, facts.st_size, {"ETag": f'"{facts.st_mtime_ns}"'}
        asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if asked and self.server.has_ranges:
            status = 206
            start = int(asked[1])
            stop = min(int(asked[2]) + 1, stop)
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{facts.st_size}"
        self.server.rewrite(headers)
        self._begin(status, stop - start, headers)
        if self.command == "GET":
            self.server.sent.append((name, start, stop))
            self.close_connection = fault == "drop"
            with file.open("rb") as stream:
                stream.seek(start)
                self.wfile.write(stream.read((stop - start) // (2 if fault else 1)))

    do_HEAD = do_GET

    def _begin(self, status, length, headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": length, **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_):
        pass
