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
    LimitApplications,
    MovePods,
    RaiseGuarantee,
    RaiseLimit,
    RelaxTopology,
    SetMinMember,
    Uncordon,
)
from moorage.explain.new_nodes import NAMED_AFTER_NODES, new_node, uncordoned
from moorage.explain.selecting import job_name
from moorage.objects.kinds import Namespace
from moorage.objects.meta import Object
from moorage.objects.node import Node
from moorage.objects.pod import Pod
from moorage.objects.quantity import format_amount, parse_amount
from moorage.objects.resource_claims import ResourceSlice
from moorage.objects.resources import Resources
from moorage.queues import Queue, QueueConfig
from moorage.queues.access import EVERYONE
from moorage.queues.accounts import APPLICATIONS
from moorage.queues.config import Limit, QueueSpec
from moorage.queues.flavors import plain
from moorage.queues.metadata import NAMESPACE_PREFIX
from moorage.queues.model import Account
from moorage.queues.resources import in_document


class Edit(NamedTuple):
    objects: list[Object]
    """New and changed ones, other than the waiting pods. Nodes come before the pods on them."""
    queues: QueueConfig | None
    bounds: dict[Account, tuple[Resources, int]]
    """The raised maximums, as they would stand in the running tree."""
    guarantees: dict[Queue, Resources]
    gone: list[Pod]


def edit_for(view: View, tasks: Sequence[Task], remedy: Sequence[Change]) -> Edit:
    objects: list[Object] = []
    config = view.queues
    bounds: dict[Account, tuple[Resources, int]] = {}
    guarantees: dict[Queue, Resources] = {}
    gone: list[Pod] = []
    for change in remedy:
        match change:
            case AddNodes() if model := view.node(change.like):
                daemons = [t.pod for t, _ in view.on(model.name) if t.live]
                names = (f"{model.name}-new-{number}" for number in count(1))
                own = companions(view, model)
                if change.in_new:
                    labels = model.labels | {change.in_new: f"{model.labels[change.in_new]}-new"}
                    model = replace_fields(
                        model, metadata=replace_fields(model.metadata, labels=labels)
                    )
                for name in islice(filterfalse(view.node, names), change.count):
                    objects += new_node(model, name, daemons, own)
            case MovePods():
                nodes, pods = dict(change.moves), (t.pod for t in view.tasks.values() if t.live)
                objects += [_on_node(pod, nodes[pod.key]) for pod in pods if pod.key in nodes]
            case Uncordon() if node := view.node(change.node):
                objects.append(uncordoned(node))
            case SetMinMember() if (gang := tasks[0].gang) and (kind := gang.ref.convention.kind):
                group = view.get(kind, gang.ref.name, gang.ref.namespace)
                objects += [gang.ref.convention.with_minimum(group, change.to)] if group else []
            case RelaxTopology() if (gang := tasks[0].gang) and (kind := gang.ref.convention.kind):
                group = view.get(kind, gang.ref.name, gang.ref.namespace)
                objects += [change.relaxed(group)] if group else []
            case RaiseGuarantee() if config and view.tree:
                own_queue, amount = (
                    view.tree.queues[change.queue],
                    parse_amount(plain(change.resource), change.to),
                )
                guarantees[own_queue] = {**own_queue.guaranteed, change.resource: amount}
                config = _with_queue(config, change.queue, _guaranteeing(change.resource, amount))
            case LimitApplications() if config:
                stopped = set(change.resubmit)
                gone += [t.pod for t in view.tasks.values() if job_name(t.pod, t) in stopped]
                most = RaiseLimit(change.queue, "queue", change.queue, APPLICATIONS, str(change.to))
                config = _with_queue(config, change.queue, _raising(most))
            case GrantAccess() if config:
                config = _with_queue(config, change.queue, _granting(change.user))
            case RaiseLimit() if config and view.tree:
                _raise_bounds(bounds, tasks, change)
                queue = view.tree.queues.get(change.queue)
                if queue is not None and queue.spec is None:
                    objects += _annotated_namespace(view, queue, remedy)
                else:
                    config = _with_queue(config, change.queue, _raising(change))
    return Edit(objects, config, bounds, guarantees, gone)


def _on_node(pod: Pod, node: str) -> Pod:
    return replace_fields(pod, spec=replace_fields(pod.spec, node_name=node))


def companions(view: View, node: Node) -> list[Object]:
    kinds = (kind for kind in view.profiles.kinds if kind.KIND in NAMED_AFTER_NODES)
    slices = [each for each in view.all_of(ResourceSlice) if each.spec.node_name == node.name]
    return [*(obj for kind in kinds if (obj := view.get(kind, node.name))), *slices]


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


def _guaranteeing(resource: str, amount: int) -> Callable[[QueueSpec], QueueSpec]:
    def edit(spec: QueueSpec) -> QueueSpec:
        guaranteed = {**spec.quota.guaranteed, in_document(resource): amount}
        return replace(spec, quota=replace(spec.quota, guaranteed=guaranteed))

    return edit


def _raising(change: RaiseLimit) -> Callable[[QueueSpec], QueueSpec]:
    raised = {in_document(change.resource): change.amount}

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
