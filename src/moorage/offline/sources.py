"""Where the objects come from: files, a cluster that is only read, or both."""

import asyncio
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from moorage.framework.profile import Profiles
from moorage.jobs.conventions import GROUP_KINDS
from moorage.lifetime import Lifetime
from moorage.objects.conversion import FieldError
from moorage.objects.errors import InputError
from moorage.objects.kinds import ConfigMap
from moorage.objects.meta import Object, ObjectMeta
from moorage.objects.node import Node
from moorage.objects.pod import Pod
from moorage.offline.progress import Progress
from moorage.offline.reading.creation import create_all
from moorage.offline.reading.dump import Dump
from moorage.offline.reading.files import list_files, source_name
from moorage.offline.reading.kinds import Gap, Snapshot
from moorage.offline.reading.reader import MAPS_READ, Reader
from moorage.queues.memory import USAGE_MAP
from moorage.queues.sources import QUEUE_KINDS
from moorage.queues.sources.volcano import CONFIG_MAP, CONFIG_NAMESPACE

_FIELD_SELECTORS: dict[type[Object], Iterable[str]] = {
    Pod: ["status.phase!=Succeeded,status.phase!=Failed"],
    ConfigMap: [
        f"metadata.name={name}" + f",metadata.namespace={CONFIG_NAMESPACE}" * (name == CONFIG_MAP)
        for name in MAPS_READ
    ],
}


def kinds_for(profiles: Profiles) -> list[type[Object]]:
    """What the engine wants, besides the kinds that are always read."""
    return [*profiles.kinds, *GROUP_KINDS, *QUEUE_KINDS]


async def read_sources(
    lifetime: Lifetime,
    kinds: Iterable[type[Object]],
    paths: Sequence[Path],
    kubeconfig: Path | None,
    progress: Progress,
) -> Reader:
    reader = Reader(kinds)
    if kubeconfig is not None:
        await _read_cluster(reader, lifetime, kubeconfig, progress)
    await read_files(reader, paths, progress)
    if not reader.read and (ignored := reader.ignored_warning()):
        raise InputError(
            f"{', '.join(map(source_name, paths))}: no node or pod; {'; '.join(ignored)}"
        )
    return reader


async def read_files(reader: Reader, paths: Sequence[Path], progress: Progress) -> None:
    for path in list_files(paths):
        for size in reader.read_file(path, in_folder=path not in paths):
            progress(f"reading {source_name(path)}: {size // 2**20:,} MiB")
            await asyncio.sleep(0)  # lets a signal through
    if paths and not reader.manifests:
        why = next(iter(reader.ignored_warning()), "empty")
        raise InputError(f"{', '.join(map(source_name, paths))}: {why}; there is nothing to read")


async def _read_cluster(
    reader: Reader, lifetime: Lifetime, kubeconfig: Path, progress: Progress
) -> None:
    """List every kind that the reader knows. Nothing is ever written."""
    from moorage.kube.client import connect
    from moorage.kube.credentials import load_credentials
    from moorage.kube.errors import Forbidden, NotFound

    credentials = load_credentials(kubeconfig)
    client = await connect(lifetime, credentials)
    taken = datetime.now(UTC).replace(microsecond=0)
    reader.add_object(Snapshot(ObjectMeta("cluster", creation_timestamp=taken)), credentials.server)
    forbidden = []
    for kind in reader.kinds:
        if kind is Snapshot:
            continue
        progress(f"listing {kind.PLURAL}")
        objects: list[Object] = []
        fields = ""
        try:
            with suppress(NotFound):  # an API group that this cluster does not have
                whole = kind is ConfigMap and reader.all_config_maps
                for fields in [""] if whole else _FIELD_SELECTORS.get(kind, [""]):
                    page = await client.list_all(kind, fields=fields)
                    objects += page.items
                    reader.dump.gaps += [
                        Gap(f"{kind.KIND} {each.remains.key} cannot be read: {each.problem}")
                        for each in page.undecodable
                    ]
        except Forbidden:
            if kind in (Node, Pod):
                raise
            if fields != f"metadata.name={USAGE_MAP}":  # the last, and only a refinement
                forbidden.append(kind.PLURAL)
        for obj in objects:
            try:
                reader.add_object(obj, credentials.server)
            except FieldError as error:
                # The cluster accepted it, so it holds its room. The engine fails it alone.
                reader.dump.warnings.append(f"{obj.KIND} {obj.key}: {error}")
                reader.dump.put(obj)
    if forbidden:
        names = ", ".join(dict.fromkeys(forbidden))
        reader.dump.gaps.append(Gap(f"not allowed to list {names}; the result may be wrong"))


async def read_dump(
    lifetime: Lifetime,
    profiles: Profiles,
    files: Sequence[Path],
    kubeconfig: Path | None,
    progress: Progress,
) -> Dump:
    """With the pods that its workloads would make."""
    kinds = kinds_for(profiles)
    return create_all(await read_sources(lifetime, kinds, files, kubeconfig, progress))
