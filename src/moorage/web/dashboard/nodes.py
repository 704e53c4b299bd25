"""The nodes, for the map, and one node for a closer look."""

import math
from collections.abc import Sequence

from moorage.cluster.usage import NodeUsage
from moorage.engine.view import View
from moorage.explain.changes import show_taint
from moorage.explain.selecting import job_name, queue_name
from moorage.jobs.yunikorn_labels import is_placeholder
from moorage.objects.node import Node
from moorage.objects.windows import Window
from moorage.web.dashboard.model import Grouping, NodeColumns, NodeDetail, NodePod, Unusable
from moorage.web.pacing import Work

# These can outlast the Ready condition that they were made from.
_NOT_READY = ("node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable")
_NO_WINDOW = Window(start=math.inf)


def node_columns(view: View, usage: NodeUsage, now: float) -> Work[NodeColumns]:
    names = [node.metadata.name for node in usage.nodes]
    unusable = {}
    for index, node in enumerate(usage.nodes):
        if why := _unusable(node, view.windows.get(names[index], _NO_WINDOW), now):
            unusable[index] = why
        yield
    return NodeColumns(
        names,
        {name: column.tolist() for name, column in usage.allocatable.items()},
        {name: column.tolist() for name, column in usage.requested.items()},
        unusable,
        [index for index, name in enumerate(names) if name in usage.held],
        (yield from _labels(usage.nodes)),
    )


def _unusable(node: Node, window: Window, now: float) -> Unusable | None:
    if not node.ready or any(taint.key in _NOT_READY for taint in node.spec.taints):
        return "not_ready"
    if node.spec.unschedulable:
        return "cordoned"
    return "down" if window.start <= now < window.end and not window.queue else None


def _labels(nodes: Sequence[Node]) -> Work[dict[str, Grouping]]:
    all_labels, keys = [node.metadata.labels for node in nodes], set[str]()
    for labels in all_labels:
        keys.update(labels)
        yield
    found = {}
    for key in sorted(keys):
        column = [labels.get(key) for labels in all_labels]
        values = [value for value in dict.fromkeys(column) if value is not None]
        numbers = {None: -1} | {value: number for number, value in enumerate(values)}
        same = len(values) == 1 and None not in column
        found[key] = Grouping(values, [] if same else [numbers[value] for value in column])
        yield
    return found


def node_detail(view: View, name: str) -> NodeDetail | None:
    if (node := view.node(name)) is None:
        return None
    pods = []
    for task, placed in view.on(name):
        pod = placed.pod
        shown = NodePod(
            pod.key,
            job_name(pod, task),
            queue_name(task),
            dict(pod.requests),
            "running" if task.bound else "binding",
        )
        if placed.held or task.leaving:
            shown.state = "held" if placed.held else "leaving"
        elif is_placeholder(pod):
            shown.state = "placeholder"
        pods.append(shown)
    return NodeDetail(node.labels, [show_taint(each) for each in node.spec.taints], pods)
