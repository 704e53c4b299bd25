"""Random nodes, pods, gangs and queues."""

from moorage.jobs.model import DISRUPTION, INTERRUPTIBLE
from moorage.objects.node import HOSTNAME, ZONE
from tests.support import builders as make

LEAVES = ("team.a", "team.b", "c")


def node(rng, name):
    labels = {ZONE: rng.choice("xy"), "disk": rng.choice(["ssd", "hdd"])}
    effect = rng.choice([None] * 6 + ["NoSchedule", "PreferNoSchedule"])
    taints = [{"key": "special", "effect": effect}] if effect else []
    gpu, pods = rng.choice([None, 2, 4]), rng.choice([4, 110, 110])
    return make.node(name, rng.choice([4, 8]), "16Gi", gpu, pods, labels, taints=taints)


def queues(rng, scale):
    def leaf(name, most):
        properties = {
            "preemption.delay": "1s",
            "application.sort.policy": rng.choice(["fifo", "fair"]),
            "moorage.dev/priority-preemption": rng.choice(["true", "false"]),
        }
        resources = {
            "max": {"vcore": rng.randint(4, most) * scale},
            "guaranteed": {"vcore": rng.randint(1, 4) * scale},
        }
        limits = [{"users": ["*"], "maxresources": {"vcore": 4}}] if rng.random() < 0.15 else []
        if by_disk:
            resources["max"]["vcore@ssd"] = (resources["max"]["vcore"] + 1) // 2
            resources["guaranteed"]["vcore@hdd"] = scale
        if resources["max"]["vcore"] // scale % 3 == 0:
            properties["moorage.dev/order"] = "shortest-first"
        if lending and name == "a":
            properties["moorage.dev/lending-limit"] = "vcore=0"
        return {"name": name, "resources": resources, "properties": properties, "limits": limits}

    most = rng.randint(8, 16)
    by_disk, lending = most % 2, most % 3 == 0  # a node's disk stands in for its model of GPU
    team = {"name": "team", "resources": {"max": {"vcore": most * scale}}}
    children = team | {"queues": [leaf("a", most), leaf("b", most)]}, leaf("c", 24)
    memory = {"moorage.dev/usage-half-life": "10m"} if most % 4 < 2 else {}
    return make.queues(*children, properties={"moorage.dev/model-label": "disk", **memory})


def _constraints(rng, labels):
    selector = {"matchLabels": {"app": labels["app"]}}
    term = {"labelSelector": selector, "topologyKey": HOSTNAME}
    required = {"requiredDuringSchedulingIgnoredDuringExecution": [term]}
    spread = {"maxSkew": 1, "topologyKey": ZONE, "labelSelector": selector}
    port = {"ports": [{"hostPort": 80}], "resources": {"requests": {"cpu": "1"}}}
    special = [
        {"nodeSelector": {"disk": "ssd"}},
        {"tolerations": [{"key": "special", "operator": "Exists"}]},
        {"affinity": {"podAntiAffinity": required}},
        {"topologySpreadConstraints": [spread | {"whenUnsatisfiable": "ScheduleAnyway"}]},
        {"containers": [port]},
        {"activeDeadlineSeconds": rng.choice([10, 1000])},
        {"preemptionPolicy": "Never"},
    ]
    return rng.choice(special) if rng.random() < 0.4 else {}


def arrival(rng, name, at):
    """The objects of one job: a pod, a PodGroup and its members, or task groups."""
    labels = make.in_queue(rng.choice(LEAVES), name) | {"app": rng.choice("pqr")}
    common = {"at": at, "priority": rng.choice([0, 0, 10, 100]), "labels": labels}
    cpu, kind = rng.choice([1, 1, 2, 4]), rng.random()
    if kind < 0.65:
        gpu = rng.choice([None, None, 1, 2])
        if kind < 0.15:
            common |= {
                "annotations": {INTERRUPTIBLE: "true"},
                "owner": rng.choice(["Job", "ReplicaSet"]),
            }
        return [make.pod(name, cpu, gpu=gpu, **common, **_constraints(rng, labels))]
    size = rng.randint(2, 4)
    if kind < 0.85:
        key = rng.choice(["required", "preferred", "", ""])
        topology = {f"moorage.dev/{key}-topology": ZONE} if key else {}
        topology |= {DISRUPTION: "single"} if rng.random() < 0.15 else {}
        common |= {"gpu": rng.choice([None, None, 1]), **_constraints(rng, labels)}
        pods = make.members(name, size + rng.choice([0, 0, 1, 3]), cpu=cpu, **common)
        if rng.random() < 0.2:  # a head that is unlike the rest
            pods[0] = make.members(name, 1, cpu=3, **common | {"gpu": None})[0]
        return [make.pod_group(name, size, topology), *pods]
    groups = {"driver": (1, 1), "worker": (size - 1, cpu)}
    policy = f"gangSchedulingStyle=Hard placeholderTimeoutInSeconds={rng.choice([30, 300])}"
    workers = [("worker", cpu)] * rng.choice([0, size - 1, size - 1])
    return [
        make.task_group_member(f"{name}-{index}", name, role, groups, policy, cpu=own, **common)
        for index, (role, own) in enumerate([("driver", 1), *workers])
    ]
