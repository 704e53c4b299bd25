"""Which plugins run at each extension point of a profile, in what order, with what weight."""

from dataclasses import dataclass, field
from difflib import get_close_matches

from moorage.framework.pod_plugin import PodPlugin
from moorage.framework.registry import Registry
from moorage.framework.settings import PluginEntry, PluginSet, PluginSets

# A plugin implements a point if it defines any of the hooks. kube-scheduler's filters and
# scorers mostly have a Pre step too, and users' files name them there.
HOOKS = {
    "pre_enqueue": ("pre_enqueue",),
    "queue_sort": ("sort_key",),
    "pre_filter": ("pre_filter", "filter", "filter_node"),
    "filter": ("filter", "filter_node"),
    "post_filter": ("post_filter",),
    "pre_score": ("pre_score", "score", "score_node"),
    "score": ("score", "score_node"),
    "reserve": ("allocate", "reserve", "unreserve"),
    "permit": ("permit",),
    "pre_bind": ("pre_bind",),
    "bind": ("bind",),
    "post_bind": ("post_bind",),
}
# Where kube-scheduler's plugin of this name runs, and ours has no need to.
_ALSO_ACCEPTED = {("DefaultPreemption", "pre_enqueue")}
# Others' plugins for pod groups, whose work the engine does, and for resizing.
_WITHOUT_EFFECT = (
    *("GangScheduling", "TopologyPlacementGenerator", "PodGroupPodsCount"),
    *("Coscheduling", "DeferredPodScheduling"),
)
_REMOVED = ("EBSLimits", "GCEPDLimits", "AzureDiskLimits", "CinderLimits")


def defines(kind: type[PodPlugin], hook: str) -> bool:
    return getattr(kind, hook) is not getattr(PodPlugin, hook)


def _implements(kind: type[PodPlugin], point: str) -> bool:
    return any(defines(kind, hook) for hook in HOOKS[point])


@dataclass
class Merged:
    classes: dict[str, type[PodPlugin]] = field(default_factory=dict)
    """Every plugin that is on, in order of construction."""
    points: dict[str, list[str]] = field(default_factory=dict)
    weights: dict[str, float] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)


def merge(sets: PluginSets, registry: Registry) -> Merged:
    merged = Merged()
    everywhere = _multi_point(sets.multi_point, registry, merged)
    added = [each.name for each in registry.added]
    for point, spelling in zip(sets.__struct_fields__, sets.__struct_encode_fields__, strict=True):
        if point in HOOKS:
            own: PluginSet = getattr(sets, point)
            enabled = _enabled(own, spelling, registry, merged, point)
            disabled = {each.name for each in own.disabled}
            inherited = [
                name
                for name in everywhere
                if _implements(merged.classes[name], point)
                and name not in disabled
                and ("*" not in disabled or name in added)
            ]
            first = [name for name in enabled if name in inherited]
            merged.points[point] = list(dict.fromkeys(first + inherited + enabled))
    # These two points have one winner, so coming last would mean never being asked.
    sorters, binders = merged.points["queue_sort"], merged.points["bind"]
    sorters[:] = [name for name in sorters if name in added] or sorters
    binders.sort(key=lambda name: name not in added)
    if not sorters and any(
        each.name in _WITHOUT_EFFECT for each in sets.queue_sort.enabled + sets.multi_point.enabled
    ):
        # Coscheduling sorts by priority too, and its users disable the built-in sorter for it.
        built_in = {k.name: k for k in registry.built_in if _implements(k, "queue_sort")}
        merged.classes |= built_in
        sorters += built_in
    if len(sorters) != 1:
        merged.problems.append(f"plugins.queueSort: needs exactly one plugin, not {len(sorters)}")
    if not binders:
        merged.problems.append("plugins.bind: needs a plugin; enable DefaultBinder")
    return merged


def _multi_point(own: PluginSet, registry: Registry, merged: Merged) -> list[str]:
    disabled = {each.name for each in own.disabled}
    defaults = [] if "*" in disabled else registry.built_in
    for kind in defaults:
        _turn_on(kind, merged, unless=disabled)
    _enabled(own, "multiPoint", registry, merged)
    for kind in registry.added:
        _turn_on(kind, merged, unless=disabled)
    return list(merged.classes)


def _turn_on(kind: type[PodPlugin], merged: Merged, unless: set[str]) -> None:
    if kind.name not in unless:
        merged.classes.setdefault(kind.name, kind)


def _enabled(
    own: PluginSet, spelling: str, registry: Registry, merged: Merged, point: str = ""
) -> list[str]:
    names: list[str] = []
    for entry in own.enabled:
        kind = registry.find(entry.name)
        if kind is None and entry.name in _WITHOUT_EFFECT:
            continue
        if kind is None:
            problem = _unknown(entry, registry)
        elif entry.name in names:
            problem = f"{entry.name} is enabled twice; list it once"
        elif (entry.name, point) in _ALSO_ACCEPTED:
            continue
        elif point and not _implements(kind, point):
            problem = f"{entry.name} does not implement {spelling}; remove it from this list"
        else:
            names.append(entry.name)
            merged.classes.setdefault(entry.name, kind)
            if point in ("", "score"):
                merged.weights.pop(entry.name, None)
                # As in kube-scheduler, listing a built-in plugin without a weight resets it to 1.
                if entry.weight or kind in registry.built_in:
                    merged.weights[entry.name] = entry.weight or 1
            continue
        merged.problems.append(f"plugins.{spelling}.enabled: {problem}")
    return names


def _unknown(entry: PluginEntry, registry: Registry) -> str:
    if entry.name in _REMOVED:
        return f"{entry.name} no longer exists; NodeVolumeLimits does its work"
    close = get_close_matches(entry.name, registry.names, 1, 0.8)
    fix = f"did you mean {close[0]}?" if close else "load it with --plugin, or install its package"
    return f"there is no plugin called {entry.name!r}; {fix}"
