import pytest

from moorage.objects.kinds import ReplicaSet
from moorage.objects.pod import Pod
from moorage.objects.resource_claims import ResourceClaim
from moorage.objects.storage import PersistentVolumeClaim, StorageClass
from moorage.queues import pinned_node
from tests.support.manifests import manifest, node, pod, pod_spec, workload


def owned_by(kind, name):
    return {"ownerReferences": [{"kind": kind, "name": name, "controller": True}]}


@pytest.mark.parametrize(
    ("manifests", "names"),
    [
        ([workload("Deployment", "w")], ["w-0"]),
        ([workload("Deployment", "w", replicas=0)], []),
        ([workload("ReplicaSet", "w", replicas=2), pod("w-0")], ["w-0", "w-1", "w-2"]),
        ([workload("StatefulSet", "w", replicas=2, ordinals={"start": 5})], ["w-5", "w-6"]),
        ([workload("Job", "w", parallelism=5, completions=2)], ["w-0", "w-1"]),
        ([workload("Job", "w", parallelism=5, completions=3, status={"succeeded": 2})], ["w-0"]),
        ([workload("Job", "w", suspend=True)], []),
        ([workload("Job", "w", status={"conditions": [{"type": "Failed", "status": "True"}]})], []),
        ([workload("Job", "w", parallelism=2), pod("p", meta=owned_by("Job", "w"))], ["p"]),
        ([workload("Deployment", "w"), pod("p", meta=owned_by("ReplicaSet", "w-7d9c"))], ["p"]),
        (
            [
                workload("Deployment", "w"),
                workload("ReplicaSet", "r", meta=owned_by("Deployment", "w")),
            ],
            ["w-0"],
        ),
    ],
)
def test_a_workload_without_pods_gets_them(read, manifests, names):
    assert [each.name for each in read(*manifests).of(Pod).values()] == names


def test_a_deployments_pods_have_a_replica_set_to_spread_by(read):
    dump = read(workload("Deployment", "w"))
    created = dump.of(Pod)["default/w-0"]
    selector = dump.of(ReplicaSet)[f"default/{created.controller.name}"].spec.selector
    assert selector.matches(created.labels)
    assert not selector.matches({"app": "w"})
    assert (created.requests, created.spec.priority) == ({"cpu": 1000}, 0)


def test_a_stateful_sets_pods_use_their_own_claims(read):
    claims = [{"metadata": {"name": "data"}}]
    created = read(workload("StatefulSet", "w", volumeClaimTemplates=claims)).of(Pod)["default/w-0"]
    assert [each.persistent_volume_claim.claim_name for each in created.spec.volumes] == [
        "data-w-0"
    ]


def test_a_daemon_set_gets_a_pod_for_each_node_that_it_may_run_on(read):
    ssd = {"disk": "ssd"}
    dump = read(
        node("plain", labels=ssd),
        node("cordoned", labels=ssd, spec={"unschedulable": True}),
        node("tainted", labels=ssd, spec={"taints": [{"key": "k", "effect": "NoSchedule"}]}),
        node("unlabelled"),
        workload("DaemonSet", "w", template=pod_spec(nodeSelector=ssd)),
    )
    assert [pinned_node(each) for each in dump.of(Pod).values()] == ["plain", "cordoned"]


def test_a_clusters_own_broken_workload_does_not_stop_the_reading(read):
    broken = workload(
        "Job", "w", template=pod_spec(priorityClassName="x"), meta={"resourceVersion": "1"}
    )
    (warning,) = read(node("n"), broken).warnings
    assert warning.startswith("not expanded: Job default/w")


def test_a_kubeflow_job_gets_pods_for_each_role(read):
    roles = {
        "Launcher": {"template": {"spec": pod_spec()}},
        "Worker": {"replicas": 2, "template": {"spec": pod_spec(cpu=8)}},
    }
    pods = read(manifest("MPIJob", "w", "kubeflow.org/v1", spec={"mpiReplicaSpecs": roles})).of(Pod)
    cpus = {each.name: each.requests["cpu"] for each in pods.values()}
    assert cpus == {"w-launcher-0": 1000, "w-worker-0": 8000, "w-worker-1": 8000}


def test_new_pods_get_their_volume_and_device_claims(read):
    claim = {
        "spec": {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    }
    template = pod_spec(
        volumes=[{"name": "scratch", "ephemeral": {"volumeClaimTemplate": claim}}],
        resourceClaims=[{"name": "gpu", "resourceClaimTemplateName": "one"}],
    )
    default = {"annotations": {"storageclass.kubernetes.io/is-default-class": "true"}}
    dump = read(
        workload(
            "StatefulSet",
            "w",
            template=template,
            volumeClaimTemplates=[claim | {"metadata": {"name": "data"}}],
        ),
        manifest(
            "StorageClass", "fast", "storage.k8s.io/v1", meta=default, provisioner="csi.example"
        ),
        manifest("ResourceClaimTemplate", "one", "resource.k8s.io/v1"),
        kinds=[StorageClass],
    )
    created, claims = dump.of(Pod)["default/w-0"], dump.of(PersistentVolumeClaim)
    assert {key: each.status.phase for key, each in claims.items()} == {
        "default/data-w-0": "Bound",
        "default/w-0-scratch": "Bound",
    }
    assert created.status.resource_claim_statuses[0].resource_claim_name == "w-0-gpu"
    assert dump.of(ResourceClaim)["default/w-0-gpu"].controller.uid == created.uid
