"""Named situations for each default filter, with the verdict and its reason."""

import msgspec
import pytest

from moorage.objects.node import HOSTNAME, ZONE
from tests.support.builders import GPU, node, pod
from tests.support.world import World

FITS = ""
SELECTOR = "node(s) didn't match Pod's node affinity/selector"
PORTS = "node(s) didn't have free ports for the requested pod ports"
TAINT = "node(s) had untolerated taint(s)"
SPREAD = "node(s) didn't match pod topology spread constraints"
WEB = {"app": "web"}


def verdict(objects, candidate, args=None):
    """Why the node `n` is ruled out."""
    config = [{"name": name, "args": each} for name, each in (args or {}).items()]
    engine = World(*objects, profile={"pluginConfig": config}).engine
    row = engine.view.cluster.table.rows["n"]
    rejections = engine.view.judge(candidate).diagnosis.rejections
    return ", ".join(sorted(each.reason for each in rejections if row in each.rows))


def container(cpu, **fields):
    return {"resources": {"requests": {"cpu": str(cpu)}}, **fields}


def sidecar(cpu):
    return container(cpu, restartPolicy="Always")


@pytest.mark.parametrize(
    ("spec", "cpu"),
    [
        ({"containers": [container(1), container(2)]}, 3),
        ({"initContainers": [container(3), container(2)]}, 3),
        ({"initContainers": [sidecar(2)]}, 3),
        ({"initContainers": [sidecar(2), container(2)]}, 4),
        ({"initContainers": [container(2), sidecar(2)]}, 3),
        ({"overhead": {"cpu": "2"}}, 3),
        ({"resources": {"requests": {"cpu": "2"}}, "overhead": {"cpu": "1"}}, 3),
    ],
)
def test_a_pod_needs_exactly_its_size(spec, cpu):
    assert verdict([node("n", cpu)], pod("p", 1, **spec)) == FITS
    assert verdict([node("n", f"{cpu * 1000 - 1}m")], pod("p", 1, **spec)) == "Insufficient cpu"


def port(number, **fields):
    return {"containers": [{"ports": [{"hostPort": number, **fields}]}]}


def needing(*expressions):
    terms = [{"matchExpressions": [each]} for each in expressions]
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
    return pod("p", affinity={"nodeAffinity": required})


def expression(key, operator, *values):
    return {"key": key, "operator": operator, "values": values}


