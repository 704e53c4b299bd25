"""Volcano's HyperNodes, read as one made-up node label for each tier."""

from collections.abc import Callable, Iterable
from contextlib import suppress

from msgspec.structs import replace

from moorage.jobs.convention import Lookup
from moorage.jobs.model import JobError
from moorage.objects.errors import printable
from moorage.objects.meta import Int32, Object, Part
from moorage.objects.node import Node
from moorage.objects.patterns import Pattern, compile_pattern
from moorage.objects.pod_parts import Named
from moorage.objects.selectors import LabelSelector

_LABEL = "topology.volcano.sh/tier-"


class RegexMatch(Part, frozen=True):
    pattern: str = ""


class MemberSelector(Part, frozen=True):
    exact_match: Named | None = None
    regex_match: RegexMatch | None = None
    label_match: LabelSelector | None = None


class HyperNodeMember(Part, frozen=True):
    type: str = ""
    selector: MemberSelector = MemberSelector()


class HyperNodeSpec(Part, frozen=True):
    tier: Int32 = 0
    tier_name: str = ""
    members: tuple[HyperNodeMember, ...] = ()


class HyperNode(Object, frozen=True):
    API_VERSION = "topology.volcano.sh/v1alpha1"
    KIND = "HyperNode"
    PLURAL = "hypernodes"
    NAMESPACED = False

    spec: HyperNodeSpec = HyperNodeSpec()


class NetworkTopology(Part, frozen=True):
    mode: str = "hard"
    highest_tier_allowed: Int32 | None = None
    highest_tier_name: str = ""

    def labels(self, objects: Lookup, field: str) -> tuple[str, str]:
        """The required and the preferred node label. Raises JobError."""
        specs = [each.spec for each in objects.all(HyperNode)]
        tiers, bound, name = (
            {each.tier for each in specs},
            self.highest_tier_allowed,
            self.highest_tier_name,
        )
        lowest = f"{_LABEL}{min(tiers)}" if tiers else ""
        if self.mode == "soft" or (bound is None and not name):
            return "", lowest
        if bound is None:
            allowed = [each.tier for each in specs if each.tier_name == name]
        else:
            allowed = [tier for tier in tiers if tier <= bound]
        if not allowed:
            tier = printable(name) if bound is None else f"{bound} or lower"
            raise JobError(f"{field} needs a HyperNode of tier {tier}, and there is none")
        required = f"{_LABEL}{max(allowed)}"
        return required, lowest if lowest != required else ""


def labeller(hyper_nodes: Iterable[HyperNode]) -> Callable[[Node], Node]:
    """A tier's label names the node's highest HyperNode at or below that tier."""
    ordered = sorted(hyper_nodes, key=lambda each: (each.spec.tier, each.name))
    tiers = sorted({each.spec.tier for each in ordered})
    by_name: dict[tuple[str, str], HyperNode] = {}
    by_pattern: list[tuple[Pattern, HyperNode]] = []
    by_labels: list[tuple[LabelSelector, HyperNode]] = []
    for each in ordered:
        for member in each.spec.members:
            selector = member.selector
            if selector.exact_match:
                by_name.setdefault((member.type, selector.exact_match.name), each)
            elif member.type == "Node" and selector.label_match:
                by_labels.append((selector.label_match, each))
            elif member.type == "Node" and selector.regex_match:
                with suppress(ValueError):  # it matches no node
                    by_pattern.append((compile_pattern(selector.regex_match.pattern), each))

    def labelled(node: Node) -> Node:
        above = (
            by_name.get(("Node", node.name))
            or next((each for pattern, each in by_pattern if pattern.search(node.name)), None)
            or next((each for selector, each in by_labels if selector.matches(node.labels)), None)
        )
        labels = {key: text for key, text in node.labels.items() if not key.startswith(_LABEL)}
        domain = ""
        for tier in tiers:
            if above and above.spec.tier == tier:
                domain, above = above.name, by_name.get(("HyperNode", above.name))
            if domain:
                labels[f"{_LABEL}{tier}"] = domain
        if labels == node.labels:
            return node
        return replace(node, metadata=replace(node.metadata, labels=labels))

    return labelled
