"""Under which names a pod is charged: its requests, its claims' devices, and its flavours."""

from collections.abc import Mapping
from itertools import islice, product

from moorage.objects.resources import Resources
from moorage.queues import accounts
from moorage.queues.flavors import Choice, Flavor, Group, with_flavors
from moorage.queues.model import Ask

_MAX_CHOICES = 64


def bill(ask: Ask, requests: Resources, flavors: Choice, confined: bool = False) -> None:
    """Change what the ask counts as. If it is charged, so does its charge."""
    ask.requests, ask.flavors, ask.confined = requests, flavors, confined
    resources = with_flavors(requests, flavors + ask.classes)
    if resources == ask.resources:
        return
    if ask.pending:
        more = sum(resources.values()) - sum(ask.resources.values())
        for queue in ask.application.queue.lineage:
            queue.pending += more
    if charged := ask.charged:
        accounts.uncharge(ask)
    ask.resources = resources
    if charged:
        accounts.charge(ask)


def groups_of(ask: Ask) -> list[Group]:
    groups = ask.application.queue.flavors
    return [group for group in groups if not group[0].resources.isdisjoint(ask.requests)]


def choices_for(ask: Ask) -> list[Choice]:
    """The flavours that it may take, the preferred first. None if no node would change a bound."""
    application, pod = ask.application, ask.pod
    leaf, groups = application.queue, groups_of(ask)
    if not groups or ask.admitted:
        return []
    if not (
        (leaf.spec and leaf.spec.flavors)
        or any(queue.guaranteed for queue in leaf.lineage)
        or any("@" in name for account in application.bounded for name in account.max)
    ):
        return []
    open_to = [
        [each for each in group if each.suits_selector_of(pod) and each.is_tolerated_by(pod)]
        or group[:1]
        for group in groups
    ]
    if not leaf.properties.flavors_in_order:
        open_to = [sorted(own, key=lambda each: not _is_owed(ask, each)) for own in open_to]
    return list(islice(product(*open_to), _MAX_CHOICES))


def choice_on(ask: Ask, labels: Mapping[str, str]) -> Choice:
    """The flavours of a pod on this node. Of several that have the node, it takes one with room."""
    choice = []
    for group in groups_of(ask):
        # A pod on none of its queue's flavours must still count as something.
        matching = [each for each in group if each.has_node(labels)] or group[:1]
        preferred = (
            *(each for each in matching if each in ask.flavors),
            *(each for each in matching if matching[1:] and _is_owed(ask, each)),
            *matching,
        )
        choice.append(preferred[0])
    return tuple(choice)


def _is_owed(ask: Ask, flavor: Flavor) -> bool:
    """Whether a guarantee of this flavour would cover the ask."""
    needs = with_flavors(ask.requests, (flavor,))
    own = ask.resources if ask.charged else {}
    for queue in ask.application.queue.lineage:
        if names := [name for name in queue.guaranteed if "@" in name and name in needs]:
            return all(
                queue.staying(name) - own.get(name, 0) + needs[name] <= queue.guaranteed[name]
                for name in names
            )
    return False
