"""Koordinator's gangs: scheduler-plugins' older PodGroup, or marks on the pods alone."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

import msgspec

from moorage.jobs.convention import Convention, Lookup, Membership
from moorage.jobs.conventions import coscheduling
from moorage.jobs.model import Group, JobError, JobSettings, JobSpec, job_spec
from moorage.jobs.terms import Terms
from moorage.jobs.topology import NO_LEVELS, Levels, count_in
from moorage.objects.errors import printable
from moorage.objects.meta import Object
from moorage.objects.pod import Pod

_LABEL = "pod-group.scheduling.sigs.k8s.io"
_GANG = "gang.scheduling.koordinator.sh"
_MINIMUMS = f"{_LABEL}/min-available", f"{_GANG}/min-available"
_GROUPS, _TOPOLOGY = f"{_GANG}/groups", f"{_GANG}/network-topology-spec"
_QUOTA = "quota.scheduling.koordinator.sh/name"
_PREEMPTIBLE = "quota.scheduling.koordinator.sh/preemptible"
_DISABLE = "scheduling.koordinator.sh/disable-preemptible"


class KoordinatorPodGroup(coscheduling.CoschedulingPodGroup, frozen=True):
    API_VERSION = "scheduling.sigs.k8s.io/v1alpha1"


class PodGroups(coscheduling.PodGroups):
    kind = KoordinatorPodGroup
    joined_by = (_LABEL,)
    marked_by = (*_MINIMUMS, _GROUPS, _TOPOLOGY, _QUOTA, _PREEMPTIBLE, _DISABLE)
    has_status_subresource = False

    def read(
        self,
        group: coscheduling.CoschedulingPodGroup,
        gang: Membership,
        pods: Sequence[Pod],
        objects: Lookup,
    ) -> JobSpec:
        self.levels(group.annotations, objects)
        if set(_tied(group)) - {group.name}:
            raise JobError(f"annotation {_GROUPS} is supported on pods, and not on a PodGroup")
        return super().read(group, gang, pods, objects)

    def marks(self, obj: Object, pod: Pod) -> Terms:
        labels = obj.labels
        kept = labels.get(_PREEMPTIBLE) == "false" or labels.get(_DISABLE) == "true"
        return Terms(labels.get(_QUOTA, ""), preemptible=False if kept else None)

    def levels(self, said: Mapping[str, str], objects: Lookup) -> Levels:
        if "MustGather" in said.get(_TOPOLOGY, ""):
            raise JobError(f"MustGather in the annotation {_TOPOLOGY} is not supported")
        return NO_LEVELS


class MarkedPods(Convention[Pod]):
    """Gangs that are tied to each other are one job, with each as a group."""

    joined_by = (_LABEL, f"{_LABEL}/name", f"{_GANG}/name")

    def membership(self, pod: Pod, settings: JobSettings) -> Membership | None:
        said = pod.annotations | pod.labels
        name = next(filter(None, map(said.get, self.joined_by)), "")
        if not name:
            return None
        if said.keys().isdisjoint(_MINIMUMS):
            return Membership(POD_GROUPS, pod.namespace, name)
        tied = [name]
        with suppress(JobError):  # `read` reports it
            tied = _tied(pod) or tied
        return Membership(self, pod.namespace, min(tied), name)

    def read(self, group: Pod, gang: Membership, pods: Sequence[Pod], objects: Lookup) -> JobSpec:
        minimums = dict.fromkeys(_tied(group), 1)
        for pod in reversed(pods):
            said = pod.annotations | pod.labels
            if own := self.membership(pod, JobSettings()):
                minimums[own.role] = count_in(said, min(said.keys() & _MINIMUMS), 0)
        return job_spec(1, [Group(*each) for each in minimums.items()])


def _tied(obj: Object) -> list[str]:
    """The names of the gangs that must start with this one. Raises JobError."""
    try:
        keys = msgspec.json.decode(obj.annotations.get(_GROUPS) or "[]", type=list[str])
    except (msgspec.DecodeError, UnicodeError) as error:
        raise JobError(f"annotation {_GROUPS}: {error}") from None
    for key in keys:
        if not key.startswith(f"{obj.namespace}/"):
            raise JobError(f"annotation {_GROUPS}: {printable(key)} is not in this namespace")
    return [key.partition("/")[2] for key in keys]


POD_GROUPS = PodGroups()
