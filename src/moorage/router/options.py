"""What `moorage route` is asked to do."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

from moorage.lifetime import Lifetime
from moorage.routing.pool import Location
from moorage.web.server import Address


@dataclass(frozen=True)
class Limits:
    body_bytes: int = 32 * 2**20
    client_seconds: float = 30.0
    """How long a client may stall, sending or receiving."""
    server_seconds: float = 600.0
    """How long a model server may stay silent."""


@dataclass(frozen=True)
class ClusterPool:
    """Pods, chosen by an InferencePool or else by a selector."""

    kubeconfig: Path | None = None
    namespace: str = "default"
    name: str = ""
    group: str = "inference.networking.k8s.io"
    selector: str = ""
    ports: tuple[int, ...] = ()
    leader_election: bool = False


@dataclass(frozen=True)
class Grpc:
    address: Address
    health_address: Address
    secure: bool = True
    cert_path: Path | None = None
    cert_reload: bool = False
    max_receive_bytes: int = 0
    max_send_bytes: int = 0
    emit_scores: bool = False
    use_subset: bool = True


@dataclass(frozen=True)
class Options:
    listen: Address | None = None
    grpc: Grpc | None = None
    metrics: Address | None = None
    """Without it, the proxy serves metrics and decisions itself."""

    endpoints: tuple[str, ...] = ()
    endpoints_file: Path | None = None
    start_servers: Callable[[Lifetime], Awaitable[list[Location]]] | None = None
    """Starts model servers that last as long as the router, as `--pretend` does."""
    cluster: ClusterPool | None = None
    objects_file: Path | None = None

    config_file: Path | None = None
    config_text: str = ""
    preset: str = "default"
    plugin_files: tuple[Path, ...] = ()
    metric_specs: tuple[tuple[str, str], ...] = ()
    """From the deprecated flags: a field of vLLM's `Engine`, and the metric to read for it."""

    limits: Limits = Limits()
    scrape_seconds: float = 0.05
    staleness_seconds: float = 2.0
    drain_seconds: float = 30.0
