"""Creates the pods that a workload's controller would."""

import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import count, islice, pairwise
from typing import Any

import msgspec
from msgspec.structs import replace

from moorage.jobs.conventions import WORKLOAD_KINDS
from moorage.jobs.model import JobError
from moorage.jobs.workload import PodTemplate, Replica, Replicas, Workload
from moorage.objects.affinity import Affinity, NodeAffinity, Toleration
from moorage.objects.conversion import FieldError
from moorage.objects.defaults import default_pod_spec
from moorage.objects.errors import InputError
from moorage.objects.kinds import LabelSelectorSpec, ReplicaSet
from moorage.objects.meta import Object, ObjectMeta, OwnerReference
from moorage.objects.node import Node
from moorage.objects.pod import Pod
from moorage.objects.pod_parts import PodSpec
from moorage.objects.selectors import NodeSelector, NodeSelectorTerm, Requirement
from moorage.objects.storage import PersistentVolumeClaim
from moorage.objects.volume import ClaimVolumeSource, Volume
from moorage.offline.reading.checks import check_pod_spec, check_workload, selector_of
from moorage.offline.reading.dump import Dump
from moorage.offline.reading.kinds import (
    WORKLOADS,
    BatchJob,
    Controller,
    DaemonSet,
    Deployment,
    Gap,
    ReplicaSetWorkload,
    StatefulSetWorkload,
)
from moorage.offline.reading.rollouts import follow, outdated, surplus
from moorage.queues import pinned_node

MAX_EXPANDED_PODS = 500_000

_TOO_MANY = f"the workloads come to over {MAX_EXPANDED_PODS:,} pods, which is the limit"
_BUILT_IN = {kind.KIND: kind for kind in Controller.__subclasses__()}
_HASH_LABEL = "pod-template-hash"
_DAEMON_TOLERATIONS = tuple(
    Toleration(f"node.kubernetes.io/{key}", "Exists", effect=effect)
    for effect, keys in (
        ("NoExecute", ("not-ready", "unreachable")),
        ("NoSchedule", ("disk-pressure", "memory-pressure", "pid-pressure", "unschedulable")),
    )
    for key in keys
)
_HOST_NETWORK_TOLERATION = Toleration(
    "node.kubernetes.io/network-unavailable", "Exists", effect="NoSchedule"
)


