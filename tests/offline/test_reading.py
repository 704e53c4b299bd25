import gzip
import itertools
import json

import pytest
import yaml

from moorage.objects.errors import InputError
from moorage.objects.kinds import Namespace, PodDisruptionBudget
from moorage.objects.meta import Object
from moorage.objects.node import Node
from moorage.objects.pod import Pod
from moorage.offline.reading import files
from tests.support.manifests import manifest, node, pod, pod_spec, workload

ITEMS = [node("n", labels={"city": "Zürich"}), pod("p", cpu=0.5)]
LIST = {"apiVersion": "v1", "items": ITEMS, "kind": "List"}
BARE = {key: value for key, value in ITEMS[1].items() if key not in ("apiVersion", "kind")}
NULLS = pod("p", cpu=0.5, tolerations=None, affinity=None, meta={"annotations": None})
HOST = "kubernetes.io/hostname"


@pytest.mark.parametrize(
    "data",
    [
        yaml.dump(LIST).encode(),
        yaml.dump(LIST).replace("\n", "\r\n").encode("utf-16"),
        b"# a note\n---\n---\n" + yaml.dump_all(ITEMS).encode() + b"---\n",
        b"".join(yaml.dump(each, explicit_start=True).encode("utf-8-sig") for each in ITEMS),
        json.dumps(LIST, indent=4).encode("utf-8-sig"),
        json.dumps(LIST, indent="\t", ensure_ascii=False).encode("utf-16"),
        json.dumps(ITEMS).encode(),
        json.dumps({"kind": "List", "extra": [1], "items": ITEMS}).encode(),
        "\n".join(map(json.dumps, ITEMS)).encode(),
        "\n---\n".join(map(json.dumps, ITEMS)).encode(),
        (json.dumps(ITEMS[0]) + json.dumps({"items": [BARE], "kind": "PodList"})).encode(),
        json.dumps([ITEMS[0], NULLS | {"status": None}]).encode(),
        yaml.dump_all([ITEMS[0], NULLS]).encode(),
        gzip.compress(json.dumps(LIST).encode(), mtime=0),
    ],
    ids=itertools.count(),
)
def test_a_file_reads_the_same_however_it_was_saved(read, data):
    dump = read(data)
    assert dump == read(*ITEMS)
    assert dump.of(Pod)["default/p"].requests == {"cpu": 500}


def container(**resources):
    return [{"name": "c", "resources": resources}]


@pytest.mark.parametrize(
    ("spec", "others", "requests"),
    [
        (
            {"containers": container(limits={"cpu": 2, "memory": 9}, requests={"cpu": 1})},
            [],
            {"cpu": 1000, "memory": 9},
        ),
        ({"resources": {"limits": {"cpu": 3, "memory": 9}}}, [], {"cpu": 1000, "memory": 9}),
        (
            {"runtimeClassName": "kata"},
            [
                manifest(
                    "RuntimeClass", "kata", "node.k8s.io/v1", overhead={"podFixed": {"cpu": "250m"}}
                )
            ],
            {"cpu": 1250},
        ),
        (
            {},
            [
                manifest(
                    "LimitRange",
                    "l",
                    spec={"limits": [{"type": "Container", "default": {"cpu": 2, "memory": 9}}]},
                )
            ],
            {"cpu": 1000, "memory": 9},
        ),
    ],
)
def test_requests_get_the_api_servers_defaults(read, spec, others, requests):
    assert read(pod("p", **spec), *others).of(Pod)["default/p"].requests == requests


def test_a_pod_from_a_cluster_is_not_admitted_again(read):
    limits = [{"type": "Container", "default": {"memory": 9}}]
    dump = read(pod("p", meta={"uid": "u"}), manifest("LimitRange", "l", spec={"limits": limits}))
    assert dump.of(Pod)["default/p"].requests == {"cpu": 1000}


def test_priority_comes_from_the_class(read):
    version = "scheduling.k8s.io/v1"
    pods = read(
        pod("named", priorityClassName="high"),
        pod("plain"),
        pod("system", priorityClassName="system-node-critical"),
        pod("dumped", priorityClassName="absent", priority=7),
        pod("inferred", priorityClassName="absent"),
        manifest("PriorityClass", "high", version, value=100, preemptionPolicy="Never"),
        manifest("PriorityClass", "usual", version, value=5, globalDefault=True),
    ).of(Pod)
    assert [each.priority for each in pods.values()] == [100, 5, 2_000_001_000, 7, 7]
    assert pods["default/named"].spec.preemption_policy == "Never"


