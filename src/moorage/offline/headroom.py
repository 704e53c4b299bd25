"""Counts how many more copies of a pod or a gang would start, without evicting anyone."""

import dataclasses
from collections.abc import Sequence
from datetime import UTC, datetime

from msgspec.structs import replace

from moorage.engine.causes import Assessed, Cause
from moorage.engine.details import Shield
from moorage.jobs.conventions import GROUP_KINDS, membership_of
from moorage.jobs.conventions.kubernetes_composite import Nested
from moorage.jobs.yunikorn_labels import APP_ID, given_application_id
from moorage.objects.meta import Object
from moorage.objects.pod import Pod
from moorage.objects.pod_parts import PodSpec
from moorage.offline.planning import Plan
from moorage.offline.progress import Progress

MAX_PODS = 500_000


async def count_fits(plan: Plan, sample: Sequence[Object], progress: Progress) -> tuple[int, str]:
    """How many copies of all the pods in `sample` start, and why the next does not.

    The copies are added to the plan, in growing batches, so its outcome must be taken first.
    """
    pods = [each for each in sample if isinstance(each, Pod)]
    groups = [each for each in sample if isinstance(each, GROUP_KINDS)]
    for each in sample:
        if not isinstance(each, (Pod, *GROUP_KINDS)):
            plan.apply(each)
    fitted, most = 0, max(1, MAX_PODS // len(pods))
    while fitted < most:
        # Unlike pods would share out the last of the room, and leave many copies incomplete.
        alike = all(pod.spec is pods[0].spec for pod in pods)
        batch = range(fitted, min(fitted + 1 + (fitted // 4 if alike else 0), most))
        copies = [_add_copy(plan, pods, groups, number) for number in batch]
        await plan.run()
        fitted += sum(all(map(plan.is_placed, copy)) for copy in copies)
        progress(f"{fitted:,} more fit so far")
        if stuck := [pod for copy in copies for pod in copy if not plan.is_placed(pod)]:
            return fitted, _without_shields(plan.causes(stuck[:1])[stuck[0].key])
    return fitted, f"counting stops at {MAX_PODS:,} pods"


def _without_shields(cause: Cause) -> str:
    """The copies evict nobody by our own choice."""
    if not isinstance(cause, Assessed):
        return str(cause)
    kept = [each for each in cause.details if not isinstance(each, Shield)]
    return str(dataclasses.replace(cause, details=kept))


def _add_copy(plan: Plan, pods: Sequence[Pod], groups: Sequence[Object], number: int) -> list[Pod]:
    suffix = f"-more-{number}"
    for group in groups:
        meta = replace(group.metadata, name=group.name + suffix, uid=group.uid + suffix)
        plan.engine.apply(_in_own_composite(replace(group, metadata=meta), suffix))
    # Later than every pod so far, and in order, so that copies queue behind one another.
    created = datetime.fromtimestamp(plan.engine.now + (number + 1) * 1e-6, UTC)
    copies = []
    for pod in pods:
        own = _in_own_job(pod, suffix)
        meta = replace(own.metadata, name=pod.name + suffix, uid=pod.uid + suffix)
        meta = replace(meta, creation_timestamp=created, deletion_timestamp=None)
        copies.append(Pod(meta, replace(own.spec, node_name="", preemption_policy="Never")))
    plan.add(copies)
    return copies


def _in_own_composite(group: Object, suffix: str) -> Object:
    if isinstance(group, Nested) and (parent := group.spec.parent_composite_pod_group_name):
        spec = replace(group.spec, parent_composite_pod_group_name=parent + suffix)
        return replace(group, spec=spec)
    return group


def _in_own_job(pod: Pod, suffix: str) -> Pod:
    """The pod with the suffix on its application id, and on whatever names its gang."""
    gang = membership_of(pod)
    if gang is not None and gang.convention.kind is not None:
        pod = replace(pod, spec=_with_own_group(pod.spec, suffix))
        name = gang.name
        for field in ("labels", "annotations"):
            for key in [key for key, value in getattr(pod, field).items() if value == name]:
                renamed = _with_entry(pod, field, key, name + suffix)
                # Each convention has its own key. Others may be there for selectors to match.
                pod = (
                    renamed
                    if membership_of(pod) == gang and membership_of(renamed) != gang
                    else pod
                )
    application = given_application_id(pod.labels, pod.annotations)
    if application or gang:
        pod = _with_entry(pod, "labels", APP_ID, (application or pod.namespace) + suffix)
    return pod


def _with_entry(pod: Pod, field: str, key: str, value: str) -> Pod:
    entries = getattr(pod, field) | {key: value}
    return replace(pod, metadata=replace(pod.metadata, **{field: entries}))


def _with_own_group(spec: PodSpec, suffix: str) -> PodSpec:
    if group := spec.scheduling_group:
        return replace(
            spec, scheduling_group=replace(group, pod_group_name=group.pod_group_name + suffix)
        )
    if reference := spec.workload_ref:
        return replace(spec, workload_ref=replace(reference, name=reference.name + suffix))
    return spec