class Controllers:
    def __init__(self, dump: Dump) -> None:
        self._dump = dump
        self._allowance = MAX_EXPANDED_PODS
        self._owned: dict[tuple[type[Workload], str, str], list[Pod]] = defaultdict(list)
        replica_sets = dump.of(ReplicaSetWorkload)
        operated = [kind for kind in WORKLOAD_KINDS if dump.of(kind)]
        for pod in dump.of(Pod).values():
            for kind in operated:
                if name := kind.named_by(pod):
                    self._owned[kind, pod.namespace, name].append(pod)
            for owner in pod.metadata.owner_references:
                if owner.kind in _BUILT_IN and "." not in owner.api_version:  # not a namesake
                    self._owned[_BUILT_IN[owner.kind], pod.namespace, owner.name].append(pod)
                if owner.kind == "ReplicaSet":
                    replica_set = replica_sets.get(f"{pod.namespace}/{owner.name}")
                    name = _deployment_of(replica_set, owner.name)
                    self._owned[Deployment, pod.namespace, name].append(pod)

    def pods_of(self, workload: Workload) -> list[Pod]:
        return self._owned.get((type(workload), workload.namespace, workload.name), [])

    def has_pods(self, workload: Workload) -> bool:
        return any(not pod.finished for pod in self.pods_of(workload))

    def check_size(self, workloads: Iterable[tuple[str, Workload]]) -> None:
        """Before any pod is made. DaemonSets are counted later, as their nodes are found."""
        total = 0
        for source, each in workloads:
            with suppress(JobError):
                wanted = _size(each)
                if wanted <= MAX_EXPANDED_PODS or not each.metadata.resource_version:
                    total += max(wanted - len(self.pods_of(each)), 0)
            if total > MAX_EXPANDED_PODS:
                raise InputError(f"{source}: {each.KIND} {each.key}: spec: {_TOO_MANY}")

    def update(self, workload: Workload, old: Any) -> Workload:
        """Delete the pods that a changed workload no longer wants, and return it as applied."""
        _check(workload)
        owned, who = self.pods_of(workload), f"{workload.KIND} {workload.key}"
        present = [pod for pod in owned if not (pod.finished or pod.terminating)]
        rolls_out = isinstance(workload, Controller) and not isinstance(workload, BatchJob)
        if not rolls_out and _has_changed(workload, old, present):
            note = f"{who} already has pods of another template, so its new ones are not planned"
            self._dump.gaps.append(Gap(f"{note}; give it another name"))
        if not isinstance(workload, Controller):
            return workload
        if workload.spec.template and workload.spec.replicas is None:  # left to an autoscaler
            workload = replace(workload, spec=replace(workload.spec, replicas=len(present)))
        dropped = {pod.key for pod in surplus(workload, present)}
        replaced = {pod.key for pod in outdated(workload, old, present)} - dropped
        for key in dropped | replaced:
            del self._dump.of(Pod)[key]
        owned[:] = [pod for pod in owned if pod.key in self._dump.of(Pod)]
        if replaced:
            self._dump.warnings.append(
                f"{who}: a new template replaces {len(replaced):,} of its pods; "
                "the plan shows the end of the rollout, without its surge"
            )
        if dropped:
            self._dump.warnings.append(f"{who}: scaling down deletes {len(dropped):,} of its pods")
        return workload

    def is_managed(self, workload: Workload) -> bool:
        """Whether it belongs to another workload in the input, which then speaks for it."""
        owners = workload.metadata.owner_references
        if any(owner.kind == "Pod" for owner in owners):  # as a leader owns its workers' set
            return True
        return any(
            owner.kind == kind.KIND and f"{workload.namespace}/{owner.name}" in self._dump.of(kind)
            for owner in owners
            for kind in WORKLOADS
            if not is_outer(kind)
        )

    def missing(self, workload: Workload) -> Iterator[Object]:
        """The pods that it lacks, and what comes with them, such as a ReplicaSet or claims.

        Each must be in the dump before the next is asked for.
        """
        _check(workload)
        present: dict[tuple[str, str], list[Pod]] = defaultdict(list)
        for pod in self.pods_of(workload):
            if not (pod.finished or pod.terminating):
                present[pod.labels.get(workload.PART_LABEL, "0"), workload.role_of(pod)].append(pod)
        for part in map(str, range(workload.parts if _is_active(workload) else 0)):
            roles = _roles(workload, part)
            keys = {role.role: [pod.key for pod in present[part, role.role]] for role in roles}
            made: dict[str, list[Pod]] = {}
            for role in roles:
                template = replace(role.template, spec=default_pod_spec(role.template.spec))
                if isinstance(workload, DaemonSet):
                    yield from self._daemons(workload, template, present[part, ""])
                elif (number := role.count - len(keys[role.role])) > 0:
                    self._spend(number, role.path)
                    for obj in self._replicas(workload, role, template, number):
                        yield obj
                        if isinstance(obj, Pod):
                            made.setdefault(role.role, []).append(obj)
            if isinstance(workload, StatefulSetWorkload) or any(role.after for role in roles):
                keys = {
                    name: old + [pod.key for pod in made.get(name, ())]
                    for name, old in keys.items()
                }
                self._stage(workload, roles, keys, made)

    def _stage(
        self,
        workload: Workload,
        roles: list[Replicas],
        keys: dict[str, list[str]],
        made: dict[str, list[Pod]],
    ) -> None:
        """Note which of the pods `made` must wait for which. `keys` has all pods, by role."""
        after = self._dump.made_after
        for role in roles:
            earlier = tuple(key for name in role.after for key in keys.get(name, ()))
            after |= {pod.key: earlier for pod in made.get(role.role, ()) if earlier}
        if (
            isinstance(workload, StatefulSetWorkload)
            and workload.spec.pod_management_policy != "Parallel"
        ):
            new = {pod.key for pod in made.get("", ())}
            in_order = sorted(keys.get("", ()), key=lambda key: (len(key), key))
            after |= {key: (before,) for before, key in pairwise(in_order) if key in new}

    def _replicas(
        self, workload: Workload, role: Replicas, template: PodTemplate, number: int
    ) -> Iterator[Object]:
        owner, labels = _reference(workload), template.metadata.labels
        if isinstance(workload, Deployment):
            digest = f"{zlib.crc32(msgspec.json.encode(template)):08x}"
            labels = labels | {_HASH_LABEL: digest}
            name = f"{workload.name}-{digest}"
            owner = OwnerReference("apps/v1", "ReplicaSet", name, self._dump.new_uid(), True)
            # Default topology spreading takes its selector from the ReplicaSet.
            selector = selector_of(workload)
            selector = replace(selector, match_labels=selector.match_labels | {_HASH_LABEL: digest})
            meta = ObjectMeta(name, workload.namespace, owner.uid, annotations=workload.annotations)
            meta = replace(meta, owner_references=(_reference(workload),))
            yield ReplicaSet(meta, LabelSelectorSpec(selector, role.count))
        elif isinstance(workload, BatchJob):
            ids = {"job-name": workload.name, "controller-uid": workload.uid}
            labels = ids | {f"batch.kubernetes.io/{k}": v for k, v in ids.items()} | labels
        owners, annotations, taken = (owner,), template.metadata.annotations, self._dump.of(Pod)
        free: Iterator[Replica]
        free = (n for n in map(role.nth, count()) if f"{workload.namespace}/{n.name}" not in taken)
        if not isinstance(workload, Controller):
            free = self._in_own_places(workload, role)
        for name, own_labels, own_annotations, own_spec in islice(free, number):
            spec = default_pod_spec(own_spec) if own_spec else template.spec
            if isinstance(workload, StatefulSetWorkload):
                spec = _with_claims(spec, workload, name)
                yield from self._claims(workload, name)
            meta = ObjectMeta(
                name,
                workload.namespace,
                labels={**labels, **own_labels} if own_labels else labels,
                annotations={**annotations, **own_annotations} if own_annotations else annotations,
                owner_references=owners,
            )
            yield Pod(meta, spec)

    def _in_own_places(self, workload: Workload, role: Replicas) -> Iterator[Replica]:
        """An operator's pod keeps its index, though a finished or another's pod has its name."""
        pods = self._dump.of(Pod)
        for replica in map(role.nth, range(role.count)):
            name, prefix = replica.name, f"{workload.namespace}/"
            old = pods.get(prefix + name)
            if (
                old
                and not (old.finished or old.terminating)
                and workload.named_by(old) == workload.name
            ):
                continue
            while prefix + name in pods:
                name += "-new"
            yield replica._replace(name=name)

    def _claims(self, workload: StatefulSetWorkload, pod_name: str) -> Iterator[Object]:
        for each in workload.spec.volume_claim_templates:
            name = f"{each.metadata.name}-{pod_name}"
            if f"{workload.namespace}/{name}" not in self._dump.of(PersistentVolumeClaim):
                meta = ObjectMeta(name, workload.namespace, annotations=each.metadata.annotations)
                yield PersistentVolumeClaim(meta, each.spec)

    def _spend(self, pods: int, field: str) -> None:
        self._allowance -= pods
        if self._allowance < 0:
            raise FieldError(field, _TOO_MANY)

    def _daemons(
        self, workload: DaemonSet, template: PodTemplate, present: list[Pod]
    ) -> Iterator[Pod]:
        spec = template.spec
        more = _DAEMON_TOLERATIONS + ((_HOST_NETWORK_TOLERATION,) if spec.host_network else ())
        model = Pod(spec=replace(spec, tolerations=spec.tolerations + more))
        served = {pod.spec.node_name or pinned_node(pod) for pod in present}
        for node in self._dump.of(Node).values():
            name = f"{workload.name}-{node.name}"
            taken = f"{workload.namespace}/{name}" in self._dump.of(Pod)
            if node.name not in served and not taken and _runs_on(model, node):
                self._spend(1, "spec.template")
                meta = ObjectMeta(
                    name,
                    workload.namespace,
                    labels=template.metadata.labels,
                    annotations=template.metadata.annotations,
                    owner_references=(_reference(workload),),
                )
                yield Pod(meta, _pinned_to(model.spec, node.name))


