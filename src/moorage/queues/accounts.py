"""Charging asks to queues, users and groups, and finding the bound that stops one."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from moorage.objects.errors import printable
from moorage.objects.resources import Resources, add, total_of
from moorage.queues.access import EVERYONE
from moorage.queues.config import Limit
from moorage.queues.model import Account, AccountKind, Application, Ask, Queue
from moorage.queues.resources import show, to_kubernetes

APPLICATIONS = "applications"


class Blocked(NamedTuple):
    """Why some asks may not start together, however much room the nodes have."""

    kind: Literal["queue", "user", "group", "order"]
    """Whose bound it is. `order` is strict FIFO."""
    name: str
    """Of the queue, user or group; for `order`, of the application that goes first."""
    queue: Queue
    resource: str = ""
    """`applications` if the bound is on their number."""
    needed: int = 0
    used: int = 0
    limit: int = 0
    asks: tuple[Ask, ...] = ()
    demand: Resources = {}
    account: Account | None = None
    of_several: bool = False
    """The asks were tried as other flavours too, and quota stopped each."""

    @property
    def never(self) -> bool:
        """The asks would not pass even if nothing else were running."""
        return self.needed > self.limit

    @property
    def frees_by_itself(self) -> bool:
        """It is a bound on a resource, which the end of any pod under it brings nearer."""
        return self.kind != "order" and not self.never and self.resource != APPLICATIONS

    def has_cleared(self) -> bool:
        """Whether this one bound on a resource would now let the asks pass."""
        return self.account is not None and not _check(self.account, self.demand, 0, self.asks)

    @property
    def message(self) -> str:
        """Leaves out what is used, so that a waiting pod's condition need not be rewritten."""
        if self.of_several:
            own = self._replace(of_several=False).message
            return f"{own}, and no other model or flavour has quota for it"
        queue, name = f"queue {self.queue.path}", printable(self.name)
        if self.kind == "order":
            return f"{queue} is strict FIFO, and application {name} goes first"
        if self.kind == "queue" and self.queue.unknown_limit:
            return f"the quota of {queue} is unknown: {self.queue.unknown_limit}"
        who = queue if self.kind == "queue" else f"{self.kind} {name} in {queue}"
        bound = "maximum" if self.kind == "queue" else "limit"
        if self.resource == APPLICATIONS:
            return f"over quota: {who} is at its {bound} of {self.limit} running applications"
        needed, limit = show(self.resource, self.needed), show(self.resource, self.limit)
        if self.kind == "queue" and (kept := self.queue.max.get(self.resource, 0) - self.limit) > 0:
            whose = f"{queue}'s maximum" if self.queue.parent else "the cluster"
            return (
                f"over quota: {needed} more {self.resource} would pass the {limit} that {whose} "
                f"leaves beside the {show(self.resource, kept)} that other queues never lend"
            )
        if self.never:
            return f"over quota: needs {needed} {self.resource}, but {who} has a {bound} of {limit}"
        past = f"past its {bound} of {limit}"
        return f"over quota: {needed} more {self.resource} would take {who} {past}"


def charge(ask: Ask) -> None:
    """Count an ask as placed. `uncharge` undoes exactly this."""
    assert not ask.charged, ask
    ask.charged = True
    application = ask.application
    amounts = ask.resources.items()
    for used in application.usages:
        for name, amount in amounts:
            used[name] = used.get(name, 0) + amount
    application.charged += 1
    if application.charged == 1:
        _count(application, 1)
    if ask.preempted:
        _add_preempting(ask, 1)


def uncharge(ask: Ask) -> None:
    assert ask.charged, ask
    ask.charged = False
    application = ask.application
    amounts = ask.resources.items()
    for used in application.usages:
        for name, amount in amounts:
            used[name] -= amount
    application.charged -= 1
    if not application.charged:
        _count(application, -1)
    if ask.preempted:
        _add_preempting(ask, -1)


def set_preempted(ask: Ask, preempted: bool) -> None:
    """A preempted pod uses its quota until it is gone, but no longer counts toward a guarantee."""
    if ask.charged and preempted != ask.preempted:
        _add_preempting(ask, 1 if preempted else -1)
    ask.preempted = preempted


def _add_preempting(ask: Ask, sign: int) -> None:
    for queue in ask.application.queue.lineage:
        add(queue.preempting, ask.resources, sign)


def _count(application: Application, step: int) -> None:
    for account in application.accounts:
        if not (application.keeps_place and account.kind == "queue"):
            account.applications += step


def set_keeps_place(application: Application, keeps_place: bool) -> None:
    if keeps_place != application.keeps_place and not application.charged:
        for queue in application.queue.lineage:
            queue.account.applications += 1 if keeps_place else -1
    application.keeps_place = keeps_place


def demand_of(asks: Sequence[Ask]) -> Resources:
    """What the asks would add to the present charges."""
    if len(asks) == 1 and not asks[0].charged:
        return asks[0].resources
    return total_of(ask.resources for ask in asks if not ask.charged)


