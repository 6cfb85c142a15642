"""Requests to S3, Google Cloud Storage and web servers, through fsspec, tried until they succeed.

A file that is absent raises `FileNotFoundError`. Any other failure is a `StorageError`, which
quotes nothing from the libraries: their messages hold the whole URL.
"""

import errno
import io
import logging
import os
import re
import sys
import time
import uuid
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from http import HTTPStatus
from typing import IO, Any, NamedTuple, TypeVar
from urllib.parse import quote

from wsikit.errors import NoAnswerError, StorageError, missing_extra
from wsikit.interface.credentials import redacted
from wsikit.slides.remote.answers import SentPart, asked_pause_s, last_change, stated_part

T = TypeVar("T")

CONNECTIONS = 32
PAUSES_S = 0, 0.1, 0.2, 0.5, 1, 2, 4, 8
"""The pause before each new try."""
MOST_WAIT_S = 300
"""The longest wait for one request in all, where the server asks for longer pauses."""
_SILENCE_S = 30
_ABSENT_CODES = HTTPStatus.NOT_FOUND, HTTPStatus.GONE
_DENIED_CODES = HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN
_PASSING_CODES = HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS
_SETTING_PREFIXES = "AWS_", "GOOGLE_", "STORAGE_"
_ERROR_PAGE_BYTES = 1024
_IN_URLS = "%/:=&?~+!$,;'@()*[]"
_ARCHIVED = "it is in archive storage, such as Glacier. Restore it there, and run it again."
# By the names that S3 and Azure give to refusals which no other credentials would mend.
_CAUSES = {
    "InvalidObjectState": _ARCHIVED,
    "BlobArchived": _ARCHIVED,
    "BlobBeingRehydrated": "it is still being restored from archive storage. Run it again later.",
    "RequestTimeTooSkewed": "this machine's clock differs from the server's. Set the clock.",
}
_ADVICE_WHEN_DENIED = {
    "s3": "Check your AWS credentials, or set FSSPEC_S3_ANON=true for a public bucket.",
    "gs": "Check your Google Cloud credentials.",
    "http": "Check its password, or sign the URL again if it has expired.",
}


class AccessDeniedError(StorageError):
    """A server refused the credentials. Some also answer so for a file that is not there."""


class RemoteStatus(NamedTuple):
    """What a server says of a file, under the names that `os.stat` uses."""

    st_size: int = 0
    version: str = ""
    """The ETag, or else the time of the last change."""
    cache_key: str = ""
    """The same only for the same content. Without an ETag, it is never the same."""
    is_dir: bool = False
    has_ranges: bool = True
    is_page: bool = False
    st_ino: int = 0
    st_dev: int = -1

    @property
    def etag(self) -> str:
        return self.version if self.version == self.cache_key else ""


class _Refusal(NamedTuple):
    """What a failed request says. Its `name` is the one that a cloud gives to the cause."""

    code: int
    name: str = ""
    pause_s: float = 0

    @property
    def is_final(self) -> bool:
        """Whether the request itself is at fault, so that another try would fail too."""
        return 400 <= self.code < 500 and self.code not in _PASSING_CODES


class _RefusedError(Exception):
    """A web server answered with an error. The argument is its `_Refusal`."""


def escaped(target: str) -> str:
    """Escape what a URL cannot hold, and keep every escape that it has: they may be signed."""
    return quote(target, _IN_URLS, errors="surrogateescape")


def is_web(url: str) -> bool:
    """Return whether a URL, or its protocol, is that of a web server and not of a bucket."""
    return url.startswith("http")


def threads(purpose: str = "requests") -> ThreadPoolExecutor:
    """Return this process's pool for a purpose.

    Work that waits for requests takes a pool of another name, so that it cannot block them.
    """
    return _threads(purpose, os.getpid())


def status(url: str) -> RemoteStatus:
    """Ask the server about a file."""
    if not is_web(url):
        return _status_of(_tried(url, lambda system: system.info(url)))
    found = _tried(url, lambda system: _on_web(system, url, (0, 1), None))
    if found.st_size > 1 or found.is_page:
        return found
    # The server stated no size, or only that of the one byte that was asked for.
    whole = _tried(url, lambda system: _on_web(system, url, None, None))
    return whole._replace(has_ranges=found.has_ranges)


def listing(url: str, *, recursive: bool = False) -> dict[str, RemoteStatus]:
    """Return what a bucket holds under a prefix, by its name from there on.

    Two slashes in a key, as in `a//b.svs`, enclose a folder whose name is empty.
    """
    if is_web(url):
        raise StorageError(f"{redacted(url)} cannot be listed. Give its s3:// or gs:// address.")
    # fsspec drops the slashes that end a path, and keeps those of a prefix.
    folder = url.rstrip("/")
    slashes = url.removeprefix(folder)

    def once(system: Any) -> Any:
        if recursive or slashes:
            return system.find(folder, prefix=slashes, detail=True).values()
        return system.ls(folder, detail=True)

    start = len(url.partition("://")[2]) + 1
    found = {}
    for facts in _tried(url, once):
        name = facts["name"][start:]
        entry = _status_of(facts)
        # Some tools mark a folder with an empty object of its name.
        is_marker = not entry.is_dir and facts["name"].endswith("/")
        if is_marker or len(facts["name"]) < start:
            continue
        if not recursive and "/" in name:
            name = name.partition("/")[0]
            entry = RemoteStatus(is_dir=True)
        found[name] = entry
    return found


