"""Checks the tree's running totals against the asks themselves."""

from collections.abc import Iterator

from moorage.objects.resources import Resources, total_of
from moorage.queues.model import Account, Application, Queue
from moorage.queues.ordering import priority_outside

_Figure = tuple[str, object, object]


def recount(root: Queue) -> list[str]:
    members: dict[Account, list[Application]] = {}
    figures: list[_Figure] = []
    for queue in root.walk():
        members |= {account: [] for account in (queue.account, *queue.limited.values())}
        figures += _of_queue(queue)
        for application in queue.applications.values():
            figures += _of_application(application)
            for account in application.accounts:
                members[account].append(application)
    for account, applications in members.items():
        name = f"{account.kind} {account.name} in {account.queue.path}"
        used = total_of(ask.resources for each in applications for ask in each.asks if ask.charged)
        running = sum(each.counts_against(account) for each in applications)
        figures += [
            (f"{name}: used", _positive(account.used), used),
            (f"{name}: running applications", account.applications, running),
            (f"{name}: applications", account.members, len(applications)),
        ]
    return [f"{what} is {kept}, not {real}" for what, kept, real in figures if kept != real]


def _positive(amounts: Resources) -> Resources:
    return {name: amount for name, amount in amounts.items() if amount}


def _of_queue(queue: Queue) -> Iterator[_Figure]:
    asks = [ask for each in queue.walk() for a in each.applications.values() for ask in a.asks]
    leaving = total_of(ask.resources for ask in asks if ask.charged and ask.preempted)
    yield f"{queue.path}: preempting", _positive(queue.preempting), leaving
    pending = sum(sum(ask.resources.values()) for ask in asks if ask.placed_at is None)
    yield f"{queue.path}: pending", queue.pending, pending
    below = [each.priority for each in queue.children.values()]
    below += [each.priority for each in queue.applications.values()]
    highest = max((each for each in below if each is not None), default=None)
    priority = None if highest is None else priority_outside(queue, highest)
    yield f"{queue.path}: priority", queue.priority, priority


def _of_application(application: Application) -> Iterator[_Figure]:
    name, asks = f"application {application.id}", application.asks
    used = total_of(ask.resources for ask in asks if ask.charged)
    yield f"{name}: used", _positive(application.used), used
    yield f"{name}: charged", application.charged, sum(ask.charged for ask in asks)
    pending = [ask.priority for ask in asks if ask.placed_at is None]
    yield f"{name}: placed", application.placed, len(asks) - len(pending)
    yield f"{name}: priority", application.priority, max(pending, default=None)
    yield f"{name}: in line", application.in_line, sum(ask.in_line for ask in asks)
