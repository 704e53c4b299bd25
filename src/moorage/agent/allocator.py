"""The owner of the node's state. Every change goes through `decide`, one at a time."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor

from moorage.agent.checkpoint import Checkpoint
from moorage.agent.events import Events
from moorage.cpus.cpulist import Cpus
from moorage.cpus.policy import Policy
from moorage.cpus.pools import RECLAIM
from moorage.cpus.request import PodRequest, Refusal
from moorage.cpus.state import State
from moorage.lifetime import Lifetime

log = logging.getLogger(__name__)

# A runtime waits two seconds for an answer, and then starts the container on every CPU.
# The answer to Synchronize takes two decisions.
DECISION_SECONDS = 0.75


class Allocator:
    def __init__(
        self,
        lifetime: Lifetime,
        policy: Policy,
        checkpoint: Checkpoint,
        state: State,
        events: Events,
        *,
        debug_keys: Collection[str] = (),
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.policy = policy
        self.state = state
        self.clock = clock
        self.problem: str | None = "the checkpoint has not been written yet"
        """Why the checkpoint is behind `state`, if it is."""
        self.outcomes = Counter[str]()
        """Containers admitted, and refused by reason."""
        self.on_change: list[Callable[[], object]] = []
        self.lend: Callable[[], Cpus] | None = None
        """Gives the CPUs that services are unlikely to use. Without it, their requests decide."""
        self.debug_keys = debug_keys
        self._checkpoint = checkpoint
        self._events = events
        self._turn = asyncio.Lock()
        # One thread keeps the writes in order, even those that we gave up waiting for.
        self._disk = ThreadPoolExecutor(1, "checkpoint")
        lifetime.defer("checkpoint writer", lambda: asyncio.to_thread(self._disk.shutdown))

    def manages(self, annotations: Mapping[str, str]) -> bool:
        return not any(key in annotations for key in self.debug_keys)

    def pools(self) -> dict[str, Cpus]:
        return self.policy.pools(self.state, self.lend() if self.lend else None)

    def lent(self) -> Cpus:
        """Where reclaimed pods run now."""
        return self.pools().get(RECLAIM, 0)

    async def admit(self, pod: PodRequest, finished: Collection[str] = ()) -> None:
        """Release the pod's `finished` containers and admit the others, or raise Refusal."""

        def admitted(state: State) -> State:
            return self.policy.admit(state.without_containers(pod.uid, finished), pod)

        try:
            await self.decide(admitted)
        except Refusal as refusal:
            self.outcomes[refusal.reason] += 1
            self._events.warn(pod, refusal.reason, f"refused: {refusal}")
            raise
        self.outcomes["Admitted"] += 1

    async def decide(self, change: Callable[[State], State], *, in_use: bool = False) -> None:
        """Store the changed state, then adopt it.

        If it cannot be stored, a change that gives out CPUs is refused, unless they are `in_use`
        by their owners already. Any other change is safe to forget in a crash, so it goes ahead.
        """
        deadline = asyncio.get_running_loop().time() + DECISION_SECONDS
        async with self._turn:
            state = change(self.state)
            changed = state is not self.state and state != self.state
            if changed or self.problem:
                await self._store(state, deadline)
            if self.problem and not in_use and _gives_cpus(self.state, state):
                raise Refusal(Refusal.OTHER, self.problem)
            if changed:
                self.state = state
                for notify in self.on_change:
                    notify()

    async def _store(self, state: State, deadline: float) -> None:
        before = self.problem
        data = self._checkpoint.encode(state)
        try:
            async with asyncio.timeout_at(deadline):
                await asyncio.wrap_future(self._disk.submit(self._checkpoint.write, data))
        except OSError as error:
            why = error.strerror or f"the disk took more than {DECISION_SECONDS:g} s"
            self.problem = f"cannot write {self._checkpoint.path}: {why}"
            if self.problem != before:
                log.error("%s", self.problem)
        else:
            self.problem = None


def _gives_cpus(old: State, new: State) -> bool:
    return any(new.held_by(uid) & ~old.held_by(uid) for uid in new.pods)
