"""The real API server calls the webhook over TLS."""

import asyncio
import json
import signal
import ssl

import aiohttp
import pytest

from moorage.kube.client import connect
from moorage.kube.credentials import load_credentials
from moorage.kube.errors import ApiError, Forbidden
from moorage.objects.kinds import ConfigMap
from moorage.objects.pod import Pod
from moorage.sandbox.control_plane import free_port
from tests.support.sandbox import eventually, pod

USER_INFO = "yunikorn.apache.org/user.info"
FORGED = {USER_INFO: '{"user": "admin", "groups": ["admins"]}'}
SUE = "system:serviceaccount:team:sue"
JOBS = "/apis/batch/v1/namespaces/team/jobs"

SETUP = """
{apiVersion: v1, kind: Namespace, metadata: {name: moorage}}
---
{apiVersion: v1, kind: Namespace, metadata: {name: team}}
---
{apiVersion: v1, kind: ServiceAccount, metadata: {name: sue, namespace: team}}
---
{apiVersion: v1, kind: ServiceAccount, metadata: {name: webhook, namespace: moorage}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: sue, namespace: team}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: cluster-admin}
subjects: [{kind: ServiceAccount, name: sue, namespace: team}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: webhook}
rules:
- {apiGroups: [""], resources: [namespaces], verbs: [get, list, watch]}
- {apiGroups: [scheduling.k8s.io], resources: [priorityclasses], verbs: [list, watch]}
- {apiGroups: [""], resources: [configmaps], verbs: [list, watch]}
- {apiGroups: [""], resources: [secrets], verbs: [create]}
- {apiGroups: [""], resources: [secrets], resourceNames: [moorage-admission], verbs: [get, patch]}
- apiGroups: [admissionregistration.k8s.io]
  resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
  resourceNames: [moorage-admission]
  verbs: [create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: webhook}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: webhook}
subjects: [{kind: ServiceAccount, name: webhook, namespace: moorage}]
"""


async def kubeconfig_of(cluster, namespace, account):
    return cluster.write_kubeconfig(token=await cluster.token(namespace, account))


@pytest.fixture
async def sue(cluster):
    await cluster.apply(SETUP)
    kubeconfig = await kubeconfig_of(cluster, "team", "sue")
    return await connect(cluster.lifetime, load_credentials(kubeconfig))


async def start(cluster, port, *flags):
    kubeconfig = await kubeconfig_of(cluster, "moorage", "webhook")
    where = ["--kubeconfig", kubeconfig, "--namespace", "moorage", "--listen", f"127.0.0.1:{port}"]
    process = cluster.start_moorage("admission", *where, *flags)

    def serving():
        process.check()
        return "admitting pods" in process.log()

    await eventually(serving)
    return process


async def dry_run(client, path, manifest):
    """The object as it would be stored, or the reason for refusing it."""
    try:
        return json.loads(await client.request("POST", path, manifest, params={"dryRun": "All"}))
    except ApiError as error:
        return str(error)


async def wait_for_pods(client, verdict, **fields):
    async def judged():
        manifest = pod("team/probe", schedulerName="other", **fields)
        return verdict in str(await dry_run(client, "/api/v1/namespaces/team/pods", manifest))

    await eventually(judged)


def job(name, annotations=None):
    template = pod("unnamed", annotations=annotations, restartPolicy="Never", schedulerName="other")
    template = {"metadata": {"annotations": annotations}, "spec": template["spec"]}
    return {"metadata": {"name": name}, "spec": {"template": template}}


def queues(text, **keys):
    metadata = {"name": "yunikorn-configs", "namespace": "moorage"}
    return {"metadata": metadata, "data": {"queues.yaml": text, **keys}}


