"""Nodes, and how full they are."""

from moorage.cluster.placed import Placed
from moorage.objects.node import HOSTNAME
from moorage.objects.resources import add
from moorage.web.answers import Body, array, encode
from moorage.web.pacing import Work
from moorage.web.yunikorn.applications import allocation, tags
from moorage.web.yunikorn.forms import Json, amounts, nanos, percentages, resource_name, sparse
from moorage.web.yunikorn.records import Records

_RACK = "/rack-default"  # all that YuniKorn knows of racks on Kubernetes


def nodes(records: Records) -> Body:
    names = list(records.engine.view.nodes.names)
    yield from array(node(records, name) for name in names)


def node(records: Records, name: str) -> Body:
    """Nothing if the node has gone. Its figures are all of one moment."""
    view = records.engine.view
    found = view.node(name)
    if found is None:
        return
    ours, foreign, reservations = [], [], []
    allocated: dict[str, int] = {}
    occupied: dict[str, int] = {}
    for task, placed in view.on(name):
        uid = task.pod.uid
        member = records.members.get(uid)
        if placed.held:
            reservations.append(f"{member.app.id}|{uid}" if member else uid)
        elif member is None:
            foreign.append(_foreign(placed))
            add(occupied, {**placed.pod.requests, "pods": 1})
        elif member.node:
            ours.append(allocation(member))
            add(allocated, {**member.requests, "pods": 1})
    capacity = found.allocatable
    available = {
        resource: most - allocated.get(resource, 0) - occupied.get(resource, 0)
        for resource, most in capacity.items()
    }
    host = found.labels.get(HOSTNAME, name)
    details = sparse(
        hostName=host,
        rackName=_RACK,
        attributes=found.labels | {"si.io/hostname": host, "si.io/rackname": _RACK},
        capacity=amounts(capacity),
        allocated=amounts(allocated),
        occupied=amounts(occupied),
        available=amounts(available),
        utilized=percentages(allocated, capacity),
        allocations=ours,
        foreignAllocations=foreign,
        reservations=reservations,
    )
    state = {"schedulable": not found.spec.unschedulable, "isReserved": bool(reservations)}
    yield encode({"nodeID": name, **details, **state})


def _foreign(placed: Placed) -> Json:
    pod = placed.pod
    static = any(owner.kind == "Node" for owner in pod.metadata.owner_references)
    return sparse(
        allocationKey=pod.uid,
        allocationTags=tags(pod) | {"foreign": "static" if static else "default"},
        allocationTime=nanos(pod.created),
        resource=amounts({**pod.requests, "pods": 1}),
        priority=str(pod.priority),
        nodeId=placed.node,
        preemptable=not static,
    )


def utilizations(records: Records) -> Work[list[Json]]:
    usage = records.engine.view.usage()
    by_resource = []
    for resource in usage.allocatable:
        yield
        names: list[list[str]] = [[] for _ in range(10)]
        for each, tenth in zip(usage.nodes, usage.tenths(resource).tolist(), strict=True):
            if tenth >= 0:
                names[tenth].append(each.metadata.name)
        buckets = [
            sparse(bucketName=f"{10 * n}-{10 * n + 10}%", numOfNodes=len(some), nodeNames=some)
            for n, some in enumerate(names)
        ]
        by_resource.append({"type": resource_name(resource), "utilization": buckets})
    return [
        {"clusterId": records.cluster_id, "partition": partition.name}
        | sparse(utilizations=partition is records.tree.config.partition and by_resource)
        for partition in records.tree.config.partitions
    ]
