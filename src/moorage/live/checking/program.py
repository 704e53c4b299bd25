"""Puts the checks together."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from moorage.engine.engine import Engine
from moorage.framework.profile import build_profiles
from moorage.framework.registry import Registry
from moorage.framework.settings import Settings, read_settings
from moorage.jobs.conventions import GROUP_KINDS
from moorage.kube.client import Client, connect
from moorage.kube.credentials import load_credentials
from moorage.kube.errors import Forbidden
from moorage.lifetime import Lifetime
from moorage.live.checking import kinds, pods, queues, rights
from moorage.live.checking.findings import Finding, Level, some_of
from moorage.live.checking.schedulers import check_schedulers
from moorage.live.options import Options
from moorage.live.watches import kinds_needed
from moorage.objects.documents import read_file
from moorage.objects.errors import InputError
from moorage.objects.kinds import Namespace
from moorage.objects.meta import Object
from moorage.objects.node import Node
from moorage.objects.pod import Pod
from moorage.objects.resource_claims import DeviceClass, ResourceClaim, ResourceSlice
from moorage.plugins import BUILT_IN
from moorage.queues.sources import QUEUE_KINDS

_LOOKED_AT = Pod, Node, Namespace, DeviceClass, ResourceClaim, ResourceSlice, *GROUP_KINDS
_UNFINISHED = "status.phase!=Succeeded,status.phase!=Failed"


async def check(lifetime: Lifetime, options: Options, account: str) -> list[Finding]:
    """`account` is the service account whose rights count, or empty for the caller's own."""
    if account and [bool(part) for part in account.split("/")] != [True, True]:
        raise InputError(f"--service-account {account!r} must be like moorage/moorage-scheduler")
    settings = _settings(options.config)
    names = options.names(settings)
    registry = Registry(BUILT_IN, files=options.plugin)
    profiles = await build_profiles(lifetime, settings, registry, names)
    client = await connect(lifetime, load_credentials(options.kubeconfig))
    if account and not options.namespace:
        options = replace(options, namespace=account.partition("/")[0])
    namespace = options.namespace or client.credentials.namespace

    found = [await kinds.check_version(client)]
    config, of_queues = await queues.find_queues(lifetime, client, options, namespace, names)
    watched = kinds_needed(Engine(profiles).kinds, profiles)
    watched += QUEUE_KINDS
    served = await kinds.discover(client, watched)
    present = [kind for kind in watched if kinds.version_read(kind, served)]
    needed = list(rights.needed(present, namespace, names, settings.leader_election))
    found += await rights.check_rights(client, needed, account)
    found += kinds.check_kinds(watched, served)
    objects, unread = await _list(client, [kind for kind in present if kind in _LOOKED_AT])
    if Pod not in objects:
        return found + of_queues + unread
    found += check_schedulers(objects[Pod].values(), names)
    found += of_queues
    if config is not None:
        ours = [pod for pod in objects[Pod].values() if pod.spec.scheduler_name in names]
        found += queues.check_admission(config, ours, objects)
        found += queues.check_names(config, objects)
    return found + pods.check_pods(objects) + unread


def _settings(path: Path | None) -> Settings:
    return Settings() if path is None else read_settings(read_file(path), str(path))


async def _list(
    client: Client, wanted: list[type[Object]]
) -> tuple[dict[type[Object], dict[str, Any]], list[Finding]]:
    objects, forbidden, found = {}, set(), []
    for kind in wanted:
        try:
            page = await client.list_all(kind, fields=_UNFINISHED if kind is Pod else "")
        except Forbidden:
            forbidden.add(kind.PLURAL)
            continue
        objects[kind] = {each.key: each for each in page.items}
        if bad := {each.remains.key: each.problem for each in page.undecodable}:
            message = f"cannot read the {kind.KIND} {some_of(bad)}: {bad[min(bad)]}"
            found.append(Finding("pods", Level.WARNING, message, "correct or delete it"))
    if forbidden:
        message = f"not checked, for want of the right to list {', '.join(sorted(forbidden))}"
        found.append(Finding("pods", Level.WARNING, message, "check as someone who may"))
    return objects, found
