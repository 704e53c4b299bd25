"""kube-scheduler and Moorage each get a copy of every case, and must leave them alike.

Compared are each pod's node or message, each claim's volume, and each ResourceClaim's allocation,
reservations and finalizers. STORAGE_SEEDS=first:last chooses other random cases.
"""

import json
import os
import re
from collections import defaultdict
from itertools import zip_longest

from moorage.objects.storage import SELECTED_NODE
from moorage.sandbox.manifests import concurrently
from tests.plugins.storage.cases import CASES, is_as_expected
from tests.plugins.storage.generator import device_case, volume_case
from tests.plugins.storage.manifests import nodes
from tests.plugins.storage.server import NAMESPACE, renamed, start_provisioner, start_pv_controller
from tests.support.live import settings
from tests.support.sandbox import eventually

SIDES = ("peer", "ours")
SEEDS = range(*map(int, os.environ.get("STORAGE_SEEDS", "0:3").split(":")))


async def _set_up(cluster, cases):
    limits = defaultdict(list)

    async def create(manifests):
        for each in manifests:
            if each["kind"] == "CSINode":
                limits[each["metadata"]["name"]] += each["spec"]["drivers"]
            else:
                await cluster.apply(each)

    copies = [renamed(nodes(), side, "") for side in SIDES] + [
        renamed([NAMESPACE, case.objects], side, f"{side}{number}")
        for number, case in enumerate(cases)
        for side in SIDES
    ]
    await concurrently(create, copies)
    for name, drivers in limits.items():
        kind = {"apiVersion": "storage.k8s.io/v1", "kind": "CSINode"}
        await cluster.apply(kind | {"metadata": {"name": name}, "spec": {"drivers": drivers}})


def _of_pod(pod):
    messages = [each.get("message", "") for each in pod["status"].get("conditions", [])]
    mappings = pod["status"].get("extendedResourceClaimStatus", {}).get("requestMappings")
    return pod["spec"].get("nodeName", "") + str(mappings or "") or "".join(messages)


def _of_volume_claim(claim):
    return claim["spec"].get("volumeName"), claim["metadata"].get("annotations", {}).get(
        SELECTED_NODE
    )


def _of_device_claim(claim):
    status = claim.get("status", {})
    consumers = sorted(each["name"] for each in status.get("reservedFor", []))
    allocation = status.get("allocation")
    for result in allocation["devices"]["results"] if allocation else ():
        result.pop("tolerations", None)  # which kube-scheduler copies here only after 1.34
    return allocation, consumers, allocation and claim["metadata"].get("finalizers"), claim["spec"]


_COMPARED = {
    "/api/v1/pods": _of_pod,
    "/api/v1/persistentvolumeclaims": _of_volume_claim,
    "/apis/resource.k8s.io/v1/resourceclaims": _of_device_claim,
}


async def _differences(cluster, names, path):
    seen = defaultdict(lambda: dict.fromkeys(SIDES))
    for item in (await cluster.get(path))["items"]:
        side, number = re.fullmatch(r"(\D+)(\d+)", item["metadata"]["namespace"]).groups()
        name = item["metadata"]["name"].partition("-extended-resources-")[0]
        key = names[int(number)], path.rpartition("/")[2], name
        seen[key][side] = json.dumps(_COMPARED[path](item), sort_keys=True).replace(side, "side")
    return [
        f"{key}\n  peer {each['peer']}\n  ours {each['ours']}"
        for key, each in seen.items()
        if each["peer"] != each["ours"] or each["peer"] == '""'
    ]


async def _settle(cluster, names):
    async def alike():
        for path in _COMPARED:
            differences = await _differences(cluster, names, path)
            assert not differences, "\n".join(differences)
        return True

    await eventually(alike, pause=0.5)  # these lists are large


def _surprises(pods, wave):
    for number, (manifest, expected) in enumerate(step or (None, None) for step in wave):
        if expected is not None:
            pod = pods[f"peer{number}/{manifest['metadata']['name']}"]
            outcome = pod.spec.node_name or pod.condition("PodScheduled").message
            outcome = outcome.removeprefix("peer-").replace(f"peer{number}-", "case-")
            if not is_as_expected(outcome, expected):
                yield pod.key, outcome, expected


async def test_both_schedulers_leave_every_case_alike(cluster, tmp_path):
    cases = CASES | {
        f"{make.__name__} {seed}": make(seed)
        for seed in SEEDS
        for make in (volume_case, device_case)
    }
    await _set_up(cluster, cases.values())
    await start_pv_controller(cluster, resync="3s")
    await start_provisioner(cluster)
    shape = [{"utilization": 0, "score": 10}, {"utilization": 100, "score": 0}]
    profile = {
        "schedulerName": "peer",
        "pluginConfig": [{"name": "VolumeBinding", "args": {"shape": shape}}],
    }
    gates = await cluster.plane.device_gates("kube-scheduler")
    gates.append("--feature-gates=StorageCapacityScoring=true")
    await cluster.plane.start_kube_scheduler(cluster.lifetime, {"profiles": [profile]}, flags=gates)
    # Scoring by a claim's alternatives came after 1.34.
    profile["plugins"] = {"score": {"disabled": [{"name": "DynamicResources"}]}}
    (tmp_path / "config.json").write_text(json.dumps(settings(profiles=[profile])))
    await cluster.run_moorage("--scheduler-name", "ours", "--config", tmp_path / "config.json")
    for wave in zip_longest(*(case.steps for case in cases.values())):
        await cluster.apply_many(
            manifest
            for number, step in enumerate(wave)
            for side in SIDES
            for manifest in renamed([step[0]] if step else [], side, f"{side}{number}")
        )
        await _settle(cluster, list(cases))
        pods = await cluster.pods()
        assert not list(_surprises(pods, wave)), "they agree, but the case did not get to its point"
        # Left there, they would race the next wave for whatever it frees.
        waiting = [key for key, each in pods.items() if not each.spec.node_name]
        await concurrently(cluster.delete_pod, waiting)
