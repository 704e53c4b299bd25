"""`moorage route`."""

import re
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Annotated, Any

import typer

from moorage.cli._go_flags import GoFlags
from moorage.cli._options import Kubeconfig, Plugins
from moorage.cli._output import Format, LoggingFormat, Verbosity, start_logging
from moorage.objects.errors import InputError

if TYPE_CHECKING:
    from moorage.router.options import ClusterPool, Grpc, RouterOptions

# The endpoint picker's flags that mean nothing here.
_IGNORED_SWITCHES = (
    *("health-checking", "enable-pprof", "zap-devel"),
    *("enable-grpc-stream-metrics", "allow-experimental-plugins"),
    "model-server-metrics-https-insecure-skip-verify",
)
_IGNORED_OPTIONS = (
    "refresh-prometheus-metrics-interval",
    *("tls-min-version", "tls-cipher-suites", "zap-log-level", "zap-stacktrace-level"),
    *("zap-time-encoding", "model-server-metrics-port", "model-server-metrics-path"),
    "model-server-metrics-scheme",
)
_METRIC_FLAGS = {
    "total-queued-requests-metric": "waiting",
    "total-running-requests-metric": "running",
    "kv-cache-usage-percentage-metric": "kv_usage",
    "lora-info-metric": "lora",
    "cache-info-metric": "cache_info",
}


class _GoFlags(GoFlags):
    idle_switches = _IGNORED_SWITCHES
    foreign_options = (*_IGNORED_OPTIONS, *_METRIC_FLAGS, "zap-encoder")

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.meta.update(ignored=[], metric_specs=[])
        return super().parse_args(ctx, args)

    def stand_in(self, ctx: Any, name: str, value: str) -> list[str]:
        if name == "zap-encoder":
            return [f"--logging-format={'json' if value == 'json' else 'text'}"]
        if name in _METRIC_FLAGS:
            ctx.meta["metric_specs"].append((_METRIC_FLAGS[name], value))
        else:
            ctx.meta["ignored"].append(name)
        return []


SETTINGS = {"cls": _GoFlags}


def _option(help_: str, metavar: str | None = None, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=help_, metavar=metavar, **more)


def _port(help_: str) -> Any:
    return _option(help_, "PORT", min=0, max=65535)


