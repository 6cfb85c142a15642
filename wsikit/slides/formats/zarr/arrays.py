"""Open a Zarr array so that its chunks can neither run code nor outgrow their stated size."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
import zarr
from numcodecs.abc import Codec
from zarr.abc.codec import BytesBytesCodec

from wsikit.errors import WsikitError
from wsikit.slides.formats.decoding import damage

_DECODERS: dict[str, Callable[..., Any]] = {
    "blosc": imagecodecs.blosc_decode,
    "bz2": imagecodecs.bz2_decode,
    "gzip": imagecodecs.gzip_decode,
    "lz4": partial(imagecodecs.lz4_decode, header=True),
    "lzma": imagecodecs.lzma_decode,
    "zlib": imagecodecs.zlib_decode,
    "zstd": imagecodecs.zstd_decode,
}
# Zarr runs any codec that an array names, and `pickle` runs code. These only rearrange bytes.
_HARMLESS = {"bytes", "crc32c", "delta", "shuffle", "transpose"}
_CHECKSUM_BYTES = 64
_BLOSC_HEADER_BYTES = 16


def with_safe_codecs(path: Path, array: Any) -> Any:
    """Return the same array, with each compressor swapped for one that stops at a chunk's size."""
    metadata = array.metadata
    limit = math.prod(array.chunks) * array.dtype.itemsize + _CHECKSUM_BYTES

    def swap(codec: Any, limit: int) -> Any:
        is_format_2 = isinstance(codec, Codec)
        name = codec.codec_id if is_format_2 else codec.to_dict()["name"]
        if name == "sharding_indexed":
            inner_limit = math.prod(codec.chunk_shape) * array.dtype.itemsize + _CHECKSUM_BYTES
            return replace(codec, codecs=[swap(inner, inner_limit) for inner in codec.codecs])
        name = name.removeprefix("numcodecs.")
        if name in _HARMLESS:
            return codec
        if name not in _DECODERS:
            raise WsikitError(
                f"{path} uses a codec that is not safe to run. Save it with Blosc or Zstd."
            )
        return _BoundedCodec2(name, limit) if is_format_2 else _BoundedCodec3(name, limit)

    if metadata.zarr_format == 3:
        # A shard may be compressed as a whole, with its index.
        chunks_in_shard = math.prod(array.shards or array.chunks) // math.prod(array.chunks)
        codecs = [swap(codec, limit * chunks_in_shard) for codec in metadata.codecs]
        return _with_metadata(array, codecs=codecs)
    filters = [swap(codec, limit) for codec in array.filters] or None
    compressor = swap(metadata.compressor, limit) if metadata.compressor else None
    return _with_metadata(array, filters=filters, compressor=compressor)


def stored_chunks(array: Any) -> Callable[[Any], np.ndarray]:
    """Return a function that tells, for each sample of a selection, whether its chunk is stored.

    A chunk that is absent reads as the fill value, so it alone changes when that value does.
    """
    fill = array.fill_value or 0
    other_fill = array.dtype.type(1 if fill == 0 else 0)
    refilled = _with_metadata(array, fill_value=other_fill)

    def is_stored(selection: Any) -> np.ndarray:
        return (refilled[selection] != other_fill) | (array[selection] == other_fill)

    return is_stored


def _with_metadata(array: Any, **changes: Any) -> Any:
    return zarr.Array(zarr.AsyncArray(replace(array.metadata, **changes), array.store_path))


def _decompress(name: str, limit: int, data: bytes) -> bytes:
    if name in ("lz4", "zstd"):
        damage.require_end(data)
    # Blosc believes the length in its header, and would give other memory as the missing pixels.
    if name == "blosc" and len(data) < _blosc_length(data):
        raise ValueError("the chunk is cut short")
    return _DECODERS[name](data, out=limit)


def _blosc_length(data: bytes) -> int:
    """Return the length that a Blosc stream states for itself, at the end of its header."""
    stated = data[_BLOSC_HEADER_BYTES - 4 : _BLOSC_HEADER_BYTES]
    return max(int.from_bytes(stated, "little"), _BLOSC_HEADER_BYTES)


class _BoundedCodec2(Codec):
    """A decompressor of Zarr format 2 that gives at most `limit` bytes."""

    codec_id = "wsikit.bounded"

    def __init__(self, name: str, limit: int) -> None:
        self.name = name
        self.limit = limit

    def decode(self, buf: Any, out: Any = None) -> bytes:
        return _decompress(self.name, self.limit, bytes(buf))

    def encode(self, buf: Any) -> bytes:
        raise NotImplementedError


@dataclass(frozen=True)
class _BoundedCodec3(BytesBytesCodec):
    """A decompressor of Zarr format 3 that gives at most `limit` bytes."""

    name: str
    limit: int
    is_fixed_size = False

    async def _decode_single(self, chunk_data: Any, chunk_spec: Any) -> Any:
        data = _decompress(self.name, self.limit, chunk_data.to_bytes())
        return chunk_spec.prototype.buffer.from_bytes(data)

    def compute_encoded_size(self, input_byte_length: int, chunk_spec: Any) -> int:
        raise NotImplementedError
