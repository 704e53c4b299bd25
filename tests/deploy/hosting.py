"""A stand-in for kubelet and the cluster's network, which runs Moorage's own pods on loopback."""

import asyncio
import json
import signal
from base64 import b64decode
from contextlib import suppress

from moorage.objects.kinds import ConfigMap
from moorage.objects.pod import Pod
from moorage.sandbox.nodes import PretendKubelet
from tests.support.deploy import Container

IMAGE = "registry.example.com/ours/moorage"
GKE_ADMISSION = {
    "apiVersion": "apiserver.config.k8s.io/v1",
    "kind": "AdmissionConfiguration",
    "plugins": [
        {
            "name": "ResourceQuota",
            "configuration": {
                "apiVersion": "apiserver.config.k8s.io/v1",
                "kind": "ResourceQuotaConfiguration",
                "limitedResources": [
                    {
                        "resource": "pods",
                        "matchScopes": [
                            {
                                "scopeName": "PriorityClass",
                                "operator": "In",
                                "values": ["system-node-critical", "system-cluster-critical"],
                            }
                        ],
                    }
                ],
            },
        }
    ],
}


def server_flags(folder, *, like_gke):
    """As on GKE, the API server reaches Services through a tunnel, whose other end is ours."""
    transport = {"uds": {"udsName": str(folder / "tunnel")}}
    connection = {"proxyProtocol": "HTTPConnect", "transport": transport}
    files = {
        "egress-selector-config-file": {
            "apiVersion": "apiserver.k8s.io/v1beta1",
            "kind": "EgressSelectorConfiguration",
            "egressSelections": [{"name": "cluster", "connection": connection}],
        }
    }
    if like_gke:
        files["admission-control-config-file"] = GKE_ADMISSION
    for flag, content in files.items():
        (folder / flag).write_text(json.dumps(content))
    return [f"--{flag}={folder / flag}" for flag in files]


class Host(PretendKubelet):
    """A pod with our image is Running once its probes pass. Other pods only pretend."""

    def __init__(self, cluster, folder):
        super().__init__(cluster.client)
        self.flags = {"scheduler": ["--listen=127.0.0.1:0"]}
        """By container name, those that keep it away from this machine's ports and files."""
        self.containers = []
        self._cluster, self._folder = cluster, folder
        self._starting = {}
        self._serving = {}

    async def start(self, lifetime):
        tunnel = await asyncio.start_unix_server(self._forward, self._folder / "tunnel")
        lifetime.defer("tunnel", tunnel.close)
        await super().start(lifetime)

    def serving(self, component):
        return [
            container
            for pod, container in self._serving.values()
            if pod.labels["app.kubernetes.io/component"] == component
        ]

    async def _advance(self, pod):
        if pod.images[0].startswith(IMAGE) and not pod.terminating:
            if pod.uid not in self._starting:
                self._starting[pod.uid] = self._cluster.lifetime.spawn("pod", self._run(pod))
            await self._starting[pod.uid]
        elif pod.uid in self._starting:
            container = await self._starting[pod.uid]
            self._serving.pop(pod.uid, None)
            container.process.send_signal(signal.SIGTERM)
            await container.process.wait()
        await super()._advance(pod)

    async def _run(self, pod):
        manifest = await self._client.get_manifest(Pod, pod.name, pod.namespace)
        container = Container(self._cluster, manifest)
        (spec,) = manifest["spec"]["containers"]
        for each in spec["env"]:
            container.environment[each["name"]] = await self._value(pod, each["valueFrom"])
        volumes = {each["name"]: each for each in manifest["spec"].get("volumes", ())}
        for mount in spec.get("volumeMounts", ()):
            if source := volumes[mount["name"]].get("configMap"):
                folder = container.mounts[mount["mountPath"]] = self._folder / pod.uid
                folder.mkdir()
                files = await self._client.get(ConfigMap, source["name"], pod.namespace)
                for name, text in files.data.items():
                    (folder / name).write_text(text)
        self.containers.append(container)
        self._serving[pod.uid] = pod, await container.start(*self.flags.get(spec["name"], ()))
        return container

    async def _value(self, pod, source):
        if key := source.get("secretKeyRef"):
            path = f"/api/v1/namespaces/{pod.namespace}/secrets/{key['name']}"
            return b64decode((await self._cluster.get(path))["data"][key["key"]]).decode()
        fields = {"metadata.name": pod.name, "metadata.namespace": pod.namespace}
        return (fields | {"spec.nodeName": pod.spec.node_name})[source["fieldRef"]["fieldPath"]]

    async def _forward(self, reader, writer):
        address = (await reader.readuntil(b"\r\n\r\n")).split()[1].decode()
        ports = [
            container.ports[port["targetPort"]]
            for service in (await self._cluster.get("/api/v1/services"))["items"]
            for port in service["spec"]["ports"]
            if address == f"{service['spec']['clusterIP']}:{port['port']}"
            for pod, container in self._serving.values()
            if service["spec"]["selector"].items() <= pod.labels.items()
        ]
        with suppress(IndexError, ConnectionError):
            theirs = await asyncio.open_connection("127.0.0.1", ports[-1])
            writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
            await asyncio.gather(_copy(reader, theirs[1]), _copy(theirs[0], writer))
        writer.close()


async def _copy(reader, writer):
    try:
        while data := await reader.read(65536):
            writer.write(data)
    finally:
        writer.close()