def command(
    ctx: typer.Context,
    endpoint: Annotated[list[str] | None, _option("A model server. Repeatable.", "URL")] = None,
    listen: Annotated[
        str | None, _option("Serve the proxy here.  [default: 127.0.0.1:8080]", "HOST:PORT")
    ] = None,
    pretend: Annotated[int, _option("Start pretend model servers.", "N", min=0, max=1000)] = 0,
    endpoints_file: Annotated[Path | None, _option("Model servers; watched.", "FILE")] = None,
    objects: Annotated[
        Path | None, _option("Objectives and rewrites, without Kubernetes; watched.", "FILE")
    ] = None,
    config: Annotated[
        Path | None,
        _option("An EndpointPickerConfig; watched.", "FILE", "--config", "--config-file"),
    ] = None,
    config_text: Annotated[str, _option("An EndpointPickerConfig.", "YAML")] = "",
    policy: Annotated[
        str,
        _option("Or by name: llm-d, upstream, original, least-load or random.", "NAME"),
    ] = "default",
    plugins: Plugins = None,
    allow_path: Annotated[
        list[str] | None, _option("Forward this path too; * is a wildcard. Repeatable.", "PATH")
    ] = None,
    isolate_api_keys: Annotated[bool, _option("Give each key a prefix cache of its own.")] = True,
    state: Annotated[
        str, _option("Share with other routers here.", "redis://HOST:PORT", envvar="MOORAGE_STATE")
    ] = "",
    tracing: Annotated[
        bool | None, _option("Export traces.  [default: if OTEL_EXPORTER_OTLP_ENDPOINT is set]")
    ] = None,
    kubeconfig: Kubeconfig = None,
    pool_name: Annotated[str, _option("The InferencePool to serve.", "NAME")] = "",
    pool_namespace: Annotated[str, _option("Where the pods are.", "NAME")] = "default",
    pool_group: Annotated[
        str, _option("The pool's API group.", "NAME")
    ] = "inference.networking.k8s.io",
    endpoint_selector: Annotated[str, _option("Pods by label, without a pool.", "SELECTOR")] = "",
    endpoint_target_ports: Annotated[
        list[str] | None, _option("Those pods' ports, with commas between.", "PORTS")
    ] = None,
    ha_enable_leader_election: Annotated[bool, _option("Only the leader is ready.")] = False,
    grpc_port: Annotated[int | None, _port("Serve ext_proc here.  [default: 9002]")] = None,
    grpc_health_port: Annotated[int, _port("For gRPC health, beside ext_proc.")] = 9003,
    metrics_port: Annotated[
        int | None, _port("For decisions and full metrics.  [default: 9090 without the proxy]")
    ] = None,
    metrics_endpoint_auth: Annotated[
        bool | None, _option("Kubernetes vouches for who reads them.  [default: in a cluster]")
    ] = None,
    metrics_cert_dir: Annotated[
        Path | None, _option("tls.crt and tls.key for them.", "DIR")
    ] = None,
    metrics_client_ca_file: Annotated[
        Path | None, _option("Signs their readers' certificates.", "FILE")
    ] = None,
    bind_address: Annotated[str, _option("The host of those three ports.", "HOST")] = "127.0.0.1",
    secure_serving: Annotated[bool, _option("Use TLS for ext_proc.")] = True,
    cert_path: Annotated[Path | None, _option("Holds tls.crt and tls.key.", "DIR")] = None,
    enable_cert_reload: Annotated[bool, _option("Follow changes to those files.")] = False,
    emit_endpoint_scores: Annotated[bool, _option("Tell the gateway the scores.")] = False,
    disable_endpoint_subset_filter: Annotated[bool, _option("Ignore subset hints.")] = False,
    grpc_max_recv_msg_size: Annotated[str, _option("0 follows --max-body-size.", "SIZE")] = "0",
    grpc_max_send_msg_size: Annotated[str, _option("0 is no limit.", "SIZE")] = "0",
    max_body_size: Annotated[str, _option("Larger requests get 413.", "SIZE")] = "32Mi",
    client_timeout: Annotated[str, _option("How long a client may stall.", "TIME")] = "30s",
    server_timeout: Annotated[str, _option("How long a server may be silent.", "TIME")] = "10m",
    drain_timeout: Annotated[str, _option("How long to finish requests at exit.", "TIME")] = "30s",
    refresh_metrics_interval: Annotated[str, _option("For busy endpoints.", "TIME")] = "50ms",
    metrics_staleness_threshold: Annotated[str, _option("Then count locally.", "TIME")] = "2s",
    logging_format: LoggingFormat = Format.TEXT,
    verbosity: Verbosity = 0,
) -> None:
    """Pick a model server for each LLM request, as a proxy or as a gateway's endpoint picker."""
    flags = SimpleNamespace(**locals())
    from moorage.router.program import log, run_router

    start_logging(logging_format, verbosity)
    for name in ctx.meta["ignored"]:
        log.warning("--%s has no effect in Moorage", name)
    run_router(_options(flags))


