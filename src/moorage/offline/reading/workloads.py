"""Creates the pods that a workload's controller would."""

import zlib
from collections import defaultdict
from collections.abc import Iterator
from itertools import count, islice
from typing import Any

import msgspec
from msgspec.structs import replace

from moorage.objects.affinity import Affinity, NodeAffinity, Toleration
from moorage.objects.meta import ObjectMeta, OwnerReference
from moorage.objects.node import Node
from moorage.objects.pod import Pod, PodSpec
from moorage.objects.selectors import NodeSelector, NodeSelectorTerm, Requirement
from moorage.objects.volume import ClaimVolumeSource, Volume
from moorage.offline.dump import Dump
from moorage.offline.reading.decoding import FieldError
from moorage.offline.reading.kinds import (
    DaemonSet,
    Deployment,
    Job,
    PodTemplate,
    ReplicaSetWorkload,
    StatefulSetWorkload,
    Workload,
)
from moorage.queues import pinned_node

MAX_EXPANDED_PODS = 500_000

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

Created = Pod | dict[str, Any]
"""A pod, or the manifest of something that comes with pods: a ReplicaSet, a claim."""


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

    def is_managed(self, workload: Workload) -> bool:
        """Whether it belongs to a Deployment in the input, which then speaks for it."""
        return any(
            owner.kind == "Deployment"
            and f"{workload.namespace}/{owner.name}" in self._dump.of(Deployment)
            for owner in workload.metadata.owner_references
        )

    def missing(self, workload: Workload, template: PodTemplate) -> Iterator[Created]:
        """What the workload lacks. Each pod must be in the dump before the next is asked for."""
        present = [pod for pod in self.pods_of(workload) if not (pod.finished or pod.terminating)]
        if isinstance(workload, DaemonSet):
            yield from self._daemons(workload, template, present)
            return
        wanted = _wanted(workload) - len(present)
        if wanted <= 0:
            return
        self._spend(wanted, "spec.parallelism" if isinstance(workload, Job) else "spec.replicas")
        owner = _reference(workload)
        labels = template.metadata.labels
        if isinstance(workload, Deployment):
            digest = f"{zlib.crc32(msgspec.json.encode(template)):08x}"
            labels = labels | {_HASH_LABEL: digest}
            name = f"{workload.name}-{digest}"
            owner = OwnerReference("apps/v1", "ReplicaSet", name, self._dump.new_uid(), True)
            yield _replica_set(workload, owner, digest)
        elif isinstance(workload, Job):
            ids = {"job-name": workload.name, "controller-uid": workload.uid}
            labels = ids | {f"batch.kubernetes.io/{k}": v for k, v in ids.items()} | labels
        owners = (owner,)
        for index in islice(self._free_indexes(workload), wanted):
            name = f"{workload.name}-{index}"
            spec, own_labels = template.spec, labels
            if isinstance(workload, StatefulSetWorkload):
                own_labels = labels | {
                    "statefulset.kubernetes.io/pod-name": name,
                    "apps.kubernetes.io/pod-index": str(index),
                }
                spec = _with_claims(spec, workload, name)
                yield from _claims(workload, name)
            elif workload.spec.completion_mode == "Indexed":
                own_labels = labels | {"batch.kubernetes.io/job-completion-index": str(index)}
            meta = ObjectMeta(
                name,
                workload.namespace,
                labels=own_labels,
                annotations=template.metadata.annotations,
                owner_references=owners,
            )
            yield Pod(meta, spec)

    def _spend(self, pods: int, field: str) -> None:
        self._allowance -= pods
        if self._allowance < 0:
            problem = f"the workloads come to over {MAX_EXPANDED_PODS:,} pods, which is the limit"
            raise FieldError(field, problem)

    def _free_indexes(self, workload: Workload) -> Iterator[int]:
        taken = self._dump.of(Pod)
        return (
            n for n in count(workload.spec.ordinals.start) if f"{workload.key}-{n}" not in taken
        )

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


def _wanted(workload: Workload) -> int:
    spec = workload.spec
    if not isinstance(workload, Job):
        return 1 if spec.replicas is None else spec.replicas
    ended = ("Complete", "Failed", "SuccessCriteriaMet", "FailureTarget")
    status = workload.status
    if spec.suspend or any(c.type in ended and c.status == "True" for c in status.conditions):
        return 0
    parallelism = 1 if spec.parallelism is None else spec.parallelism
    if spec.completions is None:
        return 0 if status.succeeded else parallelism
    return min(parallelism, spec.completions - status.succeeded)


def _reference(workload: Workload) -> OwnerReference:
    return OwnerReference(workload.API_VERSION, workload.KIND, workload.name, workload.uid, True)


def _replica_set(deployment: Deployment, identity: OwnerReference, digest: str) -> dict[str, Any]:
    """Default topology spreading takes its selector from here."""
    selector = deployment.spec.selector or {}
    labels = (selector.get("matchLabels") or {}) | {_HASH_LABEL: digest}
    return {
        "apiVersion": identity.api_version,
        "kind": identity.kind,
        "metadata": {
            "name": identity.name,
            "namespace": deployment.namespace,
            "uid": identity.uid,
            "ownerReferences": [msgspec.to_builtins(_reference(deployment))],
        },
        "spec": {"selector": selector | {"matchLabels": labels}},
    }


def _with_claims(spec: PodSpec, workload: StatefulSetWorkload, pod_name: str) -> PodSpec:
    names = [each.metadata.name for each in workload.spec.volume_claim_templates]
    if not names:
        return spec
    claims = [Volume(name, ClaimVolumeSource(f"{name}-{pod_name}")) for name in names]
    return replace(spec, volumes=(*claims, *(v for v in spec.volumes if v.name not in names)))


def _claims(workload: StatefulSetWorkload, pod_name: str) -> Iterator[dict[str, Any]]:
    for each in workload.spec.volume_claim_templates:
        yield {
            "apiVersion": "v1",
            "kind": "PersistentVolumeClaim",
            "metadata": {
                "name": f"{each.metadata.name}-{pod_name}",
                "namespace": workload.namespace,
                "annotations": each.metadata.annotations,
            },
            "spec": each.spec,
        }
