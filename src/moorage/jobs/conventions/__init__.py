"""The conventions that Moorage reads. Where a pod follows several, the first here counts."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

from moorage.jobs.convention import Convention, Listed, Lookup, Membership
from moorage.jobs.conventions import (
    coscheduling,
    jobset,
    kai,
    koordinator,
    kubeflow,
    kubernetes,
    kueue,
    kueue_workloads,
    leader_worker_set,
    owners,
    ray,
    spark,
    trainer,
    volcano,
    yunikorn,
)
from moorage.jobs.conventions.kubernetes_composite import COMPOSITES
from moorage.jobs.conventions.kubernetes_composite import Nesting as Nesting
from moorage.jobs.conventions.volcano_job import VolcanoJob
from moorage.jobs.conventions.volcano_topology import HyperNode
from moorage.jobs.conventions.yunikorn_placeholders import placeholder_pod as placeholder_pod
from moorage.jobs.limits import with_limits
from moorage.jobs.marks import Marks
from moorage.jobs.model import JobError, JobSettings, JobSpec, MissingGroup
from moorage.jobs.terms import NO_TERMS, Terms, first_said
from moorage.jobs.topology import RANK_LABELS
from moorage.jobs.workload import Derived, Workload
from moorage.objects.kinds import Deployment, PriorityClass
from moorage.objects.meta import Object, OwnerReference
from moorage.objects.pod import Pod

CONVENTIONS: tuple[Convention[Any], ...] = (
    yunikorn.TaskGroups(),
    kubernetes.PodGroups(),
    kubernetes.Workloads(),
    coscheduling.PodGroups(),
    volcano.PodGroups(),
    kai.PodGroups(),
    koordinator.MarkedPods(),
    koordinator.POD_GROUPS,
    COMPOSITES,
    *map(Derived, kubeflow.KINDS),
    Derived(jobset.JobSet, trainer.TrainJob),
    Derived(leader_worker_set.LeaderWorkerSet),
    Derived(ray.RayCluster),
    Derived(spark.SparkApplication),
    Derived(VolcanoJob),
    kueue.PlainPods(),
    *map(owners.Owners, (*owners.KINDS.values(), None)),
    kueue_workloads.Admitted(),
)
BY_KIND = {each.kind: each for each in CONVENTIONS if each.kind is not None}
RELATED_KINDS = tuple(dict.fromkeys(kind for each in CONVENTIONS for kind in each.related))
GROUP_KINDS: tuple[type[Object], ...] = (Deployment, *RELATED_KINDS, *BY_KIND)
"""All that the engine is to be told of."""
WORKLOAD_KINDS: tuple[type[Workload], ...] = (
    trainer.TrainJob,
    ray.RayJob,
    ray.RayService,
    *(kind for kind in BY_KIND if issubclass(kind, Workload)),
)
"""Those that `plan` makes pods for. It also reads TEMPLATE_KINDS, which they refer to."""
TEMPLATE_KINDS = trainer.TrainingRuntime, trainer.ClusterTrainingRuntime
OWNER_KINDS = tuple(owners.KINDS.values())
DISPENSABLE_KINDS = (
    *WORKLOAD_KINDS,
    kueue_workloads.KueueWorkload,
    kueue_workloads.WorkloadPriorityClass,
    kueue.KueueTopology,
    Deployment,
    HyperNode,
    koordinator.KoordinatorPodGroup,
)
"""Without these, a gang goes by the pods that exist, or waits and says why."""
LABELS_NODES = {each.describes_nodes: each for each in CONVENTIONS if each.describes_nodes}
JOINED_BY = frozenset(key for each in CONVENTIONS for key in each.joined_by)
_MARKING = tuple(each for each in CONVENTIONS if each.marked_by)
TOPOLOGY_KINDS = frozenset(kind for each in _MARKING for kind in each.related)
"""Any gang may refer to these, through an annotation."""
_SAID_BY = JOINED_BY | {key for each in _MARKING for key in each.marked_by}
KEYS = (
    _SAID_BY
    | {*RANK_LABELS, *jobset.KEYS, *leader_worker_set.KEYS, *ray.KEYS, trainer.STEP}
    | {key for kind in WORKLOAD_KINDS for key in (*kind.ROLE_LABELS, kind.PART_LABEL) if key}
)
"""The labels and annotations that are read."""
_OWNED_BY = frozenset(each.owned_by for each in CONVENTIONS if each.owned_by) - {"Job"}
_SCHEDULERS = frozenset(each.scheduler_name for each in _MARKING if each.scheduler_name)
_NOT_BY_KEY = tuple(each for each in CONVENTIONS if not each.joined_by)
_DEFAULT_SETTINGS = JobSettings()
_NO_OBJECTS = Listed()
_OWNER_UNSEEN = Terms(owner_unseen=True)


def membership_of(pod: Pod, settings: JobSettings = _DEFAULT_SETTINGS) -> Membership | None:
    meta = pod.metadata
    plain = JOINED_BY.isdisjoint(meta.labels) and JOINED_BY.isdisjoint(meta.annotations)
    for owner in meta.owner_references:
        plain = plain and owner.kind not in _OWNED_BY
    for convention in _NOT_BY_KEY if plain else CONVENTIONS:
        if membership := convention.membership(pod, settings):
            return membership
    return None


def _is_marked(obj: Object) -> bool:
    meta = obj.metadata
    return not (_SAID_BY.isdisjoint(meta.labels) and _SAID_BY.isdisjoint(meta.annotations))


def is_plain(pod: Pod, controller: OwnerReference | None) -> bool:
    """Whether only its controller could say anything of it. Called for every pod."""
    spec, meta = pod.spec, pod.metadata
    return not (
        spec.scheduling_group
        or spec.scheduler_name in _SCHEDULERS
        or (controller and controller.kind in _OWNED_BY)
        or (meta.labels and not _SAID_BY.isdisjoint(meta.labels))
        or (meta.annotations and not _SAID_BY.isdisjoint(meta.annotations))
    )


def terms_of(pod: Pod, objects: Lookup) -> Terms:
    """What the pod's group, its owner and its own marks say of it, in that order."""
    ref = pod.controller
    kind = ref and owners.KINDS.get((ref.api_version, ref.kind))
    owner = objects.get(kind, ref.name, pod.namespace) if ref and kind else None
    own = _OWNER_UNSEEN if kind and owner is None else NO_TERMS
    annotations = owner.metadata.annotations if owner else None
    if annotations and (keys := owners.INHERITED.intersection(annotations)):
        own = Terms(inherited={key: annotations[key] for key in keys})
    said, carriers = [own], [owner] if owner else []
    # A ReplicaSet gets its Deployment's annotations, but not its labels.
    if owner and (top := owner.controller) and top.kind == Deployment.KIND:
        carriers[:0] = filter(None, [objects.get(Deployment, top.name, pod.namespace)])
    if is_plain(pod, ref) and not any(map(_is_marked, carriers)):
        return with_limits(own, pod, carriers)
    if (gang := membership_of(own.amended(pod))) and (kind := gang.convention.kind):
        if group := objects.get(kind, gang.name, gang.namespace):
            said.append(gang.convention.terms(group))
            carriers[:0] = gang.convention.carriers(group, objects)
        else:
            said.append(Terms(group_unseen=not gang.convention.derived))
    elif owner and not gang and (whole := kueue_workloads.minimum_of(owner, pod)):
        said[0] = Terms(inherited={**whole, **(own.inherited or {})})
    marks = [each.marks(obj, pod) for obj in carriers if _is_marked(obj) for each in _MARKING]
    of_pod = [each.marks(pod, pod) for each in _MARKING]
    # One member may differ from its fellows in whether it can be evicted, as a master does.
    said += [Terms(preemptible=first_said(of_pod).preemptible), *marks, *of_pod]
    terms = with_limits(first_said(said), pod, carriers)
    terms = first_said((*(each.looked_up(terms, pod, objects) for each in _MARKING), terms))
    if class_ := terms.priority_class and objects.get(PriorityClass, terms.priority_class):
        of_class = Terms(priority=class_.value, preemption_policy=class_.preemption_policy)
        return first_said((terms, of_class))
    return terms


def read_job(
    gang: Membership, group: Object | None, pods: Sequence[Pod], objects: Lookup = _NO_OBJECTS
) -> JobSpec | None:
    """What a gang needs, given its object if that exists. Raises JobError."""
    convention, pods = gang.convention, sorted(pods, key=attrgetter("created"))
    marks = Marks(gang, pods, _MARKING, objects)
    if convention.kind is None:
        spec = convention.read(pods[0], gang, pods, objects)
        return spec and marks.applied(spec, ())
    where = f"{convention.kind.KIND} {gang.namespace}/{gang.name}"
    try:
        if group is not None:
            spec = convention.read(group, gang, pods, objects)
            return spec and marks.applied(spec, convention.carriers(group, objects))
        if spec := convention.without_object(pods):
            return marks.applied(spec, ())
    except JobError as error:
        raise JobError(f"{where}: {error}") from None
    raise MissingGroup(f"waiting for {where} to exist")
