"""Why pods wait on a running engine, with remedies tried on its real state and then undone."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from moorage.cluster.placed import Placed
from moorage.engine.engine import Engine
from moorage.engine.tasks import Task, Want
from moorage.engine.why import Cause, Obstacle, find_obstacle, try_to_start, want_of
from moorage.engine.why_changes import (
    AddNodes,
    RaiseLimit,
    Uncordon,
    daemon_like,
    edited,
    node_like,
    runs_on_every_node,
    uncordoned,
)
from moorage.engine.why_remedies import Changes, Started, Why, search
from moorage.objects.node import Node
from moorage.queues import Ask, gang_of, is_placeholder
from moorage.queues.accounts import APPLICATIONS

_CANNOT_TELL = Obstacle(Cause("error", "only a whole plan can try this"))


def why(engine: Engine, uid: str, *, remedies: bool = True) -> Why | None:
    """`why_in_steps` for one pod, without a pause."""
    task = engine.ledger.tasks.get(uid)
    steps = why_in_steps(engine, [task] if task else [], remedies=remedies)
    while True:
        try:
            next(steps)
        except StopIteration as done:
            found: Why | None = done.value
            return found


def why_in_steps(
    engine: Engine, tasks: Sequence[Task], *, remedies: bool = True
) -> Generator[None, None, Why | None]:
    """Why these pods of one job wait, with the rest of their gang. None if none still does.

    Run it between steps. With `remedies` it makes up to some dozens of trial placements, and
    yields before each, so that the engine can go on meanwhile.
    """
    if not (tasks := [task for task in tasks if waits(engine, task)]):
        return None
    tasks = with_gang(tasks)
    obstacle = find_obstacle(engine, tasks)
    searching, found = search(obstacle), []
    try:
        changes = next(searching) if remedies else ()
        while changes:
            yield
            if not all(waits(engine, task) for task in tasks):
                break
            changes = searching.send(try_changes(engine, tasks, changes))
    except StopIteration as done:
        found = done.value
    return Why([each.pod.key for each in tasks], obstacle.cause, obstacle.nearest, found)


def waits(engine: Engine, task: Task) -> bool:
    """Whether the pod is pending, and ours."""
    known = engine.ledger.tasks.get(task.pod.uid) is task
    return known and task.profile is not None and task.placed is None and not task.leaving


def with_gang(tasks: Sequence[Task]) -> list[Task]:
    """The pods, and those that their gang cannot start without."""
    gang = tasks[0].gang
    if gang is None or gang.started or gang.loose or gang.spec is None:
        return list(tasks)
    waiting = [each for each in gang.members if each.placed is None and not each.leaving]
    return list(dict.fromkeys([*tasks, *(t for t in waiting if not is_placeholder(t.pod))]))


def try_changes(engine: Engine, tasks: Sequence[Task], changes: Changes) -> Started | Obstacle:
    """Whether the pods would start with these changes if they were next in the queue."""
    lead = tasks[0]
    waiting = lead.verdict or lead.waiting
    outside = (engine.tree is not None and lead.ask is None) or (
        gang_of(lead.pod) and not lead.gang
    )
    gathering = lead.gang and lead.gang.spec and not (lead.gang.want.count or lead.gang.started)
    if outside or gathering or (waiting and waiting.kind in ("gang", "error")):
        return _CANNOT_TELL
    cluster = engine.ledger.cluster
    if any(isinstance(each, AddNodes) and not cluster.node(each.like) for each in changes):
        return _CANNOT_TELL  # it has gone since it was proposed
    want = want_of(tasks)
    stand_ins = [_stand_in(task, changes) for task in want.tasks]
    if any(task.pod.spec.scheduling_gates for task in stand_ins):
        return _CANNOT_TELL
    with ExitStack() as restore:
        for change in changes:
            if isinstance(change, RaiseLimit):
                restore.enter_context(_raised(want.tasks, change))
            elif isinstance(change, AddNodes):
                restore.enter_context(_more_nodes(engine, change))
            elif isinstance(change, Uncordon) and (node := cluster.node(change.node)):
                restore.enter_context(_supposing(engine, node, uncordoned(node)))
        found = try_to_start(engine, Want(stand_ins, want.count, want.roles), own=want.tasks)
    return found or Started("trial")


def _stand_in(task: Task, changes: Changes) -> Task:
    pod = edited(task.pod, changes)
    other = Task(pod, task.profile, task.seen_at)
    other.gang, other.role = task.gang, task.role
    if task.ask is not None:
        other.ask = Ask(pod, task.ask.application, {**pod.requests, "pods": 1}, 0)
    return other


@contextmanager
def _raised(tasks: Sequence[Task], change: RaiseLimit) -> Iterator[None]:
    before = {
        account: (account.max, account.max_applications)
        for task in tasks
        for account in (task.ask.application.accounts if task.ask else ())
        if (account.queue.path, account.kind, account.name)
        == (change.queue, change.of, change.name)
    }
    for account in before:
        if change.resource == APPLICATIONS:
            account.max_applications = change.amount
        else:
            account.max = {**account.max, change.resource: change.amount}
    try:
        yield
    finally:
        for account, bounds in before.items():
            account.max, account.max_applications = bounds


@contextmanager
def _more_nodes(engine: Engine, change: AddNodes) -> Iterator[None]:
    cluster = engine.ledger.cluster
    model = cluster.node(change.like)
    assert model is not None
    on_model = [each.pod for each in cluster.pods_on.get(model.name, {}).values() if not each.held]
    daemons = list(filter(runs_on_every_node, on_model))
    with ExitStack() as restore:
        for number in range(change.count):
            name = f"{model.name} (new {number + 1})"  # which no real node can be called
            restore.enter_context(_supposing(engine, None, node_like(model, name)))
            for pod in daemons:
                placed = Placed(daemon_like(pod, name), name)
                cluster.add(placed)
                restore.callback(cluster.remove, placed)
        yield


@contextmanager
def _supposing(engine: Engine, old: Node | None, new: Node) -> Iterator[None]:
    """Straight into the columns: as an event, it would wake every parked pod for nothing."""
    cluster = engine.ledger.cluster
    cluster.put_node(new)
    try:
        engine.node_supposed(old, new)
        yield
    finally:
        if old is None:
            cluster.remove_node(new.name)
        else:
            cluster.put_node(old)
        engine.node_supposed(new, old)
