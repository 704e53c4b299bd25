"""The queues that would be in force, and the pods that they would turn away."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from moorage.jobs.convention import Listed
from moorage.jobs.conventions import terms_of
from moorage.jobs.conventions.kueue_workloads import KueueWorkload
from moorage.kube.client import Client
from moorage.kube.errors import Forbidden, NotFound
from moorage.kube.queue_maps import COPY_NAME, NO_MAPS, QueueMaps, Unclear
from moorage.lifetime import Lifetime
from moorage.live.checking.findings import Finding, Level, some_of
from moorage.live.options import Options
from moorage.objects.documents import read_file
from moorage.objects.errors import InputError
from moorage.objects.kinds import SYSTEM_NAMESPACE, ConfigMap, Namespace
from moorage.objects.meta import Object
from moorage.objects.node import Node
from moorage.objects.pod import Pod
from moorage.objects.resource_claims import DeviceClass
from moorage.queues import (
    CONFIG_MAP_NAMES,
    QueueConfig,
    QueueTree,
    Rejected,
    merge_config_maps,
    with_queues,
)
from moorage.queues.doubts import idle_quotas
from moorage.queues.files import read_queue_file
from moorage.queues.sources import QUEUE_KINDS, Catalog, Disagreement
from moorage.queues.sources.volcano import CONFIG_MAP, CONFIG_NAMESPACE

_TOPIC = "queues"
_Objects = Mapping[type[Object], Mapping[str, Any]]


async def find_queues(
    lifetime: Lifetime, client: Client, options: Options, namespace: str, names: Collection[str]
) -> tuple[QueueConfig | None, list[Finding]]:
    """By the rules of `run`. Raises InputError for a bad `--queues` file."""
    from_file = read_queue_file(read_file(file), str(file)) if (file := options.queues) else None
    maps = QueueMaps(namespace, search=not (options.namespace or options.queues))
    try:
        for name in CONFIG_MAP_NAMES:  # `start` would wait for the right to
            await client.list(ConfigMap, namespace, fields=f"metadata.name={name}")
        await maps.start(lifetime, client, lambda _: None)
        there = maps.current(first_run=True)
    except Forbidden as error:
        fix = "check as someone who may read ConfigMaps"
        return from_file, [Finding(_TOPIC, Level.WARNING, f"they are unknown: {error}", fix)]
    except Unclear as error:
        return from_file, [Finding(_TOPIC, Level.PROBLEM, error.doubt, error.FIX)]
    found, used = [], maps.filled_in(there)
    if used != there:
        message = f"a ConfigMap is gone, and its content stays in force through {COPY_NAME}"
        fix = f"to do without it, delete the ConfigMap {namespace}/{COPY_NAME}"
        found.append(Finding(_TOPIC, Level.WARNING, message, fix))
    config = None
    try:
        if used != NO_MAPS or "yunikorn" in names:
            config = merge_config_maps(*used)
    except InputError as error:
        fix = "correct it; `moorage validate` checks a file"
        return from_file, [Finding(_TOPIC, Level.PROBLEM, each, fix) for each in error.problems]
    config = with_queues(config, from_file) if config and from_file else from_file or config
    source = str(options.queues or " and ".join(each.key for each in used if each))
    catalog = Catalog.of(await _queue_objects(client))
    try:
        reading = catalog.read(config, only=options.queue_source, is_file=from_file is not None)
    except Disagreement as error:
        fix = "keep one source of queues"
        return config, [Finding(_TOPIC, Level.PROBLEM, each, fix) for each in error.problems]
    if (config := reading.config) and config.directory:
        return config, [*found, *_describe(config, config.source)]
    found += _describe(config, source)
    if options.namespace or options.queues:
        return config, found + await _elsewhere(client, namespace)
    if maps.namespace not in ("", "moorage"):
        message = f"they are in {maps.namespace}, and the chart reads only its own namespace"
        fix = f"install with --namespace {maps.namespace}, or with --set-file queues=queues.yaml"
        found.append(Finding(_TOPIC, Level.WARNING, message, fix))
    return config, found


async def _queue_objects(client: Client) -> _Objects:
    objects: dict[type[Object], dict[str, Any]] = {}
    kinds: list[type[Object]] = [*QUEUE_KINDS, KueueWorkload]
    for kind in kinds:
        with suppress(NotFound, Forbidden):  # the check of rights reports the second
            objects[kind] = {each.key: each for each in await client.list(kind)}
    with suppress(NotFound, Forbidden):
        found = await client.list(ConfigMap, CONFIG_NAMESPACE, fields=f"metadata.name={CONFIG_MAP}")
        objects[ConfigMap] = {each.key: each for each in found}
    return objects


def check_names(config: QueueConfig, objects: _Objects) -> Iterator[Finding]:
    nodes, classes = (objects.get(kind, {}).values() for kind in (Node, DeviceClass))
    for warning in idle_quotas(QueueTree(config), nodes, classes):
        yield Finding(_TOPIC, Level.WARNING, warning, "edit the queues, unless that is meant")


def _describe(config: QueueConfig | None, source: str) -> Iterator[Finding]:
    if config is None:
        yield Finding(_TOPIC, Level.OK, "none: pods go by priority, as with kube-scheduler")
        return
    leaves = [each.path for each in config.partition.root.walk() if each.is_leaf]
    shown = some_of(leaves, most=20) or "root, below which placement rules make them"
    yield Finding(_TOPIC, Level.OK, f"from {source or 'the built-in default'}: {shown}")
    for warning in config.warnings:
        yield Finding(_TOPIC, Level.WARNING, warning, "edit the queues, unless that is meant")


async def _elsewhere(client: Client, namespace: str) -> list[Finding]:
    keys: list[str] = []
    with suppress(Forbidden):
        for name in CONFIG_MAP_NAMES:
            listed = await client.list(ConfigMap, fields=f"metadata.name={name}")
            keys += (each.key for each in listed if each.namespace != namespace)
    message = f"{some_of(keys)} would not be read, since it looks only in {namespace}"
    fix = "copy what you need from there, or give that namespace"
    return [Finding(_TOPIC, Level.WARNING, message, fix)] if keys else []


def check_admission(
    config: QueueConfig, pods: Collection[Pod], objects: _Objects
) -> Iterator[Finding]:
    """Running pods are judged as their successors would be."""
    tree, refused = QueueTree(config), dict[str, Rejected]()
    lookup = Listed(objects)
    for pod in pods:
        if pod.critical and pod.namespace == SYSTEM_NAMESPACE:
            continue
        terms, namespace = terms_of(pod, lookup), lookup.get(Namespace, pod.namespace)
        new = terms.amended(Pod(pod.metadata, replace(pod.spec, node_name="")))
        try:
            with suppress(ValueError):  # a quantity, which is for the scheduler to report
                tree.add_pod(new, namespace, None, 0, terms=terms)
        except Rejected as reason:
            refused[pod.key] = reason
    if refused:
        first = min(refused)
        message = f"no queue would take pods like {some_of(refused)}; for {first}: {refused[first]}"
        fix = "add a queue, a placement rule or a submitacl that admits them"
        yield Finding(_TOPIC, Level.WARNING, message, fix)
