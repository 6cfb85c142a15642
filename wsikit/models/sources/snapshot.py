"""A copy of the user's own module as it is now: its code and weights, and their hash."""

import hashlib
import io
import pickle
import site
import sys
import sysconfig
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import torch
from torch import nn

from wsikit.errors import UsageError, WsikitError
from wsikit.files.atomic import replacing
from wsikit.files.cache import cache_dir, prune

_KEPT_BYTES = 8 * 2**30
_INSTALLED = sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()


class Snapshot:
    """Called with a device, it gives a new copy there, in float32 and in evaluation mode.

    It is held in memory. Pickling it for a worker writes it to the cache, and sends only the path.
    """

    def __init__(self, content: bytes | Path, checksum: str) -> None:
        self._content, self._checksum = content, checksum

    def __call__(self, device: torch.device) -> nn.Module:
        content = self._content
        if isinstance(content, Path):
            path, content = content, content.read_bytes() if content.exists() else b""
            if hashlib.sha256(content).hexdigest() != self._checksum:
                raise WsikitError(
                    f"{path} is missing or damaged. Delete it, and call Model.from_module again. "
                    "On a cluster, set WSIKIT_CACHE to a folder that every worker can read."
                )
        return torch.load(io.BytesIO(content), device, weights_only=False).float().eval()

    def __reduce__(self) -> tuple:
        if isinstance(path := self._content, bytes):
            content, path = path, cache_dir("modules").absolute() / f"{self._checksum}.pt"
            if not path.exists():
                with replacing(path) as draft:
                    draft.write_bytes(content)
                prune(path.parent, "[!.]*.pt", _KEPT_BYTES)
            path.touch()
        return Snapshot, (path, self._checksum)


def take_snapshot(net: nn.Module) -> tuple[Snapshot, nn.Module, str]:
    """Also a copy to try, and a hash of the code and weights that is the same in every process."""
    if not isinstance(net, nn.Module):
        raise UsageError(f"net must be a torch.nn.Module, not {type(net).__name__}.")
    wrappers = nn.DataParallel, nn.parallel.DistributedDataParallel
    while hasattr(net, "_orig_mod") or isinstance(net, wrappers):
        net = next(net.children())
    homes = {kind.__module__ for layer in net.modules() for kind in type(layer).__mro__}
    homes -= cloudpickle.list_registry_pickle_by_value()
    pickling = ModuleType("pickling")
    vars(pickling).update(Pickler=_Pickler)
    try:
        with ExitStack() as stack:
            # A worker may not find the user's file, or may find it edited.
            for home in filter(None, map(sys.modules.get, filter(_is_own, homes))):
                cloudpickle.register_pickle_by_value(home)
                stack.callback(cloudpickle.unregister_pickle_by_value, home)
            torch.save(net, saved := io.BytesIO(), pickle_module=pickling)
        snapshot = Snapshot(saved.getvalue(), hashlib.sha256(saved.getbuffer()).hexdigest())
        _Essence(essence := io.BytesIO()).dump(copy := snapshot(torch.device("cpu")))
    except Exception as error:
        raise UsageError(
            f"net cannot be copied: {error}. Give a plain torch.nn.Module, which is not "
            "TorchScript and holds no open file, lock or parametrization."
        ) from error
    return snapshot, copy, hashlib.sha256(essence.getbuffer()).hexdigest()


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """With its tracking id, loading a class would overwrite the methods of the user's own."""
        if isinstance(value, cached_property):  # It holds a lock before Python 3.12.
            return cached_property, (value.func,), {"attrname": value.attrname}
        reduced = super().reducer_override(value)
        if isinstance(value, type) and isinstance(reduced, tuple) and len(reduced) > 2:
            make, (*arguments, _, extra), *rest = reduced
            return make, (*arguments, None, extra), *rest
        return reduced


class _Essence(pickle.Pickler):
    """Writes what decides an answer, with no address, file name, line number or order of a set."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=4)
        self.fast = True  # Else the bytes depend on which equal strings are one object.
        self._seen: dict[int, tuple[int, object]] = {}

    def persistent_id(self, it: Any) -> Any:
        if isinstance(it, torch.Tensor):
            values = (it.dequantize() if it.is_quantized else it.to_dense()).detach()
            content = values.contiguous().flatten().view(torch.uint8).numpy()
            return str(it.dtype), tuple(it.shape), hashlib.sha256(content.data).digest()
        if isinstance(it, set | frozenset):
            return sorted(it, key=repr)
        if isinstance(it, CodeType):
            return it.co_code, it.co_consts, it.co_names
        if isinstance(it, ModuleType):
            return it.__name__
        if isinstance(it, staticmethod | classmethod | property):
            return [it.fget if isinstance(it, property) else it.__func__]
        if isinstance(it, cached_property):
            return [it.func]
        if isinstance(it, type | FunctionType) and not _is_own(it.__module__):
            return it.__module__, it.__qualname__, list(filter(_is_plain, _closed_over(it)))
        if hasattr(it, "__dict__"):
            if id(it) in self._seen:
                return self._seen[id(it)][0]
            self._seen[id(it)] = len(self._seen), it
        if isinstance(it, type):
            members = sorted(vars(it).items())
            kept = [(name, each) for name, each in members if name[:2] != "__" or callable(each)]
            return it.__bases__, [each for each in kept if each[0] != "_abc_impl"]
        if isinstance(it, FunctionType):
            names = _names_in(it.__code__)
            used = [it.__globals__[name] for name in names if name in it.__globals__]
            homes = [vars(m) for m in used if isinstance(m, ModuleType) and _is_own(m.__name__)]
            used += [home[name] for home in homes for name in names if name in home]
            used += _closed_over(it)
            return it.__code__, it.__defaults__, it.__kwdefaults__, used
        return None


def _closed_over(function: object) -> list[Any]:
    return [cell.cell_contents for cell in getattr(function, "__closure__", None) or ()]


def _is_plain(value: object) -> bool:
    """Of what a library's function closes over, such as the user's method that it decorates."""
    return isinstance(value, int | float | str) or (
        isinstance(value, FunctionType) and _is_own(value.__module__) and not value.__closure__
    )


def _names_in(code: CodeType) -> list[str]:
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return sorted(set(code.co_names).union(*inner))


def _is_own(module: str | None) -> bool:
    """Whether it is the user's script, notebook or file, and not an installed library."""
    package = (module or "").partition(".")[0]
    if package in {"torch", "torchvision", "timm", "wsikit", *sys.stdlib_module_names}:
        return False
    file = getattr(sys.modules.get(module or ""), "__file__", None) or ""
    return module == "__main__" or not file.startswith(_INSTALLED)
