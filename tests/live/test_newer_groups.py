"""Kubernetes' own PodGroup in each version, which a CRD and a proxy stand in for on 1.34."""

import json
import re

from aiohttp import web

from moorage.jobs.conventions.kubernetes import KubernetesPodGroup
from tests.support.sandbox import definition, eventually, node, pod

STAND_IN = "stand-in.example"
CONDITIONS = {
    "v1alpha2": "PodGroupScheduled",
    "v1alpha3": "PodGroupInitiallyScheduled",
    "v1beta1": "PodGroupInitiallyScheduled",
}


class StandIn(KubernetesPodGroup, frozen=True):
    API_VERSION = f"{STAND_IN}/v1alpha2"
    OTHER_VERSIONS = ()


class NewerServer:
    """Serves the stand-in as `version` of scheduling.k8s.io. A pod's `subdomain` is its group."""

    def __init__(self, proxy):
        self.version = ""
        proxy.inject(r"/apis/scheduling.k8s.io/v1\w|^GET /api/v1/.*pods", self._answer)

    async def _answer(self, call):
        path = call.request.raw_path.replace(
            f"scheduling.k8s.io/{self.version}", StandIn.API_VERSION
        )
        async with call.open(path) as answer:
            response = web.StreamResponse(status=answer.status)
            await response.prepare(call.request)
            async for line in answer.content:
                await response.write(
                    self._translated(line.decode()).encode() if answer.ok else line
                )
        return response

    def _translated(self, text):
        text = re.sub(r'"subdomain":("\w+")', r'"schedulingGroup":{"podGroupName":\1}', text)
        found = json.loads(text.replace(StandIn.API_VERSION, f"scheduling.k8s.io/{self.version}"))
        for item in found.get("items", ()):
            item.pop("apiVersion", None)  # as in the list of any built-in kind
        return json.dumps(found) + "\n"


async def test_a_gang_starts_whole_and_gets_its_versions_condition(cluster, proxy):
    server = NewerServer(proxy)
    await cluster.apply(definition(StandIn, {"status": {}}))
    for version, condition in CONDITIONS.items():
        server.version = version
        await cluster.apply(
            {
                "apiVersion": StandIn.API_VERSION,
                "kind": "PodGroup",
                "metadata": {"name": version},
                "spec": {"schedulingPolicy": {"gang": {"minCount": 2}}},
            },
            [pod(f"{version}-{n}", "1", subdomain=version) for n in "ab"],
            node(f"{version}-a", "1"),
        )

        async def started(name=version, condition=condition):
            stored = await cluster.client.get(StandIn, name, "default")
            found = [(each.type, each.status) for each in stored.status.conditions or ()]
            return found == [(condition, "True")]

        kubeconfig = cluster.write_kubeconfig(server=proxy.url)
        moorage = await cluster.run_moorage(kubeconfig=kubeconfig)
        await cluster.wait_unscheduled(f"default/{version}-a", "needs 2 pods at once")
        await cluster.apply(node(f"{version}-b", "1"))
        await cluster.wait_bound(f"default/{version}-a", f"default/{version}-b")
        await eventually(started)
        await moorage.stop()
