"""Manifests with odd text and numbers in the annotations, labels and fields that Moorage reads.

The keys come from the source and the fields from the types, so new ones are covered unasked.
"""

import copy
import json
import re
from pathlib import Path

import msgspec.inspect as types

import moorage
from moorage.objects.kinds import Namespace, PodDisruptionBudget, PriorityClass
from moorage.objects.node import Node
from moorage.objects.pod import Pod
from moorage.objects.podgroup import CoschedulingPodGroup, KaiPodGroup, VolcanoPodGroup
from tests.support.sandbox import node, pod

YK = "yunikorn.apache.org/"
GROUP_KINDS = CoschedulingPodGroup, KaiPodGroup, VolcanoPodGroup
QUEUES = """
partitions:
- name: default
  placementrules:
  - {name: provided, create: true}
  - {name: user, create: true, filter: {type: deny, users: [nobody]}}
  - {name: tag, value: namespace, create: true}
  queues: [{name: root, submitacl: '*'}]
"""
TEXTS = [
    *("", " ", "a", "true", "root.a", "root..", "@", "../x", "%s{0}", 'q"\\', "a\nb", "\0", "é💥"),
    *(
        "\ud83d",
        "x" * 5000,
        "null",
        "[]",
        "{}",
        "[" * 3000,
        "²",
        "٣",
        "0x10",
        "1_0",
        "0-9999999999",
    ),
    *("0", "-1", "1", "2", "1.5", "1e30", "1e999", "NaN", "-inf", "9" * 19, "7" * 300, "9" * 5000),
    *("1n", "8Ei", "5m", "9999999h", "0000-01-01T00:00:00Z", "9999-12-31T23:59:59-23:59"),
]
NUMBERS = [0, -1, 1, 2, 100, 2**31 - 1, -(2**31), 2**31, 2**63 - 1, 2**64, 0.5, 1e308]
_TASK_GROUP = {
    "name": "w",
    "minMember": 2,
    "minResource": {"cpu": "100m"},
    "labels": {"a": "b"},
    "annotations": {"a": "b"},
    "nodeSelector": {"kubernetes.io/hostname": "odd-0"},
    "tolerations": [{"key": "a", "operator": "Exists"}],
}
_DOCUMENTS = {
    YK + "task-groups": [_TASK_GROUP],
    YK + "user.info": {"user": "sue", "groups": ["dev"]},
    YK + "namespace.quota": {"cpu": "8", "memory": "1Gi"},
    YK + "namespace.guaranteed": {"cpu": "1"},
    "katalyst.kubewharf.io/memory_enhancement": {"numa_binding": "true", "numa_exclusive": "true"},
    "katalyst.kubewharf.io/cpu_enhancement": {"cpuset_pool": "a"},
}
_KEY = re.compile(r'"([a-z0-9.-]+\.(?:dev|org|io|sh|ai|com)/(?!v\d)[\w.-]*\w)"')
_SOURCES = Path(moorage.__file__).parent.rglob("*.py")
KEYS = sorted(
    {key for file in _SOURCES for key in _KEY.findall(file.read_text())}
    | {YK + f"namespace.{name}" for name in ("max.cpu", "max.memory", "maxApps", "generateAppId")}
    | {"applicationId", "queue", "spark-app-selector", "pod-group-name", *_DOCUMENTS}
)


def odd_objects(random, count):
    """Pairs of a kind and its manifest. Names repeat, so some are edits of earlier ones."""
    for _ in range(count):
        kind, manifest = _sound(random)
        for _ in range(random.randint(1, 2)):
            random.choice([_odd_key, _odd_key, _odd_field])(random, kind, manifest)
        yield kind, manifest


