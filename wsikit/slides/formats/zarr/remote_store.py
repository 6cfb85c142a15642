"""A remote folder as a Zarr store, in which a chunk is absent only if the server says so."""

import asyncio
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from zarr.abc.store import ByteRequest, OffsetByteRequest, RangeByteRequest, Store

from wsikit.errors import StorageError
from wsikit.slides.remote import transfers
from wsikit.slides.remote.answers import is_web_page
from wsikit.slides.remote.paths import RemotePath

_KEPT_ANSWERS = 64

_Span = tuple[int, int | None]
"""The start and the stop of some bytes of a file, as in a slice."""


class RemoteStore(Store):
    """Serves the files under a URL to zarr, for reading only."""

    supports_writes = supports_deletes = supports_listing = False

    def __init__(self, root: RemotePath) -> None:
        super().__init__(read_only=True)
        self._root = root
        # A shard's index is asked for with each of its chunks, and so is a chunk that looks blank.
        self._read_cached = lru_cache(_KEPT_ANSWERS)(self._read)

    def __eq__(self, other: object) -> bool:
        return self is other

    async def get(self, key: str, prototype: Any, byte_range: ByteRequest | None = None) -> Any:
        request = transfers.threads().submit(self._read_cached, key, _span_of(byte_range))
        data = await asyncio.wrap_future(request)
        return None if data is None else prototype.buffer.from_bytes(data)

    async def get_partial_values(self, prototype: Any, key_ranges: Iterable[Any]) -> list[Any]:
        requests = [self.get(key, prototype, byte_range) for key, byte_range in key_ranges]
        return await asyncio.gather(*requests)

    async def exists(self, key: str) -> bool:
        return await asyncio.to_thread((self._root / key).is_file)

    def _read(self, key: str, span: _Span | None) -> bytes | None:
        """Return a file or a span of it, or None if the server has no such file."""
        url = (self._root / key).url
        try:
            if span is None:
                data = transfers.read_bytes(url)
                if is_web_page(data):
                    raise StorageError(f"{self._root} sent a web page for {key}. Sign in again.")
                return data
            start, stop = span
            if stop is None:
                start, stop, _ = slice(start, None).indices(transfers.status(url).st_size)
            return transfers.read_bytes(url, (start, stop))
        except FileNotFoundError:
            return None

    def _unsupported(self, *arguments: Any, **keywords: Any) -> Any:
        raise NotImplementedError

    set = delete = list = list_dir = list_prefix = _unsupported


def _span_of(byte_range: ByteRequest | None) -> _Span | None:
    if byte_range is None:
        return None
    if isinstance(byte_range, RangeByteRequest):
        return byte_range.start, byte_range.end
    if isinstance(byte_range, OffsetByteRequest):
        return byte_range.offset, None
    return -byte_range.suffix, None
