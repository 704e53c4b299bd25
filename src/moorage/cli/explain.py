from typing import TYPE_CHECKING, Annotated

import typer

from moorage.cli._inputs import All, Files, need_input, run_with_progress, warn
from moorage.cli._options import Config, Kubeconfig, Plugins, Queues, Seed
from moorage.cli._output import Format, Output, print_json

if TYPE_CHECKING:
    from moorage.lifetime import Lifetime
    from moorage.offline.explaining import Explanation
    from moorage.offline.progress import Progress

Pods = Annotated[
    list[str] | None,
    typer.Option(metavar="NS/NAME", help="Only this pod, which may be running. Repeatable."),
]
Jobs = Annotated[
    list[str] | None,
    typer.Option(metavar="NS/NAME", help="Only this workload, gang or application. Repeatable."),
]


def command(
    files: Files = None,
    pod: Pods = None,
    job: Jobs = None,
    kubeconfig: Kubeconfig = None,
    config: Config = None,
    queues: Queues = None,
    plugin: Plugins = None,
    seed: Seed = 0,
    everything: All = False,
    output: Output = Format.TEXT,
) -> None:
    """Say why pods are pending, and which changes would start them. Nothing is written.

    Each pending pod is also judged alone against the cluster as it is: the nodes that it fits,
    and their scores.
    """
    from moorage.cli._explain_output import as_json, print_text
    from moorage.offline.explaining import explain, select_pods
    from moorage.offline.policy import Policy
    from moorage.offline.reading.creation import create_all
    from moorage.offline.sources import kinds_for, read_sources

    need_input(files, kubeconfig)
    policy = Policy.read(config, queues, plugin or [], seed)

    async def main(lifetime: "Lifetime", progress: "Progress") -> "Explanation":
        profiles = await policy.start_profiles(lifetime)
        kinds = kinds_for(profiles)
        dump = create_all(await read_sources(lifetime, kinds, files or [], kubeconfig, progress))
        pods = select_pods(dump, pod or [], job or [])
        return await explain(lifetime, dump, policy, profiles, pods, progress)

    found = run_with_progress(main)
    if output is Format.JSON:
        print_json(as_json(found))
    else:
        warn(found.warnings)
        print_text(found, named=bool(pod), everything=everything)
