"""Checking the flags, and making of them and of the machine what the agent runs with."""

import logging
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path
from typing import TypeVar

from moorage.agent.flags import DynamicFlags, Flags, flag_name
from moorage.agent.kubelet import KubeletConfig, read_kubelet_config
from moorage.agent.machine import read_topology
from moorage.cpus.batch import OfferSettings
from moorage.cpus.cpulist import Cpus, parse_cpus
from moorage.cpus.dynamic import DynamicPolicy, reserve_dynamic
from moorage.cpus.hints import TopologyPolicy, TopologyScope
from moorage.cpus.native import NativePolicy, reserve_native
from moorage.cpus.options import PREFER_CLOSEST, Option, parse_boolean, parse_options
from moorage.cpus.policy import Alignment, Policy
from moorage.cpus.pressure import LoadSettings, SuppressionSettings
from moorage.cpus.reclaim import ReclaimSettings
from moorage.cpus.request import BORROWED
from moorage.cpus.topology import Topology
from moorage.objects.duration import parse_duration, parse_positive_duration
from moorage.objects.errors import InputError
from moorage.objects.quantity import parse_amount

T = TypeVar("T")
E = TypeVar("E", bound=StrEnum)
log = logging.getLogger(__name__)


# Our eviction rules, by the names of Katalyst's plugins.
_RULES = {
    "reclaimed-resource-pressure-eviction-plugin": "offer",
    "system-memory-pressure-eviction-plugin": "memory",
    "numa-memory-pressure-eviction-plugin": "numa-memory",
    "cpu-pressure-load-plugin": "load",
    "cpu-pressure-suppression-plugin": "suppression",
}


@dataclass(frozen=True)
class LendingSettings:
    reclaim: ReclaimSettings
    offer: OfferSettings
    grace_seconds: int


@dataclass(frozen=True)
class Settings:
    """None stands for a feature that is off."""

    policy: Policy
    reconcile_seconds: float
    kubelet_cgroup: str
    qrm_folders: list[Path]
    """Empty where NRI is used."""
    lending: LendingSettings | None = None
    load: LoadSettings | None = None
    suppression: SuppressionSettings | None = None
    cpu_idle: bool | None = None
    dry_run_rules: frozenset[str] = frozenset()


def comma_separated(values: Iterable[str] | None) -> list[str]:
    return [item.strip() for value in values or () for item in value.split(",") if item.strip()]


def build_settings(flags: Flags) -> Settings:
    general = flags.general
    if general.nri_socket and general.qrm_socket_dirs:
        raise InputError("give --nri-socket or --qrm-socket-dirs, not both")
    kubelet = read_kubelet_config(general.kubelet_root_dir, general.kubelet_config)
    topology = read_topology(general.sysfs)
    folders = [Path(each) for each in comma_separated(general.qrm_socket_dirs)]
    if kubelet.has_qrm and not (folders or general.nri_socket):
        folders = [general.kubelet_root_dir / "plugins_registry"]
    try:
        native = general.cpu_resource_plugin_policy == NativePolicy.NAME
        policy = (_native_policy if native else _dynamic_policy)(flags, kubelet, topology)
        period = _parsed(general, "reconcile_period", parse_positive_duration)
        settings = Settings(policy, period, kubelet.cgroup_root or "", folders)
        return settings if native else _with_dynamic_features(settings, flags.dynamic)
    except ValueError as error:
        raise InputError(str(error)) from None


def _alignment(flags: Flags, kubelet: KubeletConfig) -> Alignment:
    general = flags.general
    closest = str((kubelet.topology_manager_policy_options or {}).get(PREFER_CLOSEST, False))
    policy = general.topology_policy or kubelet.topology_manager_policy or TopologyPolicy.NONE
    scope = general.topology_scope or kubelet.topology_manager_scope or TopologyScope.CONTAINER
    return Alignment(
        _choice("topology policy", policy, TopologyPolicy),
        _choice("topology scope", scope, TopologyScope),
        general.prefer_closest_numa_nodes or parse_boolean(PREFER_CLOSEST, closest),
    )


def _native_policy(flags: Flags, kubelet: KubeletConfig, topology: Topology) -> Policy:
    general, options = flags.general, parse_options(flags.native.option or ())
    if flags.native.enable_full_physical_cpus_only:
        options |= {Option.WHOLE_CORES}
    if flags.native.cpu_allocation_option == "distributed":
        options |= {Option.ACROSS_NUMA}
    by_flags = not general.use_kubelet_reserved_config
    if by_flags and general.reserved_cpus:
        reserved = _parsed(general, "reserved_cpus", parse_cpus)
    elif by_flags and general.reserved is not None:
        reserved = reserve_native(topology, general.reserved, options)
    elif not (reserved := _reserved_by_kubelet(kubelet, topology, options)):
        raise ValueError(
            "the native policy needs a reserved CPU: give --reserved or --reserved-cpus, or "
            "set kubeReserved, systemReserved or reservedSystemCPUs in kubelet's configuration"
        )
    return NativePolicy(topology, reserved, _alignment(flags, kubelet), options)


