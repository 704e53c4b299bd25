"""docs/deploying.md, pasted into a shell, with real Helm and a server of its own."""

import asyncio
import json
import os
import re
import signal
import ssl
import sys
import tempfile
from pathlib import Path

import aiohttp
import grpc
import pytest
import yaml
from envoy.service.ext_proc.v3 import external_processor_pb2 as pb
from envoy.service.ext_proc.v3.external_processor_pb2_grpc import ExternalProcessorStub

from deploy.render import HELM_VERSION, find_helm
from moorage.jobs.yunikorn_labels import PLACEHOLDER
from moorage.kube.errors import ApiError
from moorage.lifetime import Lifetime
from moorage.objects.inference import InferencePool
from moorage.objects.pod import Pod
from moorage.sandbox.control_plane import free_port, start_control_plane
from tests.agent.runtime import Runtime
from tests.deploy.hosting import IMAGE, Host, server_flags
from tests.support.deploy import DEPLOY
from tests.support.machines import sysfs
from tests.support.router import CHAT, Scripted, chat
from tests.support.sandbox import Cluster, definition, eventually, node, pod

PAGE = (DEPLOY.parent / "docs/deploying.md").read_text()
UPGRADE = "helm upgrade moorage deploy/chart --namespace moorage --reset-then-reuse-values"
CONTROLLERS = [
    *("deployment-controller", "replicaset-controller", "daemonset-controller"),
    *("resourcequota-controller", "garbage-collector-controller", "disruption-controller"),
]
DEDICATED = {
    "katalyst.kubewharf.io/qos_level": "dedicated_cores",
    "katalyst.kubewharf.io/memory_enhancement": '{"numa_binding": "true"}',
}
POLICY = """
import moorage

class PreferLast(moorage.PodPlugin):
    weight = 1000

    def score(self, pod, nodes):  # {{ not a template }}
        return 100 * nodes.has_name(["n3"])
"""
KUBEADM_POD = """
apiVersion: v1
kind: Pod
metadata: {name: kube-scheduler, namespace: kube-system}
spec:
  hostNetwork: true
  containers:
    - name: kube-scheduler
      image: registry.k8s.io/kube-scheduler:v1.34.3
      command: [kube-scheduler, --kubeconfig=/etc/kubernetes/scheduler.conf]
      livenessProbe: {httpGet: {host: 127.0.0.1, path: /livez, port: 10259, scheme: HTTPS}}
"""


class Operator:
    def __init__(self, cluster, host, folder, environment):
        self.cluster, self.host, self.folder = cluster, host, folder
        self._environment = environment

    async def run(self, script):
        script = f"cd {self.folder}\n" + script.replace("/etc/kubernetes", f"{self.folder}/etc")
        shell = self.cluster.plane.processes.start(
            self.cluster.lifetime, "sh", ["sh", "-ec", script], environment=self._environment
        )
        while shell.exit_code is None:
            for container in self.host.containers:
                assert getattr(container, "process", shell).exit_code in (None, 0)
            await asyncio.sleep(0.05)
        assert shell.exit_code == 0, f"{script}\n{shell.log()}"
        return shell.log()

    async def paste(self, step, *blocks):
        """All the step's commands, or those of these blocks."""
        (text,) = re.findall(rf"^## {step}\. .*?(?=^## )", PAGE, re.M | re.S)
        found = re.findall(r"^```sh\n(.*?)^```", text, re.M | re.S)
        return await self.run("".join(found[n] for n in blocks or range(len(found))))

    async def scheduler_of(self, name, scheduler="default-scheduler"):
        """Who places a new pod."""
        await self.cluster.apply(pod(name, schedulerName=scheduler))
        await self.cluster.wait_bound(f"default/{name}")
        return (await self.cluster.client.get(Pod, name, "default")).spec.scheduler_name


@pytest.fixture
async def operator(request):
    helm_version, like_gke = request.param
    with tempfile.TemporaryDirectory() as name:  # short, for the socket's sake
        folder = Path(name)
        (folder / "deploy").symlink_to(DEPLOY)
        async with Lifetime() as lifetime:
            flags = server_flags(folder, like_gke=like_gke)
            plane = await start_control_plane(lifetime, flags=flags, use_path=False)
            cluster = Cluster(plane, lifetime, await plane.connect(lifetime))
            programs = await find_helm(helm_version), await plane.program("kubectl"), sys.executable
            path = [*(str(Path(each).parent) for each in programs), os.environ["PATH"]]
            environment = {"PATH": os.pathsep.join(path), "HOME": name, "IMAGE": IMAGE}
            environment["KUBECONFIG"] = str(plane.kubeconfig)
            await cluster.apply(node("n1", labels={"pool": "canary"}), node("n2"), node("n3"))
            await cluster.start_controllers(*CONTROLLERS)
            host = Host(cluster, folder)
            await host.start(lifetime)
            yield Operator(cluster, host, folder, environment)


