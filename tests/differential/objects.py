"""Random nodes, pods and their surroundings, which the API server accepts."""

from moorage.objects.node import HOSTNAME
from tests.differential.dice import (
    CPUS,
    EFFECTS,
    FPGA,
    GPU,
    HUGEPAGES,
    IMAGES,
    MEMORIES,
    NAMESPACES,
    NATIVE,
    NODE_IMAGES,
    NODE_LABELS,
    OTHER_REQUESTS,
    OVERHEAD,
    POD_LABELS,
    PRIORITIES,
    manifest,
    present,
)


def node(dice, name):
    labels = dice.labels(NODE_LABELS, 0.87)
    if not dice.odds("no hostname", 0.05):
        labels[HOSTNAME] = "shared" if dice.odds("shared hostname", 0.06) else name
    allocatable = {
        "cpu": dice.choice(["3900m", "8", "16", "31"]),
        "memory": dice.choice(["7800Mi", "16Gi", "33G", "64Gi"]),
        "pods": "3" if dice.odds("few pods", 0.1) else "110",
    }
    if dice.odds("no memory", 0.02):
        del allocatable["memory"]
    extras = {"ephemeral-storage": "20Gi", GPU: "8", FPGA: "3", NATIVE: "5", HUGEPAGES: "1Gi"}
    allocatable |= {key: value for key, value in extras.items() if not dice.odds("bare", 0.25)}
    kinds = [(key, effect) for key in ("dedicated", "spot") for effect in EFFECTS]
    taints = [
        {"key": key, "effect": effect, "value": dice.choice(["", "x"])}
        for key, effect in kinds
        if dice.odds(effect, 0.2 if effect == "PreferNoSchedule" else 0.04)
    ]
    # Nodes disagree about an image's size, so that it matters which is seen first.
    images = [
        {"names": [image], "sizeBytes": dice.randint(5, 3000) << 20}
        for image in dice.some(NODE_IMAGES, 0, 4)
    ]
    spec = {"taints": taints, "unschedulable": dice.odds("cordon", 0.06)}
    status = {"capacity": allocatable, "allocatable": allocatable, "images": images}
    return manifest("v1", "Node", name, labels=labels, spec=spec, status=status)


def requests(dice):
    amounts = {"cpu": CPUS, "memory": MEMORIES}
    found = dice.labels(amounts, 0.72)
    for name, choices in OTHER_REQUESTS.items():
        # Huge pages are refused unless cpu or memory is requested too.
        if dice.odds(name, 0.06) and (name != HUGEPAGES or {*found} & {*amounts}):
            found[name] = dice.choice(choices)
    if dice.odds("giant", 0.015):
        found["cpu"] = "20"
    return found


def container(dice, name, port_numbers):
    wanted = requests(dice)
    resources = {
        "requests": wanted,
        "limits": {key: wanted[key] for key in (GPU, FPGA, HUGEPAGES) if key in wanted},
    }
    if dice.odds("limits only", 0.05):
        resources = {"limits": wanted}
    ports = []
    if port_numbers and dice.odds("ports", 0.15):
        address = dice.choice(["", "0.0.0.0", "10.0.0.1", "10.0.0.2", "::"])
        protocol = dice.choice(["TCP", "TCP", "UDP"])
        number = port_numbers.pop()
        ports = [{"containerPort": 80, "hostPort": number, "hostIP": address, "protocol": protocol}]
    return {"name": name, "image": dice.choice(IMAGES), "resources": resources, "ports": ports}


def pod_size(dice):
    ports = dice.some([0, 80, 443], 3, 3)
    spec = {"containers": [container(dice, f"c{i}", ports) for i in range(dice.choice([1, 1, 2]))]}
    if dice.odds("init", 0.25):
        spec["initContainers"] = [
            container(dice, f"i{i}", ports) | dice.choice([{}, {"restartPolicy": "Always"}])
            for i in range(dice.randint(1, 3))
        ]
    if dice.odds("overhead", 0.1):
        spec["runtimeClassName"] = "heavy"
    if dice.odds("pod level", 0.12):
        _add_pod_level_requests(dice, spec)
    return spec


def _add_pod_level_requests(dice, spec):
    """The containers shrink, because a pod's own request must cover theirs."""
    small = {"cpu": ["0", "50m"], "memory": ["0", "32Mi"]}
    for each in spec["containers"] + spec.get("initContainers", []):
        each["resources"] = {"requests": dice.labels(small, 0.5)}
    large = {"cpu": ["300m", "2"], "memory": ["200Mi", "2Gi"]}
    own = {name: dice.choice(large[name]) for name in dice.some(large)}
    spec["resources"] = {"requests": own}
    if dice.odds(HUGEPAGES, 0.2):
        spec["resources"] = {"requests": own | {HUGEPAGES: "128Mi"}, "limits": {HUGEPAGES: "128Mi"}}


