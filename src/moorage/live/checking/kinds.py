"""Which of the kinds that the scheduler watches a server has, and what it has beside them."""

import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import NamedTuple

from moorage.jobs.conventions import WORKLOAD_KINDS
from moorage.kube.client import Client, Manifest
from moorage.kube.decoding import parse
from moorage.kube.errors import ApiError
from moorage.live.checking.findings import Finding, Level
from moorage.live.checking.rights import group_of
from moorage.live.watches import is_optional
from moorage.objects.meta import Object
from moorage.objects.paths import group_path

_OLDEST, _NEWEST = 30, 37
_BUILT_IN_GROUP = re.compile(r"[a-z]*|[a-z]+\.k8s\.io")
_OF_OPERATORS = frozenset(map(group_of, WORKLOAD_KINDS))
"""Their other kinds hold no limits."""


class Resource(NamedTuple):
    group: str
    plural: str

    def __str__(self) -> str:
        return f"{self.plural}.{self.group}"


Served = dict[Resource, list[str]]
"""The API versions of each."""


def resource_of(kind: type[Object]) -> Resource:
    return Resource(group_of(kind), kind.PLURAL)


async def check_version(client: Client) -> Finding:
    version = parse(await client.request("GET", "/version"), Manifest).get("gitVersion", "")
    message = f"{client.credentials.server} runs Kubernetes {version}"
    minor = int(found[1]) if (found := re.match(r"v1\.(\d+)", version)) else 0
    if 0 < minor < _OLDEST:
        message += ", which lacks the admission policies that the chart has"
        return Finding("cluster", Level.PROBLEM, message, f"upgrade it to 1.{_OLDEST} or later")
    if not 0 < minor <= _NEWEST:
        message += f", and Moorage knows the fields of versions up to 1.{_NEWEST}"
        return Finding("cluster", Level.WARNING, message, "run it in shadow first")
    return Finding("cluster", Level.OK, message)


async def discover(client: Client, kinds: Collection[type[Object]]) -> Served:
    """All that the server has in these kinds' API groups."""
    wanted = set(map(group_of, kinds))
    groups = parse(await client.request("GET", "/apis"), Manifest)["groups"]
    versions = [v["groupVersion"] for g in groups if g["name"] in wanted for v in g["versions"]]
    served: Served = {}
    for version in ("v1", *versions):
        with suppress(ApiError):  # it has just gone, or its own server is down
            listed = parse(await client.request("GET", group_path(version)), Manifest)
            for name in (each["name"] for each in listed["resources"] if "/" not in each["name"]):
                served.setdefault(Resource(version.rpartition("/")[0], name), []).append(version)
    return served


def version_read(kind: type[Object], served: Served) -> str:
    theirs = served.get(resource_of(kind), ())
    return next((each for each in (kind.API_VERSION, *kind.OTHER_VERSIONS) if each in theirs), "")


def check_kinds(kinds: Collection[type[Object]], served: Served) -> Iterator[Finding]:
    optional = {resource_of(kind) for kind in kinds if is_optional(kind)}
    read = {resource_of(k): version for k in kinds if (version := version_read(k, served))}
    usual = {each for each, version in read.items() if _is_stable_built_in(version)}
    if found := [f"{each}/{read[each].partition('/')[2]}" for each in read if each not in usual]:
        yield Finding("kinds", Level.OK, f"found, and read: {', '.join(found)}")
    if absent := sorted(map(str, optional - served.keys())):
        message = f"absent, and picked up if installed later: {', '.join(absent)}"
        yield Finding("kinds", Level.OK, message)
    for each in sorted(optional & served.keys() - read.keys()):
        if not set(read.values()).isdisjoint(served[each]):
            continue  # a version that we know, in which it no longer says how to place pods
        ours = [
            v for k in kinds if resource_of(k) == each for v in (k.API_VERSION, *k.OTHER_VERSIONS)
        ]
        message = f"{each} is served as {', '.join(served[each])}, which Moorage does not read"
        fix = f"serve it as {' or '.join(ours)}, or leave the pods that use it to another scheduler"
        yield Finding("kinds", Level.WARNING, message, fix)
    for each in sorted(served.keys() - optional):
        if not (_BUILT_IN_GROUP.fullmatch(each.group) or each.group in _OF_OPERATORS):
            fix = "put any limits that its objects hold into a queues.yaml"
            yield Finding("kinds", Level.WARNING, f"{each} is found, and not read", fix)


def _is_stable_built_in(version: str) -> bool:
    group, _, number = version.rpartition("/")
    return number == "v1" and bool(_BUILT_IN_GROUP.fullmatch(group))
