"""Creates the pods that a workload's controller would."""

import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import count, islice
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from moorage.objects.affinity import Affinity, NodeAffinity, Toleration
from moorage.objects.conversion import FieldError
from moorage.objects.errors import InputError
from moorage.objects.kinds import LabelSelectorSpec, ReplicaSet
from moorage.objects.meta import Object, ObjectMeta, OwnerReference
from moorage.objects.node import Node
from moorage.objects.pod import Pod, PodSpec
from moorage.objects.selectors import NodeSelector, NodeSelectorTerm, Requirement
from moorage.objects.storage import PersistentVolumeClaim
from moorage.objects.volume import ClaimVolumeSource, Volume
from moorage.offline.dump import Dump
from moorage.offline.reading.checks import check_pod_spec, check_workload, selector_of
from moorage.offline.reading.defaults import default_pod_spec
from moorage.offline.reading.kinds import (
    WORKLOADS,
    DaemonSet,
    Deployment,
    Gap,
    Job,
    KubeflowJob,
    PodTemplate,
    ReplicaSetWorkload,
    StatefulSetWorkload,
    Workload,
)
from moorage.offline.reading.rollouts import follow, outdated, surplus
from moorage.queues import pinned_node

MAX_EXPANDED_PODS = 500_000

_TOO_MANY = f"the workloads come to over {MAX_EXPANDED_PODS:,} pods, which is the limit"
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

_ROLE_LABEL = "training.kubeflow.org/replica-type"
_ENDED = ("Complete", "Succeeded", "Failed", "SuccessCriteriaMet", "FailureTarget")


class _Role(NamedTuple):
    """One template of a workload. Only Kubeflow's jobs have several, and name them."""

    name: str
    field: str
    template: PodTemplate
    replicas: int


