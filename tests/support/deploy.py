"""Applying deploy/, and running its containers' commands here."""

import contextlib
import re
from pathlib import Path

import aiohttp

from moorage.sandbox.control_plane import free_port
from tests.support.sandbox import eventually

DEPLOY = Path(__file__).parents[2] / "deploy"


async def kubectl(cluster, *args):
    flags = [f"--kubeconfig={cluster.kubeconfig}", "--cache-dir=kubectl-cache", *map(str, args)]
    process = await cluster.plane.start_program(cluster.lifetime, "kubectl", flags)
    assert await process.wait() == 0, process.log()
    return process.log()


class Container:
    """A pod's or a workload's command, run under its service account, with ports on loopback."""

    def __init__(self, cluster, workload):
        self._cluster = cluster
        self._namespace = workload["metadata"]["namespace"]
        self._spec = workload["spec"].get("template", workload)["spec"]
        self.environment = {"NAMESPACE": self._namespace}
        self.mounts = {}
        """By mount path, the folder that stands for it."""
        [self._container] = self._spec["containers"]
        self.ports = {each["name"]: free_port() for each in self._container["ports"]}

    async def start(self, *flags):
        """`flags` come last, so they replace the workload's own."""
        args = [arg.replace("0.0.0.0", "127.0.0.1") for arg in self._container["args"]]
        here = {"=:": "=127.0.0.1:", "$(NAMESPACE)": self._namespace, **self.mounts}
        for theirs, ours in here.items():
            args = [arg.replace(theirs, str(ours)) for arg in args]
        for port in self._container["ports"]:
            pattern, here = rf"\b{port['containerPort']}$", str(self.ports[port["name"]])
            args = [re.sub(pattern, here, arg) for arg in args]
        token = await self._cluster.token(self._namespace, self._spec["serviceAccountName"])
        kubeconfig = self._cluster.write_kubeconfig(token=token)
        self.process = self._cluster.start_moorage(
            *args, f"--kubeconfig={kubeconfig}", *flags, environment=self.environment
        )
        for probe in ("livenessProbe", "readinessProbe"):
            await eventually(
                lambda p=probe: self._passes(self._container[p]["httpGet"]), what=probe
            )
        return self

    async def _passes(self, probe):
        self.process.check()
        url = f"{probe['scheme'].lower()}://127.0.0.1:{self.ports[probe['port']]}{probe['path']}"
        with contextlib.suppress(aiohttp.ClientError):
            # Like kubelet's, this probe does not check the certificate.
            async with aiohttp.ClientSession() as session, session.get(url, ssl=False) as answer:
                return answer.ok
        return False

    def check_nothing_was_forbidden(self):
        assert "forbidden" not in self.process.log().lower()
