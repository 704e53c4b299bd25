"""What the two resource scorers share."""

from collections.abc import Mapping, Sequence
from typing import Annotated

from msgspec import Meta

from moorage.framework.args import Strict

_ALWAYS_SCORED = ("cpu", "memory", "ephemeral-storage")


class ResourceSpec(Strict, frozen=True):
    name: str
    weight: Annotated[int, Meta(ge=0, le=100)] = 1


DEFAULT_RESOURCES = (ResourceSpec("cpu"), ResourceSpec("memory"))


def scored(resources: Sequence[ResourceSpec], requests: Mapping[str, int]) -> list[ResourceSpec]:
    """A resource such as a GPU counts only for pods that ask for it."""
    return [each for each in resources if each.name in _ALWAYS_SCORED or each.name in requests]
