"""Small manifests, as people write them. Every other builder of pods and nodes starts from these.

`builders` turns them into the engine's typed objects, and `sandbox` fits them for an API server.
"""

import yaml


def manifest(kind, name, api_version="v1", *, meta=None, **fields):
    return {
        "apiVersion": api_version,
        "kind": kind,
        "metadata": {"name": name, **(meta or {})},
    } | fields


def node(name, *, labels=None, spec=None, **amounts):
    amounts = {"cpu": 4, "memory": "16Gi", "pods": 110} | _with_gpus(amounts)
    meta = {"labels": {"kubernetes.io/hostname": name, **(labels or {})}}
    return manifest("Node", name, meta=meta, spec=spec or {}, status={"allocatable": amounts})


def pod_spec(*, cpu=1, gpu=0, **spec):
    limits = _with_gpus({"cpu": cpu, "gpu": gpu} if gpu else {"cpu": cpu})
    return {
        "containers": [{"name": "main", "image": "app", "resources": {"limits": limits}}]
    } | spec


def pod(name, *, meta=None, labels=None, status=None, **spec):
    meta = {"labels": labels or {}, **(meta or {})}
    return manifest("Pod", name, meta=meta, spec=pod_spec(**spec), status=status or {})


def workload(kind, name, *, template=None, meta=None, status=None, **spec):
    labels = {"app": name}
    spec["template"] = {"metadata": {"labels": labels}, "spec": template or pod_spec()}
    if kind != "Job":
        spec.setdefault("selector", {"matchLabels": dict(labels)})
    version = "batch/v1" if kind == "Job" else "apps/v1"
    return manifest(kind, name, version, meta=meta, spec=spec, status=status or {})


def queues(*children, acl="*", rules=None):
    """The ConfigMap for a tree with these queues under the root."""
    partition = {
        "name": "default",
        "queues": [{"name": "root", "submitacl": acl, "queues": list(children)}],
    }
    if rules:
        partition["placementrules"] = rules
    text = yaml.dump({"partitions": [partition]})
    return manifest("ConfigMap", "yunikorn-configs", data={"queues.yaml": text})


def gang(name, members, **spec):
    group = manifest("PodGroup", name, "scheduling.x-k8s.io/v1alpha1", spec={"minMember": members})
    labels = {"scheduling.x-k8s.io/pod-group": name, **spec.pop("labels", {})}
    return [group, *(pod(f"{name}-{n}", labels=dict(labels), **spec) for n in range(members))]


def write(path, *manifests):
    path.write_text(yaml.dump_all(manifests))
    return path


def _with_gpus(amounts):
    return {"nvidia.com/gpu" if name == "gpu" else name: each for name, each in amounts.items()}
