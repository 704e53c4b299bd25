"""YuniKorn's queues. No I/O, and no clock.

`document` and `configmaps` give a `QueueConfig`. A `QueueTree` puts each pod, as an `Ask`, in an
`Application` in a leaf `Queue` (`enrolment`), says whose turn it is (`ordering`, `offers`), counts
use against quota (`accounts`) and answers who may evict whom (`preemption`).
"""

from moorage.queues.accounts import Blocked
from moorage.queues.config import QueueConfig, ServiceSettings
from moorage.queues.configmaps import CONFIG_MAP_NAMES, merge_config_maps, with_queues
from moorage.queues.document import read_queues
from moorage.queues.metadata import conflicts_in, pinned_node
from moorage.queues.model import Application, Ask, Queue, State
from moorage.queues.placement import Rejected
from moorage.queues.preemption import Claim, Excess, guarantor, room_on_node
from moorage.queues.tree import QueueTree

__all__ = [
    "CONFIG_MAP_NAMES",
    "Application",
    "Ask",
    "Blocked",
    "Claim",
    "Excess",
    "Queue",
    "QueueConfig",
    "QueueTree",
    "Rejected",
    "ServiceSettings",
    "State",
    "conflicts_in",
    "guarantor",
    "merge_config_maps",
    "pinned_node",
    "read_queues",
    "room_on_node",
    "with_queues",
]