def read_bytes(url: str, span: tuple[int, int] | None = None) -> bytes:
    """Return the whole file, or exactly its bytes from `span[0]` up to `span[1]`."""
    if span and span[0] >= span[1]:
        return b""

    def once(system: Any) -> bytes:
        if is_web(url):
            sink = io.BytesIO()
            _on_web(system, url, span, sink)
            data = sink.getvalue()
        elif span:
            data = system.cat_file(url, start=span[0], end=span[1])
        else:
            data = system.cat_file(url)
        if span and len(data) != span[1] - span[0]:
            raise EOFError
        return data

    return _tried(url, once)


def stream(url: str, sink: IO[bytes]) -> None:
    """Copy a file from a web server that sends no ranges."""

    def once(system: Any) -> None:
        sink.seek(0)
        _on_web(system, url, None, sink)
        sink.truncate()

    _tried(url, once)


def _tried(url: str, request: Callable[[Any], T]) -> T:
    """Call `request` with the URL's file system, and try again after a fault that may pass."""
    waited_s = 0.0
    for usual_pause_s in (*PAUSES_S, None):
        try:
            return request(_file_system(url))
        except ImportError:
            raise missing_extra("remote", f"Reading {redacted(url)}") from None
        except StorageError:
            raise
        except Exception as error:
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise
            error_name = type(error).__name__
            refusal = _refusal_of(error)
        if usual_pause_s is None or refusal.is_final:
            break
        pause_s = max(usual_pause_s, refusal.pause_s)
        waited_s += pause_s
        if waited_s > MOST_WAIT_S:
            break
        time.sleep(pause_s)
    # Outside the handler, so that no traceback shows the library's error.
    raise _failure(url, refusal, error_name)


def _failure(url: str, refusal: _Refusal, error_name: str) -> Exception:
    """Return the error for a request that has failed for the last time."""
    shown = redacted(url)
    if refusal.name in _CAUSES:
        return StorageError(f"{shown} cannot be read: {_CAUSES[refusal.name]}")
    if refusal.code in _ABSENT_CODES:
        return FileNotFoundError(errno.ENOENT, "No such file on the server", shown)
    if refusal.code in _DENIED_CODES:
        service = "http" if is_web(url) else url.partition(":")[0]
        advice = _ADVICE_WHEN_DENIED[service]
        return AccessDeniedError(f"{shown} cannot be read: access is denied. {advice}")
    cause = f"HTTP {refusal.code}" if refusal.code else error_name
    kind = StorageError if refusal.is_final else NoAnswerError
    if refusal.pause_s:
        return kind(
            f"{shown} could not be fetched: the server is busy ({cause}), and asks for a wait "
            f"of {refusal.pause_s:,.0f} s. Run it again later."
        )
    return kind(
        f"{shown} could not be fetched ({cause}). "
        "Check the address and the connection, and run it again."
    )


def _refusal_of(error: Exception) -> _Refusal:
    if isinstance(error, _RefusedError):
        return error.args[0]
    # s3fs raises a built-in error, whose cause holds the answer of S3.
    answer = getattr(error.__cause__, "response", None)
    if not isinstance(answer, dict):
        return _Refusal(_code_of(error))
    facts = answer.get("ResponseMetadata", {})
    pause_s = asked_pause_s(facts.get("HTTPHeaders", {}))
    code = facts.get("HTTPStatusCode", 0) if pause_s else _code_of(error)
    return _Refusal(code, answer.get("Error", {}).get("Code", ""), pause_s)


def _web_refusal(code: int, headers: Mapping[str, str], page: bytes) -> _Refusal:
    named = re.search(r"<Code>(\w+)</Code>", page.decode("latin-1"))
    return _Refusal(code, named[1] if named else "", asked_pause_s(headers))


def _code_of(error: Exception) -> int:
    """Return the HTTP status that a library's error stands for, or 0."""
    if isinstance(error, FileNotFoundError):
        return HTTPStatus.NOT_FOUND
    # gcsfs raises a plain OSError for this, which only its text tells from others.
    is_forbidden = isinstance(error, PermissionError) or str(error).startswith("Forbidden")
    if is_forbidden or type(error).__name__ in ("NoCredentialsError", "PartialCredentialsError"):
        return HTTPStatus.FORBIDDEN
    code = getattr(error, "status", None) or getattr(error, "code", None)
    return code if isinstance(code, int) else 0


