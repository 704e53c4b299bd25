"""The engine's writes other than binds and conditions. Each is safe to repeat."""

import time
from contextlib import suppress
from typing import assert_never

from moorage.engine.actions import CreatePod, DeletePod, Evict, FailPod, SetStatus, Write
from moorage.kube.client import Client
from moorage.kube.errors import Conflict, Invalid, KubeError, NotFound, may_pass
from moorage.kube.pacing import Backoff
from moorage.kube.times import second_time
from moorage.live.conditions import patch_pending, patch_status
from moorage.objects.pod import Pod

_TRIES = 4


async def write(client: Client, action: Write) -> bool:
    """Return False if the object had gone or changed. Raises `KubeError` after a few tries."""
    backoff = Backoff(0.2)
    for _ in range(_TRIES - 1):
        try:
            return await _write_once(client, action)
        except KubeError as error:
            if not may_pass(error):
                raise
        await backoff.sleep()
    return await _write_once(client, action)


async def _write_once(client: Client, action: Write) -> bool:
    match action:
        case Evict(pod=pod):
            condition = {
                "type": "DisruptionTarget",
                "status": "True",
                "reason": "PreemptionByScheduler",
                "message": action.message,
                "observedGeneration": pod.metadata.generation,
                "lastTransitionTime": second_time(time.time()),
            }
            with suppress(NotFound, Invalid):  # gone, or a namesake: the deletion finds that too
                await patch_status(client, pod, {"conditions": [condition]}, uid=pod.uid)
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
            status = {"phase": "Failed", "reason": action.reason, "message": action.message}
            await patch_pending(client, pod, lambda _: status)
        case SetStatus(target=target):
            guards = {"uid": target.uid}
            if action.guarded:
                guards["resourceVersion"] = target.metadata.resource_version
            patch = {"metadata": guards, "status": action.status}
            try:
                await client.patch(
                    type(target), target.name, target.namespace, patch, subresource="status"
                )
            except (Conflict, NotFound):
                if not action.guarded:
                    raise
                return False
        case _:
            assert_never(action)
    return True


async def _delete(client: Client, pod: Pod) -> bool:
    try:
        await client.delete(Pod, pod.name, pod.namespace, uid=pod.uid)
    except (NotFound, Conflict):
        return False
    return True