class Controllers:
    def __init__(self, dump: Dump) -> None:
        self._dump = dump
        self._allowance = MAX_EXPANDED_PODS
        self._owned: dict[tuple[str, str, str], list[Pod]] = defaultdict(list)
        replica_sets = dump.of(ReplicaSetWorkload)
        for pod in dump.of(Pod).values():
            for owner in pod.metadata.owner_references:
                self._owned[owner.kind, pod.namespace, owner.name].append(pod)
                if owner.kind == "ReplicaSet":
                    replica_set = replica_sets.get(f"{pod.namespace}/{owner.name}")
                    name = _deployment_of(replica_set, owner.name)
                    self._owned["Deployment", pod.namespace, name].append(pod)

    def pods_of(self, workload: Workload) -> list[Pod]:
        return self._owned.get((workload.KIND, workload.namespace, workload.name), [])

    def has_pods(self, workload: Workload) -> bool:
        return any(not pod.finished for pod in self.pods_of(workload))

    def check_size(self, workloads: Iterable[tuple[str, Workload]]) -> None:
        """Before any pod is made. DaemonSets are counted later, as their nodes are found."""
        total = 0
        for source, each in workloads:
            wanted = sum(max(role.replicas, 0) for role in _roles(each))
            total += max(wanted - len(self.pods_of(each)), 0)
            if total > MAX_EXPANDED_PODS:
                raise InputError(f"{source}: {each.KIND} {each.key}: spec: {_TOO_MANY}")

    def update(self, workload: Workload, old: Workload | None) -> Workload:
        """Delete the pods that a changed workload no longer wants, and return it as applied."""
        check_workload(workload)
        for role in _roles(workload):
            check_pod_spec(role.template.spec, f"{role.field}.template.spec")
        owned = self.pods_of(workload)
        present = [pod for pod in owned if not (pod.finished or pod.terminating)]
        if workload.spec.template and workload.spec.replicas is None:  # left to an autoscaler
            workload = replace(workload, spec=replace(workload.spec, replicas=len(present)))
        dropped = {pod.key for pod in surplus(workload, present)}
        replaced = {pod.key for pod in outdated(workload, old, present)} - dropped
        for key in dropped | replaced:
            del self._dump.of(Pod)[key]
        owned[:] = [pod for pod in owned if pod.key in self._dump.of(Pod)]
        who = f"{workload.KIND} {workload.key}"
        if isinstance(workload, Job | KubeflowJob) and _has_changed(workload, old, present):
            note = f"{who} already has pods of another template, so its new ones are not planned"
            self._dump.gaps.append(Gap(f"{note}; give it another name"))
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
        return any(
            owner.kind == kind.KIND and f"{workload.namespace}/{owner.name}" in self._dump.of(kind)
            for owner in workload.metadata.owner_references
            for kind in WORKLOADS
        )

    def missing(self, workload: Workload) -> Iterator[Object]:
        """The pods that it lacks, and what comes with them, such as a ReplicaSet or claims.

        Each must be in the dump before the next is asked for.
        """
        check_workload(workload)
        present = [pod for pod in self.pods_of(workload) if not (pod.finished or pod.terminating)]
        for role in _roles(workload):
            check_pod_spec(role.template.spec, f"{role.field}.template.spec")
            template = replace(role.template, spec=default_pod_spec(role.template.spec))
            if isinstance(workload, DaemonSet):
                yield from self._daemons(workload, template, present)
                continue
            have = sum(role.name in ("", pod.labels.get(_ROLE_LABEL)) for pod in present)
            if role.replicas > have:
                self._spend(role.replicas - have, role.field)
                yield from self._replicas(workload, role.name, template, role.replicas - have)

    def _replicas(
        self, workload: Workload, role: str, template: PodTemplate, number: int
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
            yield ReplicaSet(
                ObjectMeta(name, workload.namespace, owner.uid), LabelSelectorSpec(selector)
            )
        elif isinstance(workload, Job):
            ids = {"job-name": workload.name, "controller-uid": workload.uid}
            labels = ids | {f"batch.kubernetes.io/{k}": v for k, v in ids.items()} | labels
        elif role:
            labels = labels | {"training.kubeflow.org/job-name": workload.name, _ROLE_LABEL: role}
        owners, annotations = (owner,), template.metadata.annotations
        prefix, taken = f"{workload.name}-{role}" if role else workload.name, self._dump.of(Pod)
        indexes = count(workload.spec.ordinals.start)
        free = (n for n in indexes if f"{workload.namespace}/{prefix}-{n}" not in taken)
        for index in islice(free, number):
            name, spec, own = f"{prefix}-{index}", template.spec, labels
            if isinstance(workload, StatefulSetWorkload):
                own = labels | {
                    "statefulset.kubernetes.io/pod-name": name,
                    "apps.kubernetes.io/pod-index": str(index),
                }
                spec = _with_claims(spec, workload, name)
                yield from self._claims(workload, name)
            elif workload.spec.completion_mode == "Indexed":
                own = labels | {"batch.kubernetes.io/job-completion-index": str(index)}
            meta = ObjectMeta(
                name,
                workload.namespace,
                labels=own,
                annotations=annotations,
                owner_references=owners,
            )
            yield Pod(meta, spec)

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


def _deployment_of(replica_set: Workload | None, replica_set_name: str) -> str:
    if replica_set is None:  # a Deployment's ReplicaSet is named for it, plus a hash
        return replica_set_name.rpartition("-")[0]
    owners = replica_set.metadata.owner_references
    return next((owner.name for owner in owners if owner.kind == "Deployment"), "")


def _has_changed(job: Workload, old: Workload | None, pods: list[Pod]) -> bool:
    """The old templates are the better witnesses, since webhooks change pods."""
    was = {role.name: [role.template] for role in _roles(old)} if old else {}
    for role in _roles(job):
        own = [pod for pod in pods if role.name in ("", pod.labels.get(_ROLE_LABEL))]
        with suppress(ValueError):  # a quantity in an old template is malformed
            if follow(was.get(role.name) or own, role.template):
                continue
        return True
    return False


def why_no_pods(workload: Workload) -> str:
    """Empty, unless it is meant to run and we cannot tell with which pods."""
    if _has_ended(workload):
        return ""
    if _is_suspended(workload):
        return "is suspended, so its pods are not planned; set `suspend: false` to plan them"
    if isinstance(workload, KubeflowJob) and not any(_roles(workload)):
        return f"has no spec.{workload.ROLES}ReplicaSpecs, so its pods are not planned"
    return ""


def _is_suspended(workload: Workload) -> bool:
    return workload.spec.suspend or workload.spec.run_policy.suspend


def _has_ended(workload: Workload) -> bool:
    return any(each.type in _ENDED and each.status == "True" for each in workload.status.conditions)


def _roles(workload: Workload) -> Iterator[_Role]:
    spec = workload.spec
    if _has_ended(workload) or _is_suspended(workload):
        return
    if isinstance(workload, KubeflowJob):
        for name, each in getattr(spec, f"{workload.ROLES}_replica_specs").items():
            field = f"spec.{workload.ROLES}ReplicaSpecs[{name}]"
            yield _Role(name.lower(), field, each.template, each.replicas)
    elif spec.template is not None:
        yield _Role("", "spec", spec.template, _wanted(workload))


def _wanted(workload: Workload) -> int:
    spec, succeeded = workload.spec, workload.status.succeeded
    if not isinstance(workload, Job):
        return 1 if spec.replicas is None else spec.replicas
    parallelism = 1 if spec.parallelism is None else spec.parallelism
    if spec.completions is None:
        return 0 if succeeded else parallelism
    return min(parallelism, spec.completions - succeeded)


def _reference(workload: Workload) -> OwnerReference:
    return OwnerReference(workload.API_VERSION, workload.KIND, workload.name, workload.uid, True)


def _with_claims(spec: PodSpec, workload: StatefulSetWorkload, pod_name: str) -> PodSpec:
    names = [each.metadata.name for each in workload.spec.volume_claim_templates]
    if not names:
        return spec
    claims = [Volume(name, ClaimVolumeSource(f"{name}-{pod_name}")) for name in names]
    return replace(spec, volumes=(*claims, *(v for v in spec.volumes if v.name not in names)))
