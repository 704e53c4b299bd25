import pytest
import yaml

from tests.support.manifests import manifest, pod, queues, workload, write


def scheduler(**fields):
    version = "kubescheduler.config.k8s.io/v1"
    return {"apiVersion": version, "kind": "KubeSchedulerConfiguration", **fields}


def picker(plugin):
    return {
        "apiVersion": "inference.networking.x-k8s.io/v1alpha1",
        "kind": "EndpointPickerConfig",
        "plugins": [{"type": plugin}],
        "schedulingProfiles": [{"name": "default", "plugins": [{"pluginRef": plugin}]}],
    }


def queue_file(name):
    return yaml.safe_load(queues({"name": name})["data"]["queues.yaml"])


def enabling(name):
    return scheduler(profiles=[{"plugins": {"score": {"enabled": [{"name": name}]}}}])


def inside_config_map(document):
    return manifest("ConfigMap", "any", data={"config.yaml": yaml.dump(document)})


@pytest.mark.parametrize(
    "documents",
    [
        [scheduler()],
        [queue_file("a")],
        [queues({"name": "a"})],
        [queues({"name": "a"})["data"]],
        [picker("queue-scorer")],
        [inside_config_map(scheduler())],
        [manifest("Secret", "s"), inside_config_map(picker("queue-scorer")), queue_file("a")],
        [workload("Deployment", "d"), pod("p", priorityClassName="in-the-cluster")],
        [{"endpoints": [{"address": "10.0.0.1", "port": 8000}]}],
        [manifest("InferenceObjective", "o", spec={"priority": 1})],
        [{"kind": "KubeletConfiguration", "kubeReserved": {"cpu": "500m"}}],
        [{"kind": "KubeletConfiguration", "kubeReserved": {"cpu": None}}],
        [manifest("InferenceObjective", "o", meta={"labels": None}, spec={"poolRef": None})],
    ],
)
def test_valid(moorage, tmp_path, documents):
    result = moorage("validate", write(tmp_path / "f", *documents), "-o", "json")
    assert (result.code, result.json["valid"], result.json["errors"]) == (0, True, [])


@pytest.mark.parametrize(
    ("documents", "message"),
    [
        ([scheduler(parallelism=0)], "parallelism"),
        ([enabling("Nope")], "Nope"),
        ([scheduler() | {"kind": "KubeSchedulerConfig"}], "kind: KubeSchedulerConfiguration"),
        ([queue_file("a b")], "a b"),
        ([{"partitons": []}], "partit"),
        ([queues({"name": "a b"})], "a b"),
        ([picker("nope-scorer")], "nope-scorer"),
        ([{"kind": "List", "items": [inside_config_map(enabling("Nope"))]}], "config.yaml"),
        ([pod("p", cpu="lots")], "not a quantity"),
        ([manifest("Secret", "s")], "holds nothing that Moorage reads"),
        (["words"], "not a Kubernetes object"),
        ([], "empty"),
        ([{"endpoints": [{"address": "10.0.0.1", "port": 0}]}], "endpoints[0]: port"),
        ([manifest("InferenceObjective", "o", spec={"priority": "high"})], "priority: must be a"),
        ([{"endpoints": [{"address": "a", "port": 1}, {"address": "b"}]}], "endpoints[1]: lacks"),
        ([{"kind": "KubeletConfiguration", "featureGates": {"A": 1}}], "featureGates[A]: must be"),
        ([{"kind": "KubeletConfiguration", "reservedSystemCPUs": "3-1"}], "runs backwards"),
        ([{"kind": "KubeletConfiguration", "kubeReserved": {"cpu": "lots"}}], "not a quantity"),
        ([{"apiVersion": "v1", "metadata": {"name": "p"}}], "kind: is missing"),
    ],
)
def test_invalid(moorage, tmp_path, documents, message):
    result = moorage("validate", write(tmp_path / "f", *documents), "-o", "json")
    assert (result.code, result.json["valid"]) == (2, False)
    assert any(message in each and str(tmp_path) in each for each in result.json["errors"])


def test_every_file_is_checked_even_after_a_bad_one(moorage, tmp_path):
    (tmp_path / "a.yaml").write_text("a: [")
    write(tmp_path / "b.yaml", scheduler(parallelism=0))
    errors = moorage("validate", tmp_path, tmp_path / "missing", "-o", "json").json["errors"]
    assert len(errors) == 3


def test_a_configuration_may_name_the_plugins_of_a_policy_file(moorage, tmp_path):
    policy = tmp_path / "policy.py"
    policy.write_text(
        "import moorage\nclass Mine(moorage.PodPlugin):\n def score(self, p, n): return 1"
    )
    result = moorage("validate", write(tmp_path / "f", enabling("Mine")), "--plugin", policy)
    assert (result.code, result.out) == (0, f"{tmp_path}/f: KubeSchedulerConfiguration: valid\n")
