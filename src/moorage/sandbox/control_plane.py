"""A real etcd and kube-apiserver on loopback, and on request the controllers and kube-scheduler."""

import asyncio
import base64
import json
import secrets
import socket
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from moorage.certificates import for_loopback
from moorage.kube.client import Client, connect
from moorage.kube.credentials import load_credentials
from moorage.kube.errors import KubeError
from moorage.lifetime import Lifetime
from moorage.objects.errors import MoorageError
from moorage.sandbox.processes import Process, ProcessGroup
from moorage.sandbox.programs import cache_folder, find_programs

CONTEXT = "moorage-sandbox"
START_TIMEOUT_SECONDS = 120.0
_PORT_ATTEMPTS = 3

# etcd asks for no credentials, so it listens only on sockets in the private folder. Their names
# must look like host:port.
_ETCD_CLIENTS = "unix://etcd:1"
_ETCD_PEERS = "unix://etcd:2"
_ETCD_FLAGS = (
    "--data-dir=etcd",
    f"--listen-client-urls={_ETCD_CLIENTS}",
    f"--advertise-client-urls={_ETCD_CLIENTS}",
    f"--listen-peer-urls={_ETCD_PEERS}",
    f"--initial-advertise-peer-urls={_ETCD_PEERS}",
    f"--initial-cluster=default={_ETCD_PEERS}",
    "--unsafe-no-fsync",
)
_API_SERVER_FLAGS = (
    f"--etcd-servers={_ETCD_CLIENTS}",
    "--bind-address=127.0.0.1",
    "--advertise-address=127.0.0.1",
    "--endpoint-reconciler-type=none",  # any other refuses to advertise loopback
    "--tls-cert-file=server.crt",
    "--tls-private-key-file=server.key",
    "--token-auth-file=tokens.csv",
    "--authorization-mode=RBAC",
    "--service-account-issuer=https://kubernetes.default.svc",
    "--service-account-key-file=accounts.key",
    "--service-account-signing-key-file=accounts.key",
    "--service-cluster-ip-range=10.96.0.0/16",
    "--allow-privileged",
    # Both wait for a controller: to make each namespace's account, and to untaint new nodes.
    "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition",
)
# What NVIDIA's device driver uses, and later versions have on.
_DEVICE_GATES = (
    "--feature-gates=DRAPartitionableDevices=true,DRAExtendedResource=true,DRADeviceTaints=true"
)
_TAINT_RULES = "--runtime-config=resource.k8s.io/v1alpha3=true"
# Pretend nodes send no heartbeats, so the node lifecycle controller would evict their pods.
ALL_CONTROLLERS = ("*", "-node-lifecycle-controller")


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


