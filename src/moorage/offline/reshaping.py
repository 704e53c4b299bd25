"""Drains and adds nodes in a dump."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from difflib import get_close_matches
from itertools import count, islice

from msgspec.structs import replace

from moorage.engine.why_changes import daemon_like, node_like, runs_on_every_node
from moorage.objects.errors import InputError
from moorage.objects.kinds import PodDisruptionBudget
from moorage.objects.node import Node
from moorage.objects.pod import Pod, PodStatus
from moorage.offline.dump import Dump
from moorage.queues import is_placeholder, pinned_node

MAX_ADDED_NODES = 20_000


@dataclass
class Drained:
    """By pod, the node that it had to leave."""

    recreated: dict[str, str] = field(default_factory=dict)
    lost: dict[str, str] = field(default_factory=dict)
    """These have no controller to create them again."""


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
    evicted: dict[str, list[Pod]] = defaultdict(list)
    for key, pod in list(pods.items()):
        if pod.spec.node_name not in names or pod.finished or runs_on_every_node(pod):
            continue
        del pods[key]
        if pod.terminating or is_placeholder(pod):
            continue
        evicted[pod.namespace].append(pod)
        if pod.controller is None:
            drained.lost[key] = pod.spec.node_name
        else:
            drained.recreated[key] = pod.spec.node_name
            # It keeps its UID too, by which its ephemeral volumes and device claims know it.
            meta = replace(pod.metadata, creation_timestamp=now)
            status = PodStatus(resource_claim_statuses=pod.status.resource_claim_statuses)
            dump.put(Pod(meta, replace(pod.spec, node_name=""), status))
    dump.warnings += _blocking_budgets(dump, evicted)
    return drained


def _blocking_budgets(dump: Dump, evicted: dict[str, list[Pod]]) -> Iterator[str]:
    """`evicted` is by namespace. A budget that allows some disruption only slows a drain down."""
    for budget in dump.of(PodDisruptionBudget).values():
        selector = budget.spec.selector
        if selector is None or (budget.status and budget.status.disruptions_allowed > 0):
            continue
        for pod in evicted.get(budget.namespace, ()):
            if selector.matches(pod.labels):
                yield (
                    f"PodDisruptionBudget {budget.key} allows no disruption, "
                    f"so a real drain of {pod.spec.node_name} would wait for {pod.key}"
                )
                break


def add_nodes(dump: Dump, like: Node, number: int) -> None:
    """Each comes with the DaemonSet pods of its model, and with the objects named after it."""
    if not 0 <= number <= MAX_ADDED_NODES:
        raise InputError(f"cannot add {number} nodes; use a number up to {MAX_ADDED_NODES:,}")
    daemons = [
        pod
        for pod in dump.of(Pod).values()
        if runs_on_every_node(pod)
        and (pod.spec.node_name or pinned_node(pod)) == like.name
        and not (pod.finished or pod.terminating)
    ]
    companions = [
        dump.of(kind)[like.name]
        for kind in dump.kinds
        if kind.KIND in ("CSINode", "NodeResourceTopology") and like.name in dump.of(kind)
    ]
    names = (f"{like.name}-new-{n}" for n in count(1))
    for name in islice((each for each in names if each not in dump.of(Node)), number):
        dump.put(node_like(like, name))
        for pod in daemons:
            dump.put(daemon_like(pod, name))
        for each in companions:
            dump.put(replace(each, metadata=replace(each.metadata, name=name, uid=dump.new_uid())))
