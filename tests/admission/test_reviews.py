import json
from base64 import b64decode

import msgspec
import pytest

from moorage.admission.mutation import Mutator, Scope
from moorage.admission.review import read_request, write_response
from moorage.admission.settings import read_settings
from moorage.admission.validation import review_config_map
from moorage.objects.kinds import ConfigMap, PriorityClass
from moorage.queues.configmaps import Entry
from tests.queues.harness import YK, namespace

USER_INFO = YK + "user.info"
SUE = '{"user":"sue","groups":["dev"]}'
BOB = '{"user":"bob"}'
CONTROLLER = "system:serviceaccount:kube-system:job-controller"
GROUPS = {
    "Pod": "",
    "ReplicationController": "",
    "ConfigMap": "",
    "Job": "batch",
    "CronJob": "batch",
}


def request(kind, manifest, *, old=None, user="sue", ns="team"):
    fields = {
        "uid": "1",
        "kind": {"group": GROUPS.get(kind, "apps"), "kind": kind},
        "operation": "UPDATE" if old else "CREATE",
        "namespace": ns,
        "userInfo": {"username": user, "groups": ["dev"]},
        "object": manifest,
        "oldObject": old,
    }
    return read_request(json.dumps({"request": fields}).encode())


def admit(kind, manifest, keys=None, namespace=None, classes=None, takes_all=True, **fields):
    """The patched manifest, or the reason for refusing it."""
    entries = {f"admissionController.{key}": Entry(text, key) for key, text in (keys or {}).items()}
    asked = request(kind, manifest, **fields)
    scope = Scope(["moorage"], takes_all, "moorage")
    verdict = Mutator(read_settings(entries)[0], scope, namespace, classes or {}).review(asked)
    response = json.loads(write_response(asked, verdict))["response"]
    if not response["allowed"]:
        return response["status"]["message"]
    patched = json.loads(json.dumps(manifest))
    for operation in json.loads(b64decode(response.get("patch", "W10="))):
        *parents, last = operation["path"].split("/")[1:]
        target = patched
        for key in parents:
            target = target[key]
        target[last] = operation["value"]
    return patched


def pod(user=None, labels=None, **spec):
    annotations = {} if user is None else {USER_INFO: user}
    return {"metadata": {"labels": labels or {}, "annotations": annotations}, "spec": spec}


def workload(user=None):
    return {"spec": {"template": pod(user)}}


def test_a_bare_pod_gets_the_scheduler_its_user_and_an_application():
    assert admit("Pod", {"spec": {"schedulerName": "other"}}) == {
        "metadata": {
            "labels": dict.fromkeys([YK + "app-id", "applicationId"], "yunikorn-team-autogen"),
            "annotations": {USER_INFO: SUE, YK + "allow-preemption": "true"},
        },
        "spec": {"schedulerName": "moorage"},
    }


@pytest.mark.parametrize(
    ("labels", "fields", "added"),
    [
        ({YK + "app-id": "a", YK + "queue": "q"}, {}, {"applicationId": "a", "queue": "q"}),
        ({"spark-app-selector": "a"}, {}, {}),
        ({"applicationId": "a", YK + "queue": "q", "queue": "own"}, {}, {}),
        ({}, {"keys": {"filtering.noLabelNamespaces": "^te"}}, {}),
        ({}, {"namespace": namespace("team", **{"namespace.generateAppId": "false"})}, {}),
        (
            {},
            {"keys": {"filtering.generateUniqueAppId": "true"}},
            dict.fromkeys([YK + "app-id", "applicationId"], "team-uniqueautogen"),
        ),
        (
            {},
            {"ns": "n" * 53},
            dict.fromkeys([YK + "app-id", "applicationId"], "yunikorn-" + "n" * 53),
        ),
    ],
)
def test_labels(labels, fields, added):
    assert admit("Pod", pod(labels=labels), **fields)["metadata"]["labels"] == labels | added


def test_a_priority_class_passes_on_its_opt_out():
    fields = {"metadata": {"annotations": {YK + "allow-preemption": "false"}}}
    classes = {"vital": msgspec.convert(fields, PriorityClass)}
    admitted = admit("Pod", pod(priorityClassName="vital"), classes=classes)
    assert admitted["metadata"]["annotations"][YK + "allow-preemption"] == "false"


@pytest.mark.parametrize(
    ("ns", "keys", "enabled", "managed"),
    [
        ("kube-system", {}, "", False),
        ("kube-system", {}, "true", True),
        ("kube-system", {"filtering.bypassNamespaces": "("}, "", False),
        ("kube-system", {"filtering.bypassNamespaces": ""}, "", True),
        ("team", {}, "false", False),
        ("team", {"filtering.processNamespaces": "^spark, ^ml"}, "", False),
        ("ml-1", {"filtering.processNamespaces": "^spark, ^ml"}, "", True),
        (
            "ml-1",
            {"filtering.processNamespaces": "^ml", "filtering.bypassNamespaces": "1"},
            "",
            False,
        ),
    ],
)
def test_namespaces(ns, keys, enabled, managed):
    annotated = namespace(ns, **{"namespace.enableYuniKorn": enabled})
    assert (admit("Pod", pod(), keys, annotated, ns=ns) != pod()) == managed


@pytest.mark.parametrize("label", ["app", "app.kubernetes.io/name"])
def test_only_our_own_namespace_is_left_alone(label):
    own = pod(labels={label: "moorage"})
    assert admit("Pod", own, ns="moorage") == own
    assert admit("Pod", own)["metadata"]["annotations"][USER_INFO] == SUE


