"""Fixtures for tests against a real API server.

    async def test_binds(cluster):
        await cluster.apply(node("n1", cpu="4"), pod("p", cpu="1"))
        moorage = await cluster.run_moorage()
        assert await cluster.wait_bound("default/p") == {"default/p": "n1"}

Each test process shares one server. Whatever a test creates or starts is gone before the next.
"""

import asyncio
import contextlib
import inspect
import json
import os
import signal
import sys
import time
from functools import partial
from itertools import pairwise
from pathlib import Path

import aiohttp
import pytest
import pytest_asyncio

from moorage.kube.client import Patch
from moorage.kube.errors import NotFound
from moorage.kube.lease import Lease
from moorage.lifetime import Lifetime
from moorage.objects.documents import load_documents
from moorage.objects.paths import group_path
from moorage.objects.pod import Pod
from moorage.sandbox.control_plane import free_port, start_control_plane
from moorage.sandbox.manifests import Manifests, concurrently
from moorage.sandbox.nodes import PretendKubelet, pretend_node
from tests.support import manifests

# Generous, because CI machines stall. A passing test never waits this long.
TIMEOUT_SECONDS = 60.0
_SCHEDULER_RBAC = Path(__file__).parents[2] / "deploy/scheduler/rbac.yaml"
_SERVER_KEPT = {"componentstatuses", "apiservices", "ipaddresses", "servicecidrs"}


def node(name, cpu="8", memory="32Gi", *, labels=None, resources=None):
    return pretend_node(name, {"cpu": cpu, "memory": memory, **(resources or {})}, labels or {})


def pod(key, cpu="100m", *, labels=None, annotations=None, resources=None, **spec):
    """A pod for Moorage. `key` is `name` or `namespace/name`; `spec` takes JSON field names."""
    namespace, _, name = key.rpartition("/")
    amounts = {"requests": {"cpu": cpu, **(resources or {})}, "limits": resources or {}}
    container = {"name": "main", "image": "pause", "resources": amounts}
    meta = {"namespace": namespace or "default", "annotations": annotations or {}}
    spec = {"schedulerName": "moorage", "containers": [container], **spec}
    return manifests.pod(name, meta=meta, labels=labels, **spec)


def priority_class(name, value):
    kind = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass"}
    return {**kind, "metadata": {"name": name}, "value": value}


def definition(kind, subresources):
    """A CustomResourceDefinition for one of our kinds."""
    group, _, version = kind.API_VERSION.partition("/")
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    served = {"name": version, "served": True, "storage": True, "schema": schema}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {
            "name": f"{kind.PLURAL}.{group}",
            "annotations": {"api-approved.kubernetes.io": "unapproved"},
        },
        "spec": {
            "group": group,
            "names": {"kind": kind.KIND, "plural": kind.PLURAL},
            "scope": "Namespaced" if kind.NAMESPACED else "Cluster",
            "versions": [served | {"subresources": subresources}],
        },
    }


async def eventually(check, *, timeout=TIMEOUT_SECONDS, what="", pause=0.05):
    """Call `check`, plain or async, until it returns something true, and return that.

    A failed assertion or a 404 inside it counts as not yet.
    """
    deadline = time.monotonic() + timeout
    while True:
        late = time.monotonic() > deadline
        try:
            result = check()
            if result := await result if inspect.isawaitable(result) else result:
                return result
        except (AssertionError, NotFound):
            if late:
                raise
        assert not late, f"waited {timeout:g} s for {what or check}"
        await asyncio.sleep(pause)


class Moorage:
    """A running `moorage run`. `process` has `pid`, `log()`, `send_signal()` and `kill()`."""

    def __init__(self, process, port):
        self.process = process
        self.url = f"http://127.0.0.1:{port}"

    async def get(self, path):
        """The status and text of a page, or (0, "") if nothing answers."""
        with contextlib.suppress(aiohttp.ClientError):
            async with aiohttp.request("GET", self.url + path) as answer:
                return answer.status, await answer.text()
        return 0, ""

    async def wait_ready(self):
        async def ready():
            self.process.check()
            return (await self.get("/readyz"))[0] == 200

        await eventually(ready, what="moorage run to be ready")

    async def stop(self, signum=signal.SIGTERM):
        """Send the signal and return the exit code."""
        self.process.send_signal(signum)
        return await asyncio.wait_for(self.process.wait(), TIMEOUT_SECONDS)


