"""A remote folder as a Zarr store, in which a chunk is absent only if the server says so."""

import asyncio
import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from zarr.abc.store import ByteRequest, OffsetByteRequest, RangeByteRequest, Store

from wsikit.errors import StorageError
from wsikit.slides.remote import transfers
from wsikit.slides.remote.paths import RemotePath

_KEPT_ANSWERS = 64
_PAGE = re.compile(rb"\s*<(!doctype )?html", re.IGNORECASE)


class RemoteStore(Store):
    supports_writes = supports_deletes = supports_listing = False

    def __init__(self, root: RemotePath) -> None:
        super().__init__(read_only=True)
        self._root = root
        # A shard's index is asked for with each of its chunks, and so is a chunk that looks blank.
        self._kept = lru_cache(_KEPT_ANSWERS)(self._read)

    def __eq__(self, other: object) -> bool:
        return self is other

    async def get(self, key: str, prototype: Any, byte_range: ByteRequest | None = None) -> Any:
        part: tuple[int, int | None] | None = None
        if isinstance(byte_range, RangeByteRequest):
            part = byte_range.start, byte_range.end
        elif byte_range is not None:
            is_offset = isinstance(byte_range, OffsetByteRequest)
            part = byte_range.offset if is_offset else -byte_range.suffix, None  # type: ignore[union-attr]
        data = await asyncio.wrap_future(transfers.threads().submit(self._kept, key, part))
        return None if data is None else prototype.buffer.from_bytes(data)

    async def get_partial_values(self, prototype: Any, key_ranges: Iterable[Any]) -> list[Any]:
        return await asyncio.gather(*(self.get(key, prototype, it) for key, it in key_ranges))

    async def exists(self, key: str) -> bool:
        return await asyncio.to_thread((self._root / key).is_file)

    def _read(self, key: str, part: tuple[int, int | None] | None) -> bytes | None:
        url = (self._root / key).url
        try:
            if part is None:
                if _PAGE.match(data := transfers.read(url)):
                    # A portal whose session has run out answers with its login page.
                    raise StorageError(f"{self._root} sent a web page for {key}. Sign in again.")
                return data
            if part[1] is not None:
                return transfers.read(url, (part[0], part[1]))
            return transfers.read(url, slice(*part).indices(transfers.status(url).st_size)[:2])
        except FileNotFoundError:
            return None

    def _unsupported(self, *arguments: Any, **keywords: Any) -> Any:
        raise NotImplementedError

    set = delete = list = list_dir = list_prefix = _unsupported
