"""The rights that the scheduler needs, and which of them someone lacks.

What it reads follows from the kinds that it watches, so a new kind needs no entry here.
"""

import asyncio
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

from moorage.framework.settings import LeaderElection
from moorage.jobs.conventions import GROUP_KINDS
from moorage.kube.client import Client, Manifest
from moorage.kube.decoding import parse
from moorage.kube.queue_maps import COPY_NAME
from moorage.live.checking.findings import Finding, Level
from moorage.live.leadership import lease_name
from moorage.live.watches import DISPENSABLE
from moorage.objects.meta import Object
from moorage.objects.resource_claims import ResourceClaim
from moorage.objects.storage import PersistentVolume, PersistentVolumeClaim
from moorage.queues import CONFIG_MAP_NAMES
from moorage.queues.sources import volcano

_REVIEWS = "/apis/authorization.k8s.io/v1"
_LEASE_VERBS = "create get list update watch"
_LEASES = "coordination.k8s.io", "leases"
_CONCURRENT_REVIEWS = 8


class Right(NamedTuple):
    verbs: str
    group: str
    resource: str
    purpose: str
    """Completes "so it cannot"."""
    namespace: str = ""
    name: str = ""
    level: Level = Level.PROBLEM


# Besides these, whoever installs must have all the rights that the chart grants.
_TO_INSTALL = (
    ("rbac.authorization.k8s.io", "clusterroles"),
    ("rbac.authorization.k8s.io", "clusterrolebindings"),
    ("admissionregistration.k8s.io", "validatingadmissionpolicies"),
    ("admissionregistration.k8s.io", "mutatingwebhookconfigurations"),
)


def group_of(kind: type[Object]) -> str:
    return kind.API_VERSION.rpartition("/")[0]


def needed(
    kinds: Collection[type[Object]], namespace: str, names: Sequence[str], election: LeaderElection
) -> Iterator[Right]:
    """`kinds` are those that it watches, of those that the server has."""
    for kind in kinds:
        group, plural = group_of(kind), kind.PLURAL
        if kind in DISPENSABLE:
            yield Right("list watch", group, plural, "read what they say", level=Level.WARNING)
        else:
            yield Right("list watch", group, plural, "start")
        if kind is volcano.VolcanoQueue:
            where = volcano.CONFIG_NAMESPACE, volcano.CONFIG_MAP, Level.WARNING
            yield Right("list watch", "", "configmaps", "tell what Volcano's Queues mean", *where)
        if kind in GROUP_KINDS and plural.endswith("podgroups"):
            yield Right("patch", group, f"{plural}/status", "report on gangs")
        if kind in (PersistentVolume, PersistentVolumeClaim):
            yield Right("get patch", group, plural, "bind volumes")
        if kind is ResourceClaim:
            yield Right("create delete get patch", group, plural, "allocate devices")
            yield Right("patch", group, f"{plural}/status", "allocate devices")
            yield Right("patch", group, f"{plural}/binding", "allocate devices from 1.36")
    yield Right("create", "", "pods/binding", "place pods")
    yield Right("get delete", "", "pods", "settle binds and preempt")
    yield Right("patch", "", "pods/status", "say why pods wait")
    yield Right("create", "", "pods", "make task groups' placeholders", level=Level.WARNING)
    yield Right("create patch", "events.k8s.io", "events", "record Events", level=Level.WARNING)
    if election.leader_elect is not False:
        own = election.resource_name or lease_name(names[0])
        yield Right(_LEASE_VERBS, *_LEASES, "lead", election.resource_namespace or namespace, own)
        for name in names:
            lease = "kube-system", f"moorage.{lease_name(name)}"
            yield Right(_LEASE_VERBS, *_LEASES, "notice a second copy", *lease, Level.WARNING)
    for name in CONFIG_MAP_NAMES:
        yield Right("list watch", "", "configmaps", "read the queues", namespace, name)
    purpose = "keep the last valid queues"
    yield Right("create get patch", "", "configmaps", purpose, namespace, COPY_NAME, Level.WARNING)


async def check_rights(client: Client, rights: Collection[Right], account: str) -> list[Finding]:
    """For the service account `NAMESPACE/NAME`, or without one for the caller."""
    turn = asyncio.Semaphore(_CONCURRENT_REVIEWS)

    async def lacking(right: Right) -> list[str]:
        async with turn:
            return [v for v in right.verbs.split() if not await _may(client, account, v, right)]

    who = f"the service account {account}" if account else "this kubeconfig's user"
    rights = list(dict.fromkeys(rights))
    found = [
        _lack(who, right, verbs)
        for right, verbs in zip(rights, await asyncio.gather(*map(lacking, rights)), strict=True)
        if verbs
    ] or [Finding("rights", Level.OK, f"{who} has all the rights that the scheduler needs")]
    to_install = [] if account else [Right("create", *each, "") for each in _TO_INSTALL]
    if denied := [each.resource for each in to_install if await lacking(each)]:
        message = f"{who} may not create {', '.join(denied)}, so it cannot install the chart"
        found.append(Finding("rights", Level.WARNING, message, "install as an administrator"))
    return found


async def _may(client: Client, account: str, verb: str, right: Right) -> bool:
    resource, _, subresource = right.resource.partition("/")
    what = {"verb": verb, "group": right.group, "resource": resource, "subresource": subresource}
    spec: dict[str, Any] = {
        "resourceAttributes": what | {"namespace": right.namespace, "name": right.name}
    }
    if account:
        namespace, _, name = account.partition("/")
        groups = ["system:serviceaccounts", f"system:serviceaccounts:{namespace}"]
        spec["user"] = f"system:serviceaccount:{namespace}:{name}"
        spec["groups"] = [*groups, "system:authenticated"]
    path = f"{_REVIEWS}/{'' if account else 'self'}subjectaccessreviews"
    answer = parse(await client.request("POST", path, {"spec": spec}), Manifest)
    return bool(answer["status"].get("allowed"))


def _lack(who: str, right: Right, verbs: list[str]) -> Finding:
    what = ".".join(filter(None, (right.resource, right.group)))
    what += f" named {right.name}" if right.name else ""
    rule = f'apiGroups: ["{right.group}"], resources: [{right.resource}]'
    rule += f", resourceNames: [{right.name}]" if right.name else ""
    role = f"a Role in {right.namespace}" if right.namespace else "a ClusterRole"
    where = f" in {right.namespace}" if right.namespace else ""
    return Finding(
        "rights",
        right.level,
        f"{who} may not {', '.join(verbs)} {what}{where}, so it cannot {right.purpose}",
        f"bind it to {role} with {{{rule}, verbs: [{', '.join(verbs)}]}}",
    )
