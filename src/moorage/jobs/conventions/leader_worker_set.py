"""A LeaderWorkerSet: each replica is a gang of one leader and its workers."""

from collections.abc import Iterator, Sequence
from functools import partial

from moorage.jobs.conventions._exclusive import exclusive
from moorage.jobs.model import JobError
from moorage.jobs.topology import count_in
from moorage.jobs.workload import PodTemplate, Replica, Replicas, Workload
from moorage.objects.meta import Int32, Part
from moorage.objects.pod import Pod

_PREFIX = "leaderworkerset.sigs.k8s.io/"
_INDEX, _SIZE = f"{_PREFIX}worker-index", f"{_PREFIX}size"
_EXCLUSIVE, _SUB_EXCLUSIVE = f"{_PREFIX}exclusive-topology", f"{_PREFIX}subgroup-exclusive-topology"
KEYS = _SIZE, _EXCLUSIVE, _SUB_EXCLUSIVE


class SubGroupPolicy(Part, frozen=True):
    sub_group_size: Int32 = 0
    sub_group_policy_type: str = ""


class LeaderWorkerTemplate(Part, frozen=True):
    leader_template: PodTemplate | None = None
    worker_template: PodTemplate = PodTemplate()
    size: Int32 = 1
    sub_group_policy: SubGroupPolicy = SubGroupPolicy()


class LeaderWorkerSetSpec(Part, frozen=True):
    replicas: Int32 = 1
    leader_worker_template: LeaderWorkerTemplate = LeaderWorkerTemplate()
    startup_policy: str = ""


class LeaderWorkerSet(Workload, frozen=True):
    API_VERSION = "leaderworkerset.x-k8s.io/v1"
    KIND = "LeaderWorkerSet"
    PLURAL = "leaderworkersets"
    NAME_LABEL = f"{_PREFIX}name"
    PART_LABEL = f"{_PREFIX}group-index"
    POD_OWNER = "StatefulSet"

    spec: LeaderWorkerSetSpec = LeaderWorkerSetSpec()

    @classmethod
    def role_of(cls, pod: Pod) -> str:
        index = pod.labels.get(_INDEX, "")
        return index and ("leader" if index == "0" else "workers")

    @property
    def parts(self) -> int:
        return self.spec.replicas

    def replica_sets(self, part: str = "0", pods: Sequence[Pod] = ()) -> Iterator[Replicas]:
        fields, path = self.spec.leader_worker_template, "spec.leaderWorkerTemplate"
        leader, worker = fields.leader_template or fields.worker_template, fields.worker_template
        # During a rollout a group keeps the size that it was made with.
        sized = next((pod.annotations for pod in reversed(pods) if _SIZE in pod.annotations), None)
        size = count_in(sized, _SIZE) if sized else fields.size
        if size < 1:
            raise JobError(f"has a {path}.size below 1")
        late = self.spec.startup_policy == "LeaderReady" or _EXCLUSIVE in self.annotations
        nth = partial(self._nth, part, leader, 0)
        yield Replicas("leader", f"{path}.leaderTemplate", leader, 1, nth, leads=True)
        yield Replicas(
            "workers",
            f"{path}.workerTemplate",
            worker,
            size - 1,
            partial(self._nth, part, worker, 1),
            after=("leader",) if late else (),
            needs_room=(size - 1) * late,
        )

    def _nth(self, part: str, template: PodTemplate, first: int, number: int) -> Replica:
        fields, spec = self.spec.leader_worker_template, template.spec
        group, index = f"{self.name}-{part}", first + number
        labels = {self.NAME_LABEL: self.name, self.PART_LABEL: part, _INDEX: str(index)}
        keys = {_EXCLUSIVE: (f"{_PREFIX}group-key", group)}
        each = fields.sub_group_policy.sub_group_size
        if each > 0 and (
            index or fields.sub_group_policy.sub_group_policy_type != "LeaderExcluded"
        ):
            # If the workers alone fill the sub-groups, the leader is one more in the first.
            rank = index if (fields.size - 1) % each else max(index - 1, 0)
            keys[_SUB_EXCLUSIVE] = f"{_PREFIX}subgroup-key", f"{group}-{rank // each}"
        for annotation, (label, value) in keys.items():
            labels[label] = value
            if topology := self.annotations.get(annotation):
                spec = exclusive(spec, topology, label, value)
        name = f"{group}-{index}" if index else group
        return Replica(name, labels, spec=None if spec is template.spec else spec)
