"""A recipe: a TOML file that names data and a grid of runs."""

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PositiveFloat

from wsikit.cohorts.options import PLACES, DataOptions
from wsikit.cohorts.readers.paths import existing, locate
from wsikit.errors import UsageError, suggest
from wsikit.files.documents import Strict, read_toml
from wsikit.interface.messages import Option
from wsikit.models.registry import BACKBONES
from wsikit.training.settings import Settings, listed

MAX_RUNS = 1000
_SPLIT_KEYS = ("folds", "test_share", "ignore_patients", "seed")

Texts = Annotated[tuple[str, ...], BeforeValidator(listed)]
Grid = dict[str, Annotated[list[Any], Field(min_length=1)]]


class Dataset(Strict):
    """Labelled data. With no `path`, the user gives one on the command line."""

    path: Texts = ()
    mpp: PositiveFloat | None = None


class Data(Dataset, DataOptions):
    """A source with the options of `wsikit check`."""

    def options(self, folder: Path) -> DataOptions:
        """Return its options, with their folders and files found from the recipe's `folder`."""
        places = {name: getattr(self, name) for name in PLACES}
        found = {name: _located(place, folder) for name, place in places.items() if place}
        return self.changed(**found)


class External(Data):
    """Data on which each run's final model is scored."""

    positive: str | None = None
    rule: str | None = None
    outside: str | None = None


class Run(Settings):
    """The keys that are no settings of a model are left out of what its card records."""

    name: str
    model: str | None
    unscored: Literal[False] = False
    extra: Texts = Field((), exclude=True)
    tests: Texts | None = Field(None, exclude=True)
    grid: Grid = Field({}, exclude=True)

    @property
    def folder(self) -> str:
        return slug(self.name)


class _Varied(Strict):
    grid: Grid = Field(default_factory=dict)


class _File(Strict):
    about: str = ""
    baseline: str | None = None
    data: Annotated[
        Data, BeforeValidator(lambda data: data if isinstance(data, dict) else {"path": data})
    ] = Data()
    extra: dict[str, Dataset] = Field(default_factory=dict)
    test: dict[str, External] = Field(default_factory=dict)
    settings: dict[str, Any] = Field(default_factory=dict)
    run: Annotated[list[dict[str, Any]], BeforeValidator(listed)] = Field([{}])


@dataclass(frozen=True)
class Recipe:
    """Every source's paths are ready to open. The first run is the baseline."""

    folder: Path
    data: Data
    extras: dict[str, Dataset]
    tests: dict[str, External]
    runs: list[Run]


def slug(name: str) -> str:
    """A name that is safe as one folder's."""
    return re.sub(r"[^\w=.]+", "-", name).strip("-.")[:120].lower() or "unnamed"


def parse_pairs(option: str, pairs: Iterable[str]) -> dict[str, str]:
    if bad := [pair for pair in pairs if "=" not in pair]:
        raise UsageError(f"{option} takes NAME=VALUE, not '{bad[0]}'.")
    return {key.strip(): value for key, _, value in (pair.partition("=") for pair in pairs)}


def read_recipe(
    path: Path,
    data: Sequence[str] = (),
    sources: Mapping[str, str] | None = None,
    overrides: Mapping[str, Any] | None = None,
    only: Sequence[str] = (),
) -> Recipe:
    """`data` and `sources` replace the recipe's paths, and `overrides` a setting in every run."""
    file, sources = _File.checked(read_toml(path), path, UsageError), sources or {}
    named = [*file.extra, *file.test]
    if len(set(map(slug, named))) < len(named):
        raise UsageError(f"{path}: two of {', '.join(named)} have one name. Rename one.")
    _require_known(sources, named, f"{path} has no [extra] or [test]")

    def located(source: Any, *given: str | None) -> Any:
        paths = list(filter(None, given)) or [str(_located(it, path.parent)) for it in source.path]
        return source.model_copy(update={"path": tuple(str(existing(each)) for each in paths)})

    runs = _runs(file, path, {key.replace("-", "_"): v for key, v in (overrides or {}).items()})
    if not (data or file.data.path):
        raise UsageError(f"{path} names no data. Give your copy with {Option('data')}.")
    _require_known(only, [run.name for run in runs], f"{path} has no run")
    runs = [run for run in runs if not only or run.name in only]
    extras = {name: located(source, sources.get(name)) for name, source in file.extra.items()}
    tests = {name: located(source, sources.get(name)) for name, source in file.test.items()}
    return Recipe(path.parent, located(file.data, *data), extras, tests, runs)


