"""Requests to S3, Google Cloud Storage and web servers, through fsspec, tried until they succeed.

A file that is absent raises `FileNotFoundError`. Any other failure is a `StorageError`, which
quotes nothing from the libraries: their messages hold the whole URL.
"""

import errno
import io
import logging
import os
import re
import time
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import IO, Any, NamedTuple, TypeVar

from wsikit.errors import StorageError, missing_extra, redacted

T = TypeVar("T")

CONNECTIONS = 32
PAUSES_S = 0, 0.1, 0.2, 0.5, 1, 2, 4, 8
"""Before each new try."""
_SILENCE_S = 30
_DENIED = {
    "s3": "Check your AWS credentials, or set FSSPEC_S3_ANON=true for a public bucket.",
    "gs": "Check your Google Cloud credentials.",
    "http": "Check its password, or sign the URL again if it has expired.",
}


class Status(NamedTuple):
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


def is_web(url: str) -> bool:
    return url.startswith("http")


def threads(purpose: str = "requests") -> ThreadPoolExecutor:
    """Work that waits for requests takes a pool of another name, so that it cannot block them."""
    return _threads(purpose, os.getpid())


def status(url: str) -> Status:
    if is_web(url):
        return _tried(url, lambda system: _on_web(system, url, (0, 1), None))
    return _status_of(_tried(url, lambda system: system.info(url)))


def listing(url: str, *, recursive: bool = False) -> dict[str, Status]:
    """What a bucket holds under a prefix, by its name from there on."""
    if is_web(url):
        raise StorageError(f"{redacted(url)} cannot be listed. Give its s3:// or gs:// address.")
    start = len(url.partition("://")[2]) + 1
    found = _tried(
        url, lambda it: it.find(url, detail=True).values() if recursive else it.ls(url, detail=True)
    )
    # Some tools mark a folder with an empty object of its name.
    named = ((it["name"][start:], _status_of(it)) for it in found)
    return {
        name.rstrip("/"): it
        for name, it in named
        if name.strip("/") and (it.is_dir or not name.endswith("/"))
    }


def read(url: str, span: tuple[int, int] | None = None) -> bytes:
    """The whole file, or exactly its bytes from `span[0]` up to `span[1]`."""

    def once(system: Any) -> bytes:
        if is_web(url):
            _on_web(system, url, span, sink := io.BytesIO())
            data = sink.getvalue()
        else:
            data = system.cat_file(url, **({"start": span[0], "end": span[1]} if span else {}))
        if span and len(data) != span[1] - span[0]:
            raise EOFError
        return data

    return b"" if span and span[0] >= span[1] else _tried(url, once)


def stream(url: str, sink: IO[bytes]) -> None:
    """Copy a file from a web server that sends no ranges."""

    def once(system: Any) -> None:
        sink.seek(0)
        _on_web(system, url, None, sink)
        sink.truncate()

    _tried(url, once)


def _tried(url: str, request: Callable[[Any], T]) -> T:
    for pause in (*PAUSES_S, None):
        try:
            return request(_file_system(url))
        except ImportError:
            raise missing_extra("remote", f"Reading {redacted(url)}") from None
        except StorageError:
            raise
        except Exception as error:
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise
            cause, code = type(error).__name__, _code_of(error)
        if pause is None or (400 <= code < 500 and code not in (408, 429)):
            break
        time.sleep(pause)
    # Outside the handler, so that no traceback shows the library's error.
    shown = redacted(url)
    if code in (404, 410):
        raise FileNotFoundError(errno.ENOENT, "No such file on the server", shown)
    if code in (401, 403):
        advice = _DENIED["http" if is_web(url) else url[:2]]
        raise StorageError(f"{shown} cannot be read: access is denied. {advice}")
    raise StorageError(
        f"{shown} could not be fetched ({f'HTTP {code}' if code else cause}). "
        "Check the address and the connection, and run it again."
    )


