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
from wsikit.slides.formats import damage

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


def guarded(path: Path, array: Any) -> Any:
    """The same array, with each compressor swapped for one that stops at a chunk's size."""
    metadata = array.metadata
    # A shard may be compressed as a whole, with its index.
    pieces = math.prod(array.shards or array.chunks) // math.prod(array.chunks)
    limit = math.prod(array.chunks) * array.dtype.itemsize + _CHECKSUM_BYTES

    def swap(codec: Any, limit: int) -> Any:
        name = codec.codec_id if isinstance(codec, Codec) else codec.to_dict()["name"]
        if name == "sharding_indexed":
            inner = math.prod(codec.chunk_shape) * array.dtype.itemsize + _CHECKSUM_BYTES
            return replace(codec, codecs=[swap(it, inner) for it in codec.codecs])
        if (name := name.removeprefix("numcodecs.")) in _HARMLESS:
            return codec
        if name not in _DECODERS:
            raise WsikitError(
                f"{path} uses a codec that is not safe to run. Save it with Blosc or Zstd."
            )
        return (_Bounded2 if isinstance(codec, Codec) else _Bounded3)(name, limit)

    if metadata.zarr_format == 3:
        return _with(array, codecs=[swap(it, limit * pieces) for it in metadata.codecs])
    filters = [swap(it, limit) for it in array.filters] or None
    return _with(
        array, filters=filters, compressor=metadata.compressor and swap(metadata.compressor, limit)
    )


def stored_chunks(array: Any) -> Callable[[Any], np.ndarray]:
    """A function that tells, for each sample of a selection, whether its chunk is in the store."""
    fill = array.fill_value or 0
    other = array.dtype.type(1 if fill == 0 else 0)
    twin = _with(array, fill_value=other)
    return lambda cut: (twin[cut] != other) | (array[cut] == other)


def _with(array: Any, **changes: Any) -> Any:
    return zarr.Array(zarr.AsyncArray(replace(array.metadata, **changes), array.store_path))


def _decompress(name: str, limit: int, data: bytes) -> bytes:
    if name in ("lz4", "zstd"):
        damage.require_end(data)
    return _DECODERS[name](data, out=limit)


class _Bounded2(Codec):
    codec_id = "wsikit.bounded"

    def __init__(self, name: str, limit: int) -> None:
        self.name, self.limit = name, limit

    def decode(self, buf: Any, out: Any = None) -> bytes:
        return _decompress(self.name, self.limit, bytes(buf))

    def encode(self, buf: Any) -> bytes:
        raise NotImplementedError


@dataclass(frozen=True)
class _Bounded3(BytesBytesCodec):
    name: str
    limit: int
    is_fixed_size = False

    async def _decode_single(self, chunk_data: Any, chunk_spec: Any) -> Any:
        data = _decompress(self.name, self.limit, chunk_data.to_bytes())
        return chunk_spec.prototype.buffer.from_bytes(data)

    def compute_encoded_size(self, input_byte_length: int, chunk_spec: Any) -> int:
        raise NotImplementedError
