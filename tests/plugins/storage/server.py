"""Volumes and devices on a real API server, with the real PV controller."""

import asyncio
import json

from moorage.kube.informer import Informer
from moorage.objects.node import ZONE, Node
from moorage.objects.storage import SELECTED_NODE, PersistentVolume, PersistentVolumeClaim
from moorage.sandbox.manifests import concurrently
from tests.plugins.storage.manifests import flatten

NAMESPACE = {
    "apiVersion": "v1",
    "kind": "Namespace",
    "metadata": {"name": "case", "labels": {"resource.kubernetes.io/admin-access": "true"}},
}
_PROVISIONER = "volume.kubernetes.io/storage-provisioner"


def renamed(manifests, side, case):
    """With the words `side` and `case` replaced wherever they start a name."""
    text = json.dumps(list(flatten(manifests)))
    for word, name in (("side", side), ("case", case)):
        for before in ('"', "'", ":"):
            text = text.replace(f"{before}{word}", f"{before}{name}")
    return json.loads(text)


async def start_provisioner(cluster):
    """Stand in for a CSI driver: make a volume in the zone of each claim's selected node."""
    asked, queue = set(), asyncio.Queue()

    def note(claim):
        wanted = {SELECTED_NODE, _PROVISIONER} <= claim.annotations.keys()
        if wanted and not claim.spec.volume_name and claim.uid not in asked:
            asked.add(claim.uid)
            queue.put_nowait(claim)

    async def work():
        while True:
            claim = await queue.get()
            node = await cluster.client.get(Node, claim.annotations[SELECTED_NODE])
            await cluster.apply(_provisioned(claim, node.labels.get(ZONE)))

    cluster.lifetime.spawn("provisioner", work())
    await (
        Informer(cluster.client, PersistentVolumeClaim, note).start(cluster.lifetime).synced.wait()
    )


def _provisioned(claim, zone):
    name = f"{claim.namespace}-for-{claim.name}"
    rule = {"operator": "In", "values": [zone]} if zone else {"operator": "DoesNotExist"}
    term = {"matchExpressions": [{"key": ZONE, **rule}]}
    spec = {
        "accessModes": claim.spec.access_modes,
        "capacity": claim.spec.resources.requests,
        "claimRef": {"namespace": claim.namespace, "name": claim.name, "uid": claim.uid},
        "csi": {"driver": claim.annotations[_PROVISIONER], "volumeHandle": name},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [term]}},
        "storageClassName": claim.class_name,
    }
    return {
        "apiVersion": "v1",
        "kind": "PersistentVolume",
        "metadata": {"name": name},
        "spec": spec,
    }


async def start_pv_controller(cluster, *others, resync="1s"):
    """After a conflict with our writes, the controller does nothing more until its resync."""
    volumes = {each.name for each in await cluster.client.list(PersistentVolume)}

    async def link(claim):
        # Without the claim's UID in its volume, the controller takes a bound claim for lost.
        if claim.bound and claim.spec.volume_name in volumes:
            patch = {"spec": {"claimRef": {"uid": claim.uid}}}
            await cluster.client.patch(PersistentVolume, claim.spec.volume_name, "", patch)

    await concurrently(link, await cluster.client.list(PersistentVolumeClaim))
    await cluster.start_controllers(
        "persistentvolume-binder-controller",
        *others,
        flags=[f"--pvclaimbinder-sync-period={resync}"],
    )
