"""Placeholder pods, which keep the room of a task group's members that do not exist yet."""

import random
import string
from collections import Counter
from collections.abc import Mapping

from moorage.cluster.placed import Placed
from moorage.engine.actions import CreatePod
from moorage.engine.binding.attempts import Attempts
from moorage.engine.causes import MakingWay
from moorage.engine.gangs.membership import Memberships
from moorage.engine.placing.arranging import Arranger
from moorage.engine.placing.placer import Placer
from moorage.engine.state import topics
from moorage.engine.state.shared import EnginePart, SharedState
from moorage.engine.state.tasks import Gang, HoldKind, Task

_CREATION_SECONDS = 60.0
_RETRY_SECONDS = 5.0
_MAX_SLOTS_TRIED = 64


class Placeholders(EnginePart):
    """Creates placeholders, and swaps them for members."""

    def __init__(
        self,
        state: SharedState,
        placer: Placer,
        attempts: Attempts,
        memberships: Memberships,
        seed: int,
    ) -> None:
        super().__init__(state)
        self._placer = placer
        self._attempts = attempts
        self._memberships = memberships
        self._random = random.Random(seed)

    def create(self, gang: Gang, originator: Task, missing: Mapping[str, int]) -> float:
        """Ask for those not yet asked for, and return when to check that they came."""
        ledger, spec = self._ledger, gang.spec
        assert spec is not None
        gang.creating = {name: each for name, each in gang.creating.items() if each[1] > ledger.now}
        coming = Counter(role for role, _ in gang.creating.values())
        settings = self._memberships.settings
        queue = originator.ask.application.queue.path if originator.ask else ""
        for role, count in missing.items():
            for _ in range(count - coming[role]):
                # A restart with the same seed must not repeat a name.
                self._random.seed(f"{self._random.random()}{ledger.now}")
                suffix = "".join(self._random.choices(string.ascii_lowercase + string.digits, k=10))
                template = spec.placeholders[role]
                manifest = template.manifest(originator.pod, gang.ref.name, queue, settings, suffix)
                gang.creating[manifest["metadata"]["name"]] = role, ledger.now + _CREATION_SECONDS
                self._outbox.actions.append(CreatePod(manifest))
        return min(limit for _, limit in gang.creating.values())

    def creation_failed(self, gang: Gang, name: str, message: str) -> None:
        role, _ = gang.creating[name]
        gang.creating[name] = role, self._ledger.now + _RETRY_SECONDS
        note = f"gang {gang.name} cannot create its placeholders: {message}"
        gang.problem = note
        self._memberships.mark(gang)

    def swap(self, member: Task) -> bool:
        """Give a member a placeholder's room. False if it is to be scheduled like any pod."""
        gang = member.gang
        every = gang.slots.get(member.role, ()) if gang else ()
        slots = [task for task in every if not task.leaving]
        usable = [*filter(self._is_abandoned, every), *(each for each in slots if each.bound)]
        for slot in usable[:_MAX_SLOTS_TRIED]:
            if placed := self._try(member, slot):
                self._take(member, slot, placed)
                return True
        if not slots:
            return False
        if not all(each.bound for each in slots):
            self._backlog.park(member, [gang])
            return True
        if _exceeds(member, slots[0]):
            self._attempts.delete(slots[0])
        return False

    def _is_abandoned(self, slot: Task) -> bool:
        """Whether it is making way for nobody, as after a restart in the middle of a swap."""
        if slot not in self._ledger.departing or slot in self._ledger.awaiting:
            return False
        return slot.bound and slot.pod.condition("DisruptionTarget") is None

    def _try(self, member: Task, slot: Task) -> Placed | None:
        ledger = self._ledger
        assert slot.placed is not None
        with ledger.undo.trial():
            node = slot.placed.node
            ledger.take_out(slot)
            ledger.choose(member, slot.ask.flavors if slot.ask else ())
            tree, ask = ledger.tree, member.ask
            # A slot that was billed to another user or queue says nothing of the member's quota.
            billed_alike = not (ask and slot.ask) or ask.application is slot.ask.application
            if billed_alike and not _exceeds(member, slot):
                self._holds.lift_on(node)
            elif tree and ask and tree.blocked([ask]):
                return None
            arranger = Arranger(self._state, self._placer, want := member.want)
            arranger.promised = {member: node}
            return member.placed if arranger.plan(want).placed else None

    def _take(self, member: Task, slot: Task, placed: Placed) -> None:
        ledger = self._ledger
        self._attempts.delete(slot)
        ledger.settle(slot, False)
        self._holds.keep(member, HoldKind.SLOT, placed)
        ledger.set_awaited(member, [slot])
        member.cause = MakingWay(placed.node)
        self._backlog.park(member, [topics.NODE_REMOVED], ledger.departing[slot])
        if _exceeds(member, slot):
            note = f"the pod asks for more than the minResource of its task group {member.role}"
            self._outbox.warn(member.pod, "GangScheduling", note)


def _exceeds(member: Task, slot: Task) -> bool:
    room = slot.pod.requests
    return any(amount > room.get(name, 0) for name, amount in member.pod.requests.items())
