"""The state that every part of the engine works on."""

from typing import NamedTuple

from moorage.engine.state.backlog import Backlog
from moorage.engine.state.clock import Clock
from moorage.engine.state.holds import Holds
from moorage.engine.state.ledger import Ledger
from moorage.engine.state.outbox import Outbox
from moorage.framework.settings import Settings


class SharedState(NamedTuple):
    clock: Clock
    ledger: Ledger
    holds: Holds
    backlog: Backlog
    outbox: Outbox

    @classmethod
    def create(cls, settings: Settings, planning: bool) -> "SharedState":
        clock = Clock(planning)
        ledger = Ledger(clock)
        backlog = Backlog(ledger, settings)
        return cls(clock, ledger, Holds(ledger, backlog), backlog, Outbox())
