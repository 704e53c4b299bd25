"""The asks on offer, and the asks held back until quota or their turn lets them through.

When a full queue frees room for one pod, each of its thousand blocked asks would fit. Offering them
all would cost a thousand tries per release. So an account with room offers only its best
blocked ask that fits, and the next only when that one has been tried.
"""

from collections.abc import Callable

from moorage.queues import shortest_first
from moorage.queues.accounts import APPLICATIONS, Blocked
from moorage.queues.model import Account, Application, Ask, Bucket, Queue
from moorage.queues.ordering import first_in_turn, rerank, rerank_in, update_line
from moorage.queues.ranking import Rank, Ranking


class Offers:
    """Which asks `QueueTree.next` may choose from."""

    def __init__(self, root: Queue, expected_work: Callable[[Ask], float]) -> None:
        self._root = root
        self.changed: dict[Application, None] = {}
        """Applications whose rank, or whose queues' ranks, may be out of date."""
        self._open: dict[Account, None] = {}
        """Accounts that may have room for a blocked ask, and have none on offer."""
        self._offering: set[Account] = set()
        self._moved: dict[Queue, None] = {}
        """Leaves whose line may have a new head."""
        self._expected_work = expected_work
        """Of the job that an ask stands for, as its `shortest_first.size_of` times seconds."""

    def offer(self, ask: Ask) -> None:
        if ask.blocked_with:
            self._unblock(ask)
        application = ask.application
        if application.queue.properties.shortest_first or ask.rank[:2] != (
            -ask.priority,
            ask.created,
        ):
            ask.rank = self.present_rank(ask)
        application.offered.put(ask, ask.rank)
        self.changed[application] = None

    def present_rank(self, ask: Ask) -> Rank:
        """What is expected of a job changes as others end, so each offer judges it afresh."""
        properties, serial = ask.application.queue.properties, ask.rank[-1]
        if not properties.shortest_first:
            return -ask.priority, ask.created, serial
        later = 0.0 if ask.pinned else shortest_first.delay(self._expected_work(ask))
        return -ask.priority * properties.sort_by_priority, ask.created + later, serial

    def withdraw(self, ask: Ask) -> None:
        application = ask.application
        if ask.blocked_with:
            self._unblock(ask)
        elif ask in application.offered.ranks:
            application.offered.discard(ask)
            self.changed[application] = None
            if account := ask.next_for:
                ask.next_for = None
                self._offering.discard(account)
                self._open[account] = None

    def any(self) -> bool:
        """Bring every rank up to date, and tell whether an ask is on offer."""
        if self._moved:
            self._release_heads()
        if self._open:
            self._rerank()
            self._offer_next()
        self._rerank()
        return bool(self._root.offered.ranks)

    def take(self) -> Ask | None:
        if not self.any():
            return None
        queue = self._root
        while not queue.is_leaf:
            queue = queue.offered.first()
        ask: Ask = queue.offered.first().offered.first()
        self.withdraw(ask)
        return ask

    def _rerank(self) -> None:
        for application in self.changed:
            rerank(application)
        self.changed.clear()

    def block(self, ask: Ask, blocked: Blocked) -> None:
        self.withdraw(ask)
        ask.blocked_with = blocked.asks or (ask,)
        application = ask.application
        if blocked.kind == "order":
            # Whatever kept it out of the line is judged afresh when its turn comes.
            ask.hopeless = False
            application.behind[ask] = None
            self.requeue(ask)
            return
        account = blocked.account or blocked.queue.account
        demand = blocked.demand or {blocked.resource: blocked.needed}
        amounts = tuple((name, demand[name]) for name in account.max if demand.get(name))
        newcomers = blocked.needed if blocked.resource == APPLICATIONS else 0
        need = application.queue, amounts, newcomers, application.share
        bucket = account.waiting.get(need)
        if bucket is None:
            bucket = account.waiting[need] = Bucket(account, need)
        if bucket not in application.buckets:
            application.buckets[bucket] = Ranking()
        application.buckets[bucket].put(ask, ask.rank)
        rerank_in(bucket, application)
        ask.bucket = bucket
        # Holding the line for one of these could stop the very pods that must end first.
        if blocked.never or newcomers or blocked.kind != "queue":
            self._take_out_of_line(ask.blocked_with, True)

    def _unblock(self, ask: Ask) -> None:
        application = ask.application
        if bucket := ask.bucket:
            ask.bucket = None
            asks = application.buckets[bucket]
            asks.discard(ask)
            if asks.ranks:
                rerank_in(bucket, application)
            else:
                del application.buckets[bucket]
                bucket.applications.discard(application)
                if not bucket.applications.ranks:
                    del bucket.account.waiting[bucket.need]
            self._take_out_of_line(ask.blocked_with, False)
        else:
            del application.behind[ask]
        ask.blocked_with = ()

    def _take_out_of_line(self, asks: tuple[Ask, ...], out_of_line: bool) -> None:
        for ask in asks:
            if ask.out_of_line != out_of_line:
                ask.out_of_line = out_of_line
                self.requeue(ask)

    def requeue(self, ask: Ask) -> None:
        """Call when anything changes that decides whether the ask holds back others."""
        queue = ask.application.queue
        if queue.properties.strict_fifo or ask.in_line:
            update_line(ask)
            self._moved[queue] = None

    def freed(self, application: Application) -> None:
        """The application uses less than it did."""
        for account in application.bounded:
            if account.waiting and account not in self._offering:
                self._open[account] = None

    def raised(self, account: Account) -> None:
        """Its maximum may be higher than it was."""
        if account.waiting and account not in self._offering:
            self._open[account] = None

    def started(self, application: Application) -> None:
        """The application now counts as running, so its other asks need no place of their own."""
        for bucket, asks in list(application.buckets.items()):
            if bucket.need[2]:
                for ask in list(asks.ranks):
                    self.offer(ask)

    def release(self, application: Application) -> None:
        """Offer all of its blocked asks, because the bounds that held them have changed."""
        held = [ask for asks in application.buckets.values() for ask in asks.ranks]
        for ask in (*held, *application.behind):
            self.offer(ask)

    def _offer_next(self) -> None:
        for account in self._open:
            fitting = [bucket.first() for bucket in account.waiting.values() if bucket.fits()]
            if fitting:
                best, _ = first_in_turn(fitting, account.queue)
                self.offer(best)
                best.next_for = account
                self._offering.add(account)
        self._open.clear()

    def _release_heads(self) -> None:
        for queue in self._moved:
            if queue.line.ranks:
                for ask in list(queue.line.first().behind):
                    self.offer(ask)
        self._moved.clear()