async def shadow_and_canary(operator):
    cluster, host = operator.cluster, operator.host
    assert "has all the rights" in await operator.paste(1)
    await operator.paste(2)
    (shadow,) = host.serving("shadow")
    await operator.scheduler_of("watched")
    token = cluster.plane.token
    url = f"https://127.0.0.1:{shadow.ports['https']}/shadow"

    async def judged():
        async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {token}"}) as session:
            return sum((await (await session.get(url, ssl=False)).json())["counts"].values())

    await eventually(judged)

    said = await operator.paste(3)
    assert "moorage/moorage-scheduler has all the rights" in said
    assert "from moorage/yunikorn-configs" in said
    assert [len(host.serving(each)) for each in ("scheduler", "admission")] == [2, 2]
    (canary,) = [each for each in (await cluster.pods()).values() if "canary" in each.name]
    assert canary.spec.node_name == "n1"
    assert '"user":"admin"' in canary.annotations["yunikorn.apache.org/user.info"]
    assert await operator.scheduler_of("theirs") == "default-scheduler"


async def turn_on_the_rest(operator):
    cluster, host, folder = operator.cluster, operator.host, operator.folder
    runtime = await Runtime(folder / "machine", sysfs()).start(cluster.lifetime)
    host.flags["agent"] = [each for each in runtime.arguments if "listen" not in each]
    server = await Scripted(b"").start(cluster.lifetime)
    pool = {"selector": {"matchLabels": {"app": "llm"}}, "targetPorts": [{"number": server.port}]}
    await cluster.apply(
        definition(InferencePool, {}),
        {"apiVersion": InferencePool.API_VERSION, "kind": "InferencePool"}
        | {"metadata": {"name": "llm"}, "spec": pool},
        pod("model", labels={"app": "llm"}, nodeName="n2") | {"status": {"podIP": "127.0.0.1"}},
    )
    (folder / "policy.py").write_text(POLICY)
    await operator.run(f"""
        kubectl label node n2 moorage.dev/agent=true
        kubectl create secret generic db --namespace moorage --from-literal url=sqlite:///{folder}/db
        {UPGRADE} --wait --set-file policies.last=policy.py --set history.secretName=db \\
          --set scheduler.replicas=1 --set agent.enabled=true --set agent.reclaim=true \\
          --set router.enabled=true --set router.pool=llm --set router.namespace=default \\
          --set admission.replicas=1
    """)
    return runtime, server


async def picked_endpoint(router):
    target = "127.0.0.1", router.ports["grpc"]
    certificate = await asyncio.to_thread(ssl.get_server_certificate, target)
    trust = grpc.ssl_channel_credentials(certificate.encode())
    headers = [{"key": ":path", "raw_value": CHAT.encode()}]
    async with grpc.aio.secure_channel(f"127.0.0.1:{target[1]}", trust) as channel:
        call = ExternalProcessorStub(channel).Process()
        await call.write(pb.ProcessingRequest(request_headers={"headers": {"headers": headers}}))
        body = {"body": json.dumps(chat()).encode(), "end_of_stream": True}
        await call.write(pb.ProcessingRequest(request_body=body))
        return str(await call.read())


async def unknown_metrics(operator, *containers):
    """Those that the alerts or the dashboard use, and that none of these exposes."""
    exposed, headers = "", {"Authorization": f"Bearer {operator.cluster.plane.token}"}
    async with aiohttp.ClientSession(headers=headers, raise_for_status=True) as session:
        for container in containers:
            name, port = list(container.ports.items())[-1]
            url = f"http://127.0.0.1:{port}/metrics"
            if name == "https":
                url = f"https://127.0.0.1:{port}/ws/v1/metrics"
            exposed += await (await session.get(url, ssl=False)).text()
    text = "".join(
        (DEPLOY / "chart" / name).read_text() for name in ("alerts.yaml", "dashboard.json")
    )
    used = {re.sub("_(bucket|sum)$", "", name) for name in re.findall(r"([a-z]+_\w+)\{", text)}
    assert len(used) > 15
    return {name for name in used if f"# TYPE {name} " not in exposed}


