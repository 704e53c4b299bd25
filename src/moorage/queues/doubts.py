"""Quotas that bound nothing, because no node has what they name."""

from collections.abc import Collection, Iterable, Iterator
from difflib import get_close_matches

from moorage.objects.errors import printable
from moorage.objects.node import Node
from moorage.objects.resource_claims import DeviceClass
from moorage.queues.flavors import plain
from moorage.queues.tree import QueueTree

_MOST = 20


def idle_quotas(
    tree: QueueTree, nodes: Collection[Node], classes: Iterable[DeviceClass]
) -> Iterator[str]:
    """A warning for each such name, with the nearest that would count something."""
    known = {"cpu", "memory", "pods", *(name for each in classes for name in each.quota_names)}
    known.update(name for node in nodes for name in node.status.allocatable)
    label = tree.config.partition.model_label
    models = sorted({node.labels.get(label, "") for node in nodes} - {""})
    idle = [
        (name, where)
        for name, where in tree.quota_names().items()
        if plain(name) not in known or (label and name.partition("@")[2] not in ("", *models))
    ]
    for name, where in idle[:_MOST] if nodes else ():
        resource, _, model = name.partition("@")
        if resource in known:
            problem = f"no node has the label {printable(label)}={printable(model)}"
            meant = [f"{resource}@{each}" for each in _nearest(model, models, 0.3)]
        else:
            problem = f"no node has {printable(resource)}"
            meant = _meant(resource, sorted(known), models)
        hint = f"; did you mean {meant[0]}?" if meant else ""
        yield f"{where}: its quota of {printable(name)} counts nothing, since {problem}{hint}"


def _meant(resource: str, known: list[str], models: list[str]) -> list[str]:
    vendor, _, kind = resource.rpartition("/")
    if f"{vendor}/gpu" in known and (named := _containing(kind, models)) and "gpu" not in kind:
        return [f"{vendor}/gpu@{named[0]}"]
    return get_close_matches(resource[:100], known, n=1)


def _nearest(word: str, known: list[str], cutoff: float) -> list[str]:
    return _containing(word, known) or get_close_matches(word[:100], known, n=1, cutoff=cutoff)


def _containing(word: str, known: list[str]) -> list[str]:
    return [each for each in known if word.lower() in each.lower()]
