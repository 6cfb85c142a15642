"""The edge of the Python API. The library's messages name flags, and `public` names keywords."""

import functools
import inspect
import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, is_dataclass, replace
from typing import Any, TypeVar, cast, get_args

from wsikit.arguments import ArgumentError, checked
from wsikit.errors import WsikitError, suggest
from wsikit.progress import Progress

Function = TypeVar("Function", bound=Callable[..., Any])

RENAMED = {
    "--aggregate": "rule",
    "--class": "class_name",
    "--input-size": "input_px",
    "--overlap": "overlap_px",
    "--penalty": "penalties",
    "--set": "overrides",
    "--source": "sources",
    "--tile-size": "tile_px",
    "--timeout": "timeout_s",
}
"""The flags whose keyword is not their own name with underscores."""

# Any function's message may name these, as advice for another call.
_COMMON: dict[str, Any] = {"overwrite": bool, "ensemble": bool}
_COMMON |= dict.fromkeys(("out", "model", "mpp", "stain", "device", "precision", "mode", "region"))
_CHOICES = (
    "none|macenko|vahadane|reinhard|cpu|cuda|mps|fp32|bf16|fp16|int8|probe|finetune|scratch|mil"
    "|physical|pixel|whole-image|crop|weights|mean|site|annotation"
)
_FLAG = r"(?<![^\s(])(?P<flag>--[a-z]+(?:-[a-z]+)*)(?![\w/\\=-]|\.\w)"
_NUMBER = r"(?P<number>\d+(?:\.\d+)?)"
_QUOTED = r"`[^`]*`|(?<!\w)'[^'\n]*'(?!\w)"
_OUR_PACKAGES = ("wsikit", "wsikit_cli", "wsikit_napari")


def public(function: Function) -> Function:
    """Check a function's arguments against its annotations, and have it name keywords.

    Its errors, its notes to `progress` and the `error` of the rows that it returns say `tile_px=`
    for `--tile-size`, unless the caller is wsikit itself. The caller's frame decides that, since
    no state would follow the work to threads and workers.

    `**more: Unpack[Keywords]` takes the keys of a TypedDict. `**more: Annotated[Any, A, B]` takes
    those of several, or the fields of a pydantic model, which checks their values itself.
    """
    signature = inspect.signature(function)
    hints_of = functools.cache(lambda: keywords_of(function))
    takes_any = any(
        each.kind is each.VAR_KEYWORD and not get_args(each.annotation)
        for each in signature.parameters.values()
    )

    @functools.wraps(function)
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        hints, called = hints_of(), function.__name__
        if not takes_any and (unknown := [name for name in keywords if name not in hints]):
            meant = RENAMED.get("--" + unknown[0].replace("_", "-"), "")
            advice = suggest(meant if meant in hints else unknown[0], hints)
            raise ArgumentError(f"{called}() has no keyword '{unknown[0]}'. {advice}")
        try:
            signature.bind(*arguments, **keywords)
        except TypeError as error:
            raise ArgumentError(f"{called}(): {error}.") from None
        given = dict(zip(signature.parameters, arguments, strict=False)) | keywords
        given = {name: checked(name, value, hints.get(name, Any)) for name, value in given.items()}
        if sys._getframe(1).f_globals.get("__name__", "").split(".")[0] in _OUR_PACKAGES:
            return function(**given)
        wording = _Wording(_COMMON | hints, given)
        if given.get("progress") is not None:
            given["progress"] = _RewordedProgress(given["progress"], wording)
        try:
            return wording.of_result(function(**given))
        except WsikitError as error:
            error.args = (wording(str(error)),)
            raise

    return cast(Function, wrapper)


def keywords_of(function: Callable[..., Any]) -> dict[str, Any]:
    """Each keyword that a function takes, with its type."""
    hints: dict[str, Any] = {}
    for name, each in inspect.signature(function).parameters.items():
        if each.kind is not each.VAR_KEYWORD:
            hints[name] = Any if each.annotation is each.empty else each.annotation
            continue
        for group in get_args(each.annotation):
            fields = dict.fromkeys(getattr(group, "model_fields", ()), Any)
            hints = (fields or getattr(group, "__annotations__", {})) | hints
    return hints


@dataclass(frozen=True)
class _Wording:
    hints: Mapping[str, Any]
    given: Mapping[str, Any]

    def __call__(self, message: str, names: Iterable[object] = ()) -> str:
        """Quoted text, other commands, `names` and the caller's own paths stay as they are."""
        if "--" not in message:
            return message
        paths = [text for text in _texts([*names, *self.given.values()]) if text in message]
        kept = [re.escape(text) for text in paths if " --" in text]
        values = [*map(re.escape, paths), _CHOICES, r"[\w/.-]+[=:][A-Z]+"]
        value = rf"(?: (?:{_NUMBER}|(?P<quoted>'[^']*')|(?P<text>{'|'.join(values)}))(?![\w/-]))?"
        return re.sub("|".join([*kept, _QUOTED, _FLAG + value]), self._keyword, message)

    def _keyword(self, match: re.Match[str]) -> str:
        flag = match["flag"] or ""
        plain = flag[2:].replace("-", "_")
        name = plain if plain in self.hints else RENAMED.get(flag)
        if name is None:
            return match[0]
        if self.hints.get(name) is bool:
            return f"{name}=True{match[0].removeprefix(flag)}"
        text = match["text"] and f"'{match['text']}'"
        return f"{name}={match['number'] or match['quoted'] or text or ''}"

    def of_result(self, result: Any) -> Any:
        """Rows have an `error`, and an audit has `findings`, each with a `message`."""
        if type(result) is list:
            return list(map(self.of_result, result))
        if not is_dataclass(result) or isinstance(result, type):
            return result
        held = getattr(result, "__dict__", {})
        names = held.get("path"), held.get("slide"), held.get("name")
        new = {key: self(held[key], names) for key in ("error", "message") if held.get(key)}
        if held.get("findings"):
            new["findings"] = self.of_result(held["findings"])
        return replace(result, **new) if new else result


def _texts(values: Iterable[Any]) -> list[str]:
    """The text and paths among them, longest first."""
    flat = (each for it in values for each in (it if isinstance(it, list | tuple) else [it]))
    texts = {os.fspath(each) for each in flat if isinstance(each, str | os.PathLike)}
    return sorted(filter(None, texts), key=len, reverse=True)


@dataclass(frozen=True)
class _RewordedProgress:
    progress: Progress
    wording: _Wording

    def advance(self, *arguments: Any, **keywords: Any) -> None:
        self.progress.advance(*arguments, **keywords)

    def note(self, message: str) -> None:
        self.progress.note(self.wording(message))