async def test_users_are_stamped_and_forgeries_and_bad_queues_refused(cluster, sue):
    port = free_port()
    await start(cluster, port, "--url", f"https://127.0.0.1:{port}", "--scheduler-name", "yunikorn")
    await wait_for_pods(sue, SUE)

    stored = await sue.create(Pod, pod("team/honest"))
    assert stored["spec"]["schedulerName"] == "yunikorn"
    assert stored["metadata"]["labels"]["applicationId"] == "yunikorn-team-autogen"
    stamp = json.loads(stored["metadata"]["annotations"][USER_INFO])
    assert stamp["user"] == SUE and "system:serviceaccounts:team" in stamp["groups"]

    with pytest.raises(Forbidden, match=f"user {SUE} may not set"):
        await sue.create(Pod, pod("team/forged", annotations=FORGED))
    with pytest.raises(Forbidden, match="cannot be changed"):
        await sue.patch(Pod, "honest", "team", {"metadata": {"annotations": FORGED}})
    with pytest.raises(Forbidden, match="may not set"):
        await sue.request("POST", JOBS, job("forged", FORGED))
    await sue.patch(Pod, "honest", "team", {"metadata": {"labels": {"other": "edits"}}})

    await cluster.start_controllers("job-controller")
    await sue.request("POST", JOBS, job("train"))
    (made,) = await eventually(lambda: sue.list(Pod, "team", labels="job-name=train"))
    assert json.loads(made.annotations[USER_INFO])["user"] == SUE
    assert made.spec.scheduler_name == "yunikorn"

    async def refusal():
        bad = queues("partitions:\n- queues:\n  - name: a\n    resources: {max: {memory: lots}}")
        answer = await dry_run(cluster.client, "/api/v1/namespaces/moorage/configmaps", bad)
        return isinstance(answer, str) and answer

    assert "line 4: queue root.a: resources.max.memory" in await eventually(refusal)
    trusting = queues("", **{"admissionController.accessControl.externalUsers": ":sue$"})
    await cluster.client.create(ConfigMap, trusting)
    await wait_for_pods(sue, "admins", annotations=FORGED)


async def test_failing_closed_refuses_pods_until_it_is_back(cluster, sue):
    port = free_port()
    flags = ("--url", f"https://127.0.0.1:{port}", "--fail-closed")
    secret = "/api/v1/namespaces/moorage/secrets/moorage-admission"
    process = await start(cluster, port, *flags)
    await wait_for_pods(sue, SUE)
    authorities = (await cluster.get(secret))["data"]

    process.send_signal(signal.SIGTERM)
    assert await process.wait() == 0
    await wait_for_pods(sue, "failed calling webhook")
    await cluster.apply(pod("moorage/its-own-replacement"))

    damage = {"apiVersion": "v1", "kind": "Secret", "data": {"ca2.pem": "bm90IFBFTQ=="}}
    await cluster.apply(
        {**damage, "metadata": {"name": "moorage-admission", "namespace": "moorage"}}
    )
    await start(cluster, port, *flags)
    await wait_for_pods(sue, SUE)
    repaired = (await cluster.get(secret))["data"]
    assert repaired["ca1.pem"] == authorities["ca1.pem"]
    assert len(repaired["ca2.pem"]) > 500


async def test_with_a_given_certificate_it_only_serves(cluster, sue):
    port, certificate = free_port(), cluster.plane.folder / "server.crt"
    key = certificate.with_suffix(".key")
    await start(cluster, port, "--tls-cert-file", certificate, "--tls-private-key-file", key)
    registered = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations"
    assert not (await cluster.get(registered))["items"]

    connector = aiohttp.TCPConnector(ssl=ssl.create_default_context(cafile=certificate))
    async with aiohttp.ClientSession(f"https://127.0.0.1:{port}", connector=connector) as session:
        assert (await session.get("/health")).status == 200
        for body in (b"", b"{}", b"\xff", b'{"x":' + b"[" * 100_000):
            assert (await session.post("/mutate", data=body)).status == 400
        request = {"uid": "1", "operation": "CREATE", "kind": {"kind": "Pod"}, "object": 7}
        answer = await (await session.post("/mutate", json={"request": request})).json()
        assert answer["response"]["allowed"] is False
        assert "cannot read the object" in answer["response"]["status"]["message"]


