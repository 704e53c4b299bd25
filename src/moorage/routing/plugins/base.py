"""What the built-in plugins have in common: typed parameters, and references to each other."""

from collections.abc import Sequence
from typing import Any, Protocol, TypeVar, get_type_hints

import msgspec

from moorage.routing.config import Section, convert
from moorage.routing.hooks import Hook
from moorage.routing.plugin import RequestPlugin

T = TypeVar("T")


class Siblings(Protocol):
    """The other plugins of a configuration."""

    def named(self, name: str, kind: type[T], role: str) -> T:
        """The plugin of this name. Raises InputError unless it is a `kind`, called a `role`."""

    def all(self, kind: type[T]) -> list[T]: ...

    def add(self, kind: type[T], **args: Any) -> T:
        """Declare a plugin that the file leaves implied."""

    def hook(self, plugin: RequestPlugin, hook: str) -> Hook: ...

    def warn(self, message: str) -> None: ...


class BuiltIn(RequestPlugin):
    """A subclass declares its parameters by annotating `parameters` with a Section."""

    parameters: msgspec.Struct

    def __init__(self, **args: Any) -> None:
        super().__init__(**args)
        kind = get_type_hints(type(self))["parameters"]
        self.parameters = convert(args, Section if kind is msgspec.Struct else kind)

    def link(self, siblings: Siblings) -> None:
        """Called once every plugin exists, to find those that this one refers to."""

    def inherit(self, previous: "BuiltIn") -> None:
        """At a reload, take over what the plugin of the same name has learnt."""


def lower_is_better(values: Sequence[float]) -> list[float]:
    """1 for the lowest, 0 for the highest, and 1 if all are equal."""
    low, high = min(values), max(values)
    return (
        [(high - value) / (high - low) for value in values] if high > low else [1.0] * len(values)
    )
