"""Seeded random clusters, pods and scheduler profiles that the API server accepts.

Vocabularies are tiny, so that selectors, ports and domains collide all the time. Each cluster
draws its own odds for every feature: some are nearly plain, and others lean hard on one rule.
"""

import random
from collections import defaultdict
from dataclasses import dataclass

from moorage.objects.node import HOSTNAME, ZONE

NAMESPACES = {"red": {"team": "a"}, "green": {"team": "b", "tier": "gold"}, "blue": {}}
POD_LABELS = {"app": ["web", "db"], "rev": ["1", "2"], "role": ["main", ""]}
NODE_LABELS = {
    ZONE: ["a", "b", "c"],
    "rack": ["r1", "r2", "r3", "r4", ""],
    "disk": ["ssd", "hdd"],
    "generation": ["3", "05", "12", "old"],
}
TOPOLOGY_KEYS = [HOSTNAME, ZONE, "rack"]
IMAGES = ["base", "base:latest", "base:2", "registry:5000/tool", "model@sha256:ab", "docker.io/x:1"]
NODE_IMAGES = [
    "base",
    "base:latest",
    "base:2",
    "registry:5000/tool:latest",
    "model@sha256:ab",
    "x:1",
]
GPU, FPGA, NATIVE = "example.com/gpu", "vendor.io/fpga", "test.kubernetes.io/slot"
HUGEPAGES = "hugepages-2Mi"
EFFECTS = ["NoSchedule", "NoExecute", "PreferNoSchedule"]
PRIORITIES = {"negative": -10, "low": 10, "medium": 500, "high": 1000, "top": 1_000_000_000}
OVERHEAD = {"cpu": "250m", "memory": "120Mi"}

CPUS = ["0", "0.1m", "100m", "250m", "333m", "0.5", "1", "1500m", "3"]
MEMORIES = ["0", "1500m", "64Mi", "129e6", "500M", "1Gi", "1.5Gi", "3Gi"]
OTHER_REQUESTS = {
    "ephemeral-storage": ["0", "1Gi", "7Gi"],
    GPU: ["0", "1", "2", "4"],
    FPGA: ["1", "2"],
    NATIVE: ["1", "3"],
    HUGEPAGES: ["64Mi", "256Mi"],
}


@dataclass
class Case:
    """`objects` make the cluster. Each of `probes` is judged alone, by the profile it names."""

    objects: list
    probes: list
    profiles: list


def manifest(api_version, kind, name, namespace=None, labels=None, **fields):
    metadata = present({"name": name, "namespace": namespace, "labels": labels})
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata, **fields}


def present(fields):
    return {name: value for name, value in fields.items() if value is not None}