def test_the_other_defaults(read):
    term = {"topologyKey": HOST, "labelSelector": {}, "matchLabelKeys": ["v"]}
    anti = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}
    ports = [{"name": "c", "ports": [{"containerPort": 80}]}]
    dump = read(
        manifest("Node", "n", status={"capacity": {"cpu": 2}}),
        pod(
            "p", labels={"v": "1", "empty": None}, affinity=anti, hostNetwork=True, containers=ports
        ),
    )
    read_pod = dump.of(Pod)["default/p"]
    selector = read_pod.spec.affinity.pod_anti_affinity.required[0].label_selector
    assert (selector.matches({"v": "1"}), selector.matches({"v": "2"})) == (True, False)
    assert read_pod.labels["empty"] == ""
    assert read_pod.host_ports == [("TCP", 80, "0.0.0.0")]
    assert [each.key.rpartition("/")[2] for each in read_pod.spec.tolerations] == [
        "not-ready",
        "unreachable",
    ]
    assert dump.of(Node)["n"].allocatable == {"cpu": 2000}
    assert dump.of(Namespace)["default"].labels == {"kubernetes.io/metadata.name": "default"}


def test_every_pod_gets_a_uid_of_its_own(read):
    copies = [pod(name, meta={"uid": "same"}) for name in "ab"]
    unnamed = pod(None, meta={"generateName": "x-"})
    pods = read(*copies, pod("c"), unnamed, unnamed).of(Pod).values()
    assert len({each.uid for each in pods}) == 5


@pytest.mark.parametrize(
    ("rule", "allowed"),
    [({"minAvailable": 2}, 1), ({"minAvailable": "50%"}, 1), ({"maxUnavailable": 3}, 2)],
)
def test_a_budget_without_status_counts_its_pods(read, rule, allowed):
    pods = [pod(f"p{n}", labels={"a": "b"}, nodeName="n" if n else "") for n in range(4)]
    spec = rule | {"selector": {"matchLabels": {"a": "b"}}}
    dump = read(
        *pods,
        pod("other", nodeName="n"),
        manifest("PodDisruptionBudget", "b", "policy/v1", spec=spec),
    )
    assert dump.of(PodDisruptionBudget)["default/b"].status.disruptions_allowed == allowed


def test_any_kind_that_is_asked_for_is_read_and_the_rest_are_counted(read):
    class Rack(Object, frozen=True):
        API_VERSION, KIND, PLURAL, NAMESPACED = "example.com/v2", "Rack", "racks", False
        watts: int = 0

    others = [manifest("Secret", "a"), manifest("Secret", "b"), manifest("Pod", "c", "x.io/v1")]
    dump = read(node("n"), manifest("Rack", "r", "example.com/v1", watts=9), *others, kinds=[Rack])
    assert dump.of(Rack)["r"].watts == 9
    assert dump.warnings == [
        "ignored objects of kinds that are not read: 1 Pod of x.io/v1, 2 Secret"
    ]


@pytest.mark.parametrize(
    ("given", "warning"),
    [
        (
            pod("p", nodeselector={"a": "b"}),
            "spec.nodeselector is ignored; did you mean nodeSelector?",
        ),
        (workload("Job", "j", tolerations=[]), "spec.tolerations is ignored there"),
        (
            pod("p", nodeName="gone"),
            "default/p: spec.nodeName names a node that is not in the input",
        ),
        (pod("p", runtimeClassName="kata"), "no RuntimeClass 'kata'"),
        (node("n"), "Node n: given more than once"),
        (manifest("Node", "m"), "m: status.allocatable has no `pods`"),
    ],
)
def test_likely_mistakes_get_a_warning(read, given, warning):
    (found,) = read(node("n"), given).remarks
    assert warning in found


