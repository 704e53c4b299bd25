"""Synthetic cluster dumps for the planning benchmark."""

import json
import random
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from itertools import chain
from pathlib import Path

import yaml

ZONE = "topology.kubernetes.io/zone"
HOSTNAME = "kubernetes.io/hostname"
TIME = "2025-01-06T08:00:00Z"
PODS_PER_APP = 50
TEAMS = 20
MIXED_SIZES = 8


def node(index: int) -> dict:
    name = f"node-{index}"
    amounts = {"cpu": "64", "memory": "256Gi", "ephemeral-storage": "500Gi", "pods": "110"}
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name, "labels": {HOSTNAME: name, ZONE: f"zone-{index % 3}"}},
        "status": {"allocatable": amounts, "capacity": dict(amounts)},
    }


@lru_cache(maxsize=MIXED_SIZES)
def _requests(seed: int) -> dict:
    sizes = random.Random(seed)
    return {"cpu": f"{sizes.randint(100, 2000)}m", "memory": f"{sizes.randint(128, 8192)}Mi"}


def pod(index: int, style: str) -> dict:
    """A pending pod. Pods of one app are alike; `style` says what constraints they have."""
    app = index // PODS_PER_APP
    requests = dict(_requests({"unique": index, "mixed": index % MIXED_SIZES}.get(style, app)))
    labels = {"app": f"app-{app}"}
    selector = {"matchLabels": dict(labels)}
    spec: dict = {
        "containers": [{"name": "main", "image": "app:1", "resources": {"requests": requests}}]
    }
    if style == "spread":
        rule = {"maxSkew": 1, "topologyKey": ZONE, "whenUnsatisfiable": "DoNotSchedule"}
        spec["topologySpreadConstraints"] = [rule | {"labelSelector": selector}]
    elif style == "affinity":
        terms = [{"labelSelector": selector, "topologyKey": HOSTNAME}]
        spec["affinity"] = {
            "podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": terms}
        }
    elif style == "queues":
        labels |= {"queue": f"root.team-{app % TEAMS}", "applicationId": f"app-{app}"}
    meta = {"name": f"pod-{index}", "namespace": f"team-{app % TEAMS}", "labels": labels}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": meta, "spec": spec}


def deployment(app: int) -> dict:
    """Its pods get kube-scheduler's default spreading, over hosts and zones."""
    first = pod(app * PODS_PER_APP, "plain")
    labels = first["metadata"]["labels"]
    template = {"metadata": {"labels": labels}, "spec": first["spec"]}
    return {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": labels["app"], "namespace": first["metadata"]["namespace"]},
        "spec": {
            "replicas": PODS_PER_APP,
            "selector": {"matchLabels": labels},
            "template": template,
        },
    }


def queues() -> dict:
    teams = [
        {"name": f"team-{n}", "resources": {"guaranteed": {"vcore": 500}, "max": {"vcore": 20000}}}
        for n in range(TEAMS)
    ]
    root = {"name": "root", "submitacl": "*", "queues": teams}
    return {
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": {"name": "yunikorn-configs"},
        "data": {
            "queues.yaml": json.dumps({"partitions": [{"name": "default", "queues": [root]}]})
        },
    }


