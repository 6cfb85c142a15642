"""The edge of the Python API: `public` checks a caller's arguments before any work is done."""

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar, cast, get_args

from wsikit.errors import suggest
from wsikit.interface.arguments import ArgumentError, checked
from wsikit.interface.messages import FLAGS, Message
from wsikit.interface.progress import Progress, tell_event

Function = TypeVar("Function", bound=Callable[..., Any])


def public(function: Function) -> Function:
    """Check a function's arguments against its annotations, and spell its notes to `progress`.

    With `**keywords: Annotated[Any, A, B]`, the function also takes the fields of the records A
    and B. A record is a dataclass, or a pydantic model that checks its values itself.
    """
    signature = inspect.signature(function)

    @functools.wraps(function)
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        hints = keywords_of(function)
        if not _takes_any_keyword(signature):
            _require_known(function.__name__, keywords, hints)
        try:
            signature.bind(*arguments, **keywords)
        except TypeError as error:
            raise ArgumentError(f"{function.__name__}(): {error}.") from None
        given = dict(zip(signature.parameters, arguments, strict=False)) | keywords
        for name, value in given.items():
            given[name] = checked(name, value, hints.get(name, Any))
        if given.get("progress") is not None:
            given["progress"] = _SpelledProgress(given["progress"])
        return function(**given)

    return cast(Function, wrapper)


@functools.cache
def keywords_of(function: Callable[..., Any]) -> Mapping[str, Any]:
    """Return each keyword that a function takes, with its type."""
    hints: dict[str, Any] = {}
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            for record in get_args(parameter.annotation)[1:]:
                hints = _fields_of(record) | hints
        elif parameter.annotation is parameter.empty:
            hints[name] = Any
        else:
            hints[name] = parameter.annotation
    return hints


def _fields_of(record: Any) -> dict[str, Any]:
    """Return a record's keywords, each with the type that `public` is to check."""
    if not hasattr(record, "model_fields"):
        return {name: hint for name, hint in record.__annotations__.items() if name[0] != "_"}
    # A recipe may spell a switch as "no", which in Python would be true.
    switches = (bool, bool | None)
    return {
        name: field.annotation if field.annotation in switches else Any
        for name, field in record.model_fields.items()
    }


def _takes_any_keyword(signature: inspect.Signature) -> bool:
    return any(
        parameter.kind is parameter.VAR_KEYWORD and not get_args(parameter.annotation)
        for parameter in signature.parameters.values()
    )


def _require_known(called: str, keywords: Mapping[str, Any], hints: Mapping[str, Any]) -> None:
    """Refuse an unknown keyword. One that is spelled like a flag gets that flag's keyword."""
    for name in keywords:
        if name in hints:
            continue
        flag = "--" + name.replace("_", "-")
        meant = [keyword for keyword in hints if FLAGS.get(keyword) == flag]
        advice = suggest(name, hints) if not meant else f"Did you mean '{meant[0]}'?"
        raise ArgumentError(f"{called}() has no keyword '{name}'. {advice}")


@dataclass(frozen=True)
class _SpelledProgress:
    """Hands each note on as a `Message`, so that the caller never sees a template."""

    progress: Progress

    def advance(self, task: str, done: int, total: int) -> None:
        self.progress.advance(task, done, total)

    def note(self, message: str) -> None:
        self.progress.note(Message(message))

    def log_event(self, name: str, facts: Mapping[str, object]) -> None:
        tell_event(self.progress, name, **facts)
