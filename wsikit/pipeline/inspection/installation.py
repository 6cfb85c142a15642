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
    """Return the facts by heading. A part that cannot be loaded gives its error instead."""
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
    given = sorted(
        f"{key}={value}" for key, value in os.environ.items() if key.startswith("WSIKIT_")
    )
    return facts | _packages() | {"Variables": ", ".join(given) or "none"}


def _packages() -> dict[str, str]:
    """Return the installed version of each package that wsikit needs, and of each extra's."""
    needed = {}
    extras = {}
    for requirement in requires("wsikit") or ():
        name = re.split(r"[^\w.-]", requirement)[0]
        extra = re.search(r"extra == .(\w+)", requirement)
        if name == "wsikit":
            continue
        if extra is None:
            needed[name] = _with_version(name)
        elif extra[1] not in ("dev", "docs"):
            extras[name] = _with_version(name)
    return {"Packages": ", ".join(needed.values()), "Extras": ", ".join(extras.values())}


def _with_version(package: str) -> str:
    try:
        return f"{package} {version(package)}"
    except PackageNotFoundError:
        return f"{package} not installed"


def _devices() -> str:
    import torch
    from dask.system import cpu_count
    from distributed.system import memory_limit

    from wsikit.inference.gpus import survey_gpus

    capability = torch.backends.cpu.get_cpu_capability()
    lines = [f"CPU with {cpu_count()} cores ({capability}), {memory_limit() / 2**30:.0f} GiB"]
    usable, note = survey_gpus()
    lines += [f"CUDA {index}: {torch.cuda.get_device_name(index)}" for index in usable]
    if torch.backends.mps.is_available():
        lines.append("Apple GPU")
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
    return "; ".join(
        f"{what}: {folder} ({_size(folder) / 2**20:,.0f} MiB)" for what, folder in places.items()
    )


def _size(folder: Path) -> int:
    total = 0
    for file in folder.rglob("*"):
        with suppress(OSError):
            total += file.lstat().st_size
    return total
