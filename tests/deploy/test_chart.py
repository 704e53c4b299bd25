"""What the chart renders. No server is needed."""

import json
import re
import subprocess
import tomllib
from functools import partial

import aiohttp
import pytest
import pytest_asyncio
import yaml

from deploy.render import find_helm, render
from moorage.engine.engine import Engine
from moorage.framework.settings import LeaderElection
from moorage.lifetime import Lifetime
from moorage.live.checking.rights import group_of, needed
from moorage.queues.sources import QUEUE_KINDS
from moorage.sandbox.control_plane import free_port
from moorage.sandbox.processes import ProcessGroup
from moorage.sandbox.programs import installed_prefix
from tests.support.deploy import DEPLOY
from tests.support.sandbox import eventually
from tests.support.world import profiles

CHART = DEPLOY / "chart"
EVERYTHING = {
    "schedulerNames": ["volcano", "moorage"],
    "image": {"repository": "localhost:5000/moorage", "tag": 7, "pullSecrets": ["pull"]},
    "queues": {"partitions": [{"name": "default"}]},
    "settings": {"admissionController.accessControl.bypassAuth": False, "a.number": 10**7},
    "config": "kind: KubeSchedulerConfiguration\n",
    "policies": {"mine": '  "{{ text }}"\n\t\u00e9\n\n'},
    "history": {"secretName": "db"},
    "scheduler": {"users": ["a: b"], "extraArgs": ["-v=4 # no comment"]},
    "shadow": {"enabled": True},
    "agent": {"enabled": True, "reclaim": True},
    "router": {"enabled": True, "pool": "p", "name": "llama", "config": {"plugins": []}}
    | {"stateSecretName": "redis", "policies": {"mine": "pass"}},
    "monitoring": {"enabled": True, "labels": {"release": "prometheus"}},
}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def helm():
    return await find_helm()


def call(helm, *args, values):
    command = [helm, *args, CHART, "--namespace=123", "--values=-"]
    return subprocess.run(command, input=json.dumps(values), text=True, capture_output=True)


@pytest.fixture
def rendered(helm):
    def rendered(*flags, **values):
        result = call(helm, "template", *flags, "moorage", values=values)
        assert result.returncode == 0, result.stderr
        found = filter(None, yaml.load_all(result.stdout, yaml.CSafeLoader))
        return {(each["kind"], each["metadata"]["name"]): each for each in found}

    return rendered


def names(objects, *kinds):
    return {name for kind, name in objects if kind in kinds}


def container(objects, name):
    return objects["Deployment", name]["spec"]["template"]["spec"]["containers"][0]


def rights(objects):
    return {
        (verb, group, resource, name)
        for (kind, _), role in objects.items()
        if kind in ("Role", "ClusterRole")
        for rule in role["rules"]
        for verb in rule["verbs"]
        for group in rule.get("apiGroups", ())
        for resource in rule["resources"]
        for name in rule.get("resourceNames", [""])
    }


def test_the_plain_manifests_are_the_charts(helm):
    wanted = render(helm)
    assert {path: path.read_text() for path in wanted} == wanted, "run `make manifests`"
    by_hand = {each for each in DEPLOY.glob("*/*.yaml") if each.parent != CHART} - {*wanted}
    assert {each.name for each in by_hand} == {"kustomization.yaml"}


@pytest.mark.parametrize("values", [{}, EVERYTHING], ids=["no values", "everything"])
def test_it_passes_lint(helm, values):
    result = call(helm, "lint", "--strict", values=values)
    assert result.returncode == 0, result.stdout


