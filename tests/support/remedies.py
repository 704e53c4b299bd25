"""Applies a remedy's JSON to manifests as a person would, with none of the product's code."""

import copy
import json

import yaml

from moorage.objects.quantity import format_amount, parse_amount

HOST = "kubernetes.io/hostname"
REQUIRED = "moorage.dev/required-topology"
TASK_GROUPS = "yunikorn.apache.org/task-groups"


def key_of(manifest):
    meta = manifest["metadata"]
    return f"{meta.get('namespace', 'default')}/{meta['name']}"


def remedied(manifests, pods, changes):
    manifests = [copy.deepcopy(each) for each in manifests]
    for change in changes:
        if change["type"] in POD_EDITS:
            for each in manifests:
                if each["kind"] == "Pod" and key_of(each) in pods:
                    POD_EDITS[change["type"]](each, change)
        else:
            CLUSTER_EDITS[change["type"]](manifests, change)
    return manifests


def request(pod, change):
    name, spec = change["resource"], pod["spec"]
    most = parse_amount(name, change["at_most"])
    room = most - parse_amount(name, spec.get("overhead", {}).get(name, 0))

    def lower(holder, to):
        sides = [s for s in holder.get("resources", {}).values() if name in s]
        amount = min([to, *(parse_amount(name, side[name]) for side in sides)]) if sides else 0
        for side in sides:
            side[name] = format_amount(name, amount)
        return amount

    lower(spec, room)
    inits = spec.get("initContainers", [])
    for sidecar in (each for each in inits if each.get("restartPolicy")):
        room -= lower(sidecar, room)
    for init in (each for each in inits if not each.get("restartPolicy")):
        lower(init, room)
    for container in spec["containers"]:
        room -= lower(container, room)
    annotations = pod["metadata"].get("annotations", {})
    if TASK_GROUPS in annotations:
        groups = json.loads(annotations[TASK_GROUPS])
        for group in groups:
            group["minResource"][name] = change["at_most"]
        annotations[TASK_GROUPS] = json.dumps(groups)


def remove(pod, change):
    if change["field"].endswith("hostPort"):
        for container in pod["spec"]["containers"]:
            container.pop("ports", None)
        return
    *path, last = change["field"].split(".") + ([change["key"]] if "key" in change else [])
    for step in path:
        pod = pod[step]
    del pod[last]


def find(manifests, kind, name):
    return next(m for m in manifests if m["kind"] == kind and m["metadata"]["name"] == name)


def add_nodes(manifests, change):
    for number in range(change["count"]):
        new = copy.deepcopy(find(manifests, "Node", change["like"]))
        name = f"{change['like']}-new-{number + 1}"
        new["metadata"] = {"name": name, "labels": new["metadata"]["labels"] | {HOST: name}}
        if key := change.get("in_new"):
            new["metadata"]["labels"][key] += "-new"
        new["status"].pop("images", None)
        slices = [each for each in manifests if each["kind"] == "ResourceSlice"]
        for each in copy.deepcopy([s for s in slices if s["spec"]["nodeName"] == change["like"]]):
            each["metadata"]["name"] += name
            each["spec"]["nodeName"] = each["spec"]["pool"]["name"] = name
            manifests.append(each)
        manifests.append(new)
        uncordon(manifests, {"node": name})


def move_pods(manifests, change):
    nodes = dict(change["moves"])
    for each in manifests:
        if each["kind"] == "Pod" and key_of(each) in nodes:
            each["spec"]["nodeName"] = nodes[key_of(each)]


def uncordon(manifests, change):
    spec = find(manifests, "Node", change["node"]).get("spec", {})
    spec.pop("unschedulable", None)
    spec["taints"] = [t for t in spec.get("taints", []) if "unschedulable" not in t["key"]]


