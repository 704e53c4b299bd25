"""Why nodes were ruled out for a pod, in kube-scheduler's words."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from moorage.cluster.columns import Ints, Mask
from moorage.engine.causes import Tally
from moorage.engine.state import topics
from moorage.framework.step import Step


class Rejection(NamedTuple):
    step: Step
    reason: str
    rows: Ints
    evictable: Mask
    """For each of `rows`, whether removing pods from it could help."""


@dataclass
class Diagnosis:
    """What the filters made of one pod."""

    node_count: int
    feasible: Ints
    rejections: list[Rejection] = field(default_factory=list)
    whole: Rejection | None = None
    """Set if a pre-filter ruled out every node at once."""
    futile: dict[int, Tally] = field(default_factory=dict)
    """By priority, why evicting the pods below it was found not to help in this state."""

    @property
    def steps(self) -> list[Step]:
        return list(dict.fromkeys(each.step for each in self.rejections))

    def evictable(self) -> Mask:
        """Over all nodes: rejected, and only for reasons that removing pods could cure."""
        rejected, hopeless = np.zeros((2, self.node_count), bool)
        for each in self.rejections:
            rejected[each.rows] = True
            hopeless[each.rows[~each.evictable]] = True
        return rejected & ~hopeless

    def short_of_room(self) -> Mask:
        """Over all nodes: rejected by a plugin that goes by `room_needed`."""
        mask = np.zeros(self.node_count, bool)
        for each in self.rejections:
            if each.step.room_needed:
                mask[each.rows] = True
        return mask

    def reasons(self) -> Counter[str]:
        counts: Counter[str] = Counter()
        for each in self.rejections:
            counts[each.reason] += len(each.rows)
        return counts

    def tally(self) -> Tally:
        return Tally(self.node_count, self.reasons(), self.whole.reason if self.whole else "")

    def wake_topics(self) -> set[Hashable]:
        """The changes that could make a node feasible."""
        found: set[Hashable] = {topics.NODE_ADDED}
        for each in self.rejections:
            wanted = set(topics.of_step(each.step, bool(each.evictable.all())))
            if topics.POD_LEFT in wanted and _outlasts_departures(each, each is self.whole):
                wanted.remove(topics.POD_LEFT)
            found |= wanted
        return found


def _outlasts_departures(rejection: Rejection, whole: bool) -> bool:
    """Such as a pod larger than the node, or one whose claim is missing.

    A user's plugin may not have set `evictable`, and one that allocates may get something back.
    """
    step = rejection.step
    if not step.trusted or step.allocate or step.reads is None or "pods" in step.reads.node:
        return False
    return (whole or step.reads.node_local) and not rejection.evictable.any()
