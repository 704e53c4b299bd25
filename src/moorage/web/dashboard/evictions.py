"""The pods that were to be evicted, what came of that, and rows of them by job."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass

from moorage.engine.actions import Evict
from moorage.web.dashboard.model import EvictionRow, EvictionState

_TOGETHER_SECONDS = 5.0


@dataclass
class Victim:
    eviction: Evict
    time: float
    job: str
    queue: str
    user: str
    by: str
    state: EvictionState = "done"
    error: str = ""


def eviction_rows(victims: Iterable[Victim]) -> list[EvictionRow]:
    """In the order of `victims`."""
    rows: list[EvictionRow] = []
    latest: dict[Hashable, EvictionRow] = {}
    for each in victims:
        eviction = each.eviction
        key = each.job, each.queue, each.user, each.by, eviction.why, each.state
        row = latest.get(key)
        if row is None or abs(row.time - each.time) > _TOGETHER_SECONDS:
            rows.append(row := EvictionRow(each.time, *key, each.error))
            latest[key] = row
        row.pods.append(eviction.pod.key)
        row.nodes.append(eviction.node)
    return rows