def test_no_values_give_two_schedulers_and_a_webhook_for_our_own_pods(rendered):
    objects = rendered()
    both = {"moorage-scheduler", "moorage-admission"}
    assert names(objects, "Deployment", "DaemonSet", "ConfigMap", "PrometheusRule") == both
    assert names(objects, "PodDisruptionBudget") == names(objects, "ResourceQuota") == both
    assert [objects["Deployment", name]["spec"]["replicas"] for name in both] == [2, 2]
    webhook = container(objects, "moorage-admission")
    assert "--only-named" in webhook["args"]
    assert webhook["ports"][0]["containerPort"] == 10250  # which a private GKE cluster opens
    version = tomllib.loads((DEPLOY.parent / "pyproject.toml").read_text())["project"]["version"]
    assert webhook["image"].endswith(f":{version}")


def test_the_scheduler_may_do_what_check_asks_for_and_little_else(rendered):
    granted = rights(rendered(admission={"enabled": False}))
    kinds = [*Engine(profiles()).kinds, *QUEUE_KINDS]
    asked = {
        (verb, right.group, right.resource, right.name)
        for right in needed(kinds, "ns", ["moorage"], LeaderElection())
        for verb in right.verbs.split()
    }
    assert ("patch", "resource.k8s.io", "resourceclaims/binding", "") in asked
    assert {each for each in asked if not {each, (*each[:3], "")} & granted} == set()
    watched = {(group_of(kind), kind.PLURAL) for kind in kinds}
    beyond = {each[:3] for each in granted if each[0] != "get"} - {each[:3] for each in asked}
    assert not watched & {each[1:] for each in beyond if each[0] in ("list", "watch")}
    assert {each[2] for each in beyond} == {
        *("tokenreviews", "subjectaccessreviews"),  # for its HTTPS port
        *("podgroups", "configmaps"),  # Volcano's status, and moorage-usage
    }
    assert {verb for verb, *_, name in granted if name == "moorage-usage"} >= {"get", "update"}


def test_rights_follow_what_is_turned_on(rendered):
    only = partial(rendered, scheduler={"enabled": False})
    shadow = only(shadow={"enabled": True})
    assert names(shadow, "Deployment", "ValidatingAdmissionPolicy") == {"moorage-scheduler-shadow"}
    writes = {each[2] for each in rights(shadow) if each[0] not in ("get", "list", "watch")}
    assert writes == {"tokenreviews", "subjectaccessreviews"}
    assert ("create", "", "pods", "") not in rights(rendered(scheduler={"placeholders": False}))
    for values, expected in (
        ({"policy": "native"}, set()),
        ({}, {"nodes"}),
        ({"reclaim": True}, {"nodes", "pods/eviction"}),
        ({"extraArgs": ["--enable-cpu-pressure-eviction"]}, {"nodes", "pods/eviction"}),
    ):
        granted = rights(only(agent={"enabled": True, **values}))
        assert {each[2] for each in granted if each[0] != "get"} & {
            "nodes",
            "pods/eviction",
        } == expected


def test_values_arrive_as_they_were_written(rendered):
    objects = rendered(**EVERYTHING)
    assert {each["metadata"].get("namespace", "123") for each in objects.values()} == {"123"}
    assert objects["ConfigMap", "moorage-files"]["data"] == {
        "config.yaml": EVERYTHING["config"],
        "mine.py": EVERYTHING["policies"]["mine"],
    }
    queues = objects["ConfigMap", "yunikorn-configs"]["data"]["queues.yaml"]
    assert yaml.safe_load(queues) == EVERYTHING["queues"]
    assert sorted(objects["ConfigMap", "yunikorn-defaults"]["data"].values()) == [
        "10000000",
        "false",
    ]
    scheduler = container(objects, "moorage-scheduler")
    assert scheduler["image"] == "localhost:5000/moorage:7"
    assert scheduler["args"][-1] == "-v=4 # no comment"
    from_secret = {"secretKeyRef": {"name": "db", "key": "url"}}
    assert {"name": "MOORAGE_HISTORY", "valueFrom": from_secret} in scheduler["env"]
    for name in names(objects, "ValidatingAdmissionPolicy"):
        variables = objects["ValidatingAdmissionPolicy", name]["spec"]["variables"]
        assert variables[0]["expression"] == "['volcano', 'moorage']"
    assert {"--scheduler-name=volcano", "--scheduler-name=moorage"} <= {*scheduler["args"]}
    assert ("update", "coordination.k8s.io", "leases", "moorage.volcano") in rights(objects)


