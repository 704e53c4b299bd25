"""Drains and adds nodes in a dump."""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from difflib import get_close_matches
from itertools import count, islice

from msgspec.structs import replace

from moorage.explain.new_nodes import NAMED_AFTER_NODES, new_node
from moorage.jobs.yunikorn_labels import is_placeholder
from moorage.objects.errors import InputError
from moorage.objects.kinds import PodDisruptionBudget
from moorage.objects.node import Node
from moorage.objects.pod import Pod
from moorage.objects.pod_parts import PodStatus
from moorage.objects.resource_claims import ResourceSlice
from moorage.offline.reading.dump import Dump
from moorage.offline.reading.kinds import Gap
from moorage.queues import pinned_node


@dataclass
class Drained:
    """By pod, the node that it had to leave."""

    recreated: dict[str, str] = field(default_factory=dict)
    lost: dict[str, str] = field(default_factory=dict)
    """These have no controller to create them again."""
    pods: list[Pod] = field(default_factory=list)
    """Both, as they were."""


def find_nodes(dump: Dump, wanted: str, flag: str) -> list[Node]:
    """The node of that name, or all that have the labels `key=value,key=value`."""
    nodes = dump.of(Node)
    if wanted in nodes:
        return [nodes[wanted]]
    if "=" not in wanted:
        close = get_close_matches(wanted[:253], nodes, n=1)
        hint = f"; did you mean {close[0]}?" if close else ""
        raise InputError(f"{flag}: there is no node {wanted!r}{hint}")
    labels = {each.partition("=")[::2] for each in wanted.split(",")}
    found = [node for node in nodes.values() if labels <= node.labels.items()]
    if not found:
        raise InputError(f"{flag}: no node has the labels {wanted}")
    return found


def drain(dump: Dump, nodes: Iterable[Node]) -> Drained:
    """As `kubectl drain --force --ignore-daemonsets` would. Recreated pods keep their names."""
    names = set()
    for node in nodes:
        names.add(node.name)
        dump.put(replace(node, spec=replace(node.spec, unschedulable=True)))
    drained, pods = Drained(), dump.of(Pod)
    now = datetime.fromtimestamp(dump.time, UTC)
    for key, pod in list(pods.items()):
        if pod.spec.node_name not in names or pod.finished or pod.belongs_to_its_node:
            continue
        del pods[key]
        if pod.terminating or is_placeholder(pod):
            continue
        drained.pods.append(pod)
        if pod.controller is None:
            drained.lost[key] = pod.spec.node_name
        else:
            drained.recreated[key] = pod.spec.node_name
            # It keeps its UID too, by which its ephemeral volumes and device claims know it.
            meta = replace(pod.metadata, creation_timestamp=now)
            status = PodStatus(resource_claim_statuses=pod.status.resource_claim_statuses)
            dump.put(Pod(meta, replace(pod.spec, node_name=""), status))
    return drained


def blocking_budgets(dump: Dump, drained: Drained, placed: Container[str]) -> Iterator[Gap]:
    """Why a real drain would not finish, given which pods the plan `placed` again.

    An eviction spends one of a budget's disruptions, which comes back once the pod runs again.
    """
    by_namespace: dict[str, list[Pod]] = defaultdict(list)
    for pod in drained.pods:
        if pod.status.phase != "Pending":  # the API server evicts these whatever the budget
            by_namespace[pod.namespace].append(pod)
    covered: dict[str, str] = {}
    for budget in dump.of(PodDisruptionBudget).values():
        if (selector := budget.spec.selector) is None:
            continue
        pods = [pod for pod in by_namespace[budget.namespace] if selector.matches(pod.labels)]
        allowed = max(budget.status.disruptions_allowed, 0) if budget.status else 0
        if len(pods) > allowed <= sum(pod.key not in placed for pod in pods):
            why = (
                f"{allowed} at a time, and as many do not start again"
                if allowed
                else "no disruption"
            )
            yield Gap(
                f"PodDisruptionBudget {budget.key} allows {why}, "
                f"so a real drain of {pods[-1].spec.node_name} would wait for {pods[-1].key}"
            )
        if twice := [pod.key for pod in pods if pod.key in covered]:
            yield Gap(
                f"{twice[0]} has two PodDisruptionBudgets, {covered[twice[0]]} and {budget.key}, "
                "so the API server would refuse to evict it"
            )
        covered |= {pod.key: budget.key for pod in pods}


def add_nodes(dump: Dump, like: Node, number: int) -> None:
    """Each comes with its model's DaemonSet pods and devices, and the objects named after it."""
    daemons = [
        pod
        for pod in dump.of(Pod).values()
        if (pod.spec.node_name or pinned_node(pod)) == like.name
        and not (pod.finished or pod.terminating)
    ]
    companions = [
        dump.of(kind)[like.name]
        for kind in dump.kinds
        if kind.KIND in NAMED_AFTER_NODES and like.name in dump.of(kind)
    ]
    slices = [each for each in dump.of(ResourceSlice).values() if each.spec.node_name == like.name]
    names = (f"{like.name}-new-{n}" for n in count(1))
    for name in islice((each for each in names if each not in dump.of(Node)), number):
        for obj in new_node(like, name, daemons, [*companions, *slices]):
            dump.put(obj)
