"""Checking the flags, and making of them and of the machine what the agent runs with."""

import logging
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import StrEnum
from typing import TypeVar

from moorage.agent.flags import DynamicFlags, Flags, NativeFlags, flag_name
from moorage.agent.kubelet import KubeletConfig, read_kubelet_config
from moorage.agent.machine import read_topology
from moorage.cpus.cpulist import parse_cpus
from moorage.cpus.dynamic import DynamicPolicy, reserve_dynamic
from moorage.cpus.hints import TopologyPolicy, TopologyScope
from moorage.cpus.native import NativePolicy, reserve_native
from moorage.cpus.options import PREFER_CLOSEST, Option, parse_boolean, parse_options
from moorage.cpus.policy import Alignment, Policy
from moorage.cpus.pressure import LoadSettings, SuppressionSettings
from moorage.cpus.reclaim import ReclaimSettings
from moorage.cpus.topology import Topology
from moorage.objects.duration import parse_duration
from moorage.objects.errors import InputError
from moorage.objects.quantity import parse_amount

T = TypeVar("T")
E = TypeVar("E", bound=StrEnum)
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Settings:
    """None stands for a feature that is off."""

    policy: Policy
    reconcile_seconds: float
    reclaim: ReclaimSettings | None = None
    load: LoadSettings | None = None
    suppression: SuppressionSettings | None = None
    cpu_idle: bool | None = None


def comma_separated(values: Iterable[str] | None) -> list[str]:
    return [item.strip() for value in values or () for item in value.split(",") if item.strip()]


def build_settings(flags: Flags) -> Settings:
    general = flags.general
    if general.nri_socket and general.qrm_socket_dirs:
        raise InputError("give --nri-socket or --qrm-socket-dirs, not both")
    kubelet = read_kubelet_config(general.kubelet_root_dir, general.kubelet_config)
    topology = read_topology(general.sysfs)
    try:
        alignment = _alignment(flags, kubelet)
        period = _parsed(general, "reconcile_period", _positive_duration)
        if general.cpu_resource_plugin_policy == NativePolicy.NAME:
            return Settings(_native_policy(flags.native, kubelet, topology, alignment), period)
        return _dynamic_settings(flags.dynamic, topology, alignment, period)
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


def _native_policy(
    flags: NativeFlags, kubelet: KubeletConfig, topology: Topology, alignment: Alignment
) -> NativePolicy:
    options = parse_options(flags.option or ())
    if flags.enable_full_physical_cpus_only:
        options |= {Option.WHOLE_CORES}
    if flags.cpu_allocation_option == "distributed":
        options |= {Option.ACROSS_NUMA}
    if flags.reserved_cpus:
        reserved = _parsed(flags, "reserved_cpus", parse_cpus)
    elif flags.reserved is not None:
        reserved = reserve_native(topology, flags.reserved, options)
    else:
        listed = "" if kubelet.reserved_system_cpus is None else str(kubelet.reserved_system_cpus)
        try:
            reserved = parse_cpus(listed) or reserve_native(
                topology, kubelet.reserved_count, options
            )
        except ValueError as error:
            raise ValueError(f"kubelet's reserved CPUs: {error}") from None
        if not reserved:
            raise ValueError(
                "the native policy needs a reserved CPU: give --reserved or --reserved-cpus, or "
                "set kubeReserved, systemReserved or reservedSystemCPUs in kubelet's configuration"
            )
    return NativePolicy(topology, reserved, alignment, options)


def _dynamic_settings(
    flags: DynamicFlags, topology: Topology, alignment: Alignment, period: float
) -> Settings:
    evicting = flags.enable_cpu_pressure_eviction
    if flags.cpu_resource_plugin_advisor:
        log.warning("--cpu-resource-plugin-advisor is not supported; pools are sized by requests")
    if evicting != (flags.eviction_load_enable or flags.eviction_suppression_enable):
        log.warning(
            "nothing will be evicted: that takes --enable-cpu-pressure-eviction and also "
            "--eviction-load-enable or --eviction-suppression-enable"
        )
    reclaim = ReclaimSettings(
        _parsed(flags, "reserved_resource_for_allocate", _amounts),
        _parsed(flags, "reserved_resource_for_report", _amounts),
        _parsed(flags, "min_reclaimed_resource_for_report", _amounts),
    )
    load = LoadSettings(
        _parsed(flags, "eviction_load_sync_period", _positive_duration),
        int(_within(flags, "eviction_load_metric_ring_size", most=10_000)),
        _parsed(flags, "eviction_load_cool_down_time", parse_duration),
        _within(flags, "eviction_load_upper_bound_ratio"),
        _within(flags, "eviction_load_threshold_met_percentage", most=1),
    )
    suppression = SuppressionSettings(
        _within(flags, "eviction_suppression_max_tolerance_rate"),
        _parsed(flags, "eviction_suppression_min_tolerance_duration", parse_duration),
    )
    reserved = reserve_dynamic(topology, flags.cpu_resource_plugin_reserved)
    return Settings(
        DynamicPolicy(topology, reserved, alignment, reclaiming=flags.enable_reclaim),
        period,
        reclaim if flags.enable_reclaim else None,
        load if evicting and flags.eviction_load_enable else None,
        suppression if evicting and flags.eviction_suppression_enable else None,
        flags.enable_cpu_idle if flags.enable_syncing_cpu_idle else None,
    )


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


def _positive_duration(text: str) -> float:
    if (seconds := parse_duration(text)) <= 0:
        raise ValueError(f"{text} is not above zero")
    return seconds


def _amounts(text: str) -> dict[str, int]:
    amounts = {}
    for item in comma_separated([text]):
        resource, _, quantity = item.partition("=")
        if resource not in ("cpu", "memory") or quantity.startswith("-"):
            raise ValueError(f"cannot read {item[:40]!r}; write amounts like cpu=4,memory=5Gi")
        amounts[resource] = parse_amount(resource, quantity)
    return amounts
