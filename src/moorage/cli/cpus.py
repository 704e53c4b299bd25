"""`moorage cpus`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from moorage.cli._output import Format, Output, console, print_json, printable
from moorage.objects.errors import InputError, MoorageError

if TYPE_CHECKING:
    from moorage.agent.cpu_map import CpuMap

_TopologyPolicy = Literal["none", "best-effort", "restricted", "single-numa-node"]
_TIMEOUT_SECONDS = 10
_MAX_ANSWER_BYTES = 16 << 20


def command(
    pods: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[COUNT]...",
            help="The CPUs of each pod, in order. KIND:COUNT[:POOL] names its kind: dedicated, "
            "exclusive, shared, bound or reclaimed.",
        ),
    ] = None,
    server: Annotated[
        str, typer.Option(metavar="URL", help="Draw a running agent's map, as on 127.0.0.1:9081.")
    ] = "",
    policy: Annotated[
        Literal["native", "dynamic"],
        typer.Option("--policy", "--cpu-resource-plugin-policy", help="The policy to preview."),
    ] = "native",
    sysfs: Annotated[Path, typer.Option(metavar="DIR", help="The root of sysfs.")] = Path("/sys"),
    reserved: Annotated[int, typer.Option(metavar="N", help="How many CPUs to reserve.")] = 1,
    reserved_cpus: Annotated[
        str, typer.Option(metavar="LIST", help="Which CPUs to reserve. Beats --reserved.")
    ] = "",
    topology_policy: Annotated[
        _TopologyPolicy, typer.Option(help="How to align with NUMA.")
    ] = "none",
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
    """Show who has which CPUs on a node, or preview what pods of these sizes would get."""
    from moorage.agent.cpu_map import describe
    from moorage.agent.machine import read_topology
    from moorage.agent.preview import preview
    from moorage.cpus.cpulist import parse_cpus
    from moorage.cpus.dynamic import DynamicPolicy, reserve_dynamic
    from moorage.cpus.hints import TopologyPolicy
    from moorage.cpus.native import NativePolicy, reserve_native
    from moorage.cpus.options import parse_options
    from moorage.cpus.policy import Alignment

    if server:
        if pods:
            raise InputError("give --server or the pods to preview, not both")
        cpu_map = _fetch(server)
        print_json(cpu_map) if output is Format.JSON else _draw(cpu_map, {})
        return
    if option and policy != NativePolicy.NAME:
        raise InputError("--option is for the native policy")
    topology = read_topology(sysfs)
    alignment = Alignment(TopologyPolicy(topology_policy), prefer_closest=prefer_closest_numa_nodes)
    try:
        options, kept = parse_options(option or ()), parse_cpus(reserved_cpus)
        if policy == NativePolicy.NAME:
            kept = kept or reserve_native(topology, reserved, options)
            result = preview(NativePolicy(topology, kept, alignment, options), pods or [])
        else:
            kept = kept or reserve_dynamic(topology, reserved)
            result = preview(DynamicPolicy(topology, kept, alignment), pods or [])
    except ValueError as error:
        raise InputError(str(error)) from None
    if output is Format.JSON:
        print_json(result.as_json())
    else:
        refusals = {p.uid: (p.containers[0].whole_cpus, str(why)) for p, why in result.pods if why}
        _draw(describe(result.policy, result.state), refusals)


def _draw(cpu_map: "CpuMap", refusals: dict[str, tuple[int, str]]) -> None:
    from moorage.agent.drawing import draw

    terminal = console()
    try:
        terminal.print(draw(cpu_map, terminal.width, printable, refusals))
    except ValueError as error:
        raise MoorageError(f"cannot draw the map: {error}") from None


def _fetch(server: str) -> "CpuMap":
    from http.client import HTTPException
    from urllib.request import ProxyHandler, build_opener

    import msgspec

    from moorage.agent.cpu_map import PATH, CpuMap

    url = (server if "://" in server else f"http://{server}").rstrip("/") + PATH
    if not url.startswith(("http://", "https://")):
        raise InputError(f"--server is {server!r}; write a URL like http://127.0.0.1:9081")
    try:
        # An agent answers only on loopback, which no proxy can reach.
        with build_opener(ProxyHandler({})).open(url, timeout=_TIMEOUT_SECONDS) as answer:
            return msgspec.json.decode(answer.read(_MAX_ANSWER_BYTES), type=CpuMap)
    except (OSError, ValueError, HTTPException, msgspec.MsgspecError) as error:
        why = getattr(error, "reason", error)
        raise MoorageError(f"cannot get an agent's map from {url}: {why}") from None