def edit_queue(manifests, path, edit):
    """Returns whether the document has the queue."""
    data = find(manifests, "ConfigMap", "yunikorn-configs")["data"]
    document = yaml.safe_load(data["queues.yaml"])
    queue = document["partitions"][0]
    for name in path.split("."):
        queue = next((each for each in queue.get("queues", []) if each["name"] == name), None)
        if queue is None:
            return False
    edit(queue)
    data["queues.yaml"] = yaml.dump(document)
    return True


def raise_limit(manifests, change):
    def edit(queue):
        own = queue if change["of"] == "queue" else queue["limits"][0]
        if change["resource"] == "applications":
            own["maxapplications"] = int(change["to"])
        else:
            amounts = own.get("maxresources") or own["resources"]["max"]
            amounts["vcore" if change["resource"] == "cpu" else change["resource"]] = change["to"]

    if not edit_queue(manifests, change["queue"], edit):
        meta = find(manifests, "Namespace", change["queue"].removeprefix("root."))["metadata"]
        quota = json.dumps({change["resource"]: change["to"]})
        meta["annotations"]["yunikorn.apache.org/namespace.quota"] = quota


def raise_guarantee(manifests, change):
    def edit(queue):
        name = "vcore" if change["resource"] == "cpu" else change["resource"]
        queue.setdefault("resources", {}).setdefault("guaranteed", {})[name] = change["to"]

    edit_queue(manifests, change["queue"], edit)


def limit_applications(manifests, change):
    edit_queue(manifests, change["queue"], lambda queue: queue.update(maxapplications=change["to"]))
    names = {job.partition("/")[2] for job in change["resubmit"]}
    manifests[:] = [
        each
        for each in manifests
        if each["metadata"].get("labels", {}).get("spark-app-selector") not in names
    ]


def relax_topology(manifests, change):
    for each in manifests:
        said = each["metadata"].get("annotations", {})
        if key_of(each) == change["job"] and said.get(REQUIRED) == change["topology"]:
            said |= {REQUIRED: change["to"], "moorage.dev/preferred-topology": change["topology"]}


def select(pod, change):
    spec = pod["spec"]
    if spec.get("nodeSelector", {}).pop(change["replaces"], None) is not None:
        spec["nodeSelector"][change["key"]] = change["value"]
    affinity = spec.get("affinity", {}).get("nodeAffinity", {})
    required = affinity.get("requiredDuringSchedulingIgnoredDuringExecution", {})
    for term in required.get("nodeSelectorTerms", []):
        for each in term.get("matchExpressions", []):
            if (each["key"], each["operator"]) == (change["replaces"], "In"):
                each.update(key=change["key"], values=[change["value"]])


def marking(where, key, value):
    return lambda pod, c: pod["metadata"].setdefault(where, {}).update({c.get(key, key): c[value]})


POD_EDITS = {
    "select": select,
    "annotate": marking("annotations", "key", "value"),
    "own_application": marking("labels", "yunikorn.apache.org/app-id", "id"),
    "use_priority": lambda pod, c: pod["spec"].update(
        priorityClassName=c["priority_class"], priority=c["priority"]
    ),
    "request": request,
    "remove": remove,
    "tolerate": lambda pod, c: pod["spec"].setdefault("tolerations", []).append(c["toleration"]),
    "use_queue": lambda pod, c: pod["metadata"]["labels"].update(
        {"yunikorn.apache.org/queue": c["queue"]}
    ),
}
CLUSTER_EDITS = {
    "add_nodes": add_nodes,
    "raise_guarantee": raise_guarantee,
    "limit_applications": limit_applications,
    "relax_topology": relax_topology,
    "move_pods": move_pods,
    "uncordon": uncordon,
    "raise_limit": raise_limit,
    "grant_access": lambda ms, c: edit_queue(
        ms, c["queue"], lambda q: q.update(submitacl=c["user"])
    ),
    "set_min_member": lambda ms, c: find(ms, "PodGroup", c["group"].split("/")[1])["spec"].update(
        minMember=c["to"]
    ),
}