class Dice(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        self._leanings = defaultdict(lambda: self.choice([0.2, 1, 1, 1, 2.5]))

    def odds(self, feature, usual):
        return self.random() < min(usual * self._leanings[feature], 0.9)

    def maybe(self, feature, usual, make):
        return make() if self.odds(feature, usual) else None

    def some(self, choices, least=1, most=2):
        return self.sample(list(choices), self.randint(least, min(most, len(choices))))

    def several(self, make, least=1, most=2):
        return [make() for _ in range(self.randint(least, most))]

    def labels(self, vocabulary, usual):
        return {
            key: self.choice(values)
            for key, values in vocabulary.items()
            if not self.odds(f"no {key}", 1 - usual)
        }


class Selectors:
    """Everything in a pod or profile that picks out nodes or pods."""

    def __init__(self, dice, node_names):
        self.dice = dice
        self.node_names = node_names

    def expression(self, vocabulary):
        dice = self.dice
        key = dice.choice(list(vocabulary))
        operator = dice.choice(["In", "In", "NotIn", "Exists", "DoesNotExist"])
        values = dice.some(vocabulary[key]) if operator.endswith("In") else None
        return present({"key": key, "operator": operator, "values": values})

    def label_selector(self, vocabulary=POD_LABELS):
        dice = self.dice
        if dice.odds("empty selector", 0.08):
            return {}
        key = dice.choice(list(vocabulary))
        pairs = {"matchLabels": {key: dice.choice(vocabulary[key])}}
        expressions = {"matchExpressions": dice.several(lambda: self.expression(vocabulary))}
        return dice.choice([pairs, pairs, pairs, expressions, pairs | expressions])

    def node_term(self, *, may_be_malformed=False):
        dice = self.dice
        if dice.odds("empty term", 0.05):
            return {}
        expressions, fields = [], []
        if dice.odds("match fields", 0.25):
            fields = dice.several(self.name_field)
        if not fields or dice.odds("fields and labels", 0.3):
            expressions = dice.several(lambda: self.expression(NODE_LABELS))
        if dice.odds("numbers", 0.15):
            bound = dice.choice(["4", "5", "012", *["many"] * may_be_malformed])
            comparison = {"key": "generation", "operator": dice.choice(["Gt", "Lt"])}
            expressions = [*expressions[1:], comparison | {"values": [bound]}]
        return {"matchExpressions": expressions, "matchFields": fields}

    def name_field(self):
        operator = self.dice.choice(["In", "In", "NotIn"])
        name = self.dice.choice([*self.node_names, "missing"])
        return {"key": "metadata.name", "operator": operator, "values": [name]}

    def node_affinity(self, *, may_be_malformed=False):
        dice = self.dice

        def required():
            terms = dice.several(lambda: self.node_term(may_be_malformed=may_be_malformed), most=3)
            return {"nodeSelectorTerms": terms}

        def preferred():
            return dice.several(
                lambda: {"weight": dice.randint(1, 100), "preference": self.node_term()}, most=3
            )

        return _during_scheduling(
            dice.maybe("required nodes", 0.45, required),
            dice.maybe("preferred nodes", 0.7, preferred),
        )

    def pod_term(self):
        dice = self.dice
        selector = None if dice.odds("null selector", 0.04) else self.label_selector()
        term = {
            "labelSelector": selector,
            "topologyKey": dice.choice(TOPOLOGY_KEYS),
            "namespaces": dice.maybe("namespaces", 0.2, lambda: dice.some(NAMESPACES)),
            "namespaceSelector": dice.maybe(
                "namespace selector",
                0.3,
                lambda: self.label_selector({"team": ["a", "b"], "tier": ["gold"]}),
            ),
        }
        field = dice.choice(["matchLabelKeys", "mismatchLabelKeys"])
        return present(term | {field: self.label_keys(selector)})

    def label_keys(self, selector):
        if selector is None or not self.dice.odds("label keys", 0.2):
            return None
        used = {*selector.get("matchLabels", {})}
        used |= {each["key"] for each in selector.get("matchExpressions", [])}
        return [key for key in self.dice.some(POD_LABELS) if key not in used] or None

    def pod_affinity(self, feature, required_odds):
        dice = self.dice

        def weighted():
            return {"weight": dice.randint(1, 100), "podAffinityTerm": self.pod_term()}

        return _during_scheduling(
            dice.maybe(f"required {feature}", required_odds, lambda: dice.several(self.pod_term)),
            dice.maybe(f"preferred {feature}", 0.7, lambda: dice.several(weighted)),
        )

    def spread_constraints(self, *, with_selector=True):
        dice = self.dice
        kinds = [
            (key, when) for key in TOPOLOGY_KEYS for when in ("DoNotSchedule", "ScheduleAnyway")
        ]
        constraints = []
        for key, when in dice.some(kinds, most=3):
            constraint = {
                "topologyKey": key,
                "whenUnsatisfiable": when,
                "maxSkew": dice.choice([1, 1, 1, 2, 4]),
                "nodeAffinityPolicy": dice.choice([None, "Honor", "Ignore"]),
                "nodeTaintsPolicy": dice.choice([None, "Honor", "Ignore"]),
            }
            if when == "DoNotSchedule":
                constraint["minDomains"] = dice.maybe("domains", 0.3, lambda: dice.randint(1, 5))
            if with_selector and not dice.odds("null selector", 0.04):
                selector = constraint["labelSelector"] = self.label_selector()
                constraint["matchLabelKeys"] = self.label_keys(selector)
            constraints.append(present(constraint))
        return constraints

    def toleration(self):
        dice = self.dice
        key = dice.choice(
            ["", "dedicated", "dedicated", "spot", "node.kubernetes.io/unschedulable"]
        )
        operator = dice.choice(["Exists", "Equal", ""]) if key else "Exists"
        toleration = {"key": key, "operator": operator, "effect": dice.choice(["", "", *EFFECTS])}
        if operator != "Exists":
            toleration["value"] = dice.choice(["", "x", "y"])
        if toleration["effect"] == "NoExecute":
            toleration["tolerationSeconds"] = 0
        return toleration


def _during_scheduling(required, preferred):
    return present(
        {
            "requiredDuringSchedulingIgnoredDuringExecution": required,
            "preferredDuringSchedulingIgnoredDuringExecution": preferred,
        }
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


def scoring_strategy(dice):
    names = ["cpu", "memory", "ephemeral-storage", GPU, NATIVE, HUGEPAGES]
    strategy = {
        "type": dice.choice(["LeastAllocated", "MostAllocated", "RequestedToCapacityRatio"]),
        "resources": [{"name": n, "weight": dice.randint(1, 100)} for n in dice.some(names, 0, 5)],
    }
    if strategy["type"] == "RequestedToCapacityRatio":
        shape = [
            {"utilization": utilization, "score": dice.randint(0, 10)}
            for utilization in sorted(dice.some([0, 7, 30, 55, 80, 100], 1, 4))
        ]
        strategy["requestedToCapacityRatio"] = {"shape": shape}
    return strategy


def profile(dice, selectors, name):
    balanced = dice.some(["cpu", "memory", "ephemeral-storage", GPU, HUGEPAGES], 1, 5)
    defaults = dice.choice([[], *[selectors.spread_constraints(with_selector=False)] * 4])
    args = {
        "NodeResourcesFit": {
            "scoringStrategy": scoring_strategy(dice),
            "ignoredResources": dice.some([GPU, NATIVE, "cpu"], 0, 1),
            "ignoredResourceGroups": dice.some(["vendor.io", "test.kubernetes.io"], 0, 1),
        },
        "NodeResourcesBalancedAllocation": {"resources": [{"name": n} for n in balanced]},
        "NodeAffinity": {"addedAffinity": selectors.node_affinity()},
        "PodTopologySpread": {"defaultingType": "List", "defaultConstraints": defaults},
        "InterPodAffinity": {
            "hardPodAffinityWeight": dice.choice([0, 1, 37, 100]),
            "ignorePreferredTermsOfExistingPods": dice.choice([False, True]),
        },
    }
    scorers = [*args, "TaintToleration", "ImageLocality"]
    filters = ["TaintToleration", "NodePorts", "NodeResourcesFit", "InterPodAffinity"]

    def weighted():
        return [{"name": n, "weight": dice.choice([0, 2, 7])} for n in dice.some(scorers, 0, 2)]

    plugins = {
        "multiPoint": {"enabled": weighted()},
        "score": {"enabled": weighted()},
        "filter": {"enabled": [{"name": name} for name in dice.some(filters, 0, 2)]},
    }
    if dice.odds("disabled", 0.3):
        # kube-scheduler fails every pod if a plugin filters or scores without its earlier points.
        listed = {each["name"] for point in plugins.values() for each in point["enabled"]}
        unlisted = [name for name in scorers if name not in listed]
        plugins[dice.choice(["multiPoint", "score"])]["disabled"] = [
            {"name": dice.choice(unlisted)}
        ]
    config = [{"name": name, "args": args[name]} for name in dice.some(args, 2, 5)]
    return {"schedulerName": name, "plugins": plugins, "pluginConfig": config}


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


def placement_case(seed, probe_count=60):
    """Every pod has priority 0, so nothing is ever preempted."""
    dice = Dice(seed)
    names = [f"n{index:02}" for index in range(dice.choice([2, 5, 8, 12, 14]))]
    selectors = Selectors(dice, names)
    others = owners_and_services(dice)
    owners = [
        *others[:3],
        manifest("batch/v1", "Job", "job"),
        manifest("apps/v1", "ReplicaSet", "x"),
    ]
    placed = [
        place(
            dice,
            pod(dice, selectors, f"p{i}", owners, placed=True),
            dice.choice([*names, "gone"]),
            i,
        )
        for i in range(dice.randint(len(names), 3 * len(names)))
    ]
    for each in placed:
        if dice.odds("terminating", 0.08):
            each["metadata"]["deletionTimestamp"] = "2025-01-02T00:00:00Z"
    profiles = [{"schedulerName": "default-scheduler"}]
    profiles += [profile(dice, selectors, f"profile-{index}") for index in range(4)]
    probes = [pod(dice, selectors, f"probe-{i}", owners, placed=False) for i in range(probe_count)]
    for probe in probes:
        probe["spec"]["schedulerName"] = dice.choice([profiles[0], *profiles])["schedulerName"]
    nodes = [node(dice, name) for name in names]
    return Case([*surroundings(), *others, *nodes, *placed], probes, profiles)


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


def preemption_case(seed, probe_count=30):
    """A nearly full cluster. No two pods start together, so one choice of victims is right.

    None is terminating: Moorage waits for such a pod's room where kube-scheduler may evict others.
    """
    dice = Dice(seed)
    names = [f"n{index:02}" for index in range(dice.choice([1, 3, 6, 9]))]
    selectors = Selectors(dice, names)
    owners = [manifest("batch/v1", "Job", "job")]
    classes = dice.some(["negative", "low", "medium", "high", ""], 2, 5)
    minutes = dice.sample(range(1440), 1440)
    nodes, placed = [node(dice, name) for name in names], []
    for each in nodes:
        each["status"]["allocatable"]["cpu"] = "8"
        free_milli = 8000
        while free_milli >= 1000:
            milli = min(dice.choice([500, 1000, 2000, 3000, 4000]), free_milli)
            free_milli -= milli
            made = pod(dice, selectors, f"p{len(placed)}", owners, placed=True)
            _resize(made, milli, dice.choice(classes))
            placed.append(place(dice, made, each["metadata"]["name"], minutes.pop()))
    pod_names = [each["metadata"]["name"] for each in placed]
    budgets = [budget(dice, selectors, f"b{i}", pod_names) for i in range(dice.randint(0, 4))]
    probes = [pod(dice, selectors, f"probe-{i}", owners, placed=False) for i in range(probe_count)]
    for probe in probes:
        milli = dice.choice([100, 1000, 2000, 3500, 6000])
        _resize(probe, milli, dice.choice(["low", "medium", "high", "top", "top", "polite"]))
    polite = manifest(
        "scheduling.k8s.io/v1", "PriorityClass", "polite", value=2000, preemptionPolicy="Never"
    )
    objects = [*surroundings(), polite, *nodes, *placed, *budgets]
    return Case(objects, probes, [{"schedulerName": "default-scheduler"}])


def _resize(made, cpu_milli, priority_class):
    spec = made["spec"]
    for field in ("initContainers", "resources"):
        spec.pop(field, None)
    del spec["containers"][1:]
    resources = spec["containers"][0]["resources"]
    resources.setdefault("requests", {})["cpu"] = f"{cpu_milli}m"
    resources.get("limits", {}).pop("cpu", None)
    spec["priorityClassName"] = priority_class
