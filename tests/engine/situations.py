"""Pods that must wait, and the events that let them in."""

from moorage.objects.kinds import Namespace
from tests.support.builders import make, node, pod

TAINT = {"taints": [{"key": "k", "effect": "NoSchedule"}]}
PORT = {"containers": [{"ports": [{"hostPort": 80}]}]}


def terms(kind, **more):
    term = {"labelSelector": {"matchLabels": {"app": "x"}}, "topologyKey": "kubernetes.io/hostname"}
    return {"affinity": {kind: {"requiredDuringSchedulingIgnoredDuringExecution": [term | more]}}}


def spread():
    rule = {
        "maxSkew": 1,
        "topologyKey": "zone",
        "whenUnsatisfiable": "DoNotSchedule",
        "labelSelector": {"matchLabels": {"app": "x"}},
    }
    return {"labels": {"app": "x"}, "topologySpreadConstraints": [rule]}


X = pod("x", on="a", labels={"app": "x"})
ZONES = [node("a", labels={"zone": "1"}), node("b", 0, labels={"zone": "2"}), X]
# What is there, the pod that must wait, and the event that lets it in.
WAKE_UPS = {
    "node added": ([node("a", 0)], {}, lambda w: w.add(node("b"))),
    "pod deleted": ([node("a", 1), X], {}, lambda w: w.finish("x")),
    "pod finished": ([node("a", 1), X], {}, lambda w: w.edit("x", status={"phase": "Succeeded"})),
    "pod shrunk": ([node("a", 1), X], {}, lambda w: w.add(pod("x", 0, on="a"))),
    "allocatable raised": ([node("a", 0)], {}, lambda w: w.add(node("a"))),
    "taint removed": ([node("a", **TAINT)], {}, lambda w: w.add(node("a"))),
    "toleration added": (
        [node("a", **TAINT)],
        {},
        lambda w: w.add(pod("p", tolerations=[{"operator": "Exists"}])),
    ),
    "uncordoned": ([node("a", unschedulable=True)], {}, lambda w: w.add(node("a"))),
    "node labelled": (
        [node("a")],
        {"nodeSelector": {"k": "v"}},
        lambda w: w.add(node("a", labels={"k": "v"})),
    ),
    "port freed": ([node("a"), pod("x", on="a", **PORT)], PORT, lambda w: w.finish("x")),
    "companion placed": ([node("a")], terms("podAffinity"), lambda w: w.add(X)),
    "rival relabelled": (
        [node("a"), X],
        terms("podAntiAffinity"),
        lambda w: w.add(pod("x", on="a")),
    ),
    "namespace labelled": (
        [node("a"), X],
        terms("podAffinity", namespaceSelector={"matchLabels": {"k": "v"}}),
        lambda w: w.add(make(Namespace, "default", labels={"k": "v"})),
    ),
    "other domain filled": (
        ZONES,
        spread(),
        lambda w: w.add(pod("y", on="b", labels={"app": "x"})),
    ),
    "other domain removed": (ZONES, spread(), lambda w: w.engine.delete(ZONES[1])),
    "gate removed": ([node("a")], {"schedulingGates": [{"name": "g"}]}, lambda w: w.add(pod("p"))),
}
