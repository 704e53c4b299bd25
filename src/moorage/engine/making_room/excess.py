"""Whom to evict from a queue whose maximum was lowered."""

from collections.abc import Iterator

import numpy as np

from moorage.engine.making_room.victims.losses import Losses
from moorage.engine.making_room.victims.rules import Rules
from moorage.engine.state.ledger import Ledger
from moorage.engine.state.running import UNIT, Reach, Running
from moorage.engine.state.tasks import Task
from moorage.queues import Excess


def over_maximum(ledger: Ledger, running: Running, excess: Excess) -> Iterator[list[Task]]:
    """The cheapest pods first, each with all that go with it. Evict each lot before the next."""
    tasks = [ask.owner for ask in excess.candidates(ledger.now) if ask.owner.placed]
    tasks = [task for task in tasks if not task.protected]
    indices = [running.index[task] for task in tasks]
    eligible = np.zeros(running.facts.shape[1], bool)
    eligible[indices] = True
    losses = Losses(ledger, running, Rules(excess.reason, Reach()), eligible)
    units = dict(zip(running.numbers[UNIT, indices].tolist(), tasks, strict=True)).values()
    prices = {task: losses.price(toll) for task in units if (toll := losses.total([(task,)]))}
    beyond = ledger.budgets.violating(sorted(prices, key=prices.__getitem__))
    dead = 0
    for task in sorted(prices, key=lambda task: (task in beyond, prices[task])):
        found = losses.closure(dead, [task])
        if found and found[1] and excess.may_take([each.ask for each in found[1] if each.ask]):
            dead = found[0]
            yield found[1]
