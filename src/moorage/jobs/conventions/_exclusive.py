"""What the webhooks of JobSet and LeaderWorkerSet add to pods that want a domain to themselves."""

from msgspec.structs import replace

from moorage.objects.affinity import Affinity, PodAffinity, PodAffinityTerm
from moorage.objects.pod_parts import PodSpec
from moorage.objects.selectors import LabelSelector, Requirement


def exclusive(spec: PodSpec, topology: str, label: str, value: str) -> PodSpec:
    """In one domain with the pods that have this value of the label, and with none of another."""

    def add(side: PodAffinity | None, *wanted: Requirement) -> PodAffinity:
        term = PodAffinityTerm(
            label_selector=LabelSelector(match_expressions=wanted), topology_key=topology
        )
        side = side or PodAffinity()
        return replace(side, required=(*side.required, term))

    affinity = spec.affinity or Affinity()
    others = Requirement(label, "Exists"), Requirement(label, "NotIn", (value,))
    affinity = replace(
        affinity,
        pod_affinity=add(affinity.pod_affinity, Requirement(label, "In", (value,))),
        pod_anti_affinity=add(affinity.pod_anti_affinity, *others),
    )
    return replace(spec, affinity=affinity)
