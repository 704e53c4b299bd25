"""What the engine asks the extenders about one pod, and what they say together."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from moorage.objects.node import Node
from moorage.objects.pod import Pod


class Victims(NamedTuple):
    pods: Sequence[Pod]
    budget_violations: int


@dataclass(frozen=True)
class Question:
    pod: Pod
    nodes: Sequence[Node]
    victims: Mapping[str, Victims] = field(default_factory=dict)
    """By node, those who would make way. With none, the pod fits on `nodes` as they are."""


@dataclass
class Advice:
    asked: frozenset[str] = frozenset()
    refused: dict[str, str] = field(default_factory=dict)
    """By node, the reason. With victims, only the nodes that evicting would not make usable."""
    scores: dict[str, int] = field(default_factory=dict)
    """By node, what to add to the plugins' weighted scores."""
    victims: dict[str, frozenset[str]] = field(default_factory=dict)
    """By node, the UIDs of the pods that may, and must, go."""
