"""Counts how many more copies of a pod or a gang would start, without evicting anyone."""

import dataclasses
from collections.abc import Sequence
from datetime import UTC, datetime

from msgspec.structs import replace

from moorage.engine.causes import Assessed, Cause
from moorage.engine.details import Shield
from moorage.jobs.conventions import BY_KIND, membership_of, terms_of
from moorage.jobs.yunikorn_labels import APP_ID, given_application_id
from moorage.objects.meta import Object
from moorage.objects.pod import Pod
from moorage.offline.planning import Plan
from moorage.offline.progress import Progress
from moorage.offline.reading.dump import Dump

MAX_PODS = 500_000


async def count_fits(plan: Plan, sample: Dump, progress: Progress) -> tuple[int, str]:
    """How many copies of all the pods in `sample` start, and why the next does not.

    The copies are added to the plan, in growing batches, so its outcome must be taken first.
    """
    objects = [obj for kind in sample.kinds for obj in sample.of(kind).values()]
    for each in objects:
        if not isinstance(each, Pod):
            plan.apply(each)
    # Only with what they inherit from their owner can we tell whether they are a gang.
    pods = [terms_of(pod, sample.lookup).amended(pod) for pod in sample.of(Pod).values()]
    groups = [each for each in objects if type(each) in BY_KIND and any(map(membership_of, pods))]
    fitted, most = 0, max(1, MAX_PODS // len(pods))
    while fitted < most:
        # Unlike pods would share out the last of the room, and leave many copies incomplete.
        alike = all(pod.spec is pods[0].spec for pod in pods)
        batch = range(fitted, min(fitted + 1 + (fitted // 4 if alike else 0), most))
        copies = [_add_copy(plan, sample, pods, groups, number) for number in batch]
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


def _add_copy(
    plan: Plan, sample: Dump, pods: Sequence[Pod], groups: Sequence[Object], number: int
) -> list[Pod]:
    suffix = f"-more-{number}"
    for group in groups:
        plan.engine.apply(BY_KIND[type(group)].copy_of_group(group, suffix))
    # Later than every pod so far, and in order, so that copies queue behind one another.
    created = datetime.fromtimestamp(plan.engine.now + (number + 1) * 1e-6, UTC)
    copies, stages = [], dict[int, list[str]]()
    for pod in pods:
        own = _in_own_job(pod, suffix)
        meta = replace(own.metadata, name=pod.name + suffix, uid=pod.uid + suffix)
        meta = replace(meta, creation_timestamp=created, deletion_timestamp=None)
        copies.append(Pod(meta, replace(own.spec, node_name="", preemption_policy="Never")))
        if earlier := sample.made_after.get(pod.key):
            if id(earlier) not in stages:
                stages[id(earlier)] = [key + suffix for key in earlier]
            plan.stages.add(copies[-1], stages[id(earlier)])
    plan.add(copies)
    return copies


def _in_own_job(pod: Pod, suffix: str) -> Pod:
    """The pod with the suffix on its application id, and on whatever names its gang."""
    if gang := membership_of(pod):
        pod = gang.convention.copy_of_member(pod, gang, suffix)
    application = given_application_id(pod.labels, pod.annotations)
    if not (application or gang):
        return pod
    labels = pod.labels | {APP_ID: (application or pod.namespace) + suffix}
    return replace(pod, metadata=replace(pod.metadata, labels=labels))
