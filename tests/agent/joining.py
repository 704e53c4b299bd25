"""For agents that have joined a cluster."""

from pathlib import Path

from tests.support.sandbox import eventually

DEPLOY = Path(__file__).parents[2] / "deploy"


async def run(cluster, machine, manifest, cpus=0, **fields):
    """Create a pod, and once the agent has seen it, start its container. Returns its UID."""
    (stored,) = await cluster.apply(manifest)
    metadata = stored["metadata"]
    await eventually(lambda: metadata["uid"] in machine.agent.pods.by_uid)
    fields |= {key: metadata.get(key) for key in ("uid", "annotations", "labels")}
    await machine.runtime.run(f"{metadata['name']}/main", cpus, **fields)
    return metadata["uid"]


async def evicted(cluster):
    """The grace period of each pod that is leaving."""
    listed = (each["metadata"] for each in (await cluster.get("/api/v1/pods"))["items"])
    return {m["name"]: m["deletionGracePeriodSeconds"] for m in listed if "deletionTimestamp" in m}
