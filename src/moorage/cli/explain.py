from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from moorage.cli._inputs import All, Files, check_source, run_with_progress, warn
from moorage.cli._options import (
    Config,
    Kubeconfig,
    Plugins,
    Queues,
    QueueSource,
    Seed,
    Server,
    TokenFile,
)
from moorage.cli._output import Format, Output, print_json

if TYPE_CHECKING:
    from moorage.explain.answers import Explanation
    from moorage.lifetime import Lifetime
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
    server: Server = "",
    token_file: TokenFile = None,
    config: Config = None,
    queues: Queues = None,
    queue_source: QueueSource = "",
    plugin: Plugins = None,
    seed: Seed = 0,
    everything: All = False,
    output: Output = Format.TEXT,
) -> None:
    """Say why pods are pending, and which changes would start them. Nothing is written.

    Each pending pod is also judged alone against the cluster as it is: the nodes that it fits,
    and their scores.
    """
    from moorage.cli._explain_output import print_text

    check_source(server, token_file, files, kubeconfig, config, queues or queue_source, plugin)
    if server:
        from moorage.web.asking import ask, read_explanation

        answer = run_with_progress(lambda *_: ask(server, token_file, pod or [], job or []))
        found = read_explanation(answer, server)
    else:
        brief = output is Format.TEXT and not (pod or everything)
        policy_files = config, queues, plugin or []
        found = _explain_dump(
            files or [], kubeconfig, policy_files, seed, queue_source, pod or [], job or [], brief
        )
        answer = found.as_json()
    if output is Format.JSON:
        print_json(answer)
    else:
        warn(found.warnings)
        print_text(found, named=bool(pod), everything=everything)


def _explain_dump(
    files: list[Path],
    kubeconfig: Path | None,
    policy_files: tuple[Path | None, Path | None, list[Path]],
    seed: int,
    queue_source: str,
    pods: list[str],
    jobs: list[str],
    brief: bool,
) -> "Explanation":
    from moorage.explain.held import held_jobs
    from moorage.jobs.conventions.kueue_workloads import KueueWorkload
    from moorage.offline.explaining import explain, select_pods
    from moorage.offline.policy import Setup
    from moorage.offline.sources import read_dump

    policy = Setup.read(*policy_files, seed, queue_source)

    async def main(lifetime: "Lifetime", progress: "Progress") -> "Explanation":
        profiles = await policy.start_profiles(lifetime)
        dump = await read_dump(lifetime, profiles, files, kubeconfig, progress)
        held = held_jobs(dump.of(KueueWorkload).values(), pods, jobs)
        chosen = [] if held.is_all else select_pods(dump, pods, held.other_jobs)
        found = await explain(lifetime, dump, policy, profiles, chosen, progress, brief)
        found.fates = held.fates | found.fates
        return found

    return run_with_progress(main)
