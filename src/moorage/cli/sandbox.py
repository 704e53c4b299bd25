"""`moorage sandbox`."""

import shlex
import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from moorage.cli._output import Format, Output, print_json, printable, start_logging

if TYPE_CHECKING:
    from moorage.sandbox.program import Sandbox

_MOST_NODES = 10_000


def command(
    nodes: Annotated[int, Option(min=0, max=_MOST_NODES, help="Nodes with 32 CPUs.")] = 4,
    gpu_nodes: Annotated[int, Option(min=0, max=_MOST_NODES, help="Nodes with 8 GPUs.")] = 8,
    demo: Annotated[
        bool, Option("--demo", help="Also run Moorage, with queues, gangs and endless jobs.")
    ] = False,
    listen: Annotated[
        str, Option(metavar="HOST:PORT", help="Where the demo's Moorage serves.")
    ] = "127.0.0.1:9080",
    controllers: Annotated[
        bool, Option("--controllers", help="Also run kube-controller-manager, for Jobs and such.")
    ] = False,
    kube_scheduler: Annotated[
        bool, Option("--kube-scheduler", help="Also run kube-scheduler, as default-scheduler.")
    ] = False,
    write_kubeconfig: Annotated[
        Path | None, Option(metavar="FILE", help="Put the kubeconfig in this new file.")
    ] = None,
    port: Annotated[int, Option(min=0, max=65535, help="The API server's port; 0 for any.")] = 0,
    ignore_path: Annotated[
        bool, Option("--ignore-path", help="Use the tested versions, not the programs on PATH.")
    ] = False,
    output: Output = Format.TEXT,
) -> None:
    """Run a real local Kubernetes control plane with pretend nodes, until Ctrl-C."""
    from moorage.lifetime import Lifetime, serve
    from moorage.sandbox.program import Options, start_sandbox

    options = Options(
        cpu_nodes=nodes,
        gpu_nodes=gpu_nodes,
        port=port,
        kubeconfig=write_kubeconfig,
        controllers=controllers,
        kube_scheduler=kube_scheduler,
        use_path=not ignore_path,
        demo=demo,
        listen=listen,
    )

    async def start(lifetime: Lifetime) -> None:
        sandbox = await start_sandbox(lifetime, options)
        if output is Format.JSON:
            print_json(sandbox)
        else:
            print("\n".join(map(printable, _directions(sandbox))), flush=True)

    start_logging()
    serve(start)


def _directions(sandbox: "Sandbox") -> list[str]:
    kubectl = "kubectl" if shutil.which("kubectl") == sandbox.kubectl else sandbox.kubectl
    lines = [
        f"Kubernetes is ready at {sandbox.server}, with {sandbox.nodes} pretend nodes.",
        "In another terminal:",
        "",
        f"  export KUBECONFIG={shlex.quote(sandbox.kubeconfig)}",
    ]
    if sandbox.moorage is None:
        lines += [f"  {shlex.quote(kubectl)} get nodes", "  moorage run", ""]
    else:
        lines += [f"  {shlex.quote(kubectl)} get pods --all-namespaces -o wide --watch", ""]
        lines += [f"Moorage is scheduling the demo's jobs. Its dashboard: {sandbox.moorage}"]
    return [*lines, f"Logs are in {sandbox.logs}. Ctrl-C stops and removes everything."]
