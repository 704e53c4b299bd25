"""Reading configuration strictly: an unknown field is usually a misspelt one."""

import re
from typing import Any, TypeVar

import msgspec

from moorage.objects.errors import InputError

T = TypeVar("T")


class Strict(msgspec.Struct, rename="camel", frozen=True, forbid_unknown_fields=True):
    pass


def without_nulls(value: Any) -> Any:
    """A key with no value means the same as no key."""
    if isinstance(value, dict):
        return {key: without_nulls(each) for key, each in value.items() if each is not None}
    if isinstance(value, list):
        return [without_nulls(each) for each in value if each is not None]
    return value


def convert(value: Any, into: type[T]) -> T:
    """Raise InputError, naming the field, unless `value` has the form of `into`."""
    try:
        return msgspec.convert(without_nulls(value), into)
    except msgspec.ValidationError as error:
        problem, _, path = str(error).partition(" - at `$")
        problem = re.sub(r"^Object (contains|missing) ", r"\1 ", problem).replace("`", "'")
        problem = problem[0].lower() + problem[1:]
        raise InputError(f"{path.strip('.`')}: {problem}" if path else problem) from None
