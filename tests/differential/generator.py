"""Seeded random clusters, each with pods to be judged on it."""

from dataclasses import dataclass

from tests.differential.dice import (
    Dice,
    manifest,
)
from tests.differential.matching import Selectors
from tests.differential.objects import budget, node, owners_and_services, place, pod, surroundings
from tests.differential.profiles import profile


@dataclass
class Case:
    """`objects` make the cluster. Each of `probes` is judged alone, by the profile it names."""

    objects: list
    probes: list
    profiles: list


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
