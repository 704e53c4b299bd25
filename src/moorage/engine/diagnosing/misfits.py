"""Whether a job could start if nothing else ran.

Slots are optimistic, so a job that is called impossible is. The converse does not hold.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from moorage.cluster.columns import Floats
from moorage.cluster.nodes import Nodes
from moorage.cluster.state import Cluster
from moorage.engine.details import (
    GangTooLarge,
    Misfit,
    NoNodeAdmits,
    NoSuchLabel,
    PodTooLarge,
    TotalTooLarge,
    VolumeOutOfReach,
)
from moorage.engine.placing.demand import Demand, Kind, Minimum
from moorage.engine.state.tasks import Job, Task, Want
from moorage.objects.pod import Pod
from moorage.objects.resources import total_of
from moorage.objects.storage import PersistentVolume, PersistentVolumeClaim


def emptied(nodes: Nodes, demand: Demand) -> Floats:
    """What would be free if nothing ran."""
    empty = np.array([nodes.allocatable(name) for name in demand.names], float)
    return empty.reshape(len(demand.names), len(nodes))


def misfit(
    nodes: Nodes, demand: Demand, job: Job, want: Want, taken: Floats | int = 0
) -> Misfit | None:
    """`taken` is room that stays in use all the same."""
    want = replace(want, anchors=()) if want.anchors else want
    empty = (emptied(nodes, demand) - taken).clip(0)
    if not demand.hosts(want, empty).any():
        unmet = next(demand.unmet(want, empty), None)
        if unmet is None:  # each part has a domain, but no outer one has them all
            return NoNodeAdmits() if want.count == 1 else GangTooLarge(want.count, 0, want.required)
        return _unmet(nodes, demand, unmet, empty)
    if rest := job.to_come:
        needs = total_of([rest, *(task.pod.requests for task in want.cheapest())])
        for name in rest:
            if needs[name] > (most := int(nodes.allocatable(name).sum(dtype=float))):
                return TotalTooLarge(name, most)
    return _too_few_apart(demand, want, empty) if want.count > 1 else None


def volume_misfit(cluster: Cluster, demand: Demand, want: Want) -> Misfit | None:
    """For a pod that the job cannot do without. A bound volume never moves."""
    if demand.plain or want.count < len(want.tasks):
        return None
    nodes = Nodes(cluster)
    for kind in demand.kinds:
        usable = kind.slots(emptied(nodes, demand)) > 0
        for name in dict.fromkeys(name for task in kind.tasks for name in _claims(task.pod)):
            claim = cluster.get(PersistentVolumeClaim, name, kind.tasks[0].pod.namespace)
            volume = claim and claim.bound and cluster.get(PersistentVolume, claim.spec.volume_name)
            if (
                volume
                and volume.node_selector
                and not nodes.matches(volume.node_selector)[usable].any()
            ):
                return VolumeOutOfReach(name)
    return None


def _claims(pod: Pod) -> list[str]:
    claims = (volume.persistent_volume_claim for volume in pod.spec.volumes)
    return [each.claim_name for each in claims if each]


def _unmet(nodes: Nodes, demand: Demand, unmet: Minimum, empty: Floats) -> Misfit:
    kind = unmet.kind
    if not kind.slots(empty).any():
        return _no_node(nodes, kind, dict(zip(demand.names, empty, strict=True)))
    if unmet.topology and not nodes.has_label(unmet.topology).any():
        return NoSuchLabel(unmet.topology, "", ())
    return GangTooLarge(unmet.pods, demand.most(unmet, empty), unmet.topology)


def _no_node(nodes: Nodes, kind: Kind, empty: Mapping[str, Floats]) -> Misfit:
    if (admitting := kind.nodes()).any():
        for name, amount in kind.needs.items():
            if amount > (most := int(empty[name][admitting].max())):
                return PodTooLarge(name, amount, most)
    for key, values in _required_labels(kind.tasks[0].pod) if len(nodes) else ():
        if not nodes.has_label(key, *values).any():
            known = set(nodes.map_label(key, lambda value: value or "").tolist()) - {""}
            return NoSuchLabel(key, values[0], tuple(sorted(known)))
    return NoNodeAdmits()


def _required_labels(pod: Pod) -> Iterator[tuple[str, Sequence[str]]]:
    yield from ((key, [value]) for key, value in pod.spec.node_selector.items())
    required = pod.node_affinity and pod.node_affinity.required
    if required and len(terms := required.node_selector_terms) == 1:
        for each in terms[0].match_expressions:
            if each.operator == "In" and each.values:
                yield each.key, each.values


def _too_few_apart(demand: Demand, want: Want, empty: Floats) -> Misfit | None:
    """For members that all keep away from each other, as with one to a host."""
    usable = np.any([kind.slots(empty) > 0 for kind in demand.kinds], axis=0)
    for key in () if demand.plain else _kept_apart_by(want.tasks):
        inner, outer = demand.domains(key, None), demand.domains(want.required, usable)
        if inner[outer > 0].all():  # the rule does not bind on a node without the label
            pairs = np.unique(np.stack([outer, inner]), axis=1)
            if (most := int(np.bincount(pairs[0])[1:].max(initial=0))) < want.count:
                return GangTooLarge(want.count, most, want.required, key)
    return None


def _kept_apart_by(tasks: Sequence[Task]) -> Iterator[str]:
    affinity = tasks[0].pod.spec.affinity
    if affinity is None or affinity.pod_anti_affinity is None:
        return
    for term in affinity.pod_anti_affinity.required:
        selector, own = term.label_selector, not (term.namespaces or term.namespace_selector)
        pods = (task.pod for task in tasks)
        if (
            selector
            and own
            and all(p.spec.affinity == affinity and selector.matches(p.labels) for p in pods)
        ):
            yield term.topology_key
