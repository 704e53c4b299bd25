from typing import Annotated, Any

from msgspec import Meta

from moorage.framework.args import Strict
from moorage.framework.pod_plugin import PodPlugin, Preempt, Reads
from moorage.objects.conversion import convert
from moorage.objects.errors import InputError
from moorage.objects.kinds import PodDisruptionBudget
from moorage.objects.pod import Pod


class Args(Strict, frozen=True):
    min_candidate_nodes_percentage: Annotated[int, Meta(ge=0, le=100)] = 10
    min_candidate_nodes_absolute: Annotated[int, Meta(ge=0)] = 100


class DefaultPreemption(PodPlugin):
    """Lets a pod evict pods of lower priority.

    Its arguments are checked but have no effect, since every node is a candidate.
    """

    reads = Reads(pod=["priority", "spec.preemption_policy"], kinds=[PodDisruptionBudget])

    def __init__(self, **args: Any) -> None:
        if convert(args, Args) == Args(0, 0):
            raise InputError("minCandidateNodesPercentage and ...Absolute cannot both be 0")

    def post_filter(self, pod: Pod) -> str | Preempt:
        if pod.spec.preemption_policy == "Never":
            return "preemption: not eligible due to preemptionPolicy=Never."
        return Preempt(below_priority=pod.priority)