@dataclass(frozen=True)
class ControlPlane:
    """A running API server. `token` and `kubeconfig` are an administrator's."""

    processes: ProcessGroup
    port: int
    token: str
    use_path: bool
    servers: list[Process]
    """etcd and kube-apiserver."""

    @property
    def folder(self) -> Path:
        return self.processes.folder

    @property
    def url(self) -> str:
        return f"https://127.0.0.1:{self.port}"

    @property
    def certificate_file(self) -> Path:
        return self.folder / "server.crt"

    @property
    def kubeconfig(self) -> Path:
        return self.folder / "kubeconfig"

    def kubeconfig_text(self, *, token: str | None = None, server: str | None = None) -> str:
        cluster = {
            "server": server or self.url,
            "certificate-authority-data": base64.b64encode(
                self.certificate_file.read_bytes()
            ).decode(),
        }
        kubeconfig = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": CONTEXT, "cluster": cluster}],
            "users": [{"name": CONTEXT, "user": {"token": token or self.token}}],
            "contexts": [{"name": CONTEXT, "context": {"cluster": CONTEXT, "user": CONTEXT}}],
            "current-context": CONTEXT,
        }
        return json.dumps(kubeconfig, indent=2) + "\n"

    async def connect(self, lifetime: Lifetime) -> Client:
        return await connect(lifetime, load_credentials(self.kubeconfig))

    async def program(self, name: str) -> Path:
        return (await find_programs([name], use_path=self.use_path))[name]

    async def device_gates(self, name: str) -> list[str]:
        """Only for the version that we install, since a gate that a program lacks stops it."""
        return [_DEVICE_GATES] if (await self.program(name)).is_relative_to(cache_folder()) else []

    async def start_program(self, lifetime: Lifetime, name: str, flags: Sequence[str]) -> Process:
        return self.processes.start(lifetime, name, [await self.program(name), *flags])

    async def start_controller_manager(
        self,
        lifetime: Lifetime,
        controllers: Sequence[str] = ALL_CONTROLLERS,
        *,
        flags: Sequence[str] = (),
    ) -> Process:
        # Under the name that they have in a real cluster, which is what the webhook trusts.
        kubeconfig = self.folder / "controllers.kubeconfig"
        kubeconfig.write_text(self.kubeconfig_text(token=f"{self.token}-controllers"))
        flags = [
            f"--kubeconfig={kubeconfig}",
            f"--controllers={','.join(controllers)}",
            "--secure-port=0",
            "--leader-elect=false",
            "--kube-api-qps=500",
            "--kube-api-burst=1000",
            "--service-account-private-key-file=accounts.key",
            "--root-ca-file=server.crt",
            "--flex-volume-plugin-dir=flex",  # it would create the default, under /usr
            *await self.device_gates("kube-controller-manager"),
            *flags,
        ]
        return await self.start_program(lifetime, "kube-controller-manager", flags)

    async def start_kube_scheduler(
        self,
        lifetime: Lifetime,
        config: Mapping[str, Any] = {},
        *,
        flags: Sequence[str] = (),
        kubeconfig: Path | None = None,
    ) -> Process:
        """`config` holds fields of a KubeSchedulerConfiguration. The rate limit is lifted."""
        whole = {
            "apiVersion": "kubescheduler.config.k8s.io/v1",
            "kind": "KubeSchedulerConfiguration",
            "leaderElection": {"leaderElect": False},
            **config,
            "clientConnection": {"kubeconfig": str(kubeconfig or self.kubeconfig), "qps": -1},
        }
        file = self.folder / f"kube-scheduler-{secrets.token_hex(4)}.json"
        file.write_text(json.dumps(whole))
        return await self.start_program(
            lifetime, "kube-scheduler", [f"--config={file}", "--secure-port=0", *flags]
        )


async def start_control_plane(
    lifetime: Lifetime, *, port: int = 0, flags: Sequence[str] = (), use_path: bool = True
) -> ControlPlane:
    """Start etcd and the API server, with `flags` added, and wait until it is ready."""
    programs = await find_programs(["etcd", "kube-apiserver"], use_path=use_path)
    processes = ProcessGroup(lifetime)
    folder, token = processes.folder, secrets.token_urlsafe(32)
    serving = for_loopback()
    (folder / "server.crt").write_bytes(serving.public_pem)
    (folder / "server.key").write_bytes(serving.pem)
    (folder / "accounts.key").write_bytes(for_loopback().pem)
    (folder / "tokens.csv").write_text(
        f"{token},admin,admin,system:masters\n"
        f"{token}-controllers,system:kube-controller-manager,controllers,system:masters\n"
    )
    # An empty environment: etcd would take ETCD_* variables as settings.
    etcd = processes.start(lifetime, "etcd", [programs["etcd"], *_ETCD_FLAGS], environment={})
    attempts_left = 1 if port else _PORT_ATTEMPTS
    while True:
        plane = ControlPlane(processes, port or free_port(), token, use_path, [etcd])
        plane.kubeconfig.write_text(plane.kubeconfig_text())
        try:
            await start_api_server(plane, lifetime, flags)
        except MoorageError:
            # Another program may take a free port before the API server gets to it.
            attempts_left -= 1
            if not attempts_left or "address already in use" not in plane.servers[-1].log():
                raise
        else:
            return plane


async def start_api_server(
    plane: ControlPlane, lifetime: Lifetime, flags: Sequence[str] = ()
) -> None:
    if gates := await plane.device_gates("kube-apiserver"):
        flags = [*gates, _TAINT_RULES, *flags]
    flags = [*_API_SERVER_FLAGS, f"--secure-port={plane.port}", *flags]
    plane.servers.append(await plane.start_program(lifetime, "kube-apiserver", flags))
    await _wait_until_ready(plane)


async def _wait_until_ready(plane: ControlPlane) -> None:
    deadline = time.monotonic() + START_TIMEOUT_SECONDS
    async with Lifetime() as lifetime:
        client = await plane.connect(lifetime)
        while True:
            for server in plane.servers:
                server.check()
            try:
                await client.request("GET", "/readyz", timeout=2)
                await client.request("GET", "/api/v1/namespaces/default", timeout=2)
                return
            except KubeError as error:
                if time.monotonic() > deadline:
                    raise MoorageError(f"the API server did not get ready: {error}") from error
            await asyncio.sleep(0.1)
