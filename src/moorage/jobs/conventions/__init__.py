"""The conventions that Moorage reads. Where a pod follows several, the first here counts."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

from moorage.jobs.annotations import annotated
from moorage.jobs.convention import Convention, Lookup, Membership
from moorage.jobs.conventions import coscheduling, kai, kubernetes, volcano, yunikorn
from moorage.jobs.conventions.kubernetes_composite import COMPOSITES
from moorage.jobs.conventions.kubernetes_composite import Nesting as Nesting
from moorage.jobs.conventions.yunikorn_placeholders import placeholder_pod as placeholder_pod
from moorage.jobs.model import JobError, JobSettings, JobSpec, MissingGroup
from moorage.objects.meta import Object
from moorage.objects.pod import Pod

CONVENTIONS: tuple[Convention[Any], ...] = (
    yunikorn.TaskGroups(),
    kubernetes.PodGroups(),
    kubernetes.Workloads(),
    coscheduling.PodGroups(),
    volcano.PodGroups(),
    kai.PodGroups(),
    COMPOSITES,
)
BY_KIND = {each.kind: each for each in CONVENTIONS if each.kind is not None}
RELATED_KINDS = tuple(dict.fromkeys(kind for each in CONVENTIONS for kind in each.related))
GROUP_KINDS: tuple[type[Object], ...] = (*RELATED_KINDS, *BY_KIND)
JOINED_BY = frozenset(key for each in CONVENTIONS for key in each.joined_by)
_NOT_BY_KEY = tuple(each for each in CONVENTIONS if not each.joined_by)
_DEFAULT_SETTINGS = JobSettings()


def membership_of(pod: Pod, settings: JobSettings = _DEFAULT_SETTINGS) -> Membership | None:
    meta = pod.metadata
    plain = JOINED_BY.isdisjoint(meta.labels) and JOINED_BY.isdisjoint(meta.annotations)
    for convention in _NOT_BY_KEY if plain else CONVENTIONS:
        if membership := convention.membership(pod, settings):
            return membership
    return None


def read_job(
    gang: Membership, group: Object | None, pods: Sequence[Pod], get: Lookup = lambda *_: None
) -> JobSpec | None:
    """What a gang needs, given its object if that exists. Raises JobError."""
    convention, pods = gang.convention, sorted(pods, key=attrgetter("created"))
    if convention.kind is None:
        spec = convention.read(pods[0], gang, pods)
        return spec and annotated(spec, None, pods)
    where = f"{convention.kind.KIND} {gang.namespace}/{gang.name}"
    if group is None:
        raise MissingGroup(f"waiting for {where} to exist")
    try:
        spec = convention.read(convention.resolved(group, get), gang, pods)
        return spec and annotated(spec, group, pods)
    except JobError as error:
        raise JobError(f"{where}: {error}") from None