def required(**requirement):
    terms = {"nodeSelectorTerms": [{"matchExpressions": [requirement]}]}
    return {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": terms}}


@pytest.mark.parametrize("as_json", [False, True])
@pytest.mark.parametrize(
    ("given", "message"),
    [
        (
            pod("p", cpu="1 core"),
            "Pod p: spec.containers[0].resources.limits[cpu]: '1 core' is not a quantity",
        ),
        (pod("p", cpu=-1), "cannot be negative"),
        (pod("p", gpu=0.5), "use a whole number"),
        (pod("p", containers=container(limits={"gpu": 1})), "such as nvidia.com/gpu"),
        (
            pod("p", containers=container(limits={"cpu": 1}, requests={"cpu": 2})),
            "lower it to its limit",
        ),
        (pod("p", containers=[]), "needs at least one container"),
        (pod("p", containers={"name": "c"}), "spec.containers: must be a list, not a map"),
        (
            pod("p", labels={"a": "b", "v": 1}),
            "metadata.labels[v]: must be a string, not a whole number; put it in quotes",
        ),
        (pod("p", priority=2**40), "spec.priority"),
        (
            pod("p", priorityClassName="x"),
            "Pod default/p: spec.priorityClassName: there is no PriorityClass 'x'",
        ),
        (pod("p", meta={"creationTimestamp": "yesterday"}), "must be a time such as"),
        (
            pod("p", tolerations=[{"key": "k", "operator": "exists"}]),
            "operator: is 'exists'; use one of",
        ),
        (pod("p", affinity=required(key="k", operator="In")), "In needs at least one"),
        (pod("p", topologySpreadConstraints=[{"topologyKey": HOST}]), "maxSkew: is 0"),
        (pod(None), "Pod without a name: metadata.name: is missing"),
        (node("n", spec={"taints": [{"key": "k"}]}), "Node n: spec.taints[0].effect: is missing"),
        (node("n", memory="16GB"), "status.allocatable[memory]"),
        (
            workload("Job", "j", template=pod_spec(cpu="x")),
            "Job default/j: spec.template.spec.containers[0]",
        ),
        (workload("Deployment", "d", replicas=10**9), "which is the limit"),
        (workload("Deployment", "d", selector={"matchLabels": {"a": "b"}}), "does not match"),
        ({"metadata": {"name": "x"}}, "object x: kind: is missing"),
        ({"partitions": []}, "pass queues with --queues"),
        ({"kind": "List", "items": [3]}, "'3' is not a Kubernetes object"),
        (manifest("Snapshot", "s", "moorage.dev/v9"), "upgrade Moorage"),
    ],
)
def test_bad_input_names_the_file_object_and_field(read, given, message, as_json):
    with pytest.raises(InputError, match=r"in\.yaml: ") as error:
        read(json.dumps(given).encode() if as_json else given)
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b'{"kind": "Pod", "x": ' + b"[" * 100_000, "100 levels"),
        (b"a:\n" + b"".join(b" " * n + b"a:\n" for n in range(1, 200)), "100 levels"),
        (b"NAME   READY   STATUS\nweb    1/1     Running\n", "not a Kubernetes object"),
        (b"\x7fELF\x02\0\0\0", "binary file"),
        (gzip.compress(b"a: 1" * 99)[:-9], "cut short"),
        (b"#" * 500_001, "larger than the limit"),
        (gzip.compress(b"#" * 500_001), "larger than the limit"),
    ],
    ids=itertools.count(),
)
def test_files_beyond_the_limits_are_refused(read, monkeypatch, data, message):
    monkeypatch.setattr(files, "MAX_DUMP_BYTES", 500_000)
    with pytest.raises(InputError, match=message):
        read(data)


@pytest.mark.parametrize("flow", [False, None])
def test_objects_that_have_run_together_are_refused_rather_than_lost(read, flow):
    text = "".join(yaml.dump(pod(name), default_flow_style=flow) for name in "ab")
    with pytest.raises(InputError, match="a second `kind`; put a line with ---"):
        read(text.encode())


def listed(*items):
    return yaml.dump({"apiVersion": "v1", "items": list(items), "kind": "List", "metadata": {}})


def test_lists_that_kubectl_appended_to_one_file_are_all_read(read):
    dump = read((listed(node("n")) + listed() + listed(pod("p"))).encode())
    assert (list(dump.of(Node)), list(dump.of(Pod)), dump.warnings) == (["n"], ["default/p"], [])


def test_a_list_that_was_cut_short_is_noticed(read):
    dump = read(listed(node("n")).partition("kind: List")[0].encode())
    assert "may be cut short" in dump.gaps[0].note


@pytest.mark.parametrize("kind", ["pod", "Pod.", "Pod "])
def test_a_mistyped_kind_is_no_unknown_kind(read, kind):
    with pytest.raises(InputError, match=f"kind: is '{kind}'; write .*Pod"):
        read(pod("p") | {"kind": kind})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("apiVersion:\xa0v1\nkind: Pod\n", "no-break spaces"),
        ('{\n  // a note\n  "kind": "Pod",\n  "spec": {}\n}', "line 2, column 3: not valid JSON"),
    ],
)
def test_errors_in_pasted_text_name_their_cause(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text.encode())


def test_spaces_round_a_quantity_are_dropped_as_the_api_server_does(read):
    assert read(pod("p", cpu=" 2 ")).of(Pod)["default/p"].requests == {"cpu": 2000}