def write_backlog(path: Path, nodes: int, pods: int, style: str) -> None:
    """An empty cluster and its pending pods, with only the fields that matter."""
    work = (pod(index, style) for index in range(pods))
    if style == "deployments":
        work = map(deployment, range(pods // PODS_PER_APP))
    items = chain(map(node, range(nodes)), work)
    # Written item by item, since the peak memory of a child process starts from ours.
    with path.open("w") as file:
        file.write('{"apiVersion": "v1", "kind": "List", "items": [' + json.dumps(next(items)))
        file.writelines(f", {json.dumps(item)}" for item in items)
        file.write(f", {json.dumps(queues())}]}}" if style == "queues" else "]}")


def write_kubectl(path: Path, nodes: int, pods: int) -> None:
    """A running cluster as kubectl prints it, in JSON or YAML by the file's suffix."""
    if path.suffix == ".json":
        head, joint, tail = '{\n    "apiVersion": "v1",\n    "items": [\n', ",\n", "\n    ],\n"
        tail += '    "kind": "List",\n    "metadata": {\n        "resourceVersion": ""\n    }\n}\n'
        texts = _items(nodes, pods, _as_json)
    else:
        head, joint = "apiVersion: v1\nitems:\n", ""
        tail = 'kind: List\nmetadata:\n  resourceVersion: ""\n'
        texts = _items(nodes, pods, lambda item: yaml.dump([item], Dumper=yaml.CSafeDumper))
    with path.open("w") as file:
        file.write(head + next(texts))
        file.writelines(joint + text for text in texts)
        file.write(tail)


def _as_json(item: dict) -> str:
    return " " * 8 + json.dumps(item, indent=4, sort_keys=True).replace("\n", "\n" + " " * 8)


def _items(nodes: int, pods: int, render: Callable[[dict], str]) -> Iterator[str]:
    yield from (render(node(index)) for index in range(nodes))
    # Rendering is slow, so each app's pod is rendered once and its own values are filled in.
    for first in range(0, pods, PODS_PER_APP):
        template = render(_running(pod(first, "plain")))
        for index in range(first, min(first + PODS_PER_APP, pods)):
            second = f"{index // 3600 % 24:02}:{index // 60 % 60:02}:{index % 60:02}"
            text = template.replace("UNIQUE", f"x{index:07x}").replace("08:00:00", second)
            yield text.replace("NODE", f"node-{index % nodes}")


def _running(item: dict) -> dict:
    """The pod with what controllers, the API server and the kubelet add to it."""
    meta, spec = item["metadata"], item["spec"]
    app = meta["labels"]["app"]
    owner = {"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": f"{app}-7d9c", "uid": app}
    meta |= {
        "name": f"{app}-7d9c-UNIQUE",
        "generateName": f"{app}-7d9c-",
        "uid": "5b1f0c1e-6c3a-4f0e-9d55-UNIQUE",
        "resourceVersion": "UNIQUE",
        "creationTimestamp": TIME,
        "annotations": {"prometheus.io/port": "9090", "prometheus.io/scrape": "true"},
        "ownerReferences": [owner | {"controller": True, "blockOwnerDeletion": True}],
    }
    token = "kube-api-access-UNIQUE"
    mount = {"name": token, "mountPath": "/var/run/secrets/kubernetes.io/serviceaccount"}
    spec["containers"][0] |= {
        "env": [{"name": f"SETTING_{n}", "value": f"{app}-{n}"} for n in range(6)],
        "imagePullPolicy": "IfNotPresent",
        "ports": [{"containerPort": 8080, "name": "http", "protocol": "TCP"}],
        "readinessProbe": {"httpGet": {"path": "/ready", "port": 8080}, "periodSeconds": 10},
        "terminationMessagePath": "/dev/termination-log",
        "terminationMessagePolicy": "File",
        "volumeMounts": [mount | {"readOnly": True}],
    }
    sources = [
        {"serviceAccountToken": {"expirationSeconds": 3607, "path": "token"}},
        {"configMap": {"name": "kube-root-ca.crt", "items": [{"key": "ca.crt", "path": "ca.crt"}]}},
        {
            "downwardAPI": {
                "items": [{"fieldRef": {"fieldPath": "metadata.namespace"}, "path": "n"}]
            }
        },
    ]
    spec |= {
        "dnsPolicy": "ClusterFirst",
        "enableServiceLinks": True,
        "nodeName": "NODE",
        "preemptionPolicy": "PreemptLowerPriority",
        "priority": 0,
        "restartPolicy": "Always",
        "schedulerName": "default-scheduler",
        "securityContext": {},
        "serviceAccountName": "default",
        "terminationGracePeriodSeconds": 30,
        "tolerations": list(_tolerations(("not-ready", "unreachable"))),
        "volumes": [{"name": token, "projected": {"defaultMode": 420, "sources": sources}}],
    }
    return item | {"status": _status(spec["containers"][0]["resources"]["requests"], mount)}


def _tolerations(keys: Iterable[str]) -> Iterator[dict]:
    for key in keys:
        rule = {"effect": "NoExecute", "operator": "Exists", "tolerationSeconds": 300}
        yield rule | {"key": f"node.kubernetes.io/{key}"}


def _status(requests: dict, mount: dict) -> dict:
    types = ("PodReadyToStartContainers", "Initialized", "Ready", "ContainersReady", "PodScheduled")
    container = {
        "allocatedResources": dict(requests),
        "containerID": f"containerd://{'3f' * 28}UNIQUE",
        "image": "registry.example/app:1",
        "imageID": f"registry.example/app@sha256:{'9a' * 32}",
        "lastState": {},
        "name": "main",
        "ready": True,
        "resources": {"requests": dict(requests)},
        "restartCount": 0,
        "started": True,
        "state": {"running": {"startedAt": TIME}},
        "volumeMounts": [dict(mount)],
    }
    return {
        "conditions": [
            {"lastProbeTime": None, "lastTransitionTime": TIME, "status": "True", "type": each}
            for each in types
        ],
        "containerStatuses": [container],
        "hostIP": "ip-NODE",
        "phase": "Running",
        "podIP": "ip-UNIQUE",
        "podIPs": [{"ip": "ip-UNIQUE"}],
        "qosClass": "Burstable",
        "startTime": TIME,
    }
