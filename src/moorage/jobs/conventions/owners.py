"""The pods of any other controller, once an annotation gives them a minimum or a topology."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from moorage.jobs.convention import Convention, Lookup, Membership
from moorage.jobs.conventions import kai, kueue, volcano
from moorage.jobs.model import (
    DISRUPTION,
    PREFERRED_TOPOLOGY,
    REQUIRED_TOPOLOGY,
    JobError,
    JobSettings,
    JobSpec,
    job_spec,
)
from moorage.jobs.workload import ALL, MINIMUM_KEYS, no_gang, of_those_present, written_minimum
from moorage.objects.kinds import Job, ReplicaSet, StatefulSet
from moorage.objects.meta import Object
from moorage.objects.pod import Pod

_OURS = (*MINIMUM_KEYS, REQUIRED_TOPOLOGY)
_THEIRS = (*kueue.TOPOLOGY_KEYS, *kai.TOPOLOGY_KEYS, volcano.TIER)
INHERITED = frozenset(
    (*MINIMUM_KEYS, DISRUPTION, REQUIRED_TOPOLOGY, PREFERRED_TOPOLOGY, *_THEIRS, *kai.LEVEL_DETAILS)
)
"""The annotations of an owner that count as its pods'. A Deployment's go to its ReplicaSets."""
KINDS: dict[tuple[str, str], type[Object]] = {
    (kind.API_VERSION, kind.KIND): kind for kind in (Job, ReplicaSet, StatefulSet)
}


class Owners(Convention[Any]):
    derived = True

    def __init__(self, kind: type[Object] | None) -> None:
        """With None, the controllers that we do not watch."""
        self.kind = kind
        # Those projects place each pod of a Deployment by itself.
        self.joined_by = _OURS if kind is ReplicaSet else (*_OURS, *_THEIRS)

    def membership(self, pod: Pod, settings: JobSettings) -> Membership | None:
        owner = pod.controller
        if pod.annotations.keys().isdisjoint(self.joined_by) or owner is None:
            return None
        if KINDS.get((owner.api_version, owner.kind)) is not self.kind:
            return None
        return Membership(self, pod.namespace, owner.name, "", () if self.kind else (owner.kind,))

    def read(self, group: Any, gang: Membership, pods: Sequence[Pod], objects: Lookup) -> JobSpec:
        if self.kind is None:
            return of_those_present(pods)
        written, spec = written_minimum(pods), group.spec
        if written == 0:
            return no_gang()
        size = (
            min(spec.parallelism, spec.completions or 2**31) if self.kind is Job else spec.replicas
        )
        if self.kind is StatefulSet and spec.pod_management_policy != "Parallel":
            if written is None or any(pod.spec.node_name for pod in pods):
                return no_gang()
            if (size if written == ALL else written) > 1:
                raise JobError(
                    "it makes one pod at a time, so they cannot start together; "
                    "set spec.podManagementPolicy to Parallel"
                )
        least = size if written is None or written == ALL else written
        if self.kind is Job and group.start.succeeded and len(pods) < least:
            # Its last pods may be all that are to come, and those that ended may have been deleted.
            return replace(job_spec(len(pods)), by_presence=True)
        # A rollout gives a new ReplicaSet a few replicas, and waits for those to run.
        return job_spec(min(least, size) if self.kind is ReplicaSet else least)

    def without_object(self, pods: Sequence[Pod]) -> JobSpec:
        return of_those_present(pods)

    def carriers(self, group: Any, objects: Lookup) -> Sequence[Object]:
        return ()  # its pods have inherited what it says
