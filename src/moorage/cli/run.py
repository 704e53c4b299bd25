"""`moorage run`."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from moorage.cli._go_flags import GoFlags
from moorage.cli._options import Config, Kubeconfig, Plugins, Queues, QueueSource, Seed
from moorage.cli._output import Format, LoggingFormat, Verbosity, start_logging

SETTINGS = {"cls": GoFlags}


def _flag(metavar: str | None, text: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, metavar=metavar, help=text, show_default=False, **more)


_Text = str | None
_File = Path | None


def command(
    kubeconfig: Kubeconfig = None,
    scheduler_name: Annotated[
        list[str] | None, _flag("NAME", "Serve this name. Repeatable. [default: moorage]")
    ] = None,
    namespace: Annotated[
        str, _flag("NS", "Holds the ConfigMaps and the Lease.", envvar="NAMESPACE")
    ] = "",
    config: Config = None,
    queues: Queues = None,
    queue_source: QueueSource = "",
    config_maps: Annotated[bool, _flag(None, "Follow YuniKorn's ConfigMaps. [default: on]")] = True,
    plugin: Plugins = None,
    shadow: Annotated[
        bool, _flag(None, "Write nothing; judge another scheduler.", "--shadow")
    ] = False,
    seed: Seed = 0,
    history: Annotated[
        str,
        _flag("URL", "Record jobs in sqlite:///FILE or postgresql://...", envvar="MOORAGE_HISTORY"),
    ] = "",
    history_retention: Annotated[
        _Text, _flag("400d", "How long the history keeps a pod that has ended. 0 is for ever.")
    ] = None,
    listen: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="The dashboard, API and metrics. '' is off.")
    ] = "127.0.0.1:9080",
    token_file: Annotated[_File, _flag("FILE", "Require this bearer token on --listen.")] = None,
    cors_origin: Annotated[
        list[str] | None, _flag("ORIGIN", "Let this site's pages read --listen. Repeatable.")
    ] = None,
    allow_host: Annotated[
        list[str] | None, _flag("NAME", "Also answer to this host name on loopback. Repeatable.")
    ] = None,
    leader_elect: Annotated[bool | None, _flag(None, "Hold a Lease. [default: on]")] = None,
    leader_elect_lease_duration: Annotated[_Text, _flag("15s", "How long standbys wait.")] = None,
    leader_elect_renew_deadline: Annotated[_Text, _flag("10s", "When a leader gives up.")] = None,
    leader_elect_retry_period: Annotated[_Text, _flag("2s", "Time between tries.")] = None,
    leader_elect_resource_name: Annotated[_Text, _flag("NAME", "The Lease's name.")] = None,
    leader_elect_resource_namespace: Annotated[_Text, _flag("NS", "The Lease's namespace.")] = None,
    leader_elect_resource_lock: Annotated[_Text, _flag("leases", "", hidden=True)] = None,
    secure_port: Annotated[int | None, _flag("10259", "HTTPS; 0 is off.", min=0, max=65535)] = None,
    bind_address: Annotated[_Text, _flag("127.0.0.1", "The HTTPS port's address.")] = None,
    tls_cert_file: Annotated[_File, _flag("FILE", "Without it, one is self-signed.")] = None,
    tls_private_key_file: Annotated[_File, _flag("FILE", "The certificate's key.")] = None,
    tls_min_version: Annotated[_Text, _flag("VersionTLS12", "Or VersionTLS13.")] = None,
    cert_dir: Annotated[_File, _flag("DIR", "May hold kube-scheduler.crt and .key.")] = None,
    client_ca_file: Annotated[_File, _flag("FILE", "Signs callers' certificates.")] = None,
    authentication_kubeconfig: Annotated[_File, _flag("FILE", "For TokenReviews.")] = None,
    authorization_kubeconfig: Annotated[_File, _flag("FILE", "For SubjectAccessReviews.")] = None,
    authorization_always_allow_paths: Annotated[_Text, _flag("A,B", "Open to all.")] = None,
    master: Annotated[str, _flag("URL", "The API server, in place of the kubeconfig's.")] = "",
    kube_api_qps: Annotated[float | None, _flag("N", "A rate limit. [default: none]")] = None,
    kube_api_burst: Annotated[int | None, _flag("N", "The rate limit's burst.", min=0)] = None,
    write_config_to: Annotated[_File, _flag("FILE", "Write the configuration, and exit.")] = None,
    logging_format: LoggingFormat = Format.TEXT,
    verbosity: Verbosity = 0,
) -> None:
    """Schedule a cluster's pods. Takes kube-scheduler's flags too."""
    start_logging(logging_format, verbosity)
    from moorage.lifetime import serve
    from moorage.live.options import Options
    from moorage.live.program import start_scheduler
    from moorage.live.scheduler import Scheduler, write_settings

    options = Options.from_flags(locals())
    if write_config_to is not None:
        write_settings(options, write_config_to)
    else:
        serve(partial(start_scheduler, Scheduler(options)))
