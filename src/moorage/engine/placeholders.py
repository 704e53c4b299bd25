"""Placeholder pods, which keep the room of a task group's members that do not exist yet."""

import random
from collections import Counter
from collections.abc import Callable, Mapping

from moorage.cluster.placed import Placed
from moorage.engine import topics
from moorage.engine.actions import CreatePod
from moorage.engine.attempts import Attempts
from moorage.engine.backlog import Backlog
from moorage.engine.ledger import FIRM, Ledger
from moorage.engine.outbox import Outbox
from moorage.engine.planner import Planner
from moorage.engine.tasks import Gang, Hold, Task, Waiting, Want
from moorage.queues import ServiceSettings, is_placeholder, placeholder_manifest, placeholder_suffix

_CREATION_SECONDS = 60.0
_RETRY_SECONDS = 5.0
_MAX_SLOTS_TRIED = 64


class Placeholders:
    def __init__(
        self,
        ledger: Ledger,
        backlog: Backlog,
        outbox: Outbox,
        planner: Planner,
        attempts: Attempts,
        review: Callable[[Gang], None],
        seed: int,
    ) -> None:
        self._ledger = ledger
        self._backlog = backlog
        self._outbox = outbox
        self._planner = planner
        self._attempts = attempts
        self._review = review
        self._random = random.Random(seed)

    def start_timeout(self, gang: Gang) -> None:
        """A restart does not renew the timeout: it runs from the oldest sign of an attempt."""
        signs = [t.pod.created for t in gang.members if is_placeholder(t.pod) and t.pod.created]
        gang.since = min([self._ledger.now, *signs]) if gang.adopted else self._ledger.now
        self._review(gang)

    def create(self, gang: Gang, originator: Task, missing: Mapping[str, int]) -> float:
        """Ask for those not yet asked for, and return when to check that they came."""
        ledger, spec = self._ledger, gang.spec
        assert spec is not None
        gang.creating = {name: each for name, each in gang.creating.items() if each[1] > ledger.now}
        coming = Counter(role for role, _ in gang.creating.values())
        service = ledger.tree.config.service if ledger.tree else ServiceSettings()
        queue = originator.ask.application.queue.path if originator.ask else ""
        for role, count in missing.items():
            for _ in range(count - coming[role]):
                # A restart with the same seed must not repeat a name.
                self._random.seed(f"{self._random.random()}{ledger.now}")
                suffix = placeholder_suffix(self._random)
                group, name = spec.task_groups[role], gang.ref.object_key.partition("/")[2]
                manifest = placeholder_manifest(originator.pod, group, name, queue, service, suffix)
                gang.creating[manifest["metadata"]["name"]] = role, ledger.now + _CREATION_SECONDS
                self._outbox.actions.append(CreatePod(manifest))
        return min(limit for _, limit in gang.creating.values())

    def creation_failed(self, gang: Gang, name: str, message: str) -> None:
        role, _ = gang.creating[name]
        gang.creating[name] = role, self._ledger.now + _RETRY_SECONDS
        note = f"gang {gang.name} cannot create its placeholders: {message}"
        gang.problem = note
        if gang.since is None:
            gang.since = self._ledger.now
        self._review(gang)

    def swap(self, member: Task) -> bool:
        """Give a member a placeholder's room. False if it is to be scheduled like any pod."""
        gang = member.gang
        slots = (
            [task for task in gang.slots.get(member.role, ()) if not task.leaving] if gang else []
        )
        if not slots:
            return False
        for slot in [each for each in slots if each.bound][:_MAX_SLOTS_TRIED]:
            if placed := self._try(member, slot):
                self._take(member, slot, placed)
                return True
        if not all(each.bound for each in slots):
            self._backlog.park(member, [gang])
            return True
        if _exceeds(member, slots[0]):
            self._attempts.delete(slots[0])
        return False

    def _try(self, member: Task, slot: Task) -> Placed | None:
        ledger = self._ledger
        assert slot.placed is not None
        with ledger.undo.trial():
            node = slot.placed.node
            ledger.take_out(slot)
            tree, ask = ledger.tree, member.ask
            # A slot that was billed to another user or queue says nothing of the member's quota.
            billed_alike = not (ask and slot.ask) or ask.application is slot.ask.application
            if billed_alike and not _exceeds(member, slot):
                # It adds nothing to the node, so no plan that others have made there can suffer.
                for holder, _ in ledger.holders_on(node):
                    ledger.set_hold(holder, None)
            elif tree and ask and tree.blocked([ask]):
                return None
            placed = self._planner.plan(Want((member,)), {member: node}).placed
            return member.placed if placed else None

    def _take(self, member: Task, slot: Task, placed: Placed) -> None:
        ledger = self._ledger
        self._attempts.delete(slot)
        ledger.settle(slot, False)
        ledger.set_hold(
            member, Hold(Placed(placed.pod, placed.node, True), FIRM, False, inherited=True)
        )
        ledger.settle(member, True)
        ledger.set_awaited(member, [slot])
        member.waiting = Waiting("gang", f"waiting for placeholder {slot.pod.name} to make way")
        self._backlog.park(member, [topics.NODE_REMOVED], ledger.departing[slot])
        if _exceeds(member, slot):
            note = f"the pod asks for more than the minResource of its task group {member.role}"
            self._outbox.warn(member.pod, "GangScheduling", note)


def _exceeds(member: Task, slot: Task) -> bool:
    room = slot.pod.requests
    return any(amount > room.get(name, 0) for name, amount in member.pod.requests.items())
