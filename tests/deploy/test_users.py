"""With the manifests as shipped, nobody runs as another user, even while the webhook is down."""

import json
import signal
from base64 import b64encode

import pytest
from aiohttp import web

from moorage.kube.client import Patch, connect
from moorage.kube.credentials import load_credentials
from moorage.kube.errors import ApiError
from moorage.objects.kinds import ConfigMap
from moorage.objects.pod import Pod
from moorage.web.server import serve
from moorage.web.tls import server_tls
from tests.support.deploy import DEPLOY, Container, kubectl
from tests.support.sandbox import eventually, pod

USER_INFO, USERNAME = "yunikorn.apache.org/user.info", "yunikorn.apache.org/username"
BOSS = '{"user":"boss","groups":["admins"]}'
FORGERIES = [{"annotations": {USER_INFO: BOSS}}, {"labels": {USERNAME: "boss"}}]
SUE = 'CORP\\sue "the" tenant'
PODS = "/api/v1/namespaces/team/pods"
TENANT = f"""
{{apiVersion: v1, kind: Namespace, metadata: {{name: team}}}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{name: sue, namespace: team}}
roleRef: {{apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: cluster-admin}}
subjects: [{{kind: User, name: {json.dumps(SUE)}}}]
"""


async def acting_as(cluster, user, *groups):
    file = cluster.write_kubeconfig()
    kubeconfig = json.loads(file.read_text())
    kubeconfig["users"][0]["user"] |= {"as": user, "as-groups": groups}
    file.write_text(json.dumps(kubeconfig))
    return await connect(cluster.lifetime, load_credentials(file))


async def attempt(client, path, body, method="POST"):
    """The object as it would be stored, or the reason for refusing it."""
    kind = Patch.MERGE.value if method == "PATCH" else "application/json"
    try:
        answer = await client.request(
            method, path, body, params={"dryRun": "All"}, content_type=kind
        )
    except ApiError as error:
        return str(error)
    return json.loads(answer)


def submissions(scheduler="moorage", **metadata):
    """A pod, a Job and a CronJob, by where they are posted."""
    bare = pod("team/new", schedulerName=scheduler, restartPolicy="Never", **metadata)
    job = {"template": {"metadata": metadata, "spec": bare["spec"]}}
    batch, named = "/apis/batch/v1/namespaces/team", {"metadata": {"name": "new"}}
    return {
        PODS: bare,
        f"{batch}/jobs": named | {"spec": job},
        f"{batch}/cronjobs": named | {"spec": {"schedule": "@daily", "jobTemplate": {"spec": job}}},
    }


async def answers(client, scheduler="moorage", **metadata):
    return [await attempt(client, *each) for each in submissions(scheduler, **metadata).items()]


def refused(found, *reasons):
    return all(isinstance(each, str) and any(r in each for r in reasons) for each in found)


async def assert_no_forgery(sue):
    """`team/honest` must be a pending pod of ours."""
    reasons = "may not set", "cannot be changed", "failed calling webhook", "has not vouched"
    for forgery in FORGERIES:
        found = await answers(sue, **forgery)
        for path in (f"{PODS}/honest", f"{PODS}/honest/status"):
            found.append(await attempt(sue, path, {"metadata": forgery}, "PATCH"))
        binding = {"metadata": {"name": "honest", **forgery}, "target": {"name": "n"}}
        for path in (f"{PODS}/honest/binding", "/api/v1/namespaces/team/bindings"):
            found.append(await attempt(sue, path, binding))
        cron_job = "/apis/batch/v1/namespaces/team/cronjobs/theirs"
        becomes_ours = {"template": {"metadata": forgery, "spec": {"schedulerName": "moorage"}}}
        patch = {"spec": {"jobTemplate": {"spec": becomes_ours}}}
        found.append(await attempt(sue, cron_job, patch, "PATCH"))
        assert refused(found, *reasons), found
        for theirs in await answers(sue, "other", **forgery):
            assert isinstance(theirs, dict) and "moorage" not in str(theirs["spec"]), theirs
    for path in (f"{PODS}/honest", f"{PODS}/honest/status"):
        edit = await attempt(sue, path, {"metadata": {"labels": {"other": "edits"}}}, "PATCH")
        assert isinstance(edit, dict), edit
    return True


@pytest.fixture
async def sue(cluster):
    await cluster.apply(TENANT, pod("team/honest"))
    path, theirs = list(submissions("other", **FORGERIES[0]).items())[-1]
    await cluster.client.request("POST", path, theirs | {"metadata": {"name": "theirs"}})
    return await acting_as(cluster, SUE, "dev")


async def start_webhook(cluster):
    workload = await cluster.get("/apis/apps/v1/namespaces/moorage/deployments/moorage-admission")
    webhook = Container(cluster, workload)
    url = f"https://127.0.0.1:{webhook.ports['https']}"  # no Service leads anywhere here
    return await webhook.start("--service=", f"--url={url}")