def _dynamic_policy(flags: Flags, kubelet: KubeletConfig, topology: Topology) -> Policy:
    general, dynamic = flags.general, flags.dynamic
    listed = _parsed(general, "reserved_cpus", parse_cpus)
    listed = listed or _parsed(dynamic, "cpu_resource_plugin_reserved_list", parse_cpus)
    count = dynamic.cpu_resource_plugin_reserved or None
    count = count if general.reserved is None else general.reserved
    shares_reserved = False
    if general.use_kubelet_reserved_config or not (listed or count is not None):
        reserved = _reserved_by_kubelet(kubelet, topology, frozenset())
        # An amount such as 100m reserves a CPU, of which kubelet still promises pods the rest.
        shares_reserved = bool(reserved) and kubelet.reserved_system_cpus in (None, "")
    else:
        from_end = dynamic.enable_reserve_cpu_reversely
        reserved = listed or reserve_dynamic(topology, count or 0, from_end=from_end)
    return DynamicPolicy(
        topology,
        reserved,
        _alignment(flags, kubelet),
        shares_reserved=shares_reserved,
        system_namespaces=comma_separated([dynamic.system_namespaces]),
        packs_bound_pods=dynamic.cpu_numa_hint_prefer_policy == "packing",
    )


def _reserved_by_kubelet(
    kubelet: KubeletConfig, topology: Topology, options: frozenset[Option]
) -> Cpus:
    listed = "" if kubelet.reserved_system_cpus is None else str(kubelet.reserved_system_cpus)
    try:
        return parse_cpus(listed) or reserve_native(topology, kubelet.reserved_count, options)
    except ValueError as error:
        raise ValueError(f"kubelet's reserved CPUs: {error}") from None


def _with_dynamic_features(settings: Settings, flags: DynamicFlags) -> Settings:
    evicting = flags.enable_cpu_pressure_eviction
    if evicting != (flags.eviction_load_enable or flags.eviction_suppression_enable):
        log.warning(
            "no pod will be evicted for CPU pressure: that takes --enable-cpu-pressure-eviction "
            "and also --eviction-load-enable or --eviction-suppression-enable"
        )
    load = LoadSettings(
        _parsed(flags, "eviction_load_sync_period", parse_positive_duration),
        int(_within(flags, "eviction_load_metric_ring_size", most=10_000)),
        _parsed(flags, "eviction_load_cool_down_time", parse_duration),
        _within(flags, "eviction_load_upper_bound_ratio"),
        _within(flags, "eviction_load_threshold_met_percentage", most=1),
        _within(flags, "eviction_load_lower_bound_ratio"),
        comma_separated(flags.load_pressure_eviction_skip_pools),
    )
    suppression = SuppressionSettings(
        _within(flags, "eviction_suppression_max_tolerance_rate"),
        _parsed(flags, "eviction_suppression_min_tolerance_duration", parse_duration),
    )
    lending = _lending(flags)
    return replace(
        settings,
        lending=lending if flags.enable_reclaim else None,
        load=load if evicting and flags.eviction_load_enable else None,
        suppression=suppression if evicting and flags.eviction_suppression_enable else None,
        cpu_idle=flags.enable_cpu_idle if flags.enable_syncing_cpu_idle else None,
        dry_run_rules=_dry_run_rules(comma_separated(flags.eviction_dry_run_plugins)),
    )


def _lending(flags: DynamicFlags) -> LendingSettings:
    reclaim = ReclaimSettings(
        _parsed(flags, "cpu_resource_plugin_advisor_interval", parse_positive_duration),
        _parsed(flags, "reserved_resource_for_allocate", _amounts),
        _parsed(flags, "reserved_resource_for_report", _amounts),
        _parsed(flags, "min_reclaimed_resource_for_report", _amounts),
        comma_separated(flags.disable_reclaim_share_pools),
    )
    offer = OfferSettings(_parsed(flags, "eviction_reclaimed_resources_threshold", _factors))
    if (seconds := flags.eviction_reclaimed_resources_threshold_met_tolerance_duration) is not None:
        offer = replace(offer, tolerance_seconds=dict.fromkeys(BORROWED, seconds))
    return LendingSettings(reclaim, offer, flags.eviction_reclaimed_resources_grace_period)


def _dry_run_rules(names: list[str]) -> frozenset[str]:
    rules = frozenset(_RULES.get(name, name) for name in names)
    if unknown := sorted(rules - {"*", *_RULES.values()}):
        known = ", ".join(_RULES.values())
        raise ValueError(f"--eviction-dry-run-plugins: no rule {unknown[0]!r}; use *, {known}")
    return frozenset(_RULES.values()) if "*" in rules else rules


def _parsed(flags: object, name: str, parse: Callable[[str], T]) -> T:
    try:
        return parse(getattr(flags, name))
    except ValueError as error:
        raise ValueError(f"{flag_name(name)}: {error}") from None


def _within(flags: object, name: str, most: float = math.inf) -> float:
    value: float = getattr(flags, name)
    if not 0 < value <= most:
        limit = "" if most == math.inf else f" and at most {most}"
        raise ValueError(f"{flag_name(name)} is {value}; it must be above 0{limit}")
    return value


def _choice(what: str, text: str, choices: type[E]) -> E:
    if text not in list(choices):
        raise ValueError(f"there is no {what} {text[:40]!r}; use one of {', '.join(choices)}")
    return choices(text)


def _amounts(text: str) -> dict[str, int]:
    amounts = {}
    for item in comma_separated([text]):
        resource, _, quantity = item.partition("=")
        if resource not in ("cpu", "memory") or quantity.startswith("-"):
            raise ValueError(f"cannot read {item[:40]!r}; write amounts like cpu=4,memory=5Gi")
        amounts[resource] = parse_amount(resource, quantity)
    return amounts


def _factors(text: str) -> dict[str, float]:
    """Katalyst names the resources here as reclaimed pods request them."""
    plain = {name: resource for resource, names in BORROWED.items() for name in (resource, *names)}
    factors = {}
    for item in comma_separated([text]):
        name, _, number = item.partition("=")
        if name not in plain or not 0 < float(number) < math.inf:
            raise ValueError(f"cannot read {item[:80]!r}; write factors like cpu=2,memory=1")
        factors[plain[name]] = float(number)
    return factors