def test_monitoring_follows_the_cluster_and_the_parts(rendered):
    objects = rendered("--api-versions=monitoring.coreos.com/v1")
    groups = objects["PrometheusRule", "moorage"]["spec"]["groups"]
    assert [each["name"] for each in groups] == ["moorage-scheduler", "moorage-admission"]
    assert json.loads(objects["ConfigMap", "moorage-dashboard"]["data"]["moorage.json"])["panels"]
    objects = rendered(**EVERYTHING)
    templates = [o["spec"]["template"] for o in objects.values() if "template" in o.get("spec", ())]
    ports = {
        json.dumps(each["metadata"]["labels"]): each["spec"]["containers"][0]["ports"]
        for each in templates
    }
    assert len(names(objects, "PodMonitor")) == 4
    for name in names(objects, "PodMonitor"):
        spec = objects["PodMonitor", name]["spec"]
        offered = ports[json.dumps(spec["selector"]["matchLabels"])]
        assert spec["podMetricsEndpoints"][0]["port"] in [each["name"] for each in offered]


@pytest.mark.parametrize(
    ("values", "error"),
    [
        ({"shaddow": {"enabled": True}}, "shaddow"),
        ({"scheduler": {"replicas": "two"}}, "replicas"),
        ({"schedulerNames": ["it's"]}, "schedulerNames"),
        ({"policies": {"../mine": ""}}, "../mine"),
        ({"router": {"enabled": True}}, "router.pool must name"),
        ({"schedulerNames": ["default-scheduler"]}, "admission.allPods=true"),
        ({"agent": {"enabled": True, "policy": "native", "reclaim": True}}, "needs agent.policy"),
    ],
)
def test_a_mistake_is_refused_by_name(helm, values, error):
    result = call(helm, "template", "moorage", values=values)
    assert result.returncode and error in result.stderr


@pytest.mark.peers
async def test_prometheus_accepts_the_alerts_and_the_dashboards_queries(tmp_path):
    program = await installed_prefix("prometheus-2.34", ["prometheus 2.34.*"]) / "bin/prometheus"
    panels = json.loads((CHART / "dashboard.json").read_text())["panels"]
    queries = [re.sub(r"\$__\w+", "5m", t["expr"]) for panel in panels for t in panel["targets"]]
    rules = [{"record": f"panel{number}", "expr": each} for number, each in enumerate(queries)]
    (tmp_path / "panels.yaml").write_text(json.dumps({"groups": [{"name": "a", "rules": rules}]}))
    files = [str(CHART / "alerts.yaml"), str(tmp_path / "panels.yaml")]
    config = {"global": {"evaluation_interval": "1s"}, "rule_files": files}
    (tmp_path / "config.yaml").write_text(json.dumps(config))
    address = f"127.0.0.1:{free_port()}"
    flags = f"--config.file={tmp_path}/config.yaml", f"--web.listen-address={address}"
    async with Lifetime() as lifetime:
        process = ProcessGroup(lifetime).start(lifetime, "prometheus", [program, *flags])

        async def evaluated():
            process.check()
            assert "Server is ready" in process.log()
            async with aiohttp.request("GET", f"http://{address}/api/v1/rules") as answer:
                groups = (await answer.json())["data"]["groups"]
            found = [rule for group in groups for rule in group["rules"]]
            return all(rule["health"] == "ok" for rule in found) and found

        found = await eventually(evaluated)
    assert len(found) > len(queries) > 10
    # With nothing to scrape, nobody leads, and nothing else is wrong.
    assert [rule["name"] for rule in found if rule.get("alerts")] == ["MoorageNobodyLeads"]
