"""Checks plain values against a type, and says in plain words which field is wrong.

msgspec tells the field and the problem only in the text of its error. That text is read here and
nowhere else, and what is not recognised is passed on as it is.
"""

import re
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

from moorage.objects.errors import InputError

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


class FieldError(InputError):
    """A field is wrong. Whoever knows the file and the object adds those."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"{field}: {problem}" if field else problem)


def convert(value: Any, kind: type[T], dec_hook: Callable[[type, Any], Any] | None = None) -> T:
    """Raises FieldError. As in Go, a null field is an absent one."""
    value = without_nulls(value)
    try:
        return msgspec.convert(value, kind, dec_hook=dec_hook)
    except msgspec.ValidationError as error:
        raise _reworded(str(error), value) from None
    except UnicodeError:
        raise FieldError("", "a string holds half of a surrogate pair; remove it") from None


def without_nulls(value: Any, *, keep_as_empty: bool = False) -> Any:
    if isinstance(value, dict):
        return {
            key: "" if each is None else without_nulls(each, keep_as_empty=key in _STRING_MAPS)
            for key, each in value.items()
            if each is not None or keep_as_empty
        }
    if isinstance(value, list):
        return [without_nulls(each) for each in value if each is not None]
    return value


def _reworded(message: str, manifest: Any) -> FieldError:
    problem, _, path = message.partition(" - at `$")
    path = path.removesuffix("`")
    if "RFC3339" in problem:
        return FieldError(path.removeprefix("."), f"must be {_WORDS['datetime']}")
    mismatch = _EXPECTED.fullmatch(problem)
    if mismatch is None:
        problem = problem.replace("Object contains ", "").replace("Object missing", "lacks the")
        problem = problem.replace("`", "'")
        return FieldError(path.removeprefix("."), problem[:1].lower() + problem[1:])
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