def find_blocked(asks: Sequence[Ask]) -> Blocked | None:
    """The first bound that the asks would pass together, or one that they could never meet."""
    application = asks[0].application
    if len(asks) > 1 and any(ask.application is not application for ask in asks):
        return _find_blocked_across(asks)
    found = None
    if application.bounded and not asks[0].admitted:
        demand = demand_of(asks)
        for account in application.bounded:
            newcomers = 0 if application.counts_against(account) else 1
            blocked = _check(account, demand, newcomers, asks)
            if blocked and blocked.never:
                return blocked
            found = found or blocked
    return found


def find_blocked_with(asks: Sequence[Ask], rest: Resources) -> Blocked | None:
    """The bound that admits these asks, but not the `rest` of their gang's declared total."""
    demand = total_of([rest, demand_of(asks)])
    only = {name: demand[name] for name in rest}
    bounded = asks[0].application.bounded if asks and not asks[0].admitted else ()
    found = filter(None, (_check(account, only, 0, asks) for account in bounded))
    blocked = max(found, key=lambda each: each.never, default=None)
    return blocked._replace(demand=demand) if blocked else None


def _find_blocked_across(asks: Sequence[Ask]) -> Blocked | None:
    """A PodGroup's members may belong to several applications, and so to several accounts."""
    by_account: dict[Account, list[Ask]] = {}
    for ask in asks:
        for account in () if ask.admitted else ask.application.bounded:
            by_account.setdefault(account, []).append(ask)
    found = []
    for account, own in by_account.items():
        applications = {ask.application for ask in own}
        newcomers = sum(not each.counts_against(account) for each in applications)
        if blocked := _check(account, demand_of(own), newcomers, own):
            found.append(blocked._replace(asks=tuple(asks)))
    return min(found, key=lambda each: (not each.never, each.kind == "queue"), default=None)


def _check(
    account: Account, demand: Resources, newcomers: int, asks: Sequence[Ask]
) -> Blocked | None:
    figures = None
    if newcomers and 0 < account.max_applications < account.applications + newcomers:
        figures = APPLICATIONS, newcomers, account.applications, account.max_applications
    for name in account.max:
        needed = demand.get(name)
        if needed:
            used, limit = account.standing(name, asks[0].application.queue)
            if needed > limit or (used + needed > limit and not figures):
                figures = name, needed, used, limit
    if figures is None:
        return None
    return Blocked(
        account.kind, account.name, account.queue, *figures, tuple(asks), demand, account
    )


def easing(account: Account, leaf: Queue) -> Callable[[], bool]:
    """A test of whether the account has more room than now in any flavour."""

    def rooms() -> dict[str, int]:
        figures = {name: account.standing(name, leaf) for name in account.max if "@" in name}
        return {name: most - used for name, (used, most) in figures.items()}

    before = rooms()
    return lambda: any(room > before.get(name, room) for name, room in rooms().items())


def exceeds_max(application: Application, total: Resources) -> Blocked | None:
    """The configured maximum of a queue, if any, that `total` could never fit."""
    for queue in application.queue.lineage[:-1]:
        for name, limit in queue.max.items():
            if total.get(name, 0) > limit:
                used = queue.used.get(name, 0)
                return Blocked("queue", queue.path, queue, name, total[name], used, limit)
    return None


def open_accounts(application: Application) -> None:
    """Find the accounts that the application is charged to, and book what it already uses."""
    lineage = application.queue.lineage
    accounts = [*_limited_accounts(application), *(queue.account for queue in lineage)]
    application.accounts = tuple(accounts)
    application.usages = (application.used, *(account.used for account in accounts))
    find_bounded(application)
    for account in accounts:
        account.members += 1
        if application.counts_against(account):
            account.applications += 1
            add(account.used, application.used)


def find_bounded(application: Application) -> None:
    application.bounded = tuple(
        account for account in application.accounts if account.max or account.max_applications
    )


def close_accounts(application: Application) -> None:
    """The inverse of `open_accounts`."""
    for account in application.accounts:
        account.members -= 1
        if application.counts_against(account):
            account.applications -= 1
            add(account.used, application.used, -1)
        if account.kind != "queue" and not account.members:
            del account.queue.limited[account.kind, account.name]
    application.accounts = application.bounded = ()


def _limited_accounts(application: Application) -> list[Account]:
    user = application.user
    levels = [
        (queue, queue.spec.limits)
        for queue in application.queue.lineage
        if queue.spec and queue.spec.limits
    ]
    if not levels:
        return []
    # Validation puts `*` after the names, so the first match is the most specific.
    matching = (
        name
        for _, limits in levels
        for limit in limits
        for name in limit.groups
        if name == EVERYONE or name in user.groups
    )
    group = next(matching, None)
    accounts = []
    for queue, limits in levels:
        for limit in limits:
            if user.name in limit.users or EVERYONE in limit.users:
                accounts.append(_account(queue, "user", user.name, limit))
                break
        for limit in limits:
            if group is not None and group in limit.groups:
                accounts.append(_account(queue, "group", group, limit))
    return accounts


def _account(queue: Queue, kind: AccountKind, name: str, limit: Limit) -> Account:
    account = queue.limited.get((kind, name))
    if account is None:
        account = queue.limited[kind, name] = Account(kind, name, queue)
        account.max = to_kubernetes(limit.max_resources)
        account.max_applications = limit.max_applications
    return account
