"""Manifests of Volcano's, KAI's and Kueue's queue objects, and of pods that name them."""

from tests.support.manifests import manifest, pod

GPU, KUEUE = "nvidia.com/gpu", "kueue.x-k8s.io/"
_KUEUE_VERSION = f"{KUEUE}v1beta2"


def volcano_queue(name, meta=None, status=None, **spec):
    more = {"status": status} if status else {}
    return manifest("Queue", name, "scheduling.volcano.sh/v1beta1", meta=meta, spec=spec, **more)


def volcano_config(actions, *plugins):
    tiers = ", ".join(each if "{" in each else f"{{name: {each}}}" for each in plugins)
    data = {"volcano-scheduler.conf": f'actions: "{actions}"\ntiers: [{{plugins: [{tiers}]}}]'}
    meta = {"namespace": "volcano-system"}
    return manifest("ConfigMap", "volcano-scheduler-configmap", meta=meta, data=data)


def kai_queue(name, quota=0, limit=-1, **spec):
    free = {"quota": -1, "limit": -1, "overQuotaWeight": 1}
    resources = {"cpu": free, "memory": free, "gpu": free | {"quota": quota, "limit": limit}}
    return manifest("Queue", name, "scheduling.run.ai/v2", spec={"resources": resources} | spec)


def flavor(name, **labels):
    return manifest("ResourceFlavor", name, _KUEUE_VERSION, spec={"nodeLabels": labels})


def resource_groups(**by_flavor):
    """Each flavour has a quota of GPUs, as a number or with its limits, and plenty of the rest."""
    plenty = [{"name": "cpu", "nominalQuota": 1000}, {"name": "memory", "nominalQuota": "9Ti"}]
    flavors = [
        {"name": name, "resources": [*plenty, {"name": GPU} | gpus]}
        for name, given in by_flavor.items()
        for gpus in [given if isinstance(given, dict) else {"nominalQuota": given}]
    ]
    return [{"coveredResources": ["cpu", "memory", GPU], "flavors": flavors}]


def cluster_queue(name, by_flavor, **spec):
    """With a LocalQueue of the same name."""
    spec = {"namespaceSelector": {}, "resourceGroups": resource_groups(**by_flavor)} | spec
    meta, local = {"namespace": "default"}, {"clusterQueue": name}
    return [
        manifest("ClusterQueue", name, _KUEUE_VERSION, spec=spec),
        manifest("LocalQueue", name, _KUEUE_VERSION, meta=meta, spec=local),
    ]


def cohort(name, **spec):
    return manifest("Cohort", name, _KUEUE_VERSION, spec=spec)


def kueue_workload(job, queue, count, admitted=None, why=""):
    owner = {"apiVersion": "batch/v1", "kind": "Job", "name": job, "uid": f"uid-{job}"}
    reserved = {"type": "QuotaReserved", "status": str(bool(admitted)), "message": why}
    status = {"conditions": [reserved]}
    if admitted:
        assignments = [{"name": "main", "count": admitted}]
        status["admission"] = {"clusterQueue": queue, "podSetAssignments": assignments}
    meta = {"namespace": "default", "ownerReferences": [owner | {"controller": True}]}
    spec = {"queueName": queue, "podSets": [{"name": "main", "count": count}]}
    return manifest(
        "Workload", f"job-{job}-1a2b3", _KUEUE_VERSION, meta=meta, spec=spec, status=status
    )


def admitted_marks(job):
    return {
        "labels": {f"{KUEUE}podset": "main"},
        "annotations": {f"{KUEUE}workload": f"job-{job}-1a2b3"},
    }


QUEUE_LABELS = {
    "volcano": "volcano.sh/queue-name",
    "kai": "kai.scheduler/queue",
    "kueue": f"{KUEUE}queue-name",
}


def pods(project, queue, count, prefix=None, on=(), gpu=4, **spec):
    return [
        pod(
            f"{prefix or queue}-{n}",
            labels={QUEUE_LABELS[project]: queue},
            gpu=gpu,
            **({"nodeName": on[n], "status": {"phase": "Running"}} if on else {}),
            **spec,
        )
        for n in range(count)
    ]
