"""Where pods could go if they were moved, and which have nowhere."""

from collections.abc import Hashable, Iterator
from itertools import compress, islice

import numpy as np
from msgspec.structs import replace

from moorage.cluster.nodes import Nodes
from moorage.engine.making_room.hunt import Hunt
from moorage.engine.making_room.room import Room, When
from moorage.engine.placing.pipeline import Pipeline
from moorage.engine.placing.placer import Placer
from moorage.engine.state.lacks import less_claims, slots_in
from moorage.engine.state.reservations import Purpose
from moorage.engine.state.shared import EnginePart, SharedState
from moorage.engine.state.standing import Standing
from moorage.engine.state.tasks import Task
from moorage.jobs.wants import Wanted
from moorage.objects.pod import Pod
from moorage.objects.size import accelerators
from moorage.queues.accounts import find_blocked

MOVE_SECONDS = 60.0
"""How long a moved pod's place is kept after its grace period."""
_MAX_FILTERED = 64


class Homes(EnginePart):
    def __init__(self, state: SharedState, placer: Placer) -> None:
        super().__init__(state)
        self._placer = placer
        self._shapes: dict[Task, tuple[Pod, Pipeline, bytes]] = {}
        """From the last search, since working them out would be a third of each."""

    def filtered_out(self, hunt: Hunt, first: Task) -> list[Task]:
        """If other pods keep the first off every node, as by anti-affinity: who else fares so."""
        placer, running = self._placer, self._running

        def at_risk(task: Task) -> bool:
            return _is_ours_to_place(task) and not placer.pipeline(task).is_plain(task.pod)

        def stuck(task: Task) -> bool:
            again, elsewhere = _replacement(task), np.ones(len(Nodes(self._ledger.cluster)), bool)
            elsewhere[running.rows[running.index[task]]] = False
            with self._ledger.undo.trial():
                self._ledger.take_out(task, from_queue=False)
                return placer.find(again, elsewhere) is None

        if not (at_risk(first) and stuck(first)):
            return []
        others = (running.tasks[index] for index in np.flatnonzero(hunt.eligible).tolist())
        return list(filter(stuck, islice(filter(at_risk, others), _MAX_FILTERED)))

    def like(self, first: Task, hunt: Hunt, room: Room) -> Iterator[Task]:
        """The pods of its size that are not in the plan."""
        for task in compress(self._running.tasks, hunt.eligible.tolist()):
            if task.pod.requests == first.pod.requests and task not in room.victims:
                yield task

    def homeless(self, hunt: Hunt) -> Iterator[Task]:
        """Those for which no other node has room. Finding that out would take a search for each."""
        running, cluster = self._running, self._ledger.cluster
        free = np.array([Nodes(cluster).free(name) for name in running.resources], float)
        free = less_claims(free, self._reservations.claimed(running.resources))
        chosen = np.flatnonzero(hunt.eligible)
        requests = running.requests(running.resources, chosen)
        sizes, numbers = np.unique(requests.T, axis=0, return_inverse=True)
        roomy = [slots_in(free, size) > 0 for size in sizes]
        homes: dict[Hashable, list[int]] = {}
        known, self._shapes = self._shapes, {}
        places = zip(
            chosen.tolist(), numbers.ravel().tolist(), running.rows[chosen].tolist(), strict=True
        )
        for index, size, row in places:
            if not _is_ours_to_place(task := running.tasks[index]):
                yield task
                continue
            pipeline, seen = self._placer.whole_pipeline(task), known.get(task)
            if seen is None or seen[0] is not task.pod or seen[1] is not pipeline:
                seen = task.pod, pipeline, pipeline.outline(_replacement(task).pod)[0]
            self._shapes[task] = seen
            if (
                key := (pipeline, seen[2], self._state.windows.closed_to(task.pod), size)
            ) not in homes:
                nodes = pipeline.static_nodes(_replacement(task).pod, seen[2])
                homes[key] = np.flatnonzero(roomy[size] & nodes)[:2].tolist()
            if homes[key] in ([], [row]):
                yield task

    def rehouse(self, room: Room) -> Task | None:
        """Find each victim a node, or else give the first that has none."""
        ledger, placer, reservations = self._ledger, self._placer, []
        with ledger.undo.trial():
            for task in room.victims + room.departing:
                ledger.take_out(task)
            for task, place in room.places.items():
                ledger.place(task, place.node, place.pod)
                ledger.charge(task)
            for victim in sorted(room.victims, key=lambda task: -accelerators(task.pod.requests)):
                if victim.ask is not None and find_blocked([victim.ask]):
                    return victim  # its queue would not admit the pod that replaces it
                ledger.charge(victim)
                again = _replacement(victim)
                again.ask = victim.ask  # its replacement has quota for the same flavours
                ledger.choose(again, victim.ask.flavors if victim.ask else ())
                if not _is_ours_to_place(again) or (row := placer.find(again, snug=True)) is None:
                    return victim
                placer.put(again, row)
                assert again.placed is not None
                # It is not waiting, so has no turn that a reload could put out of date.
                who = Standing.of(victim, Wanted((victim,)))._replace(turn=())
                kept = Room(When.LATER, {victim: again.placed}).reserved(Purpose.MOVE, who, ())
                gone = ledger.now + victim.pod.spec.termination_grace_period_seconds
                kept.expires = self._clock.distant(gone + MOVE_SECONDS)
                reservations.append(kept)
        room.reservations = reservations
        return None


def _replacement(task: Task) -> Task:
    return Task(replace(task.pod, spec=replace(task.pod.spec, node_name="")), task.profile, 0.0)


def _is_ours_to_place(task: Task) -> bool:
    """Another scheduler, or an extender, might refuse the node that we have in mind."""
    extenders = task.profile and task.profile.extenders
    return task.profile is not None and not (extenders and extenders.having(task.pod, "filter"))