class Cluster:
    """One test's use of the server. `client` and `kubeconfig` are an administrator's."""

    def __init__(self, plane, lifetime, client):
        self.plane = plane
        self.lifetime = lifetime
        self.client = client
        self.kubeconfig = plane.kubeconfig
        self.manifests = Manifests(client)
        self._files = 0

    async def apply(self, *sources):
        """Create or merge manifests, lists of them or YAML text, in order and with their status."""
        stored = []
        for source in sources:
            if isinstance(source, str):
                source = load_documents(source, "test")
            for manifest in [source] if isinstance(source, dict) else source:
                stored.append(await self.manifests.apply(manifest))
        return stored

    async def apply_many(self, manifests):
        """Like `apply`, but several at a time and so in no fixed order."""
        await concurrently(self.manifests.apply, manifests)

    async def get(self, path, **params):
        return json.loads(await self.client.request("GET", path, params=params))

    async def pods(self):
        return {each.key: each for each in await self.client.list(Pod)}

    async def placements(self):
        pods = await self.pods()
        return {key: each.spec.node_name for key, each in pods.items() if each.spec.node_name}

    async def events(self, reason):
        found = await self.get("/apis/events.k8s.io/v1/events", fieldSelector=f"reason={reason}")
        return found["items"]

    async def delete_pod(self, key, grace_seconds=0):
        namespace, name = key.split("/")
        await self.client.delete(Pod, name, namespace, grace_seconds=grace_seconds)

    async def wait_bound(self, *keys):
        """Wait until these pods have nodes, and return the node of each."""

        async def bound():
            placements = await self.placements()
            assert not {*keys} - {*placements}, "still not bound"
            return {key: placements[key] for key in keys}

        return await eventually(bound)

    async def wait_unscheduled(self, key, containing=""):
        """Wait until the pod has a false PodScheduled condition, and return that."""
        namespace, name = key.split("/")

        async def condition():
            found = (await self.client.get(Pod, name, namespace)).condition("PodScheduled")
            assert found and found.status == "False" and containing in found.message
            return found

        return await eventually(condition)

    def write_kubeconfig(self, *, token=None, server=None):
        """For another identity, or for a proxy that serves `server.crt` of `plane.folder`."""
        self._files += 1
        file = self.plane.folder / f"kubeconfig-{self._files}"
        file.write_text(self.plane.kubeconfig_text(token=token, server=server))
        return file

    async def token(self, namespace, account):
        """A token of an existing service account."""
        path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{account}/token"
        return json.loads(await self.client.request("POST", path, {"spec": {}}))["status"]["token"]

    async def start_kubelet(self):
        """From now on bound pods become Running, and deleted ones finish terminating."""
        await PretendKubelet(self.client).start(self.lifetime)

    async def start_controllers(self, *names, flags=()):
        """Run these of kube-controller-manager's controllers, such as `job-controller`."""
        process = await self.plane.start_controller_manager(self.lifetime, names, flags=flags)
        return _shown_at_end(self, process)

    def start_moorage(self, *args, environment=None):
        """Start any `moorage` command. Its log is shown if the test fails."""
        command = [sys.executable, "-m", "moorage", *map(str, args)]
        environment = {**os.environ, **(environment or {})}
        start = partial(self.plane.processes.start, environment=environment)
        return _shown_at_end(self, start(self.lifetime, "moorage", command))

    async def run_moorage(self, *flags, server=None, kubeconfig=None, wait=True):
        """Start `moorage run`, perhaps through a proxy at `server`, and wait until it is ready.

        Unless given a `kubeconfig`, it has only the rights that deploy/ grants the scheduler.
        """
        if kubeconfig is None:
            words = [word for flag in flags for word in str(flag).split("=", 1)]
            namespace = dict(pairwise(words)).get("--namespace", "default")
            token = await self._scheduler_token(namespace)
            kubeconfig = self.write_kubeconfig(token=token, server=server)
        port = free_port()
        process = self.start_moorage(
            "run", "--kubeconfig", kubeconfig, "--listen", f"127.0.0.1:{port}", *flags
        )
        moorage = Moorage(process, port)
        if wait:
            await moorage.wait_ready()
        return moorage

    async def kill(self, moorage):
        """End it with no goodbye, and spare its successor most of the wait for its Leases."""
        await moorage.stop(signal.SIGKILL)
        for lease in await self.client.list(Lease):
            if not lease.name.startswith("apiserver-"):
                shortly = {"spec": {"leaseDurationSeconds": 1}}
                await self.client.patch(Lease, lease.name, lease.namespace, shortly)

    async def _scheduler_token(self, namespace):
        rbac = _SCHEDULER_RBAC.read_text().replace("namespace: moorage", f"namespace: {namespace}")
        await self.apply(
            {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": namespace}}, rbac
        )
        return await self.token(namespace, "moorage-scheduler")


def _shown_at_end(cluster, process):
    def show():
        lines = (line for line in process.log().splitlines(True) if "is disabled" not in line)
        print(f"--- {process.name}\n{''.join(lines)[-20000:]}")

    cluster.lifetime.defer("log", show)
    return process


async def _inventory(client, like=None):
    """The metadata of every object that can be deleted, by its path.

    `like` narrows the search to the kinds of these paths.
    """
    groups = json.loads(await client.request("GET", "/apis"))["groups"]
    versions = ["v1", *(group["preferredVersion"]["groupVersion"] for group in groups)]
    plurals = like and {Path(path).parent.name for path in like}
    if like:
        versions = [v for v in versions if any(p.startswith(group_path(v)) for p in like)]
    found = {}

    async def add(version):
        for resource in await Manifests(client).resources(version):
            wanted = resource.name not in _SERVER_KEPT and (not like or resource.name in plurals)
            if wanted and {"list", "delete"} <= resource.verbs:
                base = group_path(version)
                listed = json.loads(await client.request("GET", f"{base}/{resource.name}"))
                for metadata in (item["metadata"] for item in listed["items"] or []):
                    within = f"/namespaces/{metadata['namespace']}" if resource.namespaced else ""
                    found[f"{base}{within}/{resource.name}/{metadata['name']}"] = metadata

    async def add_if_still_served(version):
        with contextlib.suppress(NotFound):
            await add(version)

    await concurrently(add_if_still_served, versions)
    return found


async def remove_all_but(client, kept):
    """Delete every object that is not at one of the paths `kept`, finalizers or not."""

    async def remove(path):
        with contextlib.suppress(NotFound):
            if left[path].get("finalizers") and "customresourcedefinitions" not in path:
                patch = {"metadata": {"finalizers": None}}
                await client.request("PATCH", path, patch, content_type=Patch.MERGE.value)
            options = {"gracePeriodSeconds": 0, "propagationPolicy": "Background"}
            await client.request("DELETE", path, options)
            if Path(path).parent == Path("/api/v1/namespaces"):
                await client.request(
                    "PUT", f"{path}/finalize", {"metadata": {"name": Path(path).name}}
                )

    def removal_order(path):
        # A webhook whose server has gone could refuse the other deletions.
        return 0 if "admissionregistration" in path else 1 if "namespace" in left[path] else 2

    deadline, left = time.monotonic() + TIMEOUT_SECONDS, None
    while True:
        found = await _inventory(client, like=left)
        left = {path: meta for path, meta in found.items() if path not in kept}
        if not left:
            return
        assert time.monotonic() < deadline, f"cannot clean up {list(left)[:5]}"
        for turn in range(3):
            await concurrently(remove, [path for path in left if removal_order(path) == turn])


@pytest_asyncio.fixture(scope="session", loop_scope="session")
async def control_plane():
    async with Lifetime() as lifetime:
        # Never PATH's: the differential tests need this very version.
        yield await start_control_plane(lifetime, use_path=False)


@pytest_asyncio.fixture(scope="session", loop_scope="session")
async def _pristine_paths(control_plane):
    async with Lifetime() as lifetime:
        client = await control_plane.connect(lifetime)
        # A new server may be ready before it has created these.
        for path in ("kube-node-lease", "default/services/kubernetes"):
            await eventually(partial(client.request, "GET", f"/api/v1/namespaces/{path}"))
        return {*await _inventory(client)}


@pytest.fixture
async def cluster(control_plane, _pristine_paths):
    async with Lifetime() as outer:
        client = await control_plane.connect(outer)
        async with Lifetime() as lifetime:
            yield Cluster(control_plane, lifetime, await control_plane.connect(lifetime))
        await remove_all_but(client, _pristine_paths)
