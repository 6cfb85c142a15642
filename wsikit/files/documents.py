"""Read the JSON and TOML files that people may edit, and word their faults as one line."""

import json
import tomllib
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, Literal, Self, get_args, get_origin

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from wsikit.errors import UsageError, WsikitError, suggest
from wsikit.interface.messages import Option

MAX_BYTES = 4 * 2**20


class Record(BaseModel):
    """Frozen values from a file. Another tool's file may hold keys that are not read."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    @classmethod
    def checked(cls, data: Any, source: object, error: type[WsikitError] = WsikitError) -> Self:
        """Validate `data`, and word the first fault as a message about `source`."""
        try:
            return cls.model_validate(data)
        except ValidationError as faults:
            parts = str(source), *_describe(faults.errors()[0])
            raise error(": ".join(filter(None, parts))) from None


class Strict(Record):
    """An unknown key is an error. A word from a fixed list may be in any letter case."""

    model_config = ConfigDict(extra="forbid")

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> Self:
        """Validate a caller's keywords, and word the first fault as a message about its option."""
        try:
            return cls.model_validate(dict(keywords))
        except ValidationError as faults:
            place, cause = _describe(faults.errors()[0])
        if not place:
            raise UsageError(f"{cause.removesuffix('.')}.")
        keyword = place.partition(".")[0]
        raise UsageError(f"{Option(keyword)} cannot be used: {cause.removesuffix('.')}.")

    @model_validator(mode="before")
    @classmethod
    def _as_typed(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        fields = cls.model_fields
        require_known_keys(data, fields)
        return {key: _listed_word(value, fields[key].annotation) for key, value in data.items()}


def require_known_keys(data: Any, known: Collection[str]) -> Any:
    """Refuse a dict's unknown keys, as a validator of a field that is no `Strict` of its own."""
    if not isinstance(data, dict):
        return data
    for key in data:
        if key not in known:
            raise ValueError(f"unknown key '{key}'. {suggest(str(key).lower(), known)}")
    return data


def read_json(path: Path, max_bytes: int = MAX_BYTES) -> dict[str, Any]:
    data = _read(path, "JSON", _parse_json, max_bytes, WsikitError)
    if not isinstance(data, dict):
        raise WsikitError(f"{path}: expected a JSON object with named keys.")
    return data


def read_toml(path: Path) -> dict[str, Any]:
    return _read(path, "TOML", tomllib.loads, MAX_BYTES, UsageError)


def refuse_newer(path: Path, data: Mapping[str, Any], newest: int) -> None:
    """Refuse a newer format. Call it before validating, which would stumble on the new keys."""
    version = data.get("format_version")
    if isinstance(version, int | float) and version > newest:
        raise WsikitError(
            f"{path} has format {version}, and this wsikit reads up to {newest}. Upgrade wsikit."
        )


def _read(
    path: Path, kind: str, parse: Callable[[str], Any], max_bytes: int, error: type[WsikitError]
) -> Any:
    try:
        if path.stat().st_size > max_bytes:
            raise error(f"{path} is over {max_bytes >> 20} MiB, the limit. Is it the right file?")
        return parse(path.read_text(encoding="utf-8-sig"))
    except OSError as fault:
        raise error(f"{path} cannot be read: {fault.strerror}.") from None
    except RecursionError:
        raise error(f"{path} is nested too deeply. Is it the right file?") from None
    except ValueError as fault:
        raise error(f"{path} is damaged, or is not {kind} in UTF-8: {fault}.") from None


def _parse_json(text: str) -> Any:
    def once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        table = dict(pairs)
        if len(table) < len(pairs):
            ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
            raise ValueError(f"the key '{key}' is given twice")
        return table

    data = json.loads(text, object_pairs_hook=once_each)
    # JSON can spell half of a surrogate pair, which would fail only when a result is written.
    json.dumps(data, ensure_ascii=False).encode()
    return data


def _listed_word(value: Any, annotation: Any) -> Any:
    if isinstance(value, str) and get_origin(annotation) is Literal:
        word = value.strip().lower()
        return word if word in get_args(annotation) else value
    return value


def _describe(fault: Mapping[str, Any]) -> tuple[str, str]:
    """Return where one of pydantic's errors lies, and its cause."""
    place = list(map(str, fault["loc"]))
    given = fault["input"]
    if fault["type"] == "missing" and isinstance(given, dict):
        return ".".join(place[:-1]), f"the key '{place[-1]}' is missing"
    cause = fault["msg"].removeprefix("Value error, ").replace("Input should", "should")
    if fault["type"] != "value_error" and isinstance(given, str | int | float):
        cause += f", not {given!r:.60}"
    return ".".join(place), cause
