"""Label selectors and node selectors."""

import re
from collections.abc import Mapping

from moorage.objects.meta import Part

_INTEGER = re.compile(r"[+-]?[0-9]{1,19}")
_LABEL_OPERATORS = ("In", "NotIn", "Exists", "DoesNotExist")


def label_integer(text: str) -> int | None:
    """The 64-bit decimal integer in a label value, for Gt and Lt."""
    number = int(text) if _INTEGER.fullmatch(text) else None
    return number if number is not None and -(2**63) <= number < 2**63 else None


class Requirement(Part, frozen=True):
    key: str = ""
    operator: str = ""
    values: tuple[str, ...] = ()

    @property
    def well_formed(self) -> bool:
        if self.operator in ("In", "NotIn"):
            return bool(self.key and self.values)
        if self.operator in ("Exists", "DoesNotExist"):
            return bool(self.key) and not self.values
        if self.operator in ("Gt", "Lt"):
            return len(self.values) == 1 and label_integer(self.values[0]) is not None
        return False

    def accepts(self, value: str | None) -> bool:
        """Whether a label with this value, None if absent, meets the requirement."""
        operator = self.operator
        if operator == "In":
            return value in self.values
        if operator == "NotIn":
            return value not in self.values
        if operator == "Exists":
            return value is not None
        if operator == "DoesNotExist":
            return value is None
        number = label_integer(value) if value is not None else None
        if number is None or not self.well_formed:
            return False
        return number > int(self.values[0]) if operator == "Gt" else number < int(self.values[0])


class LabelSelector(Part, frozen=True):
    """Matches everything when empty. Where a selector is optional, None matches nothing."""

    match_labels: dict[str, str] = {}
    match_expressions: tuple[Requirement, ...] = ()

    def __post_init__(self) -> None:
        for expression in self.match_expressions:
            if expression.operator not in _LABEL_OPERATORS:
                raise ValueError(
                    f"{expression.operator!r} is not an operator of label selectors; "
                    f"use one of {', '.join(_LABEL_OPERATORS)}"
                )

    @property
    def requirements(self) -> tuple[Requirement, ...]:
        """The whole selector as a hashable tuple, all of which must hold."""
        return equalities(self.match_labels) + self.match_expressions

    def matches(self, labels: Mapping[str, str]) -> bool:
        return self.match_labels.items() <= labels.items() and meets(labels, self.match_expressions)


def equalities(labels: Mapping[str, str]) -> tuple[Requirement, ...]:
    return tuple([Requirement(key, "In", (value,)) for key, value in sorted(labels.items())])


def meets(labels: Mapping[str, str], requirements: tuple[Requirement, ...]) -> bool:
    for each in requirements:  # noqa: SIM110 - runs several times for every pod
        if not each.accepts(labels.get(each.key)):
            return False
    return True


class NodeSelectorTerm(Part, frozen=True):
    match_expressions: tuple[Requirement, ...] = ()
    match_fields: tuple[Requirement, ...] = ()

    @property
    def well_formed(self) -> bool:
        """An empty or malformed term matches no node."""
        return (
            bool(self.match_expressions or self.match_fields)
            and all(expression.well_formed for expression in self.match_expressions)
            and all(
                field.key == "metadata.name"
                and field.operator in ("In", "NotIn")
                and len(field.values) == 1
                for field in self.match_fields
            )
        )

    def matches(self, name: str, labels: Mapping[str, str]) -> bool:
        return (
            self.well_formed
            and meets(labels, self.match_expressions)
            and all(field.accepts(name) for field in self.match_fields)
        )


class NodeSelector(Part, frozen=True):
    node_selector_terms: tuple[NodeSelectorTerm, ...] = ()

    def matches(self, name: str, labels: Mapping[str, str]) -> bool:
        return any(term.matches(name, labels) for term in self.node_selector_terms)
