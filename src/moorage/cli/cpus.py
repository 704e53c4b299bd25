"""`moorage cpus`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from moorage.cli._output import Format, Output, console, print_json
from moorage.objects.errors import InputError

_Policy = Literal["none", "best-effort", "restricted", "single-numa-node"]


def command(
    counts: Annotated[
        list[int] | None,
        typer.Argument(metavar="[COUNT]...", min=1, help="The CPUs of each pod, in order."),
    ] = None,
    sysfs: Annotated[Path, typer.Option(metavar="DIR", help="The root of sysfs.")] = Path("/sys"),
    reserved: Annotated[int, typer.Option(metavar="N", help="How many CPUs to reserve.")] = 1,
    reserved_cpus: Annotated[
        str, typer.Option(metavar="LIST", help="Which CPUs to reserve. Beats --reserved.")
    ] = "",
    topology_policy: Annotated[_Policy, typer.Option(help="How to align with NUMA.")] = "none",
    prefer_closest_numa_nodes: Annotated[
        bool,
        typer.Option("--prefer-closest-numa-nodes", help="Of equal sets of nodes, the closest."),
    ] = False,
    option: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="One of kubelet's static-policy options. Repeatable."),
    ] = None,
    output: Output = Format.TEXT,
) -> None:
    """Preview the CPUs that Guaranteed pods of these sizes would get."""
    from moorage.agent.machine import read_topology
    from moorage.agent.preview import draw, preview
    from moorage.cpus.cpulist import parse_cpus
    from moorage.cpus.hints import TopologyPolicy
    from moorage.cpus.native import NativePolicy, reserve_native
    from moorage.cpus.options import parse_options
    from moorage.cpus.policy import Alignment

    topology = read_topology(sysfs)
    alignment = Alignment(TopologyPolicy(topology_policy), prefer_closest=prefer_closest_numa_nodes)
    try:
        options = parse_options(option or ())
        kept = parse_cpus(reserved_cpus) or reserve_native(topology, reserved, options)
        policy = NativePolicy(topology, kept, alignment, options)
    except ValueError as error:
        raise InputError(str(error)) from None
    result = preview(policy, counts or [])
    if output is Format.JSON:
        print_json(result.as_json())
    else:
        terminal = console()
        terminal.print(draw(result, terminal.width))
