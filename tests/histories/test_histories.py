import pytest

from moorage.cluster.columns import NodeTable
from moorage.engine.gangs.phases import Gangs
from moorage.engine.making_room.victims import search
from moorage.engine.state.backlog import Backlog
from moorage.engine.state.ledger import Ledger
from moorage.plugins.node_resources_fit import NodeResourcesFit
from moorage.plugins.taint_toleration import TaintToleration
from tests.histories import checkers
from tests.histories.history import History


@pytest.mark.parametrize("first", range(0, 60, 20))
def test_no_invariant_breaks(first):
    histories = [History(seed).run() for seed in range(first, first + 20)]
    done = {entry[1] for history in histories for entry in history.log}
    assert {"Bind", "Evict", "CreatePod", "DeletePod", "Prepare", "Consult"} <= done


@pytest.mark.parametrize("seed", range(8))
def test_a_seed_replays_exactly_and_the_cache_changes_nothing(seed):
    log = History(seed, checkers=()).run().log
    assert History(seed, checkers=()).run().log == log
    assert History(seed, cached=False, checkers=()).run().log == log


def nothing(*args, **keywords):
    return None


def forget_to_subtract(table, row, size, sign, use=NodeTable.use):
    if sign > 0:
        use(table, row, size, sign)


def one_by_one(gangs, gang, spec, pending):
    gangs._release_members(gang, pending)


PLANTED = {
    checkers.NoNodeOverfilled: (NodeResourcesFit, "filter", nothing),
    checkers.NoConstraintBroken: (TaintToleration, "filter", nothing),
    checkers.NoQuotaExceeded: (Ledger, "blocked", nothing),
    checkers.NoPartialGang: (Gangs, "_gather", one_by_one),
    checkers.NoUselessEviction: (search, "_by_resources", lambda node, needs, eligible: eligible),
    checkers.NoPodLeftBehind: (Backlog, "notify", nothing),
    checkers.TotalsEqualARecount: (NodeTable, "use", forget_to_subtract),
}


@pytest.mark.parametrize("checker", checkers.CHECKERS)
def test_each_checker_catches_a_fault_planted_for_it(checker, monkeypatch):
    monkeypatch.setattr(*PLANTED[checker])
    with pytest.raises(checkers.Broken, match=checker.__name__):
        for seed in range(60):
            History(seed, checkers=[checker]).run()