def near(kind, key=HOSTNAME, **fields):
    term = {"labelSelector": {"matchLabels": WEB}, "topologyKey": key, **fields}
    return {"affinity": {kind: {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}}


def spreading(**fields):
    rule = {"maxSkew": 1, "topologyKey": ZONE, "whenUnsatisfiable": "DoNotSchedule", **fields}
    rule["labelSelector"] = {"matchLabels": WEB}
    return pod("p", labels=WEB | {"revision": "2"}, topologySpreadConstraints=[rule])


def tainted(effect):
    return [node("n", taints=[{"key": "gpu", "value": "yes", "effect": effect}])]


def tolerating(**toleration):
    return pod("p", tolerations=[toleration])


PLAIN, EIGHT = [node("n")], [node("n", labels={"cores": "8"})]
SHRINKING = {"containerStatuses": [{"name": "main", "resources": {"requests": {"cpu": "4"}}}]}
ZONES = [node("n", labels={ZONE: "x"}), node("m", labels={ZONE: "y"})]
WEB_HERE = pod("w", on="n", labels=WEB | {"revision": "1"})
NEXT_DOOR = [*ZONES, node("o", labels={ZONE: "x"}), pod("w", on="o", labels=WEB)]
REPELS = "node(s) didn't match pod anti-affinity rules"
ATTRACTS = "node(s) didn't match pod affinity rules"

SITUATIONS = {
    "every shortage is named": (
        PLAIN,
        pod("p", 5, "17Gi", 1),
        f"Insufficient cpu, Insufficient memory, Insufficient {GPU}",
    ),
    "no pod slot": ([node("n", pods=1), pod("q", 0, on="n")], pod("p", 0), "Too many pods"),
    "asking for nothing fits an overfull node": ([*PLAIN, pod("q", 9, on="n")], pod("p", 0), FITS),
    "a finished pod holds nothing": (
        [*PLAIN, pod("q", 4, on="n", status={"phase": "Succeeded"})],
        pod("p"),
        FITS,
    ),
    "a shrinking pod holds its old size": (
        [*PLAIN, pod("q", 1, on="n", status=SHRINKING)],
        pod("p"),
        "Insufficient cpu",
    ),
    "cordoned": ([node("n", unschedulable=True)], pod("p"), "node(s) were unschedulable"),
    "cordon tolerated": ([node("n", unschedulable=True)], tolerating(operator="Exists"), FITS),
    "NoSchedule": (tainted("NoSchedule"), pod("p"), TAINT),
    "NoExecute": (tainted("NoExecute"), pod("p"), TAINT),
    "PreferNoSchedule": (tainted("PreferNoSchedule"), pod("p"), FITS),
    "tolerated": (tainted("NoSchedule"), tolerating(key="gpu", value="yes"), FITS),
    "another value": (tainted("NoSchedule"), tolerating(key="gpu", value="no"), TAINT),
    "another effect": (
        tainted("NoExecute"),
        tolerating(operator="Exists", effect="NoSchedule"),
        TAINT,
    ),
    "a taint is named before a shortage": (tainted("NoSchedule"), pod("p", 99), TAINT),
    "selector": (EIGHT, pod("p", nodeSelector={"cores": "4"}), SELECTOR),
    "NotIn passes a missing label": (PLAIN, needing(expression("cores", "NotIn", "8")), FITS),
    "Gt compares numbers": (EIGHT, needing(expression("cores", "Gt", "10")), SELECTOR),
    "any term will do": (
        EIGHT,
        needing(expression("cores", "DoesNotExist"), expression("cores", "Lt", "10")),
        FITS,
    ),
    "no terms match nothing": (PLAIN, needing(), SELECTOR),
    "the same port": ([*PLAIN, pod("q", on="n", **port(80))], pod("p", **port(80)), PORTS),
    "another protocol": (
        [*PLAIN, pod("q", on="n", **port(80))],
        pod("p", **port(80, protocol="UDP")),
        FITS,
    ),
    "another address": (
        [*PLAIN, pod("q", on="n", **port(80, hostIP="10.0.0.1"))],
        pod("p", **port(80, hostIP="10.0.0.2")),
        FITS,
    ),
    "every address": (
        [*PLAIN, pod("q", on="n", **port(80, hostIP="10.0.0.1"))],
        pod("p", **port(80)),
        PORTS,
    ),
    "too much skew": ([*ZONES, WEB_HERE], spreading(), SPREAD),
    "skew within bounds": ([*ZONES, WEB_HERE], spreading(maxSkew=2), FITS),
    "too few domains": ([ZONES[0], WEB_HERE], spreading(minDomains=2), SPREAD),
    "another revision": ([*ZONES, WEB_HERE], spreading(matchLabelKeys=["revision"]), FITS),
    "no zone": (PLAIN, spreading(), f"{SPREAD} (missing required label)"),
    "repelled in its zone": (NEXT_DOOR, pod("p", **near("podAntiAffinity", ZONE)), REPELS),
    "not repelled from its host": (NEXT_DOOR, pod("p", **near("podAntiAffinity")), FITS),
    "not repelled across namespaces": (
        NEXT_DOOR,
        pod("p", namespace="other", **near("podAntiAffinity", ZONE)),
        FITS,
    ),
    "repelled from any namespace": (
        NEXT_DOOR,
        pod("p", namespace="other", **near("podAntiAffinity", ZONE, namespaceSelector={})),
        REPELS,
    ),
    "repelled by the pod that is there": (
        [*PLAIN, pod("q", on="n", **near("podAntiAffinity"))],
        pod("p", labels=WEB),
        "node(s) didn't satisfy existing pods anti-affinity rules",
    ),
    "nobody to be near": (PLAIN, pod("p", **near("podAffinity")), ATTRACTS),
    "the first of its kind": (PLAIN, pod("p", labels=WEB, **near("podAffinity")), FITS),
    "not the first of its kind": (NEXT_DOOR, pod("p", labels=WEB, **near("podAffinity")), ATTRACTS),
}


@pytest.mark.parametrize("situation", SITUATIONS)
def test_verdicts(situation):
    objects, candidate, reason = SITUATIONS[situation]
    assert verdict(objects, candidate) == reason


@pytest.mark.parametrize(
    "args", [{"ignoredResources": [GPU]}, {"ignoredResourceGroups": ["nvidia.com"]}]
)
def test_an_ignored_resource_is_not_checked(args):
    assert verdict(PLAIN, pod("p", gpu=1), {"NodeResourcesFit": args}) == FITS


def test_a_profile_can_confine_its_pods():
    added = needing(expression("cores", "Exists")).spec.affinity.node_affinity
    args = {"NodeAffinity": {"addedAffinity": msgspec.json.decode(msgspec.json.encode(added))}}
    reason = "node(s) didn't match scheduler-enforced node affinity"
    assert (verdict(PLAIN, pod("p"), args), verdict(EIGHT, pod("p"), args)) == (reason, FITS)