def _sound(random):
    name = f"odd-{random.randrange(3)}"
    kind = random.choice(
        [Pod] * 14 + [Node, Namespace, PodDisruptionBudget, PriorityClass, *GROUP_KINDS]
    )
    if kind is Node:
        return kind, node(name, resources={"nvidia.com/gpu": "2"})
    if kind is Pod:
        return kind, _pod(random, name)
    metadata = {"name": name, **({"namespace": "odd-0"} if kind.NAMESPACED else {})}
    manifest = {"apiVersion": kind.API_VERSION, "kind": kind.KIND, "metadata": metadata}
    if kind is PodDisruptionBudget:
        manifest["spec"] = {"selector": {}, "maxUnavailable": 1}
    elif kind in GROUP_KINDS:
        manifest["spec"] = {"minMember": 2}
    return kind, manifest


def _pod(random, group):
    name = f"p-{random.randrange(10**6)}"
    gang = {YK + "task-groups": _document(random, [_TASK_GROUP]), YK + "task-group-name": "w"}
    ways = [
        {},
        {"nodeName": group},
        {"resources": {"nvidia.com/gpu": "1"}},
        {"labels": {"applicationId": name}, "annotations": gang},
        {"labels": {"scheduling.x-k8s.io/pod-group": group}},
        {"annotations": {"scheduling.k8s.io/group-name": group}},
        {"annotations": {"pod-group-name": group}},
    ]
    return pod(f"odd-0/{name}", **random.choice(ways))


def _document(random, sound):
    """JSON for an annotation, with one odd value or key somewhere in it."""
    document = part = copy.deepcopy(sound)
    while True:
        key = random.choice(list(part) if isinstance(part, dict) else range(len(part)))
        if not isinstance(part[key], dict | list) or random.random() < 0.1:
            break
        part = part[key]
    if isinstance(part, dict) and random.random() < 0.2:
        part[random.choice(TEXTS)] = part[key]
    else:
        part[key] = random.choice(["\ud83d"] * 6 + TEXTS + NUMBERS + [None, [], {}, float("nan")])
    return json.dumps(document)


def _odd_key(random, kind, manifest):
    ours = [key for key in KEYS if key.startswith((YK, "moorage.dev/"))]
    key, value = random.choice(random.choice([KEYS, ours])), random.choice(TEXTS)
    if key in _DOCUMENTS and random.random() < 0.8:
        value = _document(random, _DOCUMENTS[key])
    elif key.endswith("PolicyParameters"):
        value = f"placeholderTimeoutInSeconds={value} gangSchedulingStyle=Hard"
    where = random.choice(["annotations", "annotations", "labels"])
    manifest["metadata"][where] = {**manifest["metadata"].get(where, {}), key: value}


def _odd_field(random, kind, manifest):
    fields = [field for field in types.type_info(kind).fields if field.name != "metadata"]
    if fields:
        field = random.choice(fields)
        name = field.encode_name
        manifest[name] = _odd_value(random, field.type, manifest.get(name))


def _odd_value(random, type_, old):
    """`old`, with one value changed somewhere in it. That is mostly of the right type."""
    if random.random() < 0.03:
        return random.choice([None, [], {}, "a", 1])
    match type_:
        case types.UnionType(types=members):
            wanted = [each for each in members if not isinstance(each, types.NoneType)]
            return _odd_value(random, random.choice(wanted), old)
        case types.StructType(fields=fields) if fields:
            part = dict(old) if isinstance(old, dict) else {}
            for field in random.sample(fields, 1 if part else min(len(fields), 3)):
                part[field.encode_name] = _odd_value(
                    random, field.type, part.get(field.encode_name)
                )
            return part
        case types.VarTupleType(item_type=item):
            return [_odd_value(random, item, old[0] if isinstance(old, list) and old else None)]
        case types.DictType(value_type=value):
            key = random.choice(["cpu", "memory", "pods", "nvidia.com/gpu", random.choice(TEXTS)])
            return {**(old if isinstance(old, dict) else {}), key: _odd_value(random, value, None)}
        case types.IntType() | types.FloatType():
            return random.choice(NUMBERS)
        case types.BoolType():
            return True
        case types.DateTimeType():
            return random.choice([*TEXTS[-2:], "0001-01-01T00:00:01Z", "9999-12-31T23:59:59Z"])
    return random.choice([*TEXTS, "In", "Exists", "Gt", "NoSchedule", "Running", "Always"])
