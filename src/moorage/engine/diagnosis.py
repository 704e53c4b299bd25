"""Why nodes were ruled out for a pod, in kube-scheduler's words."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from moorage.cluster.columns import Ints, Mask
from moorage.framework.step import Step


class Rejection(NamedTuple):
    step: Step
    reason: str
    rows: Ints
    evictable: Mask
    """For each of `rows`, whether removing pods from it could help."""


@dataclass
class Diagnosis:
    node_count: int
    feasible: Ints
    rejections: list[Rejection] = field(default_factory=list)
    whole: Rejection | None = None
    """Set if a pre-filter ruled out every node at once."""
    futile: dict[Hashable, str] = field(default_factory=dict)
    """The kinds of preemption already found not to help in this state, and why."""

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

    def rejected_by(self, plugin: str) -> Mask:
        mask = np.zeros(self.node_count, bool)
        for each in self.rejections:
            if each.step.name == plugin:
                mask[each.rows] = True
        return mask

    def reasons(self) -> Counter[str]:
        counts: Counter[str] = Counter()
        for each in self.rejections:
            counts[each.reason] += len(each.rows)
        return counts

    def message(self, notes: Sequence[str] = ()) -> str:
        """`notes` are what the PostFilter plugins had to say."""
        if not self.node_count:
            return "no nodes available to schedule pods"
        if self.whole:
            text = f"0/{self.node_count} nodes are available: {self.whole.reason}."
        else:
            text = unavailable(self.node_count, self.reasons())
        return f"{text} {', '.join(notes)}" if notes else text


def unavailable(node_count: int, reasons: Mapping[str, int]) -> str:
    # Sorted as text, so "10 ..." comes before "2 ...", as people's alerts and tests expect.
    tally = sorted(f"{count} {reason}" for reason, count in reasons.items() if count)
    return f"0/{node_count} nodes are available:" + (f" {', '.join(tally)}." if tally else "")