def _pinned_to(spec: PodSpec, node: str) -> PodSpec:
    """The spec with its required node affinity replaced, as the DaemonSet controller does it."""
    term = NodeSelectorTerm(match_fields=(Requirement("metadata.name", "In", (node,)),))
    affinity = spec.affinity or Affinity()
    node_affinity = replace(
        affinity.node_affinity or NodeAffinity(), required=NodeSelector((term,))
    )
    return replace(spec, affinity=replace(affinity, node_affinity=node_affinity))


def _runs_on(pod: Pod, node: Node) -> bool:
    required = pod.node_affinity and pod.node_affinity.required
    return (
        pod.spec.node_name in ("", node.name)
        and pod.spec.node_selector.items() <= node.labels.items()
        and (not required or required.matches(node.name, node.labels))
        and all(
            each.effect == "PreferNoSchedule" or pod.tolerates(each) for each in node.spec.taints
        )
    )


def _deployment_of(replica_set: Controller | None, replica_set_name: str) -> str:
    if replica_set is None:  # a Deployment's ReplicaSet is named for it, plus a hash
        return replica_set_name.rpartition("-")[0]
    owners = replica_set.metadata.owner_references
    return next((owner.name for owner in owners if owner.kind == "Deployment"), "")


def _has_changed(job: Workload, old: Workload | None, pods: list[Pod]) -> bool:
    """The old templates are the better witnesses, since webhooks change pods."""
    with suppress(ValueError, JobError):  # the old one is malformed
        was = {role.role: [role.template] for role in _roles(old)} if old else {}
        return not all(
            follow(
                was.get(role.role) or [p for p in pods if job.role_of(p) == role.role],
                role.template,
            )
            for role in _roles(job)
        )
    return True


