"""Operators' workloads, of `workers` pods with 8 GPUs each, and mostly one more with none."""

from tests.support.manifests import manifest, node

GPU = "nvidia.com/gpu"


def template(gpu=0, annotations=None, name="main", **spec):
    limits = {"cpu": "1"} | ({GPU: gpu} if gpu else {})
    container = {"name": name, "image": "app", "resources": {"limits": limits}}
    spec = {"containers": [container], "restartPolicy": "Never", **spec}
    return {"metadata": {"annotations": annotations or {}}, "spec": spec}


def kubeflow(kind, roles, leader, version="v1"):
    def build(workers, annotations=None, meta=None, **spec):
        specs = {"Worker": {"replicas": workers, "template": template(8, annotations)}}
        specs |= {leader: {"replicas": 1, "template": template()}} if leader else {}
        spec[f"{roles}ReplicaSpecs"] = specs
        return [manifest(kind, "job", f"kubeflow.org/{version}", meta=meta, spec=spec)]

    return build


def replicated(name, size, pods, replicas=1, meta=None, **fields):
    spec = {"parallelism": size, "completions": size, "template": pods}
    job = {"metadata": meta or {}, "spec": spec}
    return {"name": name, "replicas": replicas, "template": job, **fields}


def jobset(workers, annotations=None, meta=None, replicas=1, of_job=None, **spec):
    spec["replicatedJobs"] = [
        replicated("driver", 1, template()),
        replicated("workers", workers, template(8, annotations), replicas, of_job),
    ]
    return [manifest("JobSet", "job", "jobset.x-k8s.io/v1alpha2", meta=meta, spec=spec)]


def train_job(workers, meta=None, **spec):
    version = "trainer.kubeflow.org/v1alpha1"
    step = {"labels": {"trainer.kubeflow.org/trainjob-ancestor-step": "trainer"}}
    jobs = {"replicatedJobs": [replicated("node", 1, template(name="node"), meta=step)]}
    runtime = {"mlPolicy": {"numNodes": 1, "torch": {}}, "template": {"spec": jobs}}
    spec["trainer"] = {"numNodes": workers, "resourcesPerNode": {"limits": {GPU: 8}}}
    return [
        manifest("ClusterTrainingRuntime", "torch", version, spec=runtime),
        manifest(
            "TrainJob", "job", version, meta=meta, spec={"runtimeRef": {"name": "torch"}, **spec}
        ),
    ]


def leader_worker_set(workers, annotations=None, meta=None, **spec):
    spec["leaderWorkerTemplate"] = {
        "size": workers + 1,
        "leaderTemplate": template(0, annotations),
        "workerTemplate": template(8, annotations),
    }
    return [manifest("LeaderWorkerSet", "job", "leaderworkerset.x-k8s.io/v1", meta=meta, spec=spec)]


def ray_cluster(workers, meta=None, **group):
    group = {"groupName": "gpu", "replicas": workers, "template": template(8), **group}
    spec = {"headGroupSpec": {"template": template()}, "workerGroupSpecs": [group]}
    return [manifest("RayCluster", "job", "ray.io/v1", meta=meta, spec=spec)]


def ray_job(workers, meta=None):
    spec = {"entrypoint": "main", "rayClusterSpec": ray_cluster(workers)[0]["spec"]}
    return [manifest("RayJob", "job", "ray.io/v1", meta=meta, spec=spec)]


def spark(workers, meta=None, **spec):
    spec = {
        "type": "Scala",
        "sparkVersion": "4.0.0",
        "mainApplicationFile": "local:///app.jar",
        "driver": {"cores": 1, "memory": "512m"},
        "executor": {"instances": workers, "memory": "1g", "gpu": {"name": GPU, "quantity": 8}},
    } | spec
    return [
        manifest("SparkApplication", "job", "sparkoperator.k8s.io/v1beta2", meta=meta, spec=spec)
    ]


def volcano_job(workers, meta=None, task=None, **spec):
    spec["tasks"] = [
        {"name": "master", "replicas": 1, "template": template()},
        {"name": "worker", "replicas": workers, "template": template(8), **(task or {})},
    ]
    return [manifest("Job", "job", "batch.volcano.sh/v1alpha1", meta=meta, spec=spec)]


def batch_job(workers, annotations=None, meta=None):
    meta = meta or {"annotations": {} if annotations else {"moorage.dev/min-member": "all"}}
    spec = {"parallelism": workers, "template": template(8, annotations)}
    return [manifest("Job", "job", "batch/v1", meta=meta, spec=spec)]


pytorch_job = kubeflow("PyTorchJob", "pytorch", "Master")
mpi_job = kubeflow("MPIJob", "mpi", "Launcher", "v2beta1")
BUILDERS = {
    "PyTorchJob": pytorch_job,
    "TFJob": kubeflow("TFJob", "tf", "Chief"),
    "XGBoostJob": kubeflow("XGBoostJob", "xgb", "Master"),
    "JAXJob": kubeflow("JAXJob", "jax", ""),
    "MPIJob": mpi_job,
    "TrainJob": train_job,
    "JobSet": jobset,
    "LeaderWorkerSet": leader_worker_set,
    "RayCluster": ray_cluster,
    "RayJob": ray_job,
    "SparkApplication": spark,
    "VolcanoJob": volcano_job,
    "Job": batch_job,
}


def gpu_nodes(count, per_rack=2):
    return [node(f"n{n}", gpu=8, labels={"rack": f"r{n // per_rack}"}) for n in range(count)]
