"""The pods and devices that use something which Moorage does not model, whoever schedules them."""

from collections.abc import Iterator, Mapping
from typing import Any

from moorage.jobs.convention import Listed, Membership
from moorage.jobs.conventions import GROUP_KINDS, Nesting, membership_of, read_job, terms_of
from moorage.jobs.model import JobError
from moorage.live.checking.findings import Finding, Level, some_of
from moorage.objects.meta import Object
from moorage.objects.pod import Pod
from moorage.objects.resource_claims import DeviceClass, ResourceClaim, ResourceSlice
from moorage.plugins.dynamic_resources.demand import Demand, Unservable, unmodelled_fields
from moorage.plugins.dynamic_resources.pools import Pools

Objects = Mapping[type[Object], Mapping[str, Any]]
"""By kind and key."""
_LEAVE = "leave such pods to their present scheduler"
_MAX_FINDINGS = 20


def check_pods(objects: Objects) -> list[Finding]:
    found = [*_of_devices(objects), *_of_claims(objects), *_of_gangs(objects)]
    if (more := len(found) - _MAX_FINDINGS) > 0:
        fix = "mend those above, and check again"
        found[_MAX_FINDINGS:] = [_warning(f"and {more:,} more like these", fix)]
    checked = f"none of {len(objects[Pod]):,} uses anything that Moorage does not model"
    return found or [Finding("pods", Level.OK, checked)]


def _warning(message: str, fix: str) -> Finding:
    return Finding("pods", Level.WARNING, message, fix)


def _of_devices(objects: Objects) -> Iterator[Finding]:
    pools, names = Pools(), dict[tuple[str, str], list[str]]()
    for slice_ in objects.get(ResourceSlice, {}).values():
        pools.update(slice_, present=True)
    for (driver, name), pool in pools.rebuilt():
        for offer in pool.offers:
            for field in offer.unmodelled:
                names.setdefault((driver, field), []).append(f"{name}/{offer.device.name}")
    for (driver, field), devices in names.items():
        message = f"{driver} offers {some_of(devices)} with {field}, so no pod would get those"
        yield _warning(message, f"turn that off in the driver, or {_LEAVE}")


def _of_claims(objects: Objects) -> Iterator[Finding]:
    claims, classes = objects.get(ResourceClaim, {}), objects.get(DeviceClass, {})
    by_field: dict[str, set[str]] = {}
    for pod in objects[Pod].values():
        for entry in (*pod.spec.resource_claims, *pod.status.resource_claim_statuses):
            if (claim := claims.get(f"{pod.namespace}/{entry.resource_claim_name}")) is None:
                continue
            fields = [field for _, field in unmodelled_fields(claim)]
            for field in fields:
                by_field.setdefault(field, set()).add(pod.key)
            try:
                if classes and not fields:
                    Demand([claim], classes.get)
            except Unservable as problem:
                yield _warning(f"{pod.key} would wait: {problem}", f"mend that, or {_LEAVE}")
    for field, pods in by_field.items():
        message = f"{some_of(pods)} would wait: Moorage does not model {field} in a ResourceClaim"
        yield _warning(message, f"remove {field} from their claims, or {_LEAVE}")


def _of_gangs(objects: Objects) -> Iterator[Finding]:
    gangs: dict[Membership, list[Pod]] = {}
    nesting, listed, unsupported = Nesting(), Listed(objects), dict[str, list[str]]()
    for each in (group for kind in GROUP_KINDS for group in objects.get(kind, {}).values()):
        nesting.update(each, present=True)
    for written in objects[Pod].values():
        terms = terms_of(written, listed)
        if terms.unsupported:
            unsupported.setdefault(terms.unsupported, []).append(written.key)
        if membership := membership_of(pod := terms.amended(written)):
            gangs.setdefault(nesting.top(membership).gang, []).append(pod)
    for field, keys in unsupported.items():
        yield _warning(f"{some_of(keys)} would wait: {field}", _LEAVE)
    for gang, pods in gangs.items():
        kind = gang.convention.kind
        group = objects.get(kind, {}).get(f"{gang.namespace}/{gang.name}") if kind else None
        try:
            group = group and nesting.whole(group)
            read_job(gang, group, pods, listed)
        except JobError as problem:
            message = f"{some_of([pod.key for pod in pods])} would wait: {problem}"
            yield _warning(message, f"mend that, or {_LEAVE}")
