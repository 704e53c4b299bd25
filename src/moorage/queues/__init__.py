"""YuniKorn's queues, and the gangs of every convention. No I/O, and no clock.

`document` and `configmaps` give a `QueueConfig`. A `QueueTree` puts each pod, as an `Ask`, in an
`Application` in a leaf `Queue` (`placement`), says whose turn it is (`ordering`, `holds`), counts
use against quota (`accounts`) and answers who may evict whom (`preemption`). `gangs`,
`task_groups` and `gang_status` need no tree.
"""

from moorage.queues.accounts import Blocked
from moorage.queues.config import QueueConfig, ServiceSettings
from moorage.queues.configmaps import CONFIG_MAP_NAMES, merge_config_maps, with_queues
from moorage.queues.document import read_queues
from moorage.queues.gang_status import GangCounts, pod_group_status
from moorage.queues.gangs import GangError, GangRef, GangSpec, TaskGroup, gang_of, read_pod_group
from moorage.queues.metadata import application_id, conflicts_in, is_placeholder, pinned_node
from moorage.queues.model import Application, Ask, Queue, State
from moorage.queues.placement import Rejected
from moorage.queues.preemption import Claim, Excess, guarantor, room_on_node
from moorage.queues.task_groups import (
    placeholder_manifest,
    placeholder_pod,
    placeholder_suffix,
    read_task_groups,
)
from moorage.queues.tree import QueueTree

__all__ = [
    "CONFIG_MAP_NAMES",
    "Application",
    "Ask",
    "Blocked",
    "Claim",
    "Excess",
    "GangCounts",
    "GangError",
    "GangRef",
    "GangSpec",
    "Queue",
    "QueueConfig",
    "QueueTree",
    "Rejected",
    "ServiceSettings",
    "State",
    "TaskGroup",
    "application_id",
    "conflicts_in",
    "gang_of",
    "guarantor",
    "is_placeholder",
    "merge_config_maps",
    "pinned_node",
    "placeholder_manifest",
    "placeholder_pod",
    "placeholder_suffix",
    "pod_group_status",
    "read_pod_group",
    "read_queues",
    "read_task_groups",
    "room_on_node",
    "with_queues",
]
