"""Decodes a manifest into a typed object: straight from its bytes if possible, else leniently."""

import re
from typing import Any, TypeVar

import msgspec

from moorage.objects.documents import load_documents
from moorage.offline.reading.manifest import Manifest

T = TypeVar("T")

# In these maps the API server reads a null as an empty string.
_STRING_MAPS = frozenset({"labels", "annotations", "nodeSelector", "matchLabels"})
_STEP = re.compile(r"\.(\w+)|\[(\d+)\]")
_EXPECTED = re.compile(r"Expected `(?P<wanted>[^`]*)`, got `(?P<got>\w+)`")
_WORDS = {
    "str": "a string",
    "int": "a whole number",
    "float": "a decimal number",
    "bool": "true or false",
    "array": "a list",
    "object": "a map",
    "datetime": "a time such as 2025-01-06T09:00:00Z",
}


class FieldError(Exception):
    """A field is wrong. Whoever knows the file and the object adds those."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"{field}: {problem}" if field else problem)


def as_value(manifest: Manifest, source: str) -> Any:
    if type(manifest) is not bytes:
        return manifest
    return next(iter(load_documents(manifest, source)), None)


def decode(manifest: Manifest, kind: type[T], source: str) -> T:
    try:
        if type(manifest) is bytes:
            return msgspec.json.decode(manifest, type=kind)
        return msgspec.convert(manifest, kind)
    except (msgspec.DecodeError, UnicodeError):
        value = _without_nulls(as_value(manifest, source), keep_as_empty=False)
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise _reworded(str(error), value) from None
    except UnicodeError:
        raise FieldError("", "a string holds half of a surrogate pair; remove it") from None


def _without_nulls(value: Any, *, keep_as_empty: bool) -> Any:
    if isinstance(value, dict):
        return {
            key: "" if each is None else _without_nulls(each, keep_as_empty=key in _STRING_MAPS)
            for key, each in value.items()
            if each is not None or keep_as_empty
        }
    if isinstance(value, list):
        return [_without_nulls(each, keep_as_empty=False) for each in value if each is not None]
    return value


def _reworded(message: str, manifest: Any) -> FieldError:
    problem, _, path = message.partition(" - at `$")
    path = path.removesuffix("`")
    if "RFC3339" in problem:
        return FieldError(path.removeprefix("."), f"must be {_WORDS['datetime']}")
    mismatch = _EXPECTED.fullmatch(problem)
    if mismatch is None:
        return FieldError(path.removeprefix("."), problem.replace("`", ""))
    wanted = [name for name in mismatch["wanted"].split(" | ") if name != "null"]
    got = mismatch["got"]
    if path.endswith("[...]"):
        path = f"{path[:-5]}[{_key_holding(got, path[:-5], manifest)}]"
    words = " or ".join(_WORDS.get(name, name) for name in wanted)
    if set(wanted) == {"int", "float", "str"}:
        words = "a quantity such as 500m, 2 or 4Gi"
    fix = "; put it in quotes" if wanted == ["str"] and got in ("int", "float", "bool") else ""
    return FieldError(path.removeprefix("."), f"must be {words}, not {_WORDS.get(got, got)}{fix}")


def _key_holding(type_name: str, path: str, value: Any) -> str:
    """The first key, in the map at `path`, whose value has the type: msgspec does not say it."""
    if "[...]" in path:
        return "..."
    for name, index in _STEP.findall(path):
        value = value[name or int(index)]
    python_name = {"array": "list", "object": "dict"}.get(type_name, type_name)
    return next((key for key, each in value.items() if type(each).__name__ == python_name), "...")
