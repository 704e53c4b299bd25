"""Turns a remedy's changes into the objects and the queues that a person would end up with."""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import count, filterfalse, islice
from typing import NamedTuple

from msgspec.structs import replace as replace_fields

from moorage.engine.view import Task, View
from moorage.explain.changes import (
    AddNodes,
    Change,
    GrantAccess,
    MovePods,
    RaiseLimit,
    SetMinMember,
    Uncordon,
)
from moorage.explain.new_nodes import NAMED_AFTER_NODES, new_node, uncordoned
from moorage.objects.kinds import Namespace
from moorage.objects.meta import Object
from moorage.objects.node import Node
from moorage.objects.pod import Pod
from moorage.objects.quantity import format_amount
from moorage.objects.resources import Resources
from moorage.queues import Queue, QueueConfig
from moorage.queues.access import EVERYONE
from moorage.queues.accounts import APPLICATIONS
from moorage.queues.config import Limit, QueueSpec
from moorage.queues.metadata import NAMESPACE_PREFIX
from moorage.queues.model import Account


class Edit(NamedTuple):
    objects: list[Object]
    """New and changed ones, other than the waiting pods. Nodes come before the pods on them."""
    queues: QueueConfig | None
    bounds: dict[Account, tuple[Resources, int]]
    """The raised maximums, as they would stand in the running tree."""


def edit_for(view: View, tasks: Sequence[Task], remedy: Sequence[Change]) -> Edit:
    objects: list[Object] = []
    config = view.queues
    bounds: dict[Account, tuple[Resources, int]] = {}
    for change in remedy:
        match change:
            case AddNodes() if model := view.node(change.like):
                daemons = [t.pod for t, _ in view.on(model.name) if t.live]
                names = (f"{model.name}-new-{number}" for number in count(1))
                for name in islice(filterfalse(view.node, names), change.count):
                    objects += new_node(model, name, daemons, companions(view, model))
            case MovePods():
                nodes, pods = dict(change.moves), (t.pod for t in view.tasks.values() if t.live)
                objects += [_on_node(pod, nodes[pod.key]) for pod in pods if pod.key in nodes]
            case Uncordon() if node := view.node(change.node):
                objects.append(uncordoned(node))
            case SetMinMember() if (gang := tasks[0].gang) and (kind := gang.ref.convention.kind):
                group = view.get(kind, gang.ref.name, gang.ref.namespace)
                objects += [gang.ref.convention.with_minimum(group, change.to)] if group else []
            case GrantAccess() if config:
                config = _with_queue(config, change.queue, _granting(change.user))
            case RaiseLimit() if config and view.tree:
                _raise_bounds(bounds, tasks, change)
                queue = view.tree.queues.get(change.queue)
                if queue is not None and queue.spec is None:
                    objects += _annotated_namespace(view, queue, remedy)
                else:
                    config = _with_queue(config, change.queue, _raising(change))
    return Edit(objects, config, bounds)


def _on_node(pod: Pod, node: str) -> Pod:
    return replace_fields(pod, spec=replace_fields(pod.spec, node_name=node))


def companions(view: View, node: Node) -> list[Object]:
    kinds = (kind for kind in view.profiles.kinds if kind.KIND in NAMED_AFTER_NODES)
    return [obj for kind in kinds if (obj := view.get(kind, node.name))]


def _raise_bounds(
    bounds: dict[Account, tuple[Resources, int]], tasks: Sequence[Task], change: RaiseLimit
) -> None:
    for account in {each for t in tasks if t.ask for each in t.ask.application.accounts}:
        if (account.queue.path, account.kind, account.name) == (
            change.queue,
            change.of,
            change.name,
        ):
            most, applications = bounds.get(account, (account.max, account.max_applications))
            if change.resource == APPLICATIONS:
                bounds[account] = most, change.amount
            else:
                bounds[account] = {**most, change.resource: change.amount}, applications


def _with_queue(
    config: QueueConfig, path: str, edit: Callable[[QueueSpec], QueueSpec]
) -> QueueConfig:
    def visit(spec: QueueSpec) -> QueueSpec:
        if spec.path == path:
            return edit(spec)
        return replace(spec, children=tuple(map(visit, spec.children)))

    partitions = [replace(each, root=visit(each.root)) for each in config.partitions]
    return replace(config, partitions=tuple(partitions))


def _granting(user: str) -> Callable[[QueueSpec], QueueSpec]:
    def edit(spec: QueueSpec) -> QueueSpec:
        return replace(
            spec, submit_acl=replace(spec.submit_acl, users=spec.submit_acl.users | {user})
        )

    return edit


def _raising(change: RaiseLimit) -> Callable[[QueueSpec], QueueSpec]:
    raised = {"vcore" if change.resource == "cpu" else change.resource: change.amount}

    def edit_limit(limit: Limit) -> Limit:
        if change.resource == APPLICATIONS:
            return replace(limit, max_applications=change.amount)
        return replace(limit, max_resources={**limit.max_resources, **raised})

    def edit(spec: QueueSpec) -> QueueSpec:
        if change.of != "queue":
            names = [each.users if change.of == "user" else each.groups for each in spec.limits]
            own = next((n for n, each in enumerate(names) if {change.name, EVERYONE} & {*each}), -1)
            limits = [edit_limit(each) if n == own else each for n, each in enumerate(spec.limits)]
            return replace(spec, limits=tuple(limits))
        if change.resource == APPLICATIONS:
            return replace(spec, quota=replace(spec.quota, max_applications=change.amount))
        return replace(spec, quota=replace(spec.quota, max={**spec.quota.max, **raised}))

    return edit


def _annotated_namespace(view: View, queue: Queue, remedy: Iterable[Change]) -> list[Object]:
    """A dynamic queue's own quota can only come from its namespace."""
    raised = {
        each.resource: each.to
        for each in remedy
        if isinstance(each, RaiseLimit) and each.queue == queue.path
    }
    more = (
        {f"{NAMESPACE_PREFIX}maxApps": raised.pop(APPLICATIONS)} if APPLICATIONS in raised else {}
    )
    if raised:
        quota = {name: format_amount(name, amount) for name, amount in queue.max.items()}
        more[f"{NAMESPACE_PREFIX}quota"] = json.dumps(quota | raised)
    if not (namespace := view.get(Namespace, queue.namespace)):
        return []
    meta = replace_fields(namespace.metadata, annotations=namespace.annotations | more)
    return [replace_fields(namespace, metadata=meta)]
