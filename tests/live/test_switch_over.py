"""Taking a cluster over from the real kube-scheduler and handing it back, as the docs say."""

import re
import signal
from pathlib import Path

from moorage.sandbox.control_plane import free_port
from tests.support.live import metric, wait_metric
from tests.support.sandbox import eventually, node, pod

DEPLOYING = (Path(__file__).parents[2] / "docs/deploying.md").read_text()
LEADING = "leader_election_master_status"
STOCK_ROLE = """
apiVersion: v1
kind: ServiceAccount
metadata: {name: stock, namespace: default}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: stock}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "system:kube-scheduler"}
subjects: [{kind: ServiceAccount, name: stock, namespace: default}]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: stock-volumes}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "system:volume-scheduler"}
subjects: [{kind: ServiceAccount, name: stock, namespace: default}]
"""


def static_pod_flags(kubeconfig):
    (command,) = re.findall(r"command:\n\s+- moorage\n\s+- run\n(.*?)```", DEPLOYING, re.DOTALL)
    command = command.replace("--namespace=moorage", "--no-config-maps")
    flags = re.findall(r"- (--(?!listen)\S+)", command)
    return [flag.replace("/etc/kubernetes/scheduler.conf", str(kubeconfig)) for flag in flags]


async def test_the_two_take_turns_on_kube_schedulers_lease_and_roles(cluster):
    async def place(name):
        await cluster.apply(pod(name, schedulerName="default-scheduler"))
        await cluster.wait_bound(f"default/{name}")

    async def start_kube_scheduler():
        election = {"leaderElection": {"leaderElect": True, "retryPeriod": "250ms"}}
        process = await cluster.plane.start_kube_scheduler(cluster.lifetime, election)
        await eventually(lambda: "attempting to acquire leader lease" in process.log())
        return process

    await cluster.apply(STOCK_ROLE, node("n"))
    kubeconfig = cluster.write_kubeconfig(token=await cluster.token("default", "stock"))
    theirs = await start_kube_scheduler()
    await eventually(lambda: "successfully acquired lease" in theirs.log())
    flags = [*static_pod_flags(kubeconfig), f"--secure-port={free_port()}"]
    moorage = await cluster.run_moorage(*flags, kubeconfig=kubeconfig)
    await place("before")
    assert await metric(moorage, LEADING) == 0

    theirs.send_signal(signal.SIGTERM)
    await wait_metric(moorage, LEADING, 1)
    theirs = await start_kube_scheduler()
    await place("during")
    await wait_metric(moorage, "scheduler_schedule_attempts_total", 1, result="scheduled")
    assert "successfully acquired lease" not in theirs.log()

    assert await moorage.stop() == 0
    await place("after")
    assert "forbidden" not in moorage.process.log()


async def test_without_the_right_to_read_the_config_maps_it_says_what_to_do(cluster):
    await cluster.apply(STOCK_ROLE)
    kubeconfig = cluster.write_kubeconfig(token=await cluster.token("default", "stock"))
    blocked = await cluster.run_moorage("--leader-elect=false", kubeconfig=kubeconfig, wait=False)

    async def says_why():
        _, text = await blocked.get("/readyz")
        return "is forbidden" in text and "--no-config-maps" in text

    await eventually(says_why)
    assert await blocked.stop() == 0
