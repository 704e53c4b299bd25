"""Profiles: the plugins that serve one scheduler name."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np

from moorage.framework import plugin as plugins
from moorage.framework.extenders.plugin import Extenders
from moorage.framework.merging import Merged, defines, merge
from moorage.framework.pod_plugin import Amend, PodPlugin, Preempt, Reads, Reject
from moorage.framework.registry import GuestHost, Registry
from moorage.framework.settings import MAX_WEIGHT, NodeSort, ProfileSettings, Settings
from moorage.framework.step import HOOK_TIMEOUT_SECONDS, Step
from moorage.framework.view import Api
from moorage.lifetime import Lifetime
from moorage.objects.errors import InputError
from moorage.objects.meta import Object
from moorage.objects.pod import Pod

DEFAULT_NAME = "default-scheduler"
FIT = "NodeResourcesFit"
VOLUMES = "VolumeBinding"
_CLAIMS = "DynamicResources"


class Profile:
    """Each list holds the plugins that run at that point, in order."""

    def __init__(self, name: str, percentage: int, steps: dict[str, Step], merged: Merged) -> None:
        def at(point: str, *hooks: str) -> list[Step]:
            found = [steps[each] for each in merged.points[point]]
            return [s for s in found if any(defines(type(s.plugin), h) for h in hooks or [point])]

        self.name = name
        self.percentage_of_nodes_to_score = percentage
        self.steps = steps
        self.pre_enqueue = at("pre_enqueue")
        (self.queue_sort,) = at("queue_sort", "sort_key")
        self.pre_filter = at("pre_filter")
        self.filter = at("filter")
        self.filter_node = at("filter", "filter_node")
        self.post_filter = at("post_filter")
        self.pre_score = at("pre_score")
        self.score = at("score", "score", "score_node")
        self.allocate = at("reserve", "allocate")
        self.reserve = at("reserve", "reserve", "unreserve")
        self.permit = at("permit")
        self.pre_bind = at("pre_bind")
        self.bind = at("bind")
        self.post_bind = at("post_bind")
        self.extenders: Extenders | None = None
        for step in steps.values():
            if isinstance(step.plugin, GuestHost):
                step.plugin.rejected_by_others = partial(self._rejected_without, step)

    def _rejected_without(self, guest: Step, pod: Pod) -> dict[str, bool]:
        """By the first filter that rejects each node. Only a guest's PostFilter asks for this."""
        view = guest.plugin.cluster
        names, rows = view._nodes().names, np.arange(len(view._nodes()))
        for step in self.pre_filter:
            if isinstance(step.plugin, GuestHost) or not (step.pre_filter and step.applies(pod)):
                continue
            verdict = step.pre_filter(pod)
            if isinstance(verdict, Reject):
                return dict.fromkeys(names, bool(verdict.evictable))
        found: dict[str, bool] = {}
        for step in self.filter:
            if not (step.filter and len(rows) and step.applies(pod)):
                continue
            result = step.filter(pod, view._nodes(rows))
            rejected = np.zeros(len(rows), bool)
            for reject in [result] if isinstance(result, Reject) else result or ():
                mask, evictable = np.broadcast_arrays(reject.mask, reject.evictable, rows)[:2]
                rejected |= mask
                for row, helps in zip(rows[mask].tolist(), evictable[mask].tolist(), strict=True):
                    found[names[row]] = found.get(names[row], True) and helps
            rows = rows[~rejected]
        return found

    def extend(self, extenders: Extenders) -> None:
        """Extenders filter and score after every plugin, and bind before any."""
        self.extenders = extenders
        step = self.steps[extenders.name] = Step(extenders, 1, trusted=True)
        self.filter.append(step)
        self.score.append(step)
        self.bind.insert(0, step)

    def sort_nodes(self, policy: NodeSort | None) -> None:
        fit: Any = self.steps.get(FIT)
        if fit is not None and hasattr(fit.plugin, "sort_nodes"):
            fit.plugin.sort_nodes(policy)

    def run_post_filter(
        self, pod: Pod, stopped_at: Step | None
    ) -> tuple[list[tuple[Step, str]], Preempt | Amend | None]:
        """What the PostFilter plugins add to the message, and what one of them asks for.

        `stopped_at` is the plugin whose PreFilter hook kept the later ones from running, if any.
        """
        notes: list[tuple[Step, str]] = []
        preempt: Preempt | None = None
        order = list(self.steps.values())
        for step in self.post_filter:
            # kube-scheduler's plugin for claims fails like this if its PreFilter was not reached.
            if step.name == _CLAIMS and stopped_at and order.index(stopped_at) < order.index(step):
                return [(step, "not found")], None
            result = step.post_filter(pod) if step.post_filter else None
            if isinstance(result, Preempt):
                preempt = result  # the last wins, so a user's plugin beats the default
            elif isinstance(result, Amend):
                return [*notes, (step, result.message)], result
            elif result:
                notes.append((step, result))
        return notes, preempt


