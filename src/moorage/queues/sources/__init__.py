"""Queues that are API objects. Each project has a reader, and one source is in force at a time."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from msgspec.structs import replace as replace_fields

from moorage.jobs.conventions.kueue_workloads import KueueWorkload
from moorage.objects.errors import InputError
from moorage.objects.kinds import ConfigMap
from moorage.objects.meta import Object
from moorage.queues.config import QueueConfig, QueueSpec, Quota
from moorage.queues.configmaps import with_queues
from moorage.queues.directory import OUTSIDE
from moorage.queues.resources import show
from moorage.queues.sources import kai, kueue, volcano
from moorage.queues.sources.source import Found, Source

SOURCES: dict[str, Source] = {
    each.name: each for each in (volcano.Volcano(), kai.Kai(), kueue.Kueue())
}
DOCUMENT = "yunikorn"
SOURCE_NAMES = *SOURCES, DOCUMENT
_SOURCE_OF = {kind: source for source in SOURCES.values() for kind in source.kinds}
QUEUE_KINDS = tuple(kind for kind in _SOURCE_OF if kind is not ConfigMap)
CONFIG_MAPS = {volcano.CONFIG_MAP: volcano.essentials}
"""By name, those that say what queue objects mean, with what to keep of each in a snapshot."""
ANNOTATIONS = volcano.ANNOTATIONS


class Disagreement(InputError):
    """Two sources give different queues."""


@dataclass(frozen=True)
class Reading:
    config: QueueConfig | None
    name: str = ""
    """Of its source."""
    problems: Sequence[tuple[Object, str]] = ()


@dataclass
class Catalog:
    """The queue objects, each in its last valid version."""

    objects: dict[type[Object], dict[str, Any]] = field(default_factory=dict)
    _invalid: dict[tuple[type[Object], str], str] = field(default_factory=dict)

    @classmethod
    def of(cls, objects: Mapping[type[Object], Mapping[str, Any]]) -> "Catalog":
        catalog = cls({KueueWorkload: dict(objects.get(KueueWorkload, {}))})
        for kind in _SOURCE_OF:
            for obj in objects.get(kind, {}).values():
                if kind is not ConfigMap or obj.name in CONFIG_MAPS:
                    catalog.put(obj)
        return catalog

    def put(self, obj: Object) -> bool:
        """Whether anything that we read has changed. Raises InputError for a refused edit."""
        known, key = self.objects.setdefault(type(obj), {}), (type(obj), obj.key)
        old = known.get(obj.key)
        try:
            _SOURCE_OF[type(obj)].check(obj)
        except ValueError as error:
            if old is not None and old.uid == obj.uid and key not in self._invalid:
                raise InputError(str(error)) from None
            self._invalid[key] = str(error)
        else:
            self._invalid.pop(key, None)
        known[obj.key] = obj
        if old is None or old.annotations != obj.annotations:
            return True
        return bool(replace_fields(old, metadata=obj.metadata) != obj)

    def remove(self, obj: Object) -> None:
        self.objects.get(type(obj), {}).pop(obj.key, None)
        self._invalid.pop((type(obj), obj.key), None)

    def faults(self) -> list[tuple[Object, str]]:
        """The objects that have never been valid."""
        return [(self.objects[kind][key], fault) for (kind, key), fault in self._invalid.items()]

    def oldest_source(self) -> str:
        firsts = ((name, self.objects.get(each.kinds[0], {})) for name, each in SOURCES.items())
        ages = [(obj.created, name) for name, objects in firsts for obj in objects.values()]
        return min(ages, default=(0, ""))[1]

    def read(
        self, document: QueueConfig | None, *, only: str = "", is_file: bool = False, kept: str = ""
    ) -> Reading:
        """The queues in force. Raises Disagreement.

        `document` is what the ConfigMaps and `--queues` give, and `is_file` if the flag is there.
        `only` names the one source to read. `kept` stays in force even with no objects left.
        """
        if only not in ("", *SOURCE_NAMES):
            raise InputError(f"--queue-source: {only!r} is not one of {', '.join(SOURCE_NAMES)}")
        if is_file and only in SOURCES:
            raise InputError(f"--queues and --queue-source {only} name different queues; give one")
        readings = [] if only == DOCUMENT else list(self._readings(only, kept))
        if document is not None and only in ("", DOCUMENT):
            readings.insert(0, (Reading(document, DOCUMENT), False))
        # What a running Kueue enforces, or what sets nothing, is no rival to another source.
        rivals = [each for each, yields in readings if not yields]
        rivals = rivals or [each for each, _ in readings if each.config and _limits(each.config)]
        if not readings:
            return Reading(None)
        chosen = rivals[0] if rivals else readings[0][0]
        covering = (one for one in rivals if not any(_differences(one, other) for other in rivals))
        chosen = chosen if is_file and chosen.name == DOCUMENT else next(covering, chosen)
        assert chosen.config is not None
        notes = []
        for other in (each for each in rivals if each is not chosen and each.config):
            said = f"{chosen.config.source} and {other.config and other.config.source}"
            if differences := _differences(chosen, other):
                notes.append(f"{said} disagree: {'; '.join(differences[:3])}")
        if notes and not is_file:
            names = " or ".join(each.name for each in rivals)
            raise Disagreement(*(f"{n}. Remove one, or give --queue-source {names}" for n in notes))
        config = chosen.config
        if document is not None and config is not document:
            config = with_queues(document, config)
        notes = [f"{note}. Only --queues is in force" for note in notes]
        notes += [f"{obj.KIND} {obj.key}: {problem}" for obj, problem in chosen.problems]
        config = replace(config, warnings=(*config.warnings, *notes)) if notes else config
        return replace(chosen, config=config)

    def _readings(self, only: str, kept: str) -> Iterable[tuple[Reading, bool]]:
        """Each with whether it yields to others."""
        for name, source in SOURCES.items():
            present = self.objects.get(source.kinds[0]) or name in (only, kept)
            if present and only in ("", name):
                found = Found(self.objects, self._invalid)
                config = source.read(found)
                faults = [each for each in self.faults() if type(each[0]) in source.kinds]
                yields = not only and (source.is_upstream(found) or not _limits(config))
                yield Reading(config, name, [*faults, *found.problems]), yields


def _limits(config: QueueConfig) -> dict[str, Quota]:
    """By its own name, each queue that has a quota or that an installation does not come with."""
    given = ("default", "default-queue", "default-parent-queue")
    return {
        _name(spec): quota
        for spec in config.partition.root.walk()
        if spec.path not in ("root", OUTSIDE)
        if (quota := _plain(spec.quota)) != Quota() or (spec.is_leaf and _name(spec) not in given)
    }


def _name(spec: QueueSpec) -> str:
    return spec.path.rpartition(".")[2]


def _plain(quota: Quota) -> Quota:
    most = {name: n for name, n in quota.max.items() if not name.endswith(kai.NOT_PREEMPTIBLE)}
    owed = {name: n for name, n in quota.guaranteed.items() if n != kai.ALL_GPUS}
    return Quota(owed, most, quota.max_applications, quota.kept)


def _differences(one: Reading, other: Reading) -> list[str]:
    """What would be lost of `other` if only `one` were in force."""
    assert one.config is not None and other.config is not None
    own = {_name(spec): _plain(spec.quota) for spec in one.config.partition.root.walk()}
    found, partition = [], other.config.partition
    rules = any(each.create for each in partition.rules) or any(
        s.limits for s in partition.root.walk()
    )
    if rules and one is not other:
        found.append("only the second has limits for users, or rules that make queues")
    for name, quota in _limits(other.config).items():
        if name not in own:
            found.append(f"only the second has the queue {name}")
        elif quota != own[name]:
            found.append(f"queue {name} has {_shown(own[name])} against {_shown(quota)}")
    return found


def _shown(quota: Quota) -> str:
    parts = ("a guarantee", quota.guaranteed), ("a maximum", quota.max), ("unlent", quota.kept)
    said = [
        f"{title} of {', '.join(f'{show(name, n)} {name}' for name, n in amounts.items())}"
        for title, amounts in parts
        if amounts
    ]
    return " and ".join(said) or "no quota"
