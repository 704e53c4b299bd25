"""Typed fields of a YAML node tree, with every problem noted beside its line.

The queue document takes any scalar as its literal text, so it is read from nodes, not values.
"""

import difflib
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from itertools import chain

import yaml

from moorage.objects.documents import plain_scalar
from moorage.objects.errors import InputError, printable

_MAX_PROBLEMS = 200
_GIVE_UP_AFTER = 5000
_NULL = "tag:yaml.org,2002:null"
_MERGE = "tag:yaml.org,2002:merge"
_SHORT_BOOLEANS = {"y": True, "Y": True, "n": False, "N": False}


@dataclass(slots=True)
class Problems:
    source: str
    most: Mapping[str, int] = field(default_factory=dict)
    """The document's limits, by what they count."""
    spent: Counter[str] = field(default_factory=Counter)
    names: set[str] = field(default_factory=set)
    """Of the resources and properties met so far."""
    errors: list[tuple[int, str]] = field(default_factory=list)
    warnings: list[tuple[int, str]] = field(default_factory=list)

    def spend(self, what: str, amount: int) -> None:
        """Call it before the work that the limit bounds."""
        self.spent[what] += amount
        if self.spent[what] > (most := self.most[what]):
            raise InputError(f"{self.source}: more than {most:,} {what}, which is the limit")

    def error(self, line: int, place: str, text: str) -> None:
        self.errors.append((line, f"{place}: {text}" if place else text))
        if len(self.errors) > _GIVE_UP_AFTER:
            raise InputError(*self.listed(self.errors), f"{self.source}: too many errors to go on")

    def warn(self, line: int, place: str, text: str) -> None:
        self.warnings.append((line, f"{place}: {text}" if place else text))

    def listed(self, problems: list[tuple[int, str]]) -> list[str]:
        """In order of line, each once."""
        ordered = sorted(dict.fromkeys(problems), key=lambda each: each[0])
        shown = [f"{self.source}: line {line}: {text}" for line, text in ordered[:_MAX_PROBLEMS]]
        if len(ordered) > _MAX_PROBLEMS:
            shown.append(f"{self.source}: and {len(ordered) - _MAX_PROBLEMS} more")
        return shown


class Field:
    """One value, which may be absent. A value of the wrong type is noted and reads as absent."""

    __slots__ = ("line", "name", "node", "place", "problems")

    def __init__(
        self, node: yaml.Node | None, line: int, place: str, name: str, problems: Problems
    ) -> None:
        self.node = None if node is None or node.tag == _NULL else node
        self.line = line
        self.place = place
        """The object that holds the value, such as `queue root.batch`."""
        self.name = name
        """The path of the value within that object."""
        self.problems = problems

    def __bool__(self) -> bool:
        return self.node is not None

    @property
    def is_map(self) -> bool:
        return isinstance(self.node, yaml.MappingNode)

    def at(self, place: str) -> "Field":
        """The same value, as an object of its own."""
        return Field(self.node, self.line, place, "", self.problems)

    def error(self, text: str) -> None:
        self.problems.error(self.line, self._where(), text)

    def warn(self, text: str) -> None:
        self.problems.warn(self.line, self._where(), text)

    def _where(self) -> str:
        return ": ".join(filter(None, (self.place, self.name)))

    def text(self) -> str:
        if isinstance(self.node, yaml.ScalarNode):
            return str(self.node.value)
        if self:
            self.error("must be a single value, not a list or a map")
        return ""

    def boolean(self, default: bool = False) -> bool:
        text = self.text()
        value = _SHORT_BOOLEANS.get(text, plain_scalar(text))
        if isinstance(value, bool):
            return value
        if isinstance(self.node, yaml.ScalarNode):
            self.error(f"{text[:40]!r} is neither true nor false")
        return default

    def number(self) -> int | float:
        text = self.text()
        value = plain_scalar(text)
        if isinstance(value, int | float) and not isinstance(value, bool):
            return value
        if isinstance(self.node, yaml.ScalarNode):
            self.error(f"{text[:40]!r} is not a number")
        return 0

    def count(self) -> int:
        value = self.number()
        if value == int(value) and 0 <= value < 2**64:
            return int(value)
        self.error(f"{value} is not a whole number of 0 or more")
        return 0

    def items(self) -> list["Field"]:
        if isinstance(self.node, yaml.SequenceNode):
            return [
                Field(node, node.start_mark.line + 1, self.place, self.name, self.problems)
                for node in self.node.value
            ]
        if self:
            self.error("must be a list; start each entry with a dash")
        return []

    def peek(self, key: str) -> str:
        """The text of one entry of a map, noting nothing."""
        node = _find(self.node, key)
        return str(node.value) if isinstance(node, yaml.ScalarNode) and node.tag != _NULL else ""

    def entries(self) -> dict[str, "Field"]:
        found: dict[str, Field] = {}
        self._add_entries(found)
        return found

    def _add_entries(self, found: dict[str, "Field"]) -> None:
        """Its own, then those that it merges, unless `found` has the key."""
        if not isinstance(self.node, yaml.MappingNode):
            if self:
                self.error("must be a map of `key: value` entries")
            return
        lines: dict[str, int] = {}
        merged: list[Field] = []
        for key, node in self.node.value:
            entry = self._entry(str(key.value), node, key.start_mark.line + 1)
            if key.tag == _MERGE:
                entry.name = self.name
                merged += entry.items() if isinstance(node, yaml.SequenceNode) else [entry]
            elif key.value in lines:
                entry.error(f"is repeated from line {lines[key.value]}; keep one")
            else:
                lines[key.value] = entry.line
                found.setdefault(key.value, entry)
        for base in merged:
            base._add_entries(found)

    def fields(self, *known: str) -> dict[str, "Field"]:
        """A value for each of the known keys. Any other key is an error."""
        found = self.entries()
        for key, entry in found.items():
            if key not in known:
                entry.error(f"unknown key; {_suggest(key, known)}")
        return {
            key: found[key] if key in found else self._entry(key, None, self.line) for key in known
        }

    def _entry(self, key: str, node: yaml.Node | None, line: int) -> "Field":
        name = f"{self.name}.{printable(key)}" if self.name else printable(key)
        return Field(node, line, self.place, name, self.problems)


def _find(node: yaml.Node | None, wanted: str) -> yaml.Node | None:
    """The value of a key in a map, or in those that are merged into it."""
    pairs = node.value if isinstance(node, yaml.MappingNode) else ()
    own = (value for key, value in pairs if key.value == wanted)
    merged = (
        _find(base, wanted)
        for key, value in pairs
        if key.tag == _MERGE
        for base in (value.value if isinstance(value, yaml.SequenceNode) else [value])
    )
    return next(filter(None, chain(own, merged)), None)


def _suggest(key: str, known: Collection[str]) -> str:
    close = difflib.get_close_matches(key[:40].lower(), known, n=1)
    return f"did you mean {close[0]}?" if close else f"the keys here are {', '.join(known)}"
