"""Whose a PodGroup is while it has no pods: its owner's pod template names the scheduler."""

import logging
from collections.abc import Collection, Iterator
from typing import Any
from urllib.parse import quote

from moorage.kube.client import Client, Manifest
from moorage.kube.decoding import parse
from moorage.kube.errors import Forbidden, NotFound
from moorage.objects.meta import Object, OwnerReference

log = logging.getLogger(__name__)


async def owner_names_scheduler(client: Client, group: Object, names: Collection[str]) -> bool:
    for owner in group.metadata.owner_references:
        try:
            manifest = await _read(client, owner, group.namespace)
        except NotFound:
            continue
        except Forbidden as error:
            log.warning(
                "cannot tell whose PodGroup %s is, so leaving it alone: %s", group.key, error
            )
            continue
        if any(name in names for name in _scheduler_names(manifest.get("spec"))):
            return True
    return False


async def _read(client: Client, owner: OwnerReference, namespace: str) -> Manifest:
    group, _, version = (quote(part, safe="") for part in owner.api_version.rpartition("/"))
    base = f"/apis/{group}/{version}" if group else f"/api/{version}"
    for resource in parse(await client.request("GET", base), Manifest).get("resources", ()):
        if resource["kind"] == owner.kind and "/" not in resource["name"]:
            path = f"{base}/namespaces/{namespace}/{resource['name']}/{quote(owner.name, safe='')}"
            return parse(await client.request("GET", path), Manifest)
    return {}


def _scheduler_names(part: Any) -> Iterator[str]:
    """Each operator keeps its templates somewhere else. Spark's names a `batchScheduler`."""
    if isinstance(part, list):
        for item in part:
            yield from _scheduler_names(item)
    elif isinstance(part, dict):
        for key, value in part.items():
            if key in ("schedulerName", "batchScheduler") and isinstance(value, str):
                yield value
            else:
                yield from _scheduler_names(value)