async def test_bad_settings_at_the_start_leave_it_able_to_take_the_mending_edit(cluster, sue):
    broken = queues("", **{"admissionController.accessControl.externalUsers": "^(?!sue)"})
    await cluster.client.create(ConfigMap, broken | {"binaryData": {"queues.yaml.gz": "AAAA"}})
    port = free_port()
    await start(cluster, port, "--url", f"https://127.0.0.1:{port}")
    await wait_for_pods(sue, SUE)

    await cluster.client.update(ConfigMap, queues(""))


async def test_a_queue_edit_is_refused_if_it_drops_the_document_or_takes_too_long(cluster, sue):
    async def edit(manifest):
        path = "/api/v1/namespaces/moorage/configmaps/yunikorn-configs"
        try:
            await cluster.client.request("PUT", path, manifest, params={"dryRun": "All"})
        except ApiError as error:
            return str(error)

    def document(count):
        return "partitions:\n- queues:\n" + "".join(f"  - name: q{n}\n" for n in range(count))

    await cluster.client.create(ConfigMap, queues(document(1)))
    port = free_port()
    process = await start(cluster, port, "--url", f"https://127.0.0.1:{port}")
    assert "is missing or empty" in await eventually(lambda: edit(queues("")))
    assert await edit(queues(document(49_000) + "  - name: q0\n"))

    review = {"uid": "1", "operation": "CREATE", "kind": {"kind": "ConfigMap"}}
    review |= {"namespace": "moorage", "object": queues(document(2000))}
    url = f"https://127.0.0.1:{port}/validate-conf?timeout=1ms"
    async with aiohttp.ClientSession() as session:
        answer = await (await session.post(url, json={"request": review}, ssl=False)).json()
    assert "could not be checked in time" in answer["response"]["status"]["message"]

    await process.kill()
    assert "failed calling webhook" in await edit(queues(document(2)))


async def test_clients_that_stall_in_a_review_are_shed_and_pods_still_get_in(cluster, sue):
    port = free_port()
    await start(cluster, port, "--url", f"https://127.0.0.1:{port}")
    tls = ssl.create_default_context()
    tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
    head = b"POST /mutate HTTP/1.1\r\nHost: x\r\nContent-Length: 3000000\r\n\r\n"
    readers = []
    for _ in range(40):
        reader, writer = await asyncio.open_connection("127.0.0.1", port, ssl=tls)
        cluster.lifetime.defer("client", lambda w=writer: w.transport.abort())  # keeps it open
        writer.write(head + bytes(2_900_000))
        await writer.drain()
        readers.append(reader)

    def held():
        return 2_900_000 * sum(not (each.at_eof() or each.exception()) for each in readers)

    await eventually(lambda: held() <= 64 << 20)
    await wait_for_pods(sue, SUE)


async def test_without_a_namespace_it_finds_the_queues_as_the_scheduler_does(cluster, sue):
    trusting = {"admissionController.accessControl.externalUsers": f"^{SUE}$"}
    await cluster.client.create(ConfigMap, queues("partitions: [{name: default}]", **trusting))
    port = free_port()
    flags = "--kubeconfig", cluster.kubeconfig, "--listen", f"127.0.0.1:{port}"
    cluster.start_moorage("admission", *flags, "--url", f"https://127.0.0.1:{port}")

    await wait_for_pods(sue, "'schedulerName': 'moorage'", annotations=FORGED)
    namesake = {"metadata": {"name": "yunikorn-configs", "namespace": "team"}}
    await sue.create(ConfigMap, namesake | {"data": {"queues.yaml": "not ours: ["}})

    async def refuses_a_bad_edit():
        data = {"service.policyGroup": "bad", "bad.yaml": "partitions: ["}
        defaults = {"metadata": {"name": "yunikorn-defaults"}, "data": data}
        answer = await dry_run(cluster.client, "/api/v1/namespaces/moorage/configmaps", defaults)
        return "the configuration is not valid" in answer

    await eventually(refuses_a_bad_edit)
    await wait_for_pods(sue, "'schedulerName': 'moorage'", annotations=FORGED)
