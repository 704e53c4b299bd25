"""Applies a remedy's changes to a dump and its policy, as a person would to their files."""

import json
from collections.abc import Callable, Iterable
from dataclasses import replace

from msgspec.structs import replace as replace_fields

from moorage.engine import why_changes as changes
from moorage.objects.kinds import Namespace
from moorage.objects.node import Node
from moorage.objects.pod import Pod
from moorage.objects.podgroup import POD_GROUP_KINDS, GangPolicy, KubernetesPodGroup, Workload
from moorage.objects.quantity import format_amount
from moorage.offline.dump import Dump
from moorage.offline.planning import Plan
from moorage.offline.policy import Policy
from moorage.offline.reshaping import add_nodes
from moorage.queues import Queue, QueueConfig
from moorage.queues.access import EVERYONE
from moorage.queues.accounts import APPLICATIONS
from moorage.queues.config import Limit, QueueSpec
from moorage.queues.metadata import NAMESPACE_PREFIX


def apply_changes(
    plan: Plan, policy: Policy, pods: Iterable[str], remedy: Iterable[changes.Change]
) -> tuple[Dump, Policy]:
    """A changed copy of the plan's input. `pods` are those that the remedy is for."""
    remedy = tuple(remedy)
    dump, config, tree = plan.dump.copy(), plan.engine.queues, plan.engine.tree
    for key in pods:
        dump.put(changes.edited(dump.of(Pod)[key], remedy))
    for change in remedy:
        if isinstance(change, changes.AddNodes):
            add_nodes(dump, dump.of(Node)[change.like], change.count)
        elif isinstance(change, changes.Uncordon):
            dump.put(changes.uncordoned(dump.of(Node)[change.node]))
        elif isinstance(change, changes.SetMinMember):
            _set_min_member(dump, change)
        elif isinstance(change, changes.GrantAccess) and config:
            config = _with_queue(config, change.queue, _granting(change.user))
        elif isinstance(change, changes.RaiseLimit) and config and tree:
            queue = tree.queues.get(change.queue)
            if queue is not None and queue.spec is None:
                _annotate_namespace(dump, queue, remedy)
            else:
                config = _with_queue(config, change.queue, _raising(change))
    return dump, replace(policy, queues=config)


def _set_min_member(dump: Dump, change: changes.SetMinMember) -> None:
    for kind in POD_GROUP_KINDS:
        group = dump.of(kind).get(change.group)
        if isinstance(group, KubernetesPodGroup):
            policy = replace_fields(group.spec.scheduling_policy, gang=GangPolicy(change.to))
            dump.put(
                replace_fields(group, spec=replace_fields(group.spec, scheduling_policy=policy))
            )
        elif group is not None and not isinstance(group, Workload):
            dump.put(replace_fields(group, spec=replace_fields(group.spec, min_member=change.to)))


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


def _raising(change: changes.RaiseLimit) -> Callable[[QueueSpec], QueueSpec]:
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


def _annotate_namespace(dump: Dump, queue: Queue, remedy: Iterable[changes.Change]) -> None:
    """A dynamic queue's own quota can only come from its namespace."""
    raised = {
        each.resource: each.to
        for each in remedy
        if isinstance(each, changes.RaiseLimit) and each.queue == queue.path
    }
    more = (
        {f"{NAMESPACE_PREFIX}maxApps": raised.pop(APPLICATIONS)} if APPLICATIONS in raised else {}
    )
    if raised:
        quota = {name: format_amount(name, amount) for name, amount in queue.max.items()}
        more[f"{NAMESPACE_PREFIX}quota"] = json.dumps(quota | raised)
    if namespace := dump.of(Namespace).get(queue.namespace):
        meta = replace_fields(namespace.metadata, annotations=namespace.annotations | more)
        dump.put(replace_fields(namespace, metadata=meta))
