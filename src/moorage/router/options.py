"""What `moorage route` is asked to do."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

from moorage.lifetime import Lifetime
from moorage.routing.pool import Location
from moorage.web.server import Address

_SLOWEST_BYTES_PER_SECOND = 4096


@dataclass(frozen=True)
class RequestLimits:
    body_bytes: int = 32 * 2**20
    client_seconds: float = 30.0
    """How long a client may stall, sending or receiving."""
    server_seconds: float = 600.0
    """How long a model server may stay silent."""
    held_bytes: int = 2**30
    """The memory that all requests together may take, unless four of the largest need more."""

    @property
    def check_seconds(self) -> float:
        """How often to look for those that are past these."""
        return min(self.client_seconds / 4, self.server_seconds / 4, 1.0)

    def too_slow(self, silent_seconds: float, seconds: float, body_bytes: int) -> bool:
        """Whether a request that is still arriving has stalled, or only trickles."""
        allowed = self.client_seconds + body_bytes / _SLOWEST_BYTES_PER_SECOND
        return silent_seconds > self.client_seconds or seconds > allowed


@dataclass(frozen=True)
class ClusterPool:
    """Pods, chosen by an InferencePool or else by a selector."""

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
class RouterOptions:
    listen: Address | None = None
    grpc: Grpc | None = None
    metrics: Address | None = None
    """The one place of decisions, and of metrics that name tenants."""
    metrics_auth: bool | None = None
    """Whether Kubernetes vouches for who reads those. By default, if the pool is in Kubernetes."""
    metrics_cert_dir: Path | None = None
    metrics_client_ca: Path | None = None
    kubeconfig: Path | None = None
    allowed_paths: tuple[str, ...] = ()
    isolate_keys: bool = True
    state_url: str = ""
    tracing: bool | None = None
    """By default, if OpenTelemetry's variables name a collector."""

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
    """From the deprecated flags: a field of `EngineMetrics`, and what to read for it from vLLM."""

    limits: RequestLimits = RequestLimits()
    scrape_seconds: float = 0.05
    staleness_seconds: float = 2.0
    drain_seconds: float = 30.0
