"""The sets of nodes in which to try a gang that wants to stay within a rack, a zone or the like."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

import numpy as np

from moorage.cluster.columns import Floats, Mask
from moorage.engine.placing.demand import Demand
from moorage.engine.state.tasks import Task, Want
from moorage.objects.selectors import Requirement, meets

# Slots say nothing of affinity, so each of these tries may place most of a gang in vain.
_MAX_AFFINITY_TRIES = 32


def domains_for(
    want: Want, demand: Demand, free: Floats, within: Mask | None, promised: Sequence[int]
) -> Iterator[Mask | None]:
    """In the order in which to try them. None is all nodes. `promised` are rows kept for it."""

    def split(key: str, outer: Mask | None) -> Iterator[Mask]:
        """Those with enough slots, the tightest first."""
        domains = demand.hosts(want, free, outer, key)
        numbers = np.flatnonzero(np.bincount(domains)[1:]) + 1
        kind, count = next(iter(demand.counts(want.tasks).items()))
        slots = np.bincount(domains, kind.slots(free))[numbers]
        # An elastic gang's other members must follow, so a domain that holds them too is better.
        holds_all, elsewhere = slots >= count, ~np.isin(numbers, domains[list(promised)])
        for number in numbers[
            np.lexsort((np.where(holds_all, slots, -slots), ~holds_all, elsewhere))
        ]:
            yield domains == number

    def fewest(key: str, outer: Mask | None) -> Iterator[Mask]:
        """When no one domain will do: the roomiest, and the tightest that takes the rest."""
        domains = demand.domains(key, outer)
        if want.anchors or not domains.any():
            return
        kind, count = next(iter(demand.counts(want.tasks).items()))
        needed, slots = min(want.count, count), np.bincount(domains, kind.slots(free))
        slots[0] = 0
        order = np.argsort(-slots, kind="stable")
        whole = int(np.searchsorted(np.cumsum(slots[order]), needed))
        if 0 < whole < len(order):
            last = order[slots[order] >= needed - slots[order[:whole]].sum()][-1]
            yield np.isin(domains, [*order[:whole], last])

    required: Iterable[Mask | None] = split(want.required, within) if want.required else [within]
    for outer in required:
        if want.preferred:
            yield from split(want.preferred, outer)
            yield from fewest(want.preferred, outer)
        yield outer
        # The first member's node decides for the rest, and its scores know nothing of them.
        if not want.anchors and (key := mutual_affinity(want.tasks)):
            yield from islice(split(key, outer), _MAX_AFFINITY_TRIES)


def mutual_affinity(tasks: Sequence[Task]) -> str:
    """The node label in which some member must agree with another, if there is one."""
    for key, requirements in _required_terms(tasks) if len(tasks) > 1 else ():
        if any(meets(task.pod.metadata.labels, requirements) for task in tasks):
            return key
    return ""


def outside_affinity(tasks: Sequence[Task]) -> list[tuple[Requirement, ...]]:
    """The selectors of the pods that members must be near, and that no member meets."""
    return [
        requirements
        for _, requirements in _required_terms(tasks)
        if not any(meets(task.pod.metadata.labels, requirements) for task in tasks)
    ]


def _required_terms(tasks: Sequence[Task]) -> Iterable[tuple[str, tuple[Requirement, ...]]]:
    return dict.fromkeys(
        (term.topology_key, term.label_selector.requirements)
        for task in tasks
        if (affinity := task.pod.spec.affinity) and affinity.pod_affinity
        for term in affinity.pod_affinity.required
        if term.label_selector
    )