def _runs(file: _File, path: Path, overrides: Mapping[str, Any]) -> list[Run]:
    runs: dict[str, Run] = {}
    shared: dict[str, Any] = {"mpp": file.data.mpp} if file.data.mpp else {}
    shared |= ({"model": None} if file.data.features else {}) | file.settings
    for number, table in enumerate(file.run, start=1):
        for run in _expand(shared, table, overrides, path, f"{path}: run {number}"):
            if runs.setdefault(run.folder, run) != run:
                raise UsageError(f"{path}: two runs are called '{run.name}'. Give each a name.")
            if len(runs) > MAX_RUNS:
                raise UsageError(f"{path} has over {MAX_RUNS:,} runs. Split it up.")
            _require_known(run.extra, file.extra, f"{path} has no [extra]")
            _require_known(run.tests or (), file.test, f"{path} has no [test]")
    if not runs:
        raise UsageError(f"{path} has no run. Add a [[run]] with a model.")
    if file.baseline and not overrides:
        _require_known([file.baseline], [run.name for run in runs.values()], f"{path} has no run")
    return sorted(runs.values(), key=lambda run: run.name != file.baseline)


def _expand(
    shared: dict[str, Any],
    own: dict[str, Any],
    overrides: Mapping[str, Any],
    path: Path,
    where: str,
) -> Iterator[Run]:
    """One run for each combination in the grid. An override takes its key out of the grid."""
    grid: Grid = {}
    for table in (shared, own):
        grid |= _Varied.checked({"grid": table.get("grid", {})}, where, UsageError).grid
    if fixed := [key for key in _SPLIT_KEYS if key in own or key in grid]:
        raise UsageError(
            f"{where}: all runs share their folds, so '{fixed[0]}' goes in [settings]."
        )
    grid = {key: values for key, values in grid.items() if key not in overrides}
    if math.prod(map(len, grid.values())) > MAX_RUNS:
        raise UsageError(f"{where}: the grid has over {MAX_RUNS:,} runs. Make it smaller.")
    for values in itertools.product(*grid.values()):
        point = dict(zip(grid, values, strict=True))
        given: dict[str, Any] = shared | own | point | {"grid": {}}
        if isinstance(given.get("model"), str):
            given["model"] = _beside(path.parent, given["model"])
        if {"folds", "test_share"} & set(overrides):
            given = {k: v for k, v in given.items() if k not in ("folds", "test_share")}
        given |= overrides
        name = _run_name(given, point)
        yield Run.checked(given | {"name": name}, where, UsageError)


def _run_name(given: Mapping[str, Any], point: Mapping[str, Any]) -> str:
    """Its own name or its model's, and then its place in the grid."""

    def last_part(model: object) -> str:
        return Path(str(model)).name

    own = given.get("name") or ("" if "model" in point else last_part(given.get("model") or "run"))
    place = [last_part(it) if key == "model" else f"{key}={it}" for key, it in point.items()]
    return " ".join([str(own), *place]).strip()


def _located(name: str, folder: Path) -> Path:
    return Path(name).expanduser() if name.startswith("~/") else locate(name, folder)


def _beside(folder: Path, model: str) -> str:
    """A model's folder, or the file in `NAME:FILE`, is relative to the recipe."""
    name, colon, file = model.rpartition(":")
    is_here = model not in BACKBONES and (folder / file).exists()
    return f"{name}{colon}{folder / file}" if is_here else model


def _require_known(names: Iterable[str], known: Iterable[str], lacks: str) -> None:
    for name in names:
        if name not in known:
            raise UsageError(f"{lacks} called '{name}'. {suggest(name, known) if known else ''}")
