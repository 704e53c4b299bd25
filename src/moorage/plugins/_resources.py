"""What the two resource scorers share."""

from collections.abc import Callable, Mapping, Sequence
from typing import Annotated

from msgspec import Meta

from moorage.cluster.columns import NodeTable
from moorage.framework.args import Strict
from moorage.objects.pod import Pod

_ALWAYS_SCORED = ("cpu", "memory", "ephemeral-storage")


class ResourceSpec(Strict, frozen=True):
    name: str
    weight: Annotated[int, Meta(ge=0, le=100)] = 1


DEFAULT_RESOURCES = (ResourceSpec("cpu"), ResourceSpec("memory"))


class RowWise:
    """A plugin that can repeat its answer for one row of the table in plain arithmetic.

    A placement changes one node, and on so short an array NumPy costs twenty times as much.
    The functions hold for all pods of one shape, until the table's layout changes. None means
    that `filter` or `score` must be asked.
    """

    def row_filter(self, pod: Pod, table: NodeTable) -> Callable[[int], bool] | None:
        """The function is true where `filter` rejects."""
        return None

    def row_score(self, pod: Pod, table: NodeTable) -> Callable[[int], int] | None:
        return None


def scored(resources: Sequence[ResourceSpec], requests: Mapping[str, int]) -> list[ResourceSpec]:
    """A resource such as a GPU counts only for pods that ask for it."""
    return [each for each in resources if each.name in _ALWAYS_SCORED or each.name in requests]
