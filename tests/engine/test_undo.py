from hypothesis import given, settings
from hypothesis import strategies as st

from moorage.cluster.nodes import Nodes
from moorage.engine.state.tasks import Task
from tests.engine.situations import PORT, spread, terms
from tests.support.builders import in_queue, node, pod, queues
from tests.support.world import World

SPECS = [{}, PORT, terms("podAffinity"), terms("podAntiAffinity"), spread()]
PROBES = [pod("probe", **({"labels": {"app": "x"}} | spec)) for spec in SPECS]
pods = st.lists(
    st.tuples(st.integers(0, 3), st.sampled_from("abz"), st.sampled_from(SPECS)), max_size=8
)


def build(prefix, drawn):
    labels = in_queue("q") | {"app": "x"}
    return [
        pod(f"{prefix}{i}", cpu, on=on, **(spec | {"labels": labels}))
        for i, (cpu, on, spec) in enumerate(drawn)
    ]


def observe(engine):
    nodes = Nodes(engine.view.cluster)
    return (
        [
            nodes.requested(name, non_zero=flag).tolist()
            for name in ("cpu", "memory", "pods")
            for flag in (False, True)
        ],
        {uid: (task.placed, task.ask.charged) for uid, task in engine.view.tasks.items()},
        dict(engine.view.cluster.pods | engine.view.cluster.strays),
        {name: used for name, used in engine.view.tree.root.used.items() if used},
        [(j.feasible, j.scores, str(j.cause)) for j in map(engine.view.judge, PROBES)],
    )


@settings(max_examples=60)
@given(present=pods, tried=pods, data=st.data())
def test_undo_restores_the_state_exactly(present, tried, data):
    zones = [node(name, 8, labels={"zone": name}) for name in "ab"]
    engine = World(*zones, *build("p", present), queues=queues({"name": "q"})).engine
    ledger, before = engine._ledger, observe(engine)
    version = ledger.cluster.version
    with ledger.undo.trial():
        for each in build("t", tried):
            with ledger.undo.trial() as inner:
                ledger.place(Task(each, None, 0), each.spec.node_name)
                victim = data.draw(st.sampled_from([None, *ledger.tasks.values()]))
                put_back = victim and victim.placed and ledger.take_out(victim)
                if put_back and data.draw(st.booleans()):
                    put_back()
                if data.draw(st.booleans()):
                    inner.keep()
    assert observe(engine) == before
    assert engine.view.recount() == []
    assert ledger.cluster.version > version or all(on == "z" for _, on, _ in tried)