def _code_of(error: Exception) -> int:
    """The HTTP status that the error stands for, or 0."""
    if isinstance(error, FileNotFoundError):
        return 404
    is_denied = isinstance(error, PermissionError) or str(error).startswith("Forbidden")
    if is_denied or type(error).__name__ in ("NoCredentialsError", "PartialCredentialsError"):
        return 403
    code = getattr(error, "status", None) or getattr(error, "code", None)
    return code if isinstance(code, int) else 0


def _status_of(facts: dict[str, Any]) -> Status:
    tag = str(facts.get("ETag") or facts.get("etag") or "")
    return Status(facts["size"], tag, tag or uuid.uuid4().hex, facts["type"] == "directory")


def _on_web(system: Any, url: str, span: tuple[int, int] | None, sink: IO[bytes] | None) -> Status:
    """One GET on fsspec's session. Its `cat_file` logs the URL, and takes any answer for the range.

    A URL is signed for GET alone, so that also stands in for HEAD.
    """
    from fsspec.asyn import sync

    headers = {**system.kwargs.get("headers", {}), "Accept-Encoding": "identity"}
    headers |= {"Range": f"bytes={span[0]}-{span[1] - 1}"} if span else {}

    async def get() -> Status:
        session, options = await system.set_session(), system.kwargs | {"headers": headers}
        async with session.get(system.encode_url(url), **options) as answer:
            if answer.status == 416 and sink is None:
                return Status()
            answer.raise_for_status()
            facts, at, size = answer.headers, 0, answer.content_length
            if part := re.fullmatch(r"bytes (\d+)-\d+/(\d+)", facts.get("Content-Range", "")):
                at, size = int(part[1]), int(part[2])
            if sink is not None:
                start, stop = span or (0, 2**62)
                async for piece in answer.content.iter_any():
                    sink.write(piece[max(start - at, 0) : max(stop - at, 0)])
                    if (at := at + len(piece)) > stop:
                        break
            elif part:
                await answer.read()  # Only then is the connection used again.
            is_page, tag = answer.content_type == "text/html", facts.get("ETag", "")
            if size is None and sink is None and not is_page:
                raise StorageError(f"{redacted(url)} is served with no size. Download it first.")
            version, key = tag or facts.get("Last-Modified", ""), tag or uuid.uuid4().hex
            return Status(size or 0, version, key, has_ranges=bool(part), is_page=is_page)

    return sync(system.loop, get)


@cache
def _threads(purpose: str, process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(CONNECTIONS, f"wsikit-{purpose}")


def _file_system(url: str) -> Any:
    """One for each process, and a new one when the user's settings change."""
    from fsspec.config import conf

    names = sorted(it for it in os.environ if it.startswith(("AWS_", "GOOGLE_", "STORAGE_")))
    settings = hash((repr(conf), *((name, os.environ[name]) for name in names)))
    return _connect(url.partition(":")[0], os.getpid(), settings)


@cache
def _connect(protocol: str, process: int, settings: int) -> Any:
    import aiohttp
    import fsspec

    # At DEBUG these write out each request's headers. A user who names one of them still gets that.
    for logger in map(logging.getLogger, ("botocore", "aiobotocore", "s3fs", "gcsfs")):
        logger.setLevel(logger.level or logging.WARNING)
    own = fsspec.config.conf.get(protocol, {})
    options: dict[str, Any] = {"skip_instance_cache": True, "use_listings_cache": False}
    if protocol == "s3":
        usual = {"max_pool_connections": CONNECTIONS, "retries": {"total_max_attempts": 1}}
        options["config_kwargs"] = usual | own.get("config_kwargs", {})
    elif is_web(protocol):
        timeout = aiohttp.ClientTimeout(sock_connect=_SILENCE_S, sock_read=_SILENCE_S)
        usual = {"timeout": timeout, "trust_env": True}
        options |= {"client_kwargs": usual | own.get("client_kwargs", {}), "encoded": True}
    system = fsspec.filesystem(protocol, **options)
    system.retries = 1  # Or its tries would multiply ours.
    return system