def is_outer(kind: type[Workload]) -> bool:
    """Whether it makes another workload, rather than pods."""
    return kind.inner is not Workload.inner


def _is_active(workload: Workload) -> bool:
    return not (workload.ended or workload.suspended)


def _roles(workload: Workload, part: str = "0") -> list[Replicas]:
    return list(workload.replica_sets(part)) if _is_active(workload) else []


def _size(workload: Workload) -> int:
    return workload.parts * sum(max(role.count, 0) for role in _roles(workload))


def _check(workload: Workload) -> None:
    if _size(workload) > MAX_EXPANDED_PODS:  # one that a cluster holds must not stop its plan
        raise FieldError("spec", _TOO_MANY)
    if isinstance(workload, Controller):
        check_workload(workload)
    for role in _roles(workload):
        check_pod_spec(role.template.spec, f"{role.path}.spec")


def _reference(workload: Workload) -> OwnerReference:
    if workload.POD_OWNER:
        return OwnerReference("apps/v1", workload.POD_OWNER, workload.name, workload.uid, True)
    return OwnerReference(workload.API_VERSION, workload.KIND, workload.name, workload.uid, True)


def _with_claims(spec: PodSpec, workload: StatefulSetWorkload, pod_name: str) -> PodSpec:
    names = [each.metadata.name for each in workload.spec.volume_claim_templates]
    if not names:
        return spec
    claims = [Volume(name, ClaimVolumeSource(f"{name}-{pod_name}")) for name in names]
    return replace(spec, volumes=(*claims, *(v for v in spec.volumes if v.name not in names)))
