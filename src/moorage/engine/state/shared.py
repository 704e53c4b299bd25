"""The state that every part of the engine works on."""

from moorage.engine.state.backlog import Backlog
from moorage.engine.state.clock import Clock
from moorage.engine.state.devices import ClaimedDevices
from moorage.engine.state.holds import Holds
from moorage.engine.state.lacks import Lacks
from moorage.engine.state.ledger import Ledger
from moorage.engine.state.outbox import Outbox
from moorage.engine.state.past import Past
from moorage.engine.state.reservations import Reservations
from moorage.engine.state.running import Running
from moorage.engine.state.windows import Windows
from moorage.framework.settings import Settings


class SharedState:
    def __init__(self, settings: Settings, planning: bool) -> None:
        self.clock = Clock(planning)
        self.ledger = Ledger(self.clock)
        self.past = Past(self.ledger)
        self.windows = Windows(self.ledger)
        self.devices = ClaimedDevices(self.ledger)
        self.running = Running(self.ledger)
        self.reservations = Reservations(self.ledger)
        self.lacks = Lacks(self.ledger, self.running, self.reservations)
        self.backlog = Backlog(self.ledger, self.lacks, self.reservations, settings)
        self.holds = Holds(self.ledger, self.backlog)
        self.outbox = Outbox()


class EnginePart:
    """A part of the engine. It has the shared state at hand."""

    def __init__(self, state: SharedState) -> None:
        self._state = state
        self._clock, self._ledger, self._running = state.clock, state.ledger, state.running
        self._holds, self._reservations = state.holds, state.reservations
        self._backlog, self._outbox = state.backlog, state.outbox
