"""Kueue's groups of plain pods, and its topology annotations where no Kueue has applied them."""

from collections.abc import Mapping, Sequence

import msgspec

from moorage.jobs.convention import Convention, Lookup, Membership
from moorage.jobs.model import JobError, JobSettings, JobSpec, job_spec
from moorage.jobs.topology import NO_LEVELS, Levels, Slice, Topology, count_in
from moorage.objects.pod import Pod

_KUEUE = "kueue.x-k8s.io/"
_NAME, _TOTAL = f"{_KUEUE}pod-group-name", f"{_KUEUE}pod-group-total-count"
_STAGED = f"{_KUEUE}pod-group-serving", f"{_KUEUE}pod-group-fast-admission"
_REQUIRED, _PREFERRED = f"{_KUEUE}podset-required-topology", f"{_KUEUE}podset-preferred-topology"
_SLICE, _SIZE = f"{_KUEUE}podset-slice-required-topology", f"{_KUEUE}podset-slice-size"
_LAYERS = f"{_KUEUE}podset-slice-required-topology-constraints"
_SHARED = f"{_KUEUE}podset-group-name"
_ADMITTED = f"{_KUEUE}workload"
TOPOLOGY_KEYS = _REQUIRED, _PREFERRED, _SLICE, _LAYERS


class _Layer(msgspec.Struct):
    topology: str
    size: int


class KueueTopology(Topology, frozen=True):
    API_VERSION, OTHER_VERSIONS = f"{_KUEUE}v1beta2", (f"{_KUEUE}v1beta1", f"{_KUEUE}v1alpha1")


def is_staged(pod: Pod) -> bool:
    return any(pod.annotations.get(key) == "true" for key in _STAGED)


class PlainPods(Convention[Pod]):
    related = (KueueTopology,)
    joined_by = (_NAME,)
    marked_by = (*TOPOLOGY_KEYS, *_STAGED, _TOTAL, _SIZE, _SHARED, _ADMITTED)

    def membership(self, pod: Pod, settings: JobSettings) -> Membership | None:
        name = pod.labels.get(_NAME) or pod.annotations.get(_NAME)
        return Membership(self, pod.namespace, name) if name and not is_staged(pod) else None

    def read(self, group: Pod, gang: Membership, pods: Sequence[Pod], objects: Lookup) -> JobSpec:
        return job_spec(count_in(group.annotations, _TOTAL))

    def levels(self, said: Mapping[str, str], objects: Lookup) -> Levels:
        if _ADMITTED in said:  # Kueue has chosen the domains, and written them into the selectors
            return NO_LEVELS
        slices = []
        if _LAYERS in said:
            try:
                layers = msgspec.json.decode(said[_LAYERS], type=list[_Layer])
            except (msgspec.DecodeError, UnicodeError) as error:
                raise JobError(f"annotation {_LAYERS}: {error}") from None
            if len(layers) > 3 or any(each.size < 1 for each in layers):
                raise JobError(f"annotation {_LAYERS}: give up to 3 levels, of size 1 or more")
            slices = [Slice(each.size, each.topology) for each in layers]
        elif _SLICE in said:
            slices = [Slice(count_in(said, _SIZE) if _SIZE in said else 0, said[_SLICE])]
        required, preferred = said.get(_REQUIRED, ""), said.get(_PREFERRED, "")
        return Levels(required, preferred, tuple(slices), said.get(_SHARED, ""))
