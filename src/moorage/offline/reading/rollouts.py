"""Which pods a workload's controller would delete once a new manifest is applied."""

from collections.abc import Sequence
from contextlib import suppress

from msgspec.structs import replace

from moorage.jobs.workload import PodTemplate
from moorage.objects.affinity import Affinity
from moorage.objects.container import exact
from moorage.objects.defaults import default_pod_spec
from moorage.objects.pod import Pod
from moorage.objects.pod_parts import PodSpec
from moorage.offline.reading.allow_list import AllowList
from moorage.offline.reading.kinds import (
    BatchJob,
    Controller,
    DaemonSet,
    Deployment,
    StatefulSetWorkload,
)


def outdated(workload: Controller, old: Controller | None, pods: Sequence[Pod]) -> list[Pod]:
    """Those that a rollout replaces, as far as that could change where they fit.

    `old` is the workload as it was, if the input has it. It is the better witness, since webhooks
    change pods.
    """
    template = workload.spec.template
    if template is None or not isinstance(workload, Deployment | StatefulSetWorkload | DaemonSet):
        return []
    new = _defaulted(template)
    if old is not None and old.spec.template is not None:
        with suppress(ValueError):  # a quantity in the old one is malformed
            was = _defaulted(old.spec.template)
            return [] if _is(was, new) and _is(new, was) else list(pods)
    return [pod for pod in pods if not _is(pod, new, pinned=isinstance(workload, DaemonSet))]


def follow(pods: Sequence[Pod | PodTemplate], template: PodTemplate) -> bool:
    """Whether all were made from this template, as far as placement can tell."""
    new = _defaulted(template)
    return all(_is(each if isinstance(each, Pod) else _defaulted(each), new) for each in pods)


def surplus(workload: Controller, pods: Sequence[Pod]) -> list[Pod]:
    """Those beyond its replicas: the highest ordinals, or else the pending and the newest."""
    wanted = workload.spec.replicas
    if wanted is None or isinstance(workload, DaemonSet | BatchJob):
        return []
    if isinstance(workload, StatefulSetWorkload):
        return sorted(pods, key=lambda pod: (len(pod.name), pod.name))[wanted:]
    return sorted(pods, key=lambda pod: (not pod.spec.node_name, pod.created))[wanted:]


def _defaulted(template: PodTemplate) -> PodTemplate:
    return replace(template, spec=default_pod_spec(template.spec))


def _is(pod: Pod | PodTemplate, template: PodTemplate, pinned: bool = False) -> bool:
    """Whether `pod` follows the template, but for what admission may have added.

    A DaemonSet's pods are `pinned`: their controller has rewritten their node affinity.
    """
    spec, wanted = pod.spec, template.spec
    if pinned:
        spec, wanted = _unpinned(spec), _unpinned(wanted)
    containers = {each.name: each for each in spec.containers + spec.init_containers}
    return (
        all(
            (had := containers.get(each.name)) is not None
            and (had.image, had.ports) == (each.image, each.ports)
            and exact(each.resources.requests).items() <= exact(had.resources.requests).items()
            for each in wanted.containers + wanted.init_containers
        )
        and template.metadata.labels.items() <= pod.metadata.labels.items()
        and _read(template).items() <= _read(pod).items()
        and _claims(wanted) <= _claims(spec)
        and wanted.node_selector.items() <= spec.node_selector.items()
        and set(wanted.tolerations) <= set(spec.tolerations)
        and wanted.priority_class_name in ("", spec.priority_class_name)
        and wanted.resources in (None, spec.resources)
        and wanted.runtime_class_name == spec.runtime_class_name
        and wanted.resource_claims == spec.resource_claims
        and (wanted.affinity or Affinity()) == (spec.affinity or Affinity())
        and wanted.topology_spread_constraints == spec.topology_spread_constraints
    )


def _read(pod: Pod | PodTemplate) -> dict[str, str]:
    """Other annotations change no placement, and a snapshot does not have them to compare."""
    return AllowList().annotations(pod.metadata.annotations)


def _claims(spec: PodSpec) -> set[object]:
    return {claim for volume in spec.volumes if (claim := volume.persistent_volume_claim)}


def _unpinned(spec: PodSpec) -> PodSpec:
    return replace(spec, affinity=replace(spec.affinity or Affinity(), node_affinity=None))
