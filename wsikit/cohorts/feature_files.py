"""One slide's tile features as TRIDENT, CLAM or STAMP stored them. They are only ever read."""

import hashlib
import pickle
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from wsikit.errors import WsikitError
from wsikit.models.card import TileFeatures
from wsikit.slides.remote.paths import is_url

HDF5_SUFFIXES = frozenset({".h5", ".hdf5"})
FEATURE_SUFFIXES = HDF5_SUFFIXES | {".pt"}
_TABLES = "features", "feats"
_BLOCK_VALUES = 2**22
_HASHED_VALUES, _HASHED_ROWS = 2**20, 64
# TRIDENT takes 20x for 0.5 µm/px.
_UM_AT_1X = 10


class Corners(NamedTuple):
    """Where a file says that its tiles lie."""

    xy: np.ndarray
    """float64 (tiles, 2), in level-0 pixels, or in µm if they are STAMP's."""
    side: float | None
    """Of a tile, in the same unit."""
    size_level0: tuple[int, int] | None
    mpp: float | None


@dataclass(frozen=True)
class FeatureFile:
    path: Path
    tiles: int
    kind: TileFeatures

    def blocks(self) -> Iterator[np.ndarray]:
        """float32 (some tiles, width), in the file's order, so that no slide is held whole."""
        with _opened(self.path) as (table, _):
            step = max(_BLOCK_VALUES // self.kind.width, 1)
            for start in range(0, self.tiles, step):
                block = _floats(table[start : start + step] if table.ndim == 2 else table[:][None])
                if not np.isfinite(block).all():
                    raise WsikitError(
                        f"{self.path} holds features that are NaN or infinite. Extract them again."
                    )
                yield block

    def digest(self) -> str:
        """Equal for the same features in any tool's layout, and at half precision."""
        with _opened(self.path) as (table, _):
            is_small = table.ndim == 1 or self.tiles * self.kind.width <= _HASHED_VALUES
            rows = table[:] if is_small else table[:: max(self.tiles // _HASHED_ROWS, 1)]
            with np.errstate(over="ignore"):
                return hashlib.sha256(_floats(rows).astype("<f2").tobytes()).hexdigest()

    def corners(self) -> Corners | None:
        """A `.pt` file has none of its own, but its tool keeps them in a folder beside it."""
        above, stem = self.path.parent.parent, self.path.stem
        places = [above / "h5_files" / f"{stem}.h5", above / "patches" / f"{stem}_patches.h5"]
        path = self.path if is_hdf5(self.path) else next(filter(Path.is_file, places), None)
        if path is None:
            return None
        with _hdf5(path) as file:
            if "coords" not in file or file["coords"].shape != (self.tiles, 2):
                return None
            xy, stated = file["coords"][:].astype(float), {**file.attrs, **file["coords"].attrs}
        width, height = (_number(stated, f"level0_{side}") for side in ("width", "height"))
        size = (int(width), int(height)) if width and height else None
        is_stamp = self.kind.tool == "STAMP"
        side = self.kind.tile_um if is_stamp else _number(stated, "patch_size_level0")
        return Corners(xy, side, size, _number(stated, "mpp")) if np.isfinite(xy).all() else None


def is_feature_file(path: Path) -> bool:
    return path.suffix.lower() in FEATURE_SUFFIXES


def open_features(path: Path) -> FeatureFile:
    if not is_feature_file(path):
        raise WsikitError(f"{path} is no feature file. Give the slide's .h5 or .pt file.")
    if is_url(path):
        raise WsikitError(f"{path}: feature files are read many times over. Download them first.")
    with _opened(path) as (table, file):
        if table.ndim not in (1, 2) or not 0 < table.shape[-1] <= 2**16:
            if table.shape == (0,):
                raise WsikitError(f"{path} holds no tile. Leave the slide out.")
            raise WsikitError(f"{path} holds features of shape {tuple(table.shape)}, not a table.")
        tool, encoder, tile_um = _origin(table, file)
        kind = TileFeatures(tool=tool, encoder=encoder, width=table.shape[-1], tile_um=tile_um)
        return FeatureFile(path, len(table) if table.ndim == 2 else 1, kind)


def holds_no_features(path: Path) -> bool:
    """As with the coordinates that these tools store first. A damaged file is not passed over."""
    try:
        with _hdf5(path) as file:
            return not any(name in file for name in _TABLES)
    except WsikitError:
        return False


def _origin(table: Any, file: Any) -> tuple[Any, str | None, float | None]:
    """The tool whose layout this is, and the encoder and tile size in µm if it states them."""
    if file is None:
        return "CLAM", None, None
    if "features" not in file:
        # Some releases add a hash of their own code to the extractor's name.
        name = re.sub(r"-[0-9a-f]{8}$", "", _text(file.attrs, "extractor"))
        older = _number(file.attrs, "tile_size") if _text(file.attrs, "unit") == "um" else None
        return "STAMP", name or None, _number(file.attrs, "tile_size_um") or older
    stated = file["coords"].attrs if "coords" in file else {}
    side, power = _number(stated, "patch_size"), _number(stated, "target_magnification")
    tile_um = side * _UM_AT_1X / power if side and power else None
    encoder = _text(table.attrs, "encoder") or None
    return "TRIDENT" if encoder or tile_um else "CLAM", encoder, tile_um


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, Any]]:
    """The features, still on disk, and the HDF5 file that they are in, if it is one."""
    if not is_hdf5(path):
        yield _tensor(path), None
        return
    with _hdf5(path) as file:
        table: Any = next((file[name] for name in _TABLES if name in file), None)
        if not hasattr(table, "dtype") or table.dtype.kind not in "fiu":
            raise WsikitError(
                f"{path} has no table of numbers called 'features' or 'feats'. It has: "
                f"{', '.join(list(file)[:8]) or 'nothing'}. Give the file with the features."
            )
        yield table, file


@contextmanager
def _hdf5(path: Path) -> Iterator[Any]:
    import h5py

    try:
        # A lock would fail on a read-only share, and would keep the file's own tool waiting.
        with h5py.File(path, "r", locking=False) as file:
            yield file
    except (OSError, KeyError) as error:
        raise WsikitError(f"{path} cannot be read as HDF5. Copy or extract it again.") from error


def _tensor(path: Path) -> Any:
    import torch

    try:
        found = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except (OSError, EOFError, LookupError, RuntimeError, ValueError, pickle.UnpicklingError):
        found = None
    if not isinstance(found, torch.Tensor):
        raise WsikitError(
            f"{path} is damaged, or holds something other than one tensor of features. Copy or "
            "extract it again."
        )
    return found.detach()


def is_hdf5(path: Path) -> bool:
    return path.suffix.lower() in HDF5_SUFFIXES


def _floats(rows: Any) -> np.ndarray:
    return np.asarray(rows if isinstance(rows, np.ndarray) else rows.float().numpy(), np.float32)


def _text(stated: Any, name: str) -> str:
    value = stated.get(name, "")
    return (value.decode(errors="replace") if isinstance(value, bytes) else str(value)).strip()


def _number(stated: Any, name: str) -> float | None:
    try:
        value = float(stated[name])
    except (KeyError, TypeError, ValueError):
        return None
    return value if 0 < value < np.inf else None
