"""Find an outline's class among the properties that viewers and scripts give to a feature."""

import ast
import json
import re
from collections import defaultdict
from contextlib import suppress
from typing import Any

from wsikit.tiling.annotation_files.outlines import UnclearOutlineError, clean_name

Properties = dict[str, Any]
"""A feature's properties under plain keys: `Class_Name` is `classname`."""

_QUPATH_KEYS = ("classification", "classificationname", "classificationnames", "pathclass")
_CLASS_KEYS = ("class", "classname", "label", "category", "group")
_NAME_KEYS = ("name", "names", "value")
# What a data frame writes for an empty cell, and what QuPath shows for no class.
_NO_CLASS = {"nan", "none", "null", "<na>", "unclassified"}
_ARCHIVE_DEFAULT_GROUP = "default"
_NEVER_A_CLASS = re.compile(
    r"|fid|uuid|objectid|objecttype|measurements|normal|childobjects|children"
    r"|.*(author|creator|annotator|date|time|created|modified|updated).*"
)
_NUMBERED_CLASS = re.compile(
    r".*(class|label|categor|grade|code|type|group|colou?r|value).*|(term|tag)s?(ids?)?"
)
# What a `type` or an `id` holds where it tells how an outline was drawn, and not what it is.
_KIND_OF_OBJECT = re.compile(
    r"(multi)?(point|line|linestring|polyline|polygon)|rect(angle)?|circle|ellipse|freehand|arrow"
    r"|feature|annotation|detection|cell|tile|tma_?core|(path|tma)\w+object",
    re.IGNORECASE,
)
_WORDS_AND_NUMBER = re.compile(r"([^\W\d_]{3,}(?:[ _-][^\W\d_]+)*)[ _#-]*\d*")


def plain_keys(properties: dict[str, Any]) -> Properties:
    """Return the properties with their keys in lower case, and without separators."""
    return {re.sub(r"[\W_]", "", key).lower(): value for key, value in properties.items()}


def classes_of(features: list[Properties]) -> list[str | None]:
    """Return each feature's class, from the first kind of property that any of them has."""
    if any(map(_is_from_slide_archive, features)):
        other_classes = _archive_classes
    else:
        other_classes = _script_classes
    for read in (qupath_classes, other_classes, _names):
        classes = read(features)
        if any(classes):
            return classes
    return classes


def differing_property(features: list[Properties]) -> str | None:
    """Return a property that may hold the classes, since it differs between the features."""
    values = defaultdict(set)
    for properties in features:
        for key, value in properties.items():
            if key == "annotation" and isinstance(value, dict):
                value = value.get("name")
            elif key == "id":
                value = _words_in(str(value or ""))
            if _may_be_class(key, value):
                values[key].add(json.dumps(value, sort_keys=True))
    for key, seen in values.items():
        if len(seen) > 1:
            return f"property '{key}'"
    return None


def _may_be_class(key: str, value: Any) -> bool:
    if value in (None, "") or _NEVER_A_CLASS.fullmatch(key):
        return False
    if key in ("type", "id") and _KIND_OF_OBJECT.fullmatch(str(value)):
        return False
    if isinstance(value, list) and value:
        value = value[0]
    return isinstance(value, str | dict) or bool(_NUMBERED_CLASS.fullmatch(key))


def _words_in(name: str) -> str | None:
    """Return the words of a name such as `Tumor_2`, or None if it is a number or a random code."""
    found = _WORDS_AND_NUMBER.fullmatch(name)
    return found[1].casefold() if found else None


def qupath_classes(features: list[Properties]) -> list[str | None]:
    """Return each feature's class from the properties in which QuPath keeps it."""
    return [_first_class(properties, _QUPATH_KEYS) for properties in features]


def _script_classes(features: list[Properties]) -> list[str | None]:
    return [_first_class(properties, _CLASS_KEYS) for properties in features]


def _names(features: list[Properties]) -> list[str | None]:
    return [_class_in(properties.get("name")) for properties in features]


def _is_from_slide_archive(properties: Properties) -> bool:
    label = properties.get("label")
    has_archive_label = isinstance(label, dict) and "value" in label
    return has_archive_label or ("linecolor" in properties and "group" in properties)


def _archive_classes(features: list[Properties]) -> list[str | None]:
    """Return the Digital Slide Archive's classes. It keeps them in `group`, or else in `label`."""
    groups = [_class_in(properties.get("group")) for properties in features]
    groups = [None if group == _ARCHIVE_DEFAULT_GROUP else group for group in groups]
    captions = [_class_in(properties.get("label")) for properties in features]
    named_groups = {group.casefold() for group in groups if group}
    has_one_group = len(named_groups) == 1 and len(set(filter(None, captions))) > 1
    for group, caption in zip(groups, captions, strict=True):
        if not group or not caption or group.casefold() in caption.casefold():
            continue
        if has_one_group or caption.casefold() in named_groups:
            raise UnclearOutlineError(
                f"an outline has the group '{group}' and the label '{caption}', and either could "
                "be its class. Make them agree, or remove one."
            )
    return [group or caption for group, caption in zip(groups, captions, strict=True)]


def _first_class(properties: Properties, keys: tuple[str, ...]) -> str | None:
    for key in keys:
        name = _class_in(properties.get(key))
        if name is not None:
            return name
    return None


def _class_in(value: Any) -> str | None:
    """Read a name, a list of nested names, an object that holds either, or the text of one."""
    if isinstance(value, str):
        value = _from_text(value.strip())
    if isinstance(value, dict):
        return _class_in_object(value)
    if isinstance(value, list):
        return ": ".join(filter(None, map(_class_in, value))) or None
    name = clean_name(value)
    return None if name is None or name.lower() in _NO_CLASS else name


def _class_in_object(fields: dict[str, Any]) -> str | None:
    keys = [key for key in _NAME_KEYS if key in fields]
    if not keys and any("color" not in str(key).lower() for key in fields):
        raise UnclearOutlineError(f"the class {fields!s:.80} has no 'name'. Give it one.")
    # Early versions of QuPath nest a derived class, such as "Tumor: Positive".
    names = [_class_in(fields.get("parentClass"))]
    for key in keys:
        value = fields[key]
        name = _class_in(value) if isinstance(value, list) else clean_name(value)
        if name is not None:
            names.append(name)
            break
    return ": ".join(filter(None, names)) or None


def _from_text(text: str) -> Any:
    """Return the object that a data frame wrote as JSON or in Python's spelling, or the text."""
    if not text.startswith(("{", "['", '["')):
        return text
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError):
            return parse(text)
    raise UnclearOutlineError(f"the class {text:.80} cannot be read. Write its name alone.")
