"""`moorage check` on a real API server."""

import json

import pytest

from moorage.jobs.conventions.kai import KaiPodGroup
from moorage.jobs.conventions.volcano import VolcanoPodGroup
from moorage.lifetime import Lifetime
from moorage.live.checking.program import check
from moorage.live.options import Options
from moorage.objects.errors import InputError
from tests.plugins.storage import manifests as m
from tests.support.deploy import DEPLOY
from tests.support.faults import Proxy
from tests.support.sandbox import definition, eventually, node, pod

QUEUES = (
    "partitions: [{name: default, queues: [{name: root, queues: [{name: a, submitacl: '*'}]}]}]"
)


class Unread(VolcanoPodGroup):
    KIND, PLURAL = "Budget", "budgets"


class FuturePodGroup(KaiPodGroup):
    API_VERSION = "scheduling.run.ai/v9"


def namespace(name):
    return {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}}


def queues(where, text=QUEUES):
    metadata = {"name": "yunikorn-configs", "namespace": where}
    kind = {"apiVersion": "v1", "kind": "ConfigMap"}
    return [namespace(where), kind | {"metadata": metadata, "data": {"queues.yaml": text}}]


async def findings(kubeconfig, account="", **options):
    async with Lifetime() as lifetime:
        found = await check(lifetime, Options(kubeconfig, **options), account)
    assert all(bool(each.fix) == (each.level != "ok") for each in found)
    return [f"{each.level} {each.topic}: {each.message} -> {each.fix}" for each in found]


def one(lines, *parts):
    return len([line for line in lines if all(part in line for part in parts)]) == 1


async def test_it_reports_on_a_busy_cluster_and_stores_nothing(cluster):
    volcano = pod("vc", nodeName="n", schedulerName="default-scheduler")
    volcano["spec"]["containers"][0]["image"] = "docker.io/volcanosh/vc-scheduler:v1.12.1"
    await cluster.apply(
        [definition(kind, {}) for kind in (VolcanoPodGroup, Unread, FuturePodGroup)],
        queues("yunikorn"),
        [
            node("n"),
            volcano,
            pod("third", schedulerName="other"),
            pod("fine", labels={"queue": "a"}),
        ],
        pod("homeless", labels={"queue": "root.gone"}),
        pod(
            "member", annotations={"scheduling.k8s.io/group-name": "absent"}, schedulerName="other"
        ),
        [namespace("case"), m.device_class(), m.pod("claims", claims="a")],
        m.device_claim("a", m.want(1, "url('https://a').getHost() == 'a'")),
    )
    proxy = await Proxy(cluster).start()
    kubeconfig = cluster.write_kubeconfig(server=proxy.url)

    async def discovered():
        lines = await findings(kubeconfig)
        return one(lines, "scheduling.run.ai/v9") and lines

    lines = await eventually(discovered)

    assert one(lines, "ok rights", "has all")
    assert one(lines, "ok kinds: found", "podgroups.scheduling.volcano.sh/v1beta1")
    assert one(lines, "ok kinds: absent", "podgroups.scheduling.x-k8s.io")
    assert one(
        lines, "warning kinds", "scheduling.run.ai/v9", "serve it as scheduling.run.ai/v2alpha2"
    )
    assert one(lines, "warning kinds: budgets.scheduling.volcano.sh is found, and not read")
    assert one(lines, "warning schedulers: Volcano runs as default/vc", "taint")
    assert one(lines, "warning schedulers: 2 pod(s) name the scheduler other")
    assert one(lines, "ok queues: from yunikorn/yunikorn-configs: root.a")
    assert one(lines, "warning queues", "install with --namespace yunikorn")
    assert one(lines, "warning queues: no queue would take pods like default/homeless;")
    assert one(lines, "warning pods: default/member would wait", "PodGroup default/absent")
    assert one(lines, "warning pods: case/claims would wait", "cannot compile")
    assert not [line for line in lines if line.startswith("problem")]
    assert {call.line.split("/")[-1] for call in proxy.seen("^(?!GET)")} == {
        "selfsubjectaccessreviews"
    }

    flags = "--scheduler-name=volcano", "--namespace=moorage", "-o", "json"
    process = cluster.start_moorage("check", "--kubeconfig", cluster.kubeconfig, *flags)
    assert await process.wait() == 1
    report = json.loads(process.log())
    problems = [each["fix"] for each in report["findings"] if each["level"] == "problem"]
    assert (report["ready"], problems) == (False, ["scale it to zero first"])
    assert "yunikorn/yunikorn-configs would not be read" in process.log()


async def test_each_missing_right_has_a_rule_that_mends_it(cluster):
    rbac = (DEPLOY / "scheduler/rbac.yaml").read_text()
    await cluster.apply(namespace("moorage"), rbac.replace("resourceclaims/binding, ", ""))
    account = "moorage/moorage-scheduler"

    async def lacking():
        return [line for line in await findings(cluster.kubeconfig, account) if "may not" in line]

    (line,) = await eventually(lacking)
    assert line.startswith("problem rights") and "patch resourceclaims/binding" in line
    await cluster.apply(f"""
        apiVersion: rbac.authorization.k8s.io/v1
        kind: ClusterRole
        metadata: {{name: more}}
        rules: [{line[line.index("{") :]}]
    """, """
        apiVersion: rbac.authorization.k8s.io/v1
        kind: ClusterRoleBinding
        metadata: {name: more}
        roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: more}
        subjects: [{kind: Group, name: "system:serviceaccounts:moorage"}]
    """)  # fmt: skip
    assert await lacking() == []

    await cluster.apply({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "no"}})
    lines = await findings(cluster.write_kubeconfig(token=await cluster.token("default", "no")))
    assert one(lines, "problem rights", "may not list, watch nodes")
    assert one(lines, "warning rights", "cannot install the chart")
    assert one(lines, "warning queues: they are unknown") and one(
        lines, "warning pods: not checked"
    )
    with pytest.raises(InputError, match="must be like"):
        await findings(cluster.kubeconfig, "no")


async def test_queues_that_would_stop_the_scheduler_are_problems(cluster):
    await cluster.apply(queues("one", "partitions: ["))
    assert one(await findings(cluster.kubeconfig), "problem queues", "yunikorn-configs")
    await cluster.apply(queues("two"))
    assert one(await findings(cluster.kubeconfig), "problem queues", "-> give --namespace")
    assert one(await findings(cluster.kubeconfig, namespace="two"), "ok queues: from two/")
