"""`moorage admission`."""

from pathlib import Path
from typing import Annotated

import typer

from moorage.cli._options import Kubeconfig
from moorage.cli._output import Format, LoggingFormat, Verbosity, start_logging


def command(
    kubeconfig: Kubeconfig = None,
    namespace: Annotated[
        str,
        typer.Option(
            metavar="NS", envvar="NAMESPACE", help="Holds the ConfigMaps, Service and Secret."
        ),
    ] = "",
    scheduler_name: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="A name that the scheduler serves. Repeatable; pods are given the first. "
            "[default: moorage]",
        ),
    ] = None,
    only_named: Annotated[
        bool, typer.Option("--only-named", help="Leave other schedulers' pods alone.")
    ] = False,
    listen: Annotated[str, typer.Option(metavar="HOST:PORT", help="For HTTPS.")] = "127.0.0.1:9089",
    service: Annotated[
        str, typer.Option(metavar="NAME", help="Register the webhook at this Service's port 443.")
    ] = "",
    url: Annotated[str, typer.Option("--url", metavar="URL", help="Register it at this URL.")] = "",
    fail_closed: Annotated[
        bool, typer.Option("--fail-closed", help="While it is down, refuse all that it changes.")
    ] = False,
    tls_cert_file: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Serve this certificate, and register nothing."),
    ] = None,
    tls_private_key_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The key of that certificate.")
    ] = None,
    logging_format: LoggingFormat = Format.TEXT,
    verbosity: Verbosity = 0,
) -> None:
    """Serve the admission webhook, which vouches for each pod's user and checks queue edits."""
    from moorage.admission.webhook import Options, start_webhook
    from moorage.lifetime import serve

    start_logging(logging_format, verbosity)
    options = Options(
        kubeconfig=kubeconfig,
        namespace=namespace,
        listen=listen,
        scheduler_names=scheduler_name or ["moorage"],
        only_named=only_named,
        service=service,
        url=url,
        fail_closed=fail_closed,
        certificate=tls_cert_file,
        key=tls_private_key_file,
    )
    serve(lambda lifetime: start_webhook(lifetime, options))
