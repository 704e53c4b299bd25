"""Quota that depends on the node: by GPU model, or by one of Kueue's flavours.

A pod on an H100 is charged its GPUs twice, as `nvidia.com/gpu` and as `nvidia.com/gpu@H100`.
Bounds, guarantees and reclaim then treat the second as one more resource. A pending pod is tried
as each flavour that it could take, and is confined to that flavour's nodes meanwhile.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from moorage.objects.node import Taint
from moorage.objects.pod import Pod
from moorage.objects.resources import Resources
from moorage.objects.selectors import Requirement, meets

MODEL_LABEL = "moorage.dev/model-label"
DEFAULT_MODEL_LABEL = "nvidia.com/gpu.product"


class Flavor(NamedTuple):
    name: str
    """What follows the `@`. With none, its pods are charged under the plain names alone."""
    resources: frozenset[str]
    nodes: tuple[Requirement, ...] = ()
    taints: tuple[Taint, ...] = ()
    """A pod must tolerate these to take it."""
    title: str = ""
    """For messages, as in "node(s) were not of the model H100"."""

    def has_node(self, labels: Mapping[str, str]) -> bool:
        return meets(labels, self.nodes)

    def is_tolerated_by(self, pod: Pod) -> bool:
        return all(each.effect == "PreferNoSchedule" or pod.tolerates(each) for each in self.taints)

    def suits_selector_of(self, pod: Pod) -> bool:
        selector = pod.spec.node_selector
        return all(each.accepts(selector[each.key]) for each in self.nodes if each.key in selector)


Group = tuple[Flavor, ...]
"""Flavours of the same resources, in order of preference. A pod takes one of them."""
Choice = tuple[Flavor, ...]
"""One flavour from each group whose resources a pod requests."""


def plain(name: str) -> str:
    """A resource's name without its flavour."""
    return name.partition("@")[0]


def with_flavors(requests: Resources, choice: Choice) -> Resources:
    more = {
        f"{name}@{flavor.name}": amount
        for flavor in choice
        for name, amount in requests.items()
        if flavor.name and name in flavor.resources
    }
    return {**requests, **more} if more else requests


def model_groups(names: Iterable[str], label: str) -> tuple[Group, ...]:
    """From the names that quotas use: each model that is named, then all the others as one."""
    pairs = [name.partition("@") for name in names if "@" in name]
    if not pairs or not label:
        return ()
    resources = frozenset(resource for resource, _, _ in pairs)
    models = tuple(sorted({model for _, _, model in pairs}))
    named = (
        Flavor(model, resources, (Requirement(label, "In", (model,)),), (), f"the model {model}")
        for model in models
    )
    rest = (Requirement(label, "NotIn", models),)
    return ((*named, Flavor("", resources, rest, (), "a model that no quota names")),)