def _options(flags: SimpleNamespace) -> "RouterOptions":
    from moorage.router.options import RequestLimits, RouterOptions
    from moorage.web.server import Address

    configs = {"--config": flags.config, "--config-text": flags.config_text}
    _at_most_one({**configs, "--policy": flags.policy != "default"})
    _at_most_one({"--objects": flags.objects, "--pool-name": flags.pool_name})
    local = flags.endpoint or flags.endpoints_file or flags.pretend
    pools = {"--pool-name": flags.pool_name, "--endpoint-selector": flags.endpoint_selector}
    _at_most_one({"--endpoint, --endpoints-file or --pretend": local, **pools})
    listen, grpc_port, metrics_port = flags.listen, flags.grpc_port, flags.metrics_port
    # Given what the endpoint picker is given, be an endpoint picker.
    if listen is None and grpc_port is None:
        listen, grpc_port = ("127.0.0.1:8080", None) if local else (None, 9002)
    if listen is None and metrics_port is None:
        metrics_port = 9090
    start_servers = None
    if flags.pretend:
        from moorage.sandbox.model_server import start_pretend_servers

        start_servers = partial(start_pretend_servers, count=flags.pretend)
    return RouterOptions(
        listen=None if listen is None else Address.parse(listen),
        grpc=None if grpc_port is None else _grpc(flags, grpc_port),
        metrics=None if metrics_port is None else Address(flags.bind_address, metrics_port),
        metrics_auth=flags.metrics_endpoint_auth,
        metrics_cert_dir=flags.metrics_cert_dir,
        metrics_client_ca=flags.metrics_client_ca_file,
        kubeconfig=flags.kubeconfig,
        allowed_paths=tuple(flags.allow_path or ()),
        isolate_keys=flags.isolate_api_keys,
        state_url=flags.state,
        tracing=flags.tracing,
        endpoints=tuple(flags.endpoint or ()),
        endpoints_file=flags.endpoints_file,
        start_servers=start_servers,
        cluster=_cluster(flags),
        objects_file=flags.objects,
        config_file=flags.config,
        config_text=flags.config_text,
        preset=flags.policy,
        plugin_files=tuple(flags.plugins or ()),
        metric_specs=tuple(flags.ctx.meta["metric_specs"]),
        limits=RequestLimits(
            _size(flags, "max_body_size", least=1),
            _seconds(flags, "client_timeout", least=0.01),
            _seconds(flags, "server_timeout", least=0.01),
        ),
        scrape_seconds=max(_seconds(flags, "refresh_metrics_interval"), 0.05),
        staleness_seconds=_seconds(flags, "metrics_staleness_threshold"),
        drain_seconds=_seconds(flags, "drain_timeout"),
    )


def _grpc(flags: SimpleNamespace, port: int) -> "Grpc":
    from moorage.router.options import Grpc
    from moorage.web.server import Address

    return Grpc(
        Address(flags.bind_address, port),
        Address(flags.bind_address, flags.grpc_health_port),
        secure=flags.secure_serving,
        cert_path=flags.cert_path,
        cert_reload=flags.enable_cert_reload,
        max_receive_bytes=_size(flags, "grpc_max_recv_msg_size", least=0),
        max_send_bytes=_size(flags, "grpc_max_send_msg_size", least=0),
        emit_scores=flags.emit_endpoint_scores,
        use_subset=not flags.disable_endpoint_subset_filter,
    )


def _at_most_one(flags: dict[str, object]) -> None:
    given = [flag for flag, value in flags.items() if value]
    if len(given) > 1:
        raise InputError(f"{given[0]} cannot be used with {given[1]}")


def _cluster(flags: SimpleNamespace) -> "ClusterPool | None":
    from moorage.router.options import ClusterPool

    name, selector = flags.pool_name, flags.endpoint_selector
    if not name and not selector:
        if flags.ha_enable_leader_election:
            raise InputError("leader election needs --pool-name or --endpoint-selector")
        return None
    texts = [each for text in flags.endpoint_target_ports or () for each in text.split(",")]
    ports = [int(text) if re.fullmatch(r" *[0-9]{1,5} *", text) else 0 for text in texts]
    if selector and not (1 <= len(ports) <= 8 and all(0 < port < 65536 for port in ports)):
        raise InputError("--endpoint-selector needs --endpoint-target-ports, with 1 to 8 ports")
    return ClusterPool(
        namespace=flags.pool_namespace or "default",
        name=name,
        group=flags.pool_group,
        selector=selector,
        ports=tuple(dict.fromkeys(ports)),
        leader_election=flags.ha_enable_leader_election,
    )


def _seconds(flags: SimpleNamespace, name: str, least: float = 0) -> float:
    from moorage.objects.duration import format_duration, parse_duration

    try:
        if (seconds := parse_duration(getattr(flags, name))) < least:
            raise ValueError(f"must be at least {format_duration(least)}")
    except ValueError as error:
        raise InputError(f"--{name.replace('_', '-')}: {error}") from None
    return seconds


def _size(flags: SimpleNamespace, name: str, least: int) -> int:
    from moorage.objects.quantity import parse_amount

    try:
        if (size := parse_amount("memory", getattr(flags, name).removesuffix("B"))) < least:
            raise ValueError(f"must be at least {least}")
    except ValueError as error:
        raise InputError(f"--{name.replace('_', '-')}: {error}") from None
    return size
