"""The ConfigMap that carries past use and past run times from one scheduler to the next.

Each scheduler name has a key of its own, so that several can share a namespace.
"""

import logging

import msgspec

from moorage.kube.client import Client
from moorage.kube.errors import KubeError, NotFound
from moorage.objects.kinds import ConfigMap
from moorage.queues.memory import Memory

log = logging.getLogger(__name__)

NAME = "moorage-usage"
VERSION = 1


class TooNew(KubeError):
    """A later release stored it. It must be left as it is."""


class _Versioned(msgspec.Struct):
    version: int


async def read_memory(client: Client, namespace: str, scheduler: str) -> Memory | None:
    """None if nothing usable is stored. Raises KubeError if that cannot be told."""
    try:
        text = (await client.get(ConfigMap, NAME, namespace)).data[f"{scheduler}.json"]
        if (version := msgspec.json.decode(text, type=_Versioned).version) != VERSION:
            raise TooNew(f"it has version {version}, and this release knows only {VERSION}")
        return msgspec.json.decode(text, type=Memory)
    except (NotFound, KeyError):
        return None
    except (msgspec.DecodeError, RecursionError) as error:
        log.warning("ignoring the damaged ConfigMap %s/%s: %s", namespace, NAME, error)
        return None


async def write_memory(client: Client, namespace: str, scheduler: str, memory: Memory) -> int:
    """Returns the size in bytes."""
    fields = {"at": memory.at, "usage": memory.usage, "runTimes": memory.run_times}
    text = msgspec.json.encode({"version": VERSION, **fields}).decode()
    manifest = {
        "metadata": {"name": NAME, "namespace": namespace},
        "data": {f"{scheduler}.json": text},
    }
    await client.apply(ConfigMap, manifest, f"moorage-{scheduler}"[:128])
    return len(text)
