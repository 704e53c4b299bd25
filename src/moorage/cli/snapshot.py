import sys
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from moorage.cli._inputs import Files, need_input, run_with_progress, warn
from moorage.cli._options import Config, Kubeconfig, Plugins

if TYPE_CHECKING:
    from moorage.framework.profile import Profiles
    from moorage.lifetime import Lifetime
    from moorage.offline.dump import Dump
    from moorage.offline.progress import Progress


def command(
    files: Files = None,
    kubeconfig: Kubeconfig = None,
    to: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write here, not to stdout. A name in .gz compresses."),
    ] = None,
    config: Config = None,
    plugin: Plugins = None,
    keep: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY", help="Also keep this annotation or key; KEY* for a prefix."),
    ] = None,
    output: Annotated[
        Literal["json"], typer.Option("--output", "-o", help="A snapshot is always JSON.")
    ] = "json",
) -> None:
    """Write the dump that plan and explain need, with only the fields and keys that they read.

    Reads a cluster through --kubeconfig, or strips the dumps given as files.
    With --config or --plugin, it also keeps the kinds and keys that those plugins read.
    """
    import gzip

    from moorage.offline.plugin_keys import may_read_annotations
    from moorage.offline.policy import Policy
    from moorage.offline.reading.files import list_files
    from moorage.offline.snapshot import SNAPSHOT, allow_list_for, snapshot_lines
    from moorage.offline.sources import kinds_for, read_sources

    need_input(files, kubeconfig)
    if to is not None:
        SNAPSHOT.check(to, [*list_files(files or []), kubeconfig, config, *(plugin or ())])
    policy = Policy.read(config, None, plugin or [])

    async def read(lifetime: "Lifetime", progress: "Progress") -> tuple["Dump", "Profiles"]:
        profiles = await policy.start_profiles(lifetime)
        kinds = kinds_for(profiles)
        reader = await read_sources(lifetime, kinds, files or [], kubeconfig, progress)
        return reader.dump, profiles

    dump, profiles = run_with_progress(read)
    warn(dump.remarks)
    allowed = allow_list_for(dump, profiles, keep or [])
    lines = snapshot_lines(dump, allowed)
    if to is None:
        SNAPSHOT.protect(sys.stdout.buffer).writelines(lines)
    else:
        with SNAPSHOT.open(to) as stream, ExitStack() as stack:
            packs = to.suffix == ".gz"
            file = stack.enter_context(gzip.GzipFile("", "wb", 6, stream)) if packs else stream
            file.writelines(lines)
    if allowed.left_out and (readers := may_read_annotations(profiles)):
        some = ", ".join(sorted(allowed.left_out))[:300]
        warn([f"{', '.join(readers)} may need --keep for an annotation that is left out: {some}"])