@dataclass(frozen=True)
class Profiles:
    settings: Settings
    by_name: dict[str, Profile]
    api: Api | None = None

    @property
    def default(self) -> Profile:
        """Serves pods of any other scheduler name, where all pods are taken."""
        return self.by_name.get(DEFAULT_NAME) or next(iter(self.by_name.values()))

    @property
    def steps(self) -> list[Step]:
        return [step for profile in self.by_name.values() for step in profile.steps.values()]

    @property
    def kinds(self) -> list[type[Object]]:
        return list(dict.fromkeys(kind for step in self.steps for kind in step.kinds))


def create_profiles(
    settings: Settings,
    registry: Registry,
    names: Sequence[str] = (),
    *,
    api: Api | None = None,
    hook_timeout: float = HOOK_TIMEOUT_SECONDS,
    constructed: Callable[[str, PodPlugin], None] = lambda profile, plugin: None,
) -> Profiles:
    """Construct the plugins without starting them. InputError lists every problem.

    Each of `names` gets the profile of that name, or else the first. No names means all profiles.
    """
    written = {each.scheduler_name or DEFAULT_NAME: each for each in settings.profiles}
    written = written or {DEFAULT_NAME: ProfileSettings()}
    profiles, problems = {}, []
    for name in names or written:
        own = written.get(name) or next(iter(written.values()))
        merged = merge(own.plugins, registry.for_profile(own))
        steps = {}
        for key, kind in merged.classes.items():
            try:
                plugin = plugins.construct(kind, _args(key, own, settings))
                constructed(name, plugin)
                plugin.name = key
                weight = merged.weights.get(key, plugin.weight)
                _check(plugin, weight)
                steps[key] = Step(plugin, weight, registry.trusts(kind), hook_timeout)
            except InputError as error:
                merged.problems += error.problems
            except ValueError as error:
                merged.problems.append(f"plugin {key}: {error}")
        problems += [f"profile {name}: {each}" for each in merged.problems]
        if not merged.problems:
            percentage = own.percentage_of_nodes_to_score
            if percentage is None:
                percentage = settings.percentage_of_nodes_to_score
            profiles[name] = Profile(name, percentage, steps, merged)
            if settings.extenders:
                extenders = Extenders(settings.extenders)
                constructed(name, extenders)
                profiles[name].extend(extenders)
    if len({each.queue_sort.name for each in profiles.values()}) > 1:
        problems.append("profiles share one queue, so all must have the same queueSort plugin")
    if problems:
        raise InputError(*problems)
    return Profiles(settings, profiles, api)


async def build_profiles(
    lifetime: Lifetime,
    settings: Settings,
    registry: Registry,
    names: Sequence[str] = (),
    *,
    api: Api | None = None,
) -> Profiles:
    """Construct and start the plugins. `lifetime` closes each one constructed, come what may."""

    def constructed(profile: str, plugin: PodPlugin) -> None:
        plugins.close_with(lifetime, plugin, f"plugin {plugin.name} of profile {profile}")

    profiles = create_profiles(settings, registry, names, api=api, constructed=constructed)
    for step in profiles.steps:
        await step.start()
    return profiles


def _args(name: str, profile: ProfileSettings, settings: Settings) -> dict[str, Any]:
    args = next((dict(each.args) for each in profile.plugin_config if each.name == name), {})
    args.pop("apiVersion", None)
    if (kind := args.pop("kind", f"{name}Args")) != f"{name}Args":
        raise InputError(f"plugin {name}: its args have kind {kind!r}; change it to {name}Args")
    managed = [each for one in settings.extenders for each in one.managed_resources]
    if name == FIT and (ignored := [each.name for each in managed if each.ignored_by_scheduler]):
        args["ignoredResources"] = ignored
    return args


def _check(plugin: PodPlugin, weight: Any) -> None:
    if not isinstance(weight, int | float) or not 0 <= weight <= MAX_WEIGHT:
        raise ValueError(f"its weight is {weight!r}; use a number from 0 to {MAX_WEIGHT}")
    if not isinstance(plugin.reads, Reads | None):
        raise ValueError("`reads` must be a moorage.Reads")
    if defines(type(plugin), "score") and defines(type(plugin), "score_node"):
        raise ValueError("it has both score and score_node; keep one")
    for name in _unknown_pod_fields(plugin.reads):
        raise ValueError(f"reads.pod names {name!r}, which not every pod has")


def _unknown_pod_fields(reads: Reads | None) -> Iterator[str]:
    for name in reads.pod if reads else ():
        try:
            attrgetter(name)(Pod())
        except AttributeError:
            yield name
