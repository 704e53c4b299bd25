"""The engine's writes other than binds and conditions. Each is safe to repeat."""

import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar, assert_never

from msgspec.structs import replace

from moorage.engine.actions import CreatePod, DeletePod, Evict, FailPod, SetStatus, Write
from moorage.jobs.conventions import BY_KIND
from moorage.jobs.model import GOES_WHOLE
from moorage.kube.client import Client
from moorage.kube.errors import Conflict, Invalid, KubeError, NotFound, may_pass
from moorage.kube.pacing import Backoff
from moorage.kube.times import second_time
from moorage.live.conditions import patch_pending, patch_status
from moorage.live.owners import owner_names_scheduler
from moorage.objects.errors import sendable
from moorage.objects.meta import Object
from moorage.objects.pod import Pod

_TRIES = 4
T = TypeVar("T")


async def write(client: Client, action: Write, *, marked: bool = False) -> bool:
    """Return False if the object had gone or changed. Raises `KubeError` after a few tries."""
    return await _retried(partial(_write_once, client, action, marked))


async def mark(client: Client, action: Evict) -> None:
    """The first half of an eviction. Follow it with a `write` that is told so."""
    await _retried(partial(_mark, client, action))


async def _retried(send: Callable[[], Awaitable[T]]) -> T:
    backoff = Backoff(0.2)
    for _ in range(_TRIES - 1):
        try:
            return await send()
        except KubeError as error:
            if not (may_pass(error) or isinstance(error, Conflict)):
                raise
        await backoff.sleep()
    return await send()


async def _write_once(client: Client, action: Write, marked: bool) -> bool:
    match action:
        case Evict(pod=pod):
            if not marked:
                await _mark(client, action)
            return await _delete(client, pod)
        case DeletePod(pod=pod):
            return await _delete(client, pod)
        case CreatePod(manifest=manifest):
            try:
                await client.create(Pod, manifest)
            except Conflict as error:
                if error.reason != "AlreadyExists":  # such as a race on a ResourceQuota
                    raise
        case FailPod(pod=pod):
            status = {
                "phase": "Failed",
                "reason": action.reason,
                "message": sendable(action.message),
            }
            await patch_pending(client, pod, lambda _: status)
        case SetStatus(guarded=True):
            return await _amend(client, action.target, action.status)
        case SetStatus(target=target, if_owner_names=names):
            if names and not await owner_names_scheduler(client, target, names):
                return False
            await _set_status(client, target, action.status, uid=target.uid)
        case _:
            assert_never(action)
    return True


async def _mark(client: Client, action: Evict) -> None:
    disruption = {
        "type": "DisruptionTarget",
        "status": "True",
        "reason": "PreemptionByScheduler",
        "message": sendable(action.message),
        "observedGeneration": action.pod.metadata.generation,
        "lastTransitionTime": second_time(time.time()),
    }
    # Kubernetes clears a DisruptionTarget after two minutes, and we may be down for longer.
    conditions = [disruption, *([disruption | {"type": GOES_WHOLE}] if action.together else [])]
    with suppress(NotFound, Invalid):  # gone, or a namesake: the deletion finds that too
        await patch_status(client, action.pod, {"conditions": conditions}, uid=action.pod.uid)


async def _delete(client: Client, pod: Pod) -> bool:
    try:
        await client.delete(Pod, pod.name, pod.namespace, uid=pod.uid)
    except (NotFound, Conflict):
        return False
    return True


async def _set_status(client: Client, target: Object, status: object, **guards: str) -> None:
    patch = {"metadata": guards, "status": status}
    send = partial(client.patch, type(target), target.name, target.namespace, patch)
    try:
        await send(subresource="status")
    except NotFound:
        if (convention := BY_KIND.get(type(target))) is None or convention.has_status_subresource:
            raise
        await send()


async def _amend(client: Client, target: Object, status: object) -> bool:
    """A change to fields that we do not read wakes no pod, so it must not cost us the write."""
    with suppress(NotFound):
        now = await client.get(type(target), target.name, target.namespace)
        version = now.metadata.resource_version
        if now == replace(target, metadata=replace(target.metadata, resource_version=version)):
            await _set_status(client, target, status, resourceVersion=version)
            return True
    return False