async def back_again(operator):
    cluster = operator.cluster
    placeholder = pod("placeholder", annotations={PLACEHOLDER: "true"}, nodeName="n2")
    await cluster.apply(pod("stranded", "999"), placeholder, pod("runs", nodeName="n2"))
    await operator.paste(6)
    left = {each.name for each in (await cluster.pods()).values()}
    assert left & {"stranded", "placeholder", "runs"} == {"runs"}
    kinds = "mutatingwebhookconfigurations,validatingwebhookconfigurations,clusterroles,"
    kinds += "validatingadmissionpolicies,validatingadmissionpolicybindings,clusterrolebindings,"
    kinds += "secrets,configmaps,resourcequotas,poddisruptionbudgets"
    assert "moorage" not in await operator.run(f"kubectl get {kinds} --all-namespaces -o name")
    await eventually(lambda: all(each.process.exit_code == 0 for each in operator.host.containers))
    assert await operator.scheduler_of("after") == "default-scheduler"


@pytest.mark.parametrize("operator", [(HELM_VERSION, True)], indirect=True, ids=["gke"])
async def test_from_nothing_to_every_pod_and_back(operator):
    cluster, host = operator.cluster, operator.host
    await cluster.plane.start_kube_scheduler(cluster.lifetime)
    with pytest.raises(ApiError, match="insufficient quota to match these scopes"):
        await cluster.apply(pod("critical", priorityClassName="system-cluster-critical"))
    await shadow_and_canary(operator)
    await operator.paste(4)
    runtime, server = await turn_on_the_rest(operator)

    assert await operator.scheduler_of("taken") == "moorage"
    assert (await cluster.placements())["default/taken"] == "n3"
    (scheduler,), (router,) = host.serving("scheduler"), host.serving("router")
    assert scheduler.environment["MOORAGE_HISTORY"].startswith("sqlite:///")
    assert f"127.0.0.1:{server.port}" in await picked_endpoint(router)
    assert await runtime.run("pinned/main", 2, annotations=DEDICATED) == "0,8"
    topology = await eventually(
        lambda: cluster.get("/apis/topology.node.k8s.io/v1alpha2/noderesourcetopologies/n2")
    )
    assert topology["zones"]

    async def offers_idle_cpus():
        return "reclaimed" in str((await cluster.get("/api/v1/nodes/n2"))["status"]["capacity"])

    await eventually(offers_idle_cpus)
    assert await unknown_metrics(operator, scheduler, router, *host.serving("agent")) == {
        "apiserver_admission_webhook_rejection_count",  # which appears at the first rejection
        "moorage_shadow_decisions_total",
    }
    for container in host.containers:
        container.check_nothing_was_forbidden()
    await back_again(operator)


@pytest.mark.peers
@pytest.mark.parametrize("operator", [("3.19.0", False)], indirect=True, ids=["helm 3"])
async def test_from_nothing_to_the_only_scheduler_and_back(operator):
    cluster, folder = operator.cluster, operator.folder / "etc"
    election = {"leaderElection": {"leaderElect": True}}
    theirs = await cluster.plane.start_kube_scheduler(cluster.lifetime, election)
    await shadow_and_canary(operator)
    await operator.paste(4)
    (folder / "manifests").mkdir(parents=True)
    manifest = folder / "manifests/kube-scheduler.yaml"
    manifest.write_text(KUBEADM_POD)
    kubeconfig = json.loads(cluster.kubeconfig.read_text())
    kubeconfig["users"][0]["user"]["as"] = "system:kube-scheduler"
    (folder / "scheduler.conf").write_text(json.dumps(kubeconfig))

    await operator.paste(5, 0, 1)
    (static,) = yaml.safe_load(manifest.read_text())["spec"]["containers"]
    assert static["image"] == f"{IMAGE}:0.1.0" and static["livenessProbe"]
    theirs.send_signal(signal.SIGTERM)
    ours = cluster.start_moorage(*static["command"][1:], f"--secure-port={free_port()}")
    await theirs.wait()
    for name in ("default-scheduler", "moorage"):
        assert await operator.scheduler_of(f"for-{name}", name) == name
    assert "forbidden" not in ours.log()

    await operator.paste(5, 2)
    assert manifest.read_text() == KUBEADM_POD
    ours.send_signal(signal.SIGTERM)
    await cluster.plane.start_kube_scheduler(cluster.lifetime, election)
    await back_again(operator)
