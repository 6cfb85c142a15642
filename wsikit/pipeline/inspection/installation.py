"""The facts of this installation that a bug report needs. None of them names a slide."""

import os
import platform
import re
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, requires, version
from pathlib import Path

import wsikit
from wsikit.files.cache import cache_root, home_dir


def installation_facts() -> dict[str, str]:
    """A part that cannot be loaded is reported with its error, since that may be the bug."""
    facts = {
        "wsikit": wsikit.__version__,
        "Python": f"{platform.python_version()} on {platform.platform()}",
    }
    for heading, part in (("Devices", _devices), ("Readers", _readers), ("Caches", _caches)):
        try:
            facts[heading] = part()
        except Exception as error:
            facts[heading] = f"{type(error).__name__}: {error}"
    # Only wsikit's own variables: others may hold credentials.
    given = sorted(f"{key}={it}" for key, it in os.environ.items() if key.startswith("WSIKIT_"))
    return facts | _packages() | {"Variables": ", ".join(given) or "none"}


def _packages() -> dict[str, str]:
    found: dict[str, dict[str, str]] = {"Packages": {}, "Extras": {}}
    for line in requires("wsikit") or ():
        name, extra = re.split(r"[^\w.-]", line)[0], re.search(r"extra == .(\w+)", line)
        if name != "wsikit" and not (extra and extra[1] in ("dev", "docs")):
            into = found["Extras" if extra else "Packages"]
            try:
                into[name] = version(name)
            except PackageNotFoundError:
                into[name] = "not installed"
    return {key: ", ".join(map(" ".join, each.items())) for key, each in found.items()}


def _devices() -> str:
    import torch
    from dask.system import cpu_count
    from distributed.system import memory_limit

    from wsikit.inference.gpus import survey

    capability = torch.backends.cpu.get_cpu_capability()
    lines = [f"CPU with {cpu_count()} cores ({capability}), {memory_limit() / 2**30:.0f} GiB"]
    usable, note = survey()
    lines += [f"CUDA {index}: {torch.cuda.get_device_name(index)}" for index in usable]
    lines += ["Apple GPU"] * torch.backends.mps.is_available()
    build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "no CUDA"
    return "; ".join(filter(None, [*lines, f"torch is built with {build}", note]))


def _readers() -> str:
    import imagecodecs
    import openslide

    codecs = imagecodecs.jpeg8_version(), imagecodecs.jpeg2k_version()
    return ", ".join([f"OpenSlide {openslide.__library_version__}", *codecs])


def _caches() -> str:
    from huggingface_hub.constants import HF_HUB_CACHE

    places = {"computed": cache_root(), "downloaded": Path(HF_HUB_CACHE), "your own": home_dir("")}
    return "; ".join(f"{what}: {it} ({_size(it) / 2**20:,.0f} MiB)" for what, it in places.items())


def _size(folder: Path) -> int:
    total = 0
    for file in folder.rglob("*"):
        with suppress(OSError):
            total += file.lstat().st_size
    return total