def pod(dice, selectors, name, owners, *, placed):
    """Placed pods have fewer hard rules, or they would shut every probe out."""
    hard = 0.2 if placed else 0.4
    affinity = {
        "nodeAffinity": dice.maybe(
            "node affinity", 0.35, lambda: selectors.node_affinity(may_be_malformed=True)
        ),
        "podAffinity": dice.maybe("affinity", 0.25, lambda: selectors.pod_affinity("near", 0.4)),
        "podAntiAffinity": dice.maybe("anti", 0.25, lambda: selectors.pod_affinity("far", hard)),
    }
    rules = {
        "affinity": present(affinity),
        "nodeSelector": dice.maybe("node selector", 0.12, lambda: dice.labels(NODE_LABELS, 0.1)),
        "tolerations": dice.maybe("tolerations", 0.4, lambda: dice.several(selectors.toleration)),
        "topologySpreadConstraints": dice.maybe("spread", 0.35, selectors.spread_constraints),
    }
    namespace = dice.choice(["red", "red", "red", *NAMESPACES])
    labels = dice.labels(POD_LABELS, 0.8)
    made = manifest("v1", "Pod", name, namespace, labels, spec=pod_size(dice) | present(rules))
    if dice.odds("owned", 0.4):
        owner = dice.choice(owners)
        made["metadata"]["ownerReferences"] = [
            {
                "apiVersion": owner["apiVersion"],
                "kind": owner["kind"],
                "name": owner["metadata"]["name"],
                "uid": "not-compared",
                "controller": not dice.odds("mere owner", 0.1),
            }
        ]
    return made


def place(dice, made, node_name, started_minute):
    """Put a pod on a node, whether or not it fits, perhaps resizing or finished."""
    spec = made["spec"]
    spec["nodeName"] = node_name
    hours, minutes = divmod(started_minute, 60)
    status = made["status"] = {
        "phase": dice.choice(["Succeeded", "Failed"]) if dice.odds("done", 0.04) else "Running",
        "startTime": f"2025-01-01T{hours:02}:{minutes:02}:00Z",
    }
    if dice.odds("resize", 0.15):
        for field in ("containers", "initContainers"):
            statuses = [_resized(dice, each) for each in spec.get(field, [])]
            status[f"{field[:-1]}Statuses"] = statuses
        if reason := dice.choice([None, "Infeasible", "Deferred"]):
            status["conditions"] = [
                {"type": "PodResizePending", "status": "True", "reason": reason}
            ]
    return made


def _resized(dice, of):
    amounts = {"cpu": CPUS, "memory": MEMORIES}
    return present(
        {
            "name": of["name"],
            "image": of["image"],
            "resources": dice.maybe(
                "applied", 0.8, lambda: {"requests": dice.labels(amounts, 0.8)}
            ),
            "allocatedResources": dice.labels(amounts, 0.5),
        }
    )


def owners_and_services(dice):
    made = []
    for api_version, kind in [
        ("v1", "ReplicationController"),
        ("apps/v1", "ReplicaSet"),
        ("apps/v1", "StatefulSet"),
    ]:
        labels = {key: dice.choice(POD_LABELS[key]) for key in dice.some(POD_LABELS)}
        selector = labels
        if api_version != "v1":
            expressions = [{"key": k, "operator": "In", "values": [v]} for k, v in labels.items()]
            selector = dice.choice([{"matchLabels": labels}, {"matchExpressions": expressions}])
        containers = [{"name": "main", "image": "base"}]
        template = {"metadata": {"labels": labels}, "spec": {"containers": containers}}
        spec = {"selector": selector, "template": template}
        made.append(manifest(api_version, kind, kind.lower(), "red", spec=spec))
    for index in range(dice.randint(0, 4)):
        spec = {"clusterIP": "None", "selector": dice.labels(POD_LABELS, 0.4)}
        namespace = dice.choice(["red", *NAMESPACES])
        made.append(manifest("v1", "Service", f"service-{index}", namespace, spec=spec))
    return made


def surroundings():
    return [
        *(manifest("v1", "Namespace", name, labels=labels) for name, labels in NAMESPACES.items()),
        *(
            manifest("scheduling.k8s.io/v1", "PriorityClass", name, value=value)
            for name, value in PRIORITIES.items()
        ),
        manifest(
            "node.k8s.io/v1", "RuntimeClass", "heavy", handler="vm", overhead={"podFixed": OVERHEAD}
        ),
    ]


def budget(dice, selectors, name, pod_names):
    spec = present({"maxUnavailable": 1, "selector": selectors.label_selector()})
    if dice.odds("null selector", 0.1):
        del spec["selector"]
    status = {
        "disruptionsAllowed": dice.choice([0, 0, 1, 2]),
        "disruptedPods": dict.fromkeys(dice.some(pod_names, 0, 3), "2025-01-02T00:00:00Z"),
    }
    namespace = dice.choice(["red", "red", "green"])
    return manifest("policy/v1", "PodDisruptionBudget", name, namespace, spec=spec, status=status)