async def stamps(sue):
    stored = await answers(sue, labels={"app": "moorage"})
    return all(isinstance(each, dict) and "system:authenticated" in str(each) for each in stored)


async def test_the_scheduler_alone_refuses_forgeries(cluster, sue):
    await kubectl(cluster, "apply", "--filename", DEPLOY / "namespace.yaml")
    await kubectl(cluster, "apply", "--kustomize", DEPLOY / "scheduler")

    await eventually(lambda: assert_no_forgery(sue))

    assert all(isinstance(each, dict) for each in await answers(sue))


async def test_users_are_vouched_for_before_while_and_after_the_webhook_runs(cluster, sue):
    async def refuses_unstamped(reason):
        return refused(await answers(sue), reason)

    controller = await acting_as(cluster, "system:kube-controller-manager", "system:masters")
    operator = await acting_as(cluster, "spark-operator", "system:masters")
    placeholder_maker = await acting_as(cluster, "system:serviceaccount:moorage:moorage-scheduler")
    await kubectl(cluster, "apply", "--kustomize", DEPLOY)
    await eventually(lambda: refuses_unstamped("has not vouched"))
    await eventually(lambda: assert_no_forgery(sue))

    webhook = await start_webhook(cluster)
    await eventually(lambda: stamps(sue))
    stamp = (await sue.create(Pod, pod("team/stamped")))["metadata"]["annotations"][USER_INFO]
    assert json.loads(stamp) == {"user": SUE, "groups": ["dev", "system:authenticated"]}
    await assert_no_forgery(sue)
    assert refused(await answers(operator, **FORGERIES[0]), "may not set")
    trusting = {"admissionController.accessControl.externalUsers": r"^spark-\w+$"}
    metadata = {"name": "yunikorn-configs", "namespace": "moorage"}
    await cluster.client.create(ConfigMap, {"metadata": metadata, "data": trusting})

    async def accepts(client):
        return all(isinstance(each, dict) for each in await answers(client, **FORGERIES[0]))

    await eventually(lambda: accepts(operator))
    await kubectl(cluster, "apply", "--kustomize", DEPLOY)  # which must not undo that trust
    webhook.check_nothing_was_forbidden()
    webhook.process.send_signal(signal.SIGKILL)

    await eventually(lambda: refuses_unstamped("failed calling webhook"))
    await assert_no_forgery(sue)
    await eventually(lambda: accepts(operator))
    assert await accepts(controller)
    assert isinstance(await attempt(placeholder_maker, PODS, pod("team/placeholder")), dict)
    maps = "/api/v1/namespaces/moorage/configmaps"
    edit = await attempt(cluster.client, f"{maps}/yunikorn-configs", {"data": {"a": "b"}}, "PATCH")
    assert "failed calling webhook" in edit
    assert isinstance(await attempt(cluster.client, maps, {"metadata": {"name": "other"}}), dict)


async def test_the_webhook_needs_no_policy_to_refuse_forgeries(cluster, sue):
    await kubectl(cluster, "apply", "--kustomize", DEPLOY)
    await kubectl(cluster, "delete", "validatingadmissionpolicybindings", "--all")
    webhook = await start_webhook(cluster)
    await eventually(lambda: stamps(sue))
    await assert_no_forgery(sue)

    await webhook.process.kill()

    await assert_no_forgery(sue)


async def test_a_pod_that_a_later_webhook_makes_ours_gets_its_user(cluster, sue):
    async def rename(request):
        patch = json.dumps([{"op": "add", "path": "/spec/schedulerName", "value": "moorage"}])
        review = await request.json()
        response = {"uid": review["request"]["uid"], "allowed": True, "patchType": "JSONPatch"}
        response["patch"] = b64encode(patch.encode()).decode()
        return web.json_response(review | {"response": response})

    certificate = cluster.plane.certificate_file
    tls = server_tls(certificate, certificate.with_suffix(".key"))
    address = await serve(cluster.lifetime, "127.0.0.1:0", [web.post("/", rename)], tls=tls)
    await kubectl(cluster, "apply", "--kustomize", DEPLOY)
    await start_webhook(cluster)
    await cluster.apply(f"""
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata: {{name: spark-operator}}
webhooks:
- name: spark.example.com
  clientConfig:
    url: https://{address}/
    caBundle: {b64encode(certificate.read_bytes()).decode()}
  rules: [{{operations: [CREATE], apiGroups: [""], apiVersions: [v1], resources: [pods]}}]
  sideEffects: None
  admissionReviewVersions: [v1]
""")

    async def stamped():
        stored = await attempt(sue, PODS, pod("team/executor", schedulerName="other"))
        return isinstance(stored, dict) and USER_INFO in stored["metadata"].get("annotations", {})

    await eventually(stamped)
