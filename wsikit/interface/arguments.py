"""Hold an argument to its annotation. Only the standard library is imported."""

import os
import re
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from numbers import Integral, Real
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from wsikit.errors import UsageError, suggest
from wsikit.interface.credentials import redacted

_NOUNS: dict[object, str] = {
    NoneType: "None",
    bool: "True or False",
    int: "a whole number",
    float: "a number",
    str: "text",
    os.PathLike: "a path",
    Path: "a path",
}


class ArgumentError(UsageError, TypeError):
    """An argument is missing, unknown or of the wrong type."""


class _MismatchError(Exception):
    """Carries the value, or the item inside it, that does not fit."""


def checked(name: str, value: Any, hint: Any) -> Any:
    """Return an argument as its annotation `hint` has it, or refuse it by its `name`.

    NumPy's numbers become Python's, text becomes a `Path` where one is wanted, and an iterator
    becomes a list.
    """
    try:
        return _fitted(value, hint)
    except _MismatchError as error:
        wrong = error.args[0]
    choices = _choices(hint)
    if choices and isinstance(wrong, str):
        raise ArgumentError(f"{name}= cannot be '{wrong}'. {suggest(wrong, choices)}")
    shown = "None" if wrong is None else f"the {type(wrong).__name__} {reprlib.repr(wrong)}"
    if wrong is not value:
        shown = f"one that holds {shown}"
    raise ArgumentError(f"{name}= takes {_noun(hint)}, not {shown}.")


def _choices(hint: Any) -> list[str]:
    """Return the words that the annotation lists as a `Literal`."""
    literals = [arm for arm in _arms(hint) if get_origin(arm) is Literal]
    return [str(choice) for literal in literals for choice in get_args(literal)]


def _arms(hint: Any) -> list[Any]:
    """Return the types of a union, or else the one type."""
    if get_origin(hint) is Annotated:
        return _arms(get_args(hint)[0])
    if get_origin(hint) in (Union, UnionType):
        return [arm for member in get_args(hint) for arm in _arms(member)]
    return [NoneType if hint is None else hint]


def _fitted(value: Any, hint: Any) -> Any:
    """Return the value as the first type of the annotation that it fits."""
    if type(value).__module__ == "numpy" and getattr(value, "ndim", None) == 0:
        value = value.item()
    if isinstance(value, Iterator) and any(_is_list(get_origin(arm)) for arm in _arms(hint)):
        value = list(value)  # Or the first arm to try it would leave it empty for the next.
    wrong = value
    for arm in _arms(hint):
        try:
            return _fitted_to_one(value, arm)
        except _MismatchError as error:
            if error.args[0] is not value:  # A wrong item says more than the whole list does.
                wrong = error.args[0]
    raise _MismatchError(wrong)


def _fitted_to_one(value: Any, hint: Any) -> Any:
    kind = get_origin(hint) or hint
    inner = get_args(hint)
    if kind is Literal:
        fits = isinstance(value, str | int) and value in inner
    elif kind is Any or not isinstance(kind, type):
        fits = True
    elif kind in (int, float):
        fits = isinstance(value, Integral if kind is int else Real) and not isinstance(value, bool)
    elif kind is Path and isinstance(value, str | os.PathLike):
        text = os.fspath(value)
        if re.match(r"\w\w+://", text):
            raise UsageError(f"{redacted(text)} is a URL, and a local path is needed here.")
        return Path(value)
    elif getattr(kind, "_is_protocol", False) and kind is not os.PathLike:
        fits = any(hasattr(value, name) for name in vars(kind) if not name.startswith("_"))
    elif issubclass(kind, Mapping):
        fits = isinstance(value, Mapping)
        if fits and inner:
            return {_fitted(key, inner[0]): _fitted(item, inner[1]) for key, item in value.items()}
    elif _is_list(kind) and inner:
        return _fitted_items(value, kind, inner)
    else:
        fits = isinstance(value, kind)
    if not fits:
        raise _MismatchError(value)
    return value


def _is_list(kind: Any) -> bool:
    return isinstance(kind, type) and (kind is tuple or issubclass(list, kind))


def _fitted_items(value: Any, kind: type, inner: tuple[Any, ...]) -> Any:
    # Text would give its letters, and a dict or a DataFrame its keys.
    has_keys = isinstance(value, Mapping) or hasattr(value, "columns")
    if isinstance(value, str | bytes) or has_keys or not isinstance(value, Iterable):
        raise _MismatchError(value)
    items = list(value)
    has_fixed_length = kind is tuple and ... not in inner
    hints = inner if has_fixed_length else inner[:1] * len(items)
    if len(hints) != len(items):
        raise _MismatchError(value)
    fitted = map(_fitted, items, hints)
    return tuple(fitted) if kind is tuple or isinstance(value, tuple) else list(fitted)


def _noun(hint: Any) -> str:
    """Return an annotation in words, such as `a whole number or None`."""
    nouns: list[str] = []
    for arm in _arms(hint):
        kind = get_origin(arm) or arm
        inner = get_args(arm)
        if kind is Literal:
            nouns += map(repr, inner)
        elif kind is tuple and inner and ... not in inner:
            nouns.append(f"a tuple of {len(inner)}")
        elif inner and _is_list(kind):
            nouns.append("a list")
        else:
            nouns.append(_NOUNS.get(kind) or f"a {getattr(kind, '__name__', kind)}")
    *others, last = dict.fromkeys(nouns)
    return f"{', '.join(others)} or {last}" if others else last
