"""`moorage queue`."""

from pathlib import Path
from typing import TYPE_CHECKING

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
    from moorage.explain.forecast.model import Forecast
    from moorage.lifetime import Lifetime
    from moorage.offline.progress import Progress


def command(
    files: Files = None,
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
    """List the waiting jobs in turn, with why each waits and when it should start.

    The times come from playing the scheduler forward with no new arrivals. Nothing is written.
    """
    from moorage.cli._queue_output import print_text

    check_source(server, token_file, files, kubeconfig, config, queues or queue_source, plugin)
    if server:
        from moorage.web.asking import ask_queue

        found = run_with_progress(lambda *_: ask_queue(server, token_file))
    else:
        found = _of_dump(
            files or [], kubeconfig, (config, queues, plugin or []), seed, queue_source
        )
    if output is Format.JSON:
        print_json(found)
    else:
        warn(found.warnings)
        print_text(found, everything)


def _of_dump(
    files: list[Path],
    kubeconfig: Path | None,
    policy_files: tuple[Path | None, Path | None, list[Path]],
    seed: int,
    queue_source: str,
) -> "Forecast":
    from moorage.offline.forecasting import forecast_dump
    from moorage.offline.policy import Setup
    from moorage.offline.sources import read_dump

    policy = Setup.read(*policy_files, seed, queue_source)

    async def main(lifetime: "Lifetime", progress: "Progress") -> "Forecast":
        profiles = await policy.start_profiles(lifetime)
        dump = await read_dump(lifetime, profiles, files, kubeconfig, progress)
        return await forecast_dump(dump, policy, profiles, progress)

    return run_with_progress(main)