def test_a_pod_that_names_us_gets_its_user_whatever_the_filters_say():
    keys = {"filtering.bypassNamespaces": "team"}
    admitted = admit("Pod", pod(schedulerName="moorage"), keys)
    assert admitted["metadata"]["annotations"][USER_INFO] == SUE


@pytest.mark.parametrize("key", ["processNamespaces", "bypassNamespaces"])
def test_a_typo_in_a_filter_takes_no_more_namespaces(key):
    assert admit("Pod", pod(), {f"filtering.{key}": "^(ml"}) == pod()
    entry = {f"admissionController.filtering.{key}": Entry("^ml", key)}
    before = read_settings(entry)[0]
    assert read_settings(dict.fromkeys(entry, Entry("^(ml", key)), before)[0] == before


def test_the_username_label_is_vouched_for_like_the_annotation():
    bob, sue = (pod(labels={YK + "username": name}) for name in ("bob", "sue"))
    assert "may not set the label" in admit("Pod", bob)
    assert "may not set the label" in admit("Job", {"spec": {"template": bob}}, old=workload())
    assert USER_INFO not in admit("Pod", bob, user=CONTROLLER)["metadata"]["annotations"]
    assert admit("Pod", sue)["metadata"]["annotations"][USER_INFO] == SUE
    assert "cannot be changed" in admit("Pod", sue, old=pod())
    assert "cannot be changed" in admit("Pod", pod(), old=bob)
    dropped = admit("Job", workload(), old={"spec": {"template": bob}})
    assert dropped == workload(SUE)


def test_a_template_is_checked_and_stamped_as_it_becomes_ours():
    def job(user, scheduler):
        return {"spec": {"template": pod(user, schedulerName=scheduler)}}

    def edit(new, old=None):
        return admit("Deployment", new, old=old, takes_all=False)

    assert edit(job(BOB, "other")) == job(BOB, "other")
    assert "may not set" in edit(job(BOB, "moorage"), job(BOB, "other"))
    assert edit(job(None, "moorage"), job(BOB, "other")) == job(SUE, "moorage")


@pytest.mark.parametrize(
    ("claim", "fields", "refusal"),
    [
        (BOB, {}, "user sue may not set"),
        ("", {}, "user sue may not set"),
        (BOB, {"ns": "kube-system"}, "user sue may not set"),
        (BOB, {"user": CONTROLLER}, None),
        (BOB, {"user": "system:kube-controller-manager"}, None),
        ("{", {"user": CONTROLLER}, "must be like"),
        (BOB, {"user": CONTROLLER, "keys": {"accessControl.trustControllers": "0"}}, "may not set"),
        (BOB, {"keys": {"accessControl.externalUsers": "^sue$"}}, None),
        (BOB, {"keys": {"accessControl.externalGroups": "ops,dev"}}, None),
        (BOB, {"keys": {"accessControl.bypassAuth": "true"}}, None),
    ],
)
@pytest.mark.parametrize(("kind", "make"), [("Pod", pod), ("Job", workload)])
def test_who_may_name_a_user(kind, make, claim, fields, refusal):
    admitted = admit(kind, make(claim), **fields)
    if refusal:
        assert refusal in admitted
    else:
        template = admitted["spec"].get("template", admitted)
        assert template["metadata"]["annotations"][USER_INFO] == claim


@pytest.mark.parametrize(("old", "new"), [(SUE, BOB), (SUE, None), (None, BOB)])
def test_a_pods_user_never_changes(old, new):
    assert "cannot be changed" in admit("Pod", pod(new), old=pod(old), user=CONTROLLER)


@pytest.mark.parametrize(
    "kind", ["Deployment", "ReplicaSet", "StatefulSet", "DaemonSet", "Job", "ReplicationController"]
)
def test_a_workloads_template_is_stamped_and_protected(kind):
    assert admit(kind, workload()) == workload(SUE)
    assert admit(kind, workload(BOB), old=workload(BOB)) == workload(BOB)
    assert admit(kind, workload(), old=workload(BOB)) == workload(BOB)
    assert admit(kind, workload(), old=workload()) == workload()
    assert "may not set" in admit(kind, workload(BOB), old=workload(SUE))


def test_a_cron_jobs_template_is_stamped():
    assert admit("CronJob", {"spec": {"jobTemplate": workload()}}) == {
        "spec": {"jobTemplate": workload(SUE)}
    }


def test_a_deployments_replica_set_is_left_alone():
    assert admit("ReplicaSet", workload(), user=CONTROLLER) == workload()


def validate(data, name="yunikorn-configs", ns="moorage", defaults=None):
    stored = {"yunikorn-defaults": ConfigMap(data=defaults or {})}
    asked = request("ConfigMap", {"metadata": {"name": name}, "data": data}, ns=ns)
    return review_config_map(asked, ["moorage"], stored)


def test_only_the_schedulers_config_maps_are_judged_and_as_merged():
    bad = {"queues.yaml": "partitions: 7"}
    assert "line 1: partitions: must be a list" in validate(bad).refusal
    assert not validate(bad, name="other").refusal
    assert not validate(bad, ns="other").refusal
    assert validate({}, defaults=bad).refusal
    assert not validate({"queues.yaml": ""}, defaults=bad).refusal


def test_traps_come_back_as_warnings():
    queues = "partitions: [{queues: [{name: a, submitacl: '*', resources: {max: {cpu: 4}}}]}]"
    verdict = validate(
        {"queues.yaml": queues, "admissionController.filtering.labelNamespaces": "("}
    )
    assert not verdict.refusal
    assert "write vcore" in verdict.warnings[0]
    assert "not a regular expression" in verdict.warnings[1]
