"""Partitions, queues, and what each user and group uses in them."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

from moorage.cluster.usage import total
from moorage.objects.resources import Resources, add
from moorage.queues import Queue
from moorage.queues.access import EVERYONE
from moorage.queues.config import Limit, Partition, Template
from moorage.queues.resources import lowest
from moorage.web.pacing import Work
from moorage.web.yunikorn.applications import NO_PRIORITY
from moorage.web.yunikorn.forms import Json, amounts, bounds, duration, nanos, percentages, sparse
from moorage.web.yunikorn.records import App, Records

Whose = Literal["user", "group"]


@dataclass
class Load:
    """Of a queue and all below it."""

    used: dict[str, int] = field(default_factory=dict)
    pending: dict[str, int] = field(default_factory=dict)
    states: Counter[str] = field(default_factory=Counter)
    running: list[str] = field(default_factory=list)


@dataclass
class Census:
    capacity: dict[str, int]
    loads: dict[str, Load]

    def of(self, path: str) -> Load:
        return self.loads.get(path) or Load()


def _count(loads: dict[str, Load], app: App) -> None:
    path = app.queue
    while path:
        load = loads.get(path) or loads.setdefault(path, Load())
        add(load.used, app.used)
        add(load.pending, app.pending)
        load.states[app.state] += 1
        if app.used["pods"]:
            load.running.append(app.id)
        path = path.rpartition(".")[0]


def take_census(records: Records) -> Work[Census]:
    loads: dict[str, Load] = {}
    for app in list(records.active.values()):
        _count(loads, app)
        yield
    allocatable = records.engine.view.usage().allocatable
    return Census({name: total(column) for name, column in allocatable.items()}, loads)


def partitions(records: Records, started: float) -> Work[list[Json]]:
    census, config = (yield from take_census(records)), records.tree.config
    root, found = census.of("root"), []
    states = root.states + Counter(app.state for app in records.completed)
    states += Counter(Rejected=len(records.rejected))
    busy = sparse(
        totalNodes=len(records.engine.view.nodes),
        applications={**states, "total": states.total()},
        totalContainers=root.used.get("pods"),
        capacity=sparse(
            capacity=amounts(census.capacity),
            usedCapacity=amounts(root.used),
            utilization=percentages(root.used, census.capacity),
        ),
    )
    for each in config.partitions:
        idle = {"clusterId": records.cluster_id, "state": "Active", **_partition(each)}
        idle["lastStateTransitionTime"] = nanos(started)
        found.append(idle | busy if each is config.partition else idle)
    return found


def _partition(partition: Partition) -> Json:
    policy = partition.node_sort
    weights = policy.weights if policy else {"cpu": 1, "memory": 1}
    return {
        "name": partition.name,
        "capacity": {},
        "applications": {"total": 0},
        "nodeSortingPolicy": {
            "type": policy.type if policy else "fair",
            "resourceWeights": {"vcore" if k == "cpu" else k: v for k, v in weights.items()},
        },
        "preemptionEnabled": partition.preemption,
        "quotaPreemptionEnabled": partition.quota_preemption,
    }


def maximum(queue: Queue, census: Census) -> Resources:
    return queue.max if queue.parent else census.capacity


def queue_tree(queue: Queue, census: Census, *, subtree: bool, partition: str = "") -> Work[Json]:
    fields: Json = {**_queue(queue, census), "partition": partition}
    yield
    for child in list(queue.children.values()) if subtree else ():
        below = yield from queue_tree(child, census, subtree=True)
        fields.setdefault("children", []).append(below)
    return fields


def _queue(queue: Queue, census: Census) -> Json:
    load, properties, most = census.of(queue.path), queue.properties, maximum(queue, census)
    headroom: Resources = {}
    for each in queue.lineage:
        used = census.of(each.path).used
        left = {name: n - used.get(name, 0) for name, n in maximum(each, census).items()}
        headroom = lowest(headroom, left)
    return {
        "queuename": queue.path,
        "isLeaf": queue.is_leaf,
        "isManaged": queue.spec is not None,
        "currentPriority": NO_PRIORITY if queue.priority is None else queue.priority,
        "prioritySorting": properties.sort_by_priority,
        "preemptionEnabled": properties.preemption_policy != "disabled",
        "isPreemptionFence": properties.preemption_policy == "fence",
        "isPriorityFence": properties.priority_fence,
    } | sparse(
        status="Draining" if queue.draining else "Active",
        pendingResource=amounts(load.pending),
        maxResource=bounds(most),
        guaranteedResource=bounds(queue.guaranteed),
        allocatedResource=amounts(load.used),
        preemptingResource=amounts(queue.preempting),
        headroom=bounds(headroom),
        properties=dict(queue.written_properties),
        parent=queue.parent and queue.parent.path,
        template=not queue.is_leaf and queue.template and _template(queue.template),
        childNames=list(queue.children),
        absUsedCapacity=percentages(load.used, most),
        maxRunningApps=queue.account.max_applications,
        runningApps=load.states["Running"],
        sortingPolicy="fair" if properties.fair or not queue.is_leaf else "fifo",
        preemptionDelay=duration(properties.preemption_delay),
        quotaPreemptionDelay=duration(properties.quota_preemption_delay),
        priorityOffset=properties.priority_offset,
    )


def _template(template: Template) -> Json:
    return sparse(
        maxApplications=template.quota.max_applications,
        maxResource=dict(template.quota.max),
        guaranteedResource=dict(template.quota.guaranteed),
        properties=dict(template.properties),
    )


def _group_of(app: App) -> str:
    """As in YuniKorn, an application counts for a group only if a limit names that group."""
    accounts = app.source.accounts if app.source else ()
    return next((each.name for each in accounts if each.kind == "group"), "")


def usages(records: Records, whose: Whose, only: str | None = None) -> Work[list[Json]]:
    loads: dict[str, dict[str, Load]] = {}
    groups: dict[str, dict[str, str]] = {}
    for app in list(records.active.values()):
        group = _group_of(app)
        name = app.user.name if whose == "user" else group
        if name and app.used["pods"] and only in (None, name):
            _count(loads.setdefault(name, {}), app)
            groups.setdefault(name, {}).update({app.id: group} if group else {})
        yield
    found = []
    for name, own in loads.items():
        tree = _usage(records, "root", own, whose, name)
        if whose == "user":
            found.append({"userName": name, **sparse(groups=groups[name], queues=tree)})
        else:
            found.append({"groupName": name, "applications": own["root"].running, "queues": tree})
        yield
    return found


def _usage(records: Records, path: str, loads: dict[str, Load], whose: Whose, name: str) -> Json:
    queue = records.tree.queues.get(path)
    limit = _limit(queue, whose, name) if queue else None
    children = [each for each in (queue.children if queue else ()) if each in loads]
    return {"queuePath": path} | sparse(
        resourceUsage=amounts(loads[path].used),
        runningApplications=loads[path].running,
        maxResources=limit and dict(limit.max_resources),
        maxApplications=limit and limit.max_applications,
        children=[_usage(records, each, loads, whose, name) for each in children],
    )


def _limit(queue: Queue, whose: Whose, name: str) -> Limit | None:
    for limit in queue.spec.limits if queue.spec else ():
        if name in (limit.users if whose == "user" else limit.groups):
            return limit
        if whose == "user" and EVERYONE in limit.users:
            return limit
    return None