def _status_of(facts: dict[str, Any]) -> RemoteStatus:
    tag = str(facts.get("ETag") or facts.get("etag") or "")
    return RemoteStatus(facts["size"], tag, tag or uuid.uuid4().hex, facts["type"] == "directory")


def _on_web(
    system: Any, url: str, span: tuple[int, int] | None, sink: IO[bytes] | None
) -> RemoteStatus:
    """Make one GET on fsspec's session, and write any bytes that are wanted to `sink`.

    fsspec's own `cat_file` logs the URL, and takes any answer for the range. A URL is signed for
    GET alone, so that also stands in for HEAD.
    """
    from fsspec.asyn import sync

    headers = {**system.kwargs.get("headers", {}), "Accept-Encoding": "identity"}
    if span:
        headers["Range"] = f"bytes={span[0]}-{span[1] - 1}"
    options = system.kwargs | {"headers": headers}

    async def get() -> RemoteStatus:
        session = await system.set_session()
        async with session.get(system.encode_url(url), **options) as answer:
            return await _receive(answer, url, span, sink)

    return sync(system.loop, get)


async def _receive(
    answer: Any, url: str, span: tuple[int, int] | None, sink: IO[bytes] | None
) -> RemoteStatus:
    """Return what a web server's answer says of the file, and write its bytes to any `sink`."""
    if answer.status == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE and sink is None:
        return RemoteStatus()  # The file is empty.
    if not answer.ok:
        page = await answer.content.read(_ERROR_PAGE_BYTES)
        raise _RefusedError(_web_refusal(answer.status, answer.headers, page))
    part = stated_part(answer.headers)
    if part is None and span and answer.status == HTTPStatus.PARTIAL_CONTENT:
        part = SentPart(span[0], None)
    if sink is not None:
        await _copy(answer, part.start if part else 0, span, sink)
    elif part and span:
        await answer.read()  # Only then is the connection used again.
    size = part.file_size if part else answer.content_length
    is_page = answer.content_type == "text/html"
    if size is None and span is None and sink is None and not is_page:
        raise StorageError(f"{redacted(url)} is served with no size. Download it first.")
    etag = answer.headers.get("ETag", "")
    return RemoteStatus(
        st_size=size or 0,
        version=etag or last_change(answer.headers),
        cache_key=etag or uuid.uuid4().hex,
        has_ranges=part is not None,
        is_page=is_page,
    )


async def _copy(answer: Any, position: int, span: tuple[int, int] | None, sink: IO[bytes]) -> None:
    """Write the bytes of `span`, from an answer that starts at `position` in the file."""
    start, stop = span or (0, sys.maxsize)
    async for piece in answer.content.iter_any():
        sink.write(piece[max(start - position, 0) : max(stop - position, 0)])
        position += len(piece)
        if position > stop:
            break


@cache
def _threads(purpose: str, process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(CONNECTIONS, f"wsikit-{purpose}")


def _file_system(url: str) -> Any:
    """Return fsspec's file system for a URL: one for each process and state of the settings."""
    from fsspec.config import conf

    names = sorted(name for name in os.environ if name.startswith(_SETTING_PREFIXES))
    settings = hash((repr(conf), *((name, os.environ[name]) for name in names)))
    return _connect(url.partition(":")[0], os.getpid(), settings)


@cache
def _connect(protocol: str, process: int, settings: int) -> Any:
    import aiohttp
    import fsspec

    # At DEBUG these write out each request's headers. A user who names one of them still gets that.
    for logger in map(logging.getLogger, ("botocore", "aiobotocore", "s3fs", "gcsfs")):
        logger.setLevel(logger.level or logging.WARNING)
    user_options = fsspec.config.conf.get(protocol, {})
    options: dict[str, Any] = {"skip_instance_cache": True, "use_listings_cache": False}
    if protocol == "s3":
        usual = {"max_pool_connections": CONNECTIONS, "retries": {"total_max_attempts": 1}}
        options["config_kwargs"] = usual | user_options.get("config_kwargs", {})
    elif is_web(protocol):
        timeout = aiohttp.ClientTimeout(sock_connect=_SILENCE_S, sock_read=_SILENCE_S)
        usual = {"timeout": timeout, "trust_env": True}
        usual |= {"requote_redirect_url": False, "request_class": _exact_request_class()}
        options |= {"client_kwargs": usual | user_options.get("client_kwargs", {}), "encoded": True}
    system = fsspec.filesystem(protocol, **options)
    system.retries = 1  # Or its tries would multiply ours.
    return system


def _exact_request_class() -> type:
    """Make a request that follows a redirect as it is written, but for spaces and the like.

    aiohttp would either rewrite `%27` as a quote, which breaks a signature, or escape nothing.
    """
    from aiohttp import ClientRequest

    class ExactRequest(ClientRequest):
        def __init__(self, method: str, url: Any, **options: Any) -> None:
            address = str(url.origin()) + escaped(url.raw_path_qs)
            super().__init__(method, type(url)(address, encoded=True), **options)

    return ExactRequest
