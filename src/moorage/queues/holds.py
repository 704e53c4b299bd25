"""The asks on offer, and the asks held back until quota or their turn lets them through.

When a full queue frees room for one pod, each of its thousand held asks would fit. Offering them
all would cost a thousand tries per release. So an account with room sends out one scout, its
best held ask that fits, and sends the next only when that one has been tried.
"""

from moorage.queues.accounts import APPLICATIONS, Blocked
from moorage.queues.model import Account, Application, Ask, Queue
from moorage.queues.ordering import application_rank, first_in_turn, rerank, update_line
from moorage.queues.ranking import Ranking

# The leaf, what is needed of each bounded resource, and how many applications would start.
_Need = tuple[Queue, tuple[tuple[str, int], ...], int]


class Bucket:
    """Held asks of one leaf that need the same of an account, so that one test serves them all."""

    __slots__ = ("account", "applications", "need")

    def __init__(self, account: Account, need: _Need) -> None:
        self.account = account
        self.need = need
        self.applications: Ranking[Application] = Ranking()

    def fits(self) -> bool:
        account = self.account
        _, amounts, newcomers = self.need
        if newcomers and account.applications + newcomers > account.max_applications:
            return False
        return all(account.used.get(name, 0) + n <= account.max[name] for name, n in amounts)

    def first(self) -> Ask:
        return self.applications.first().buckets[self].first()


class Offers:
    def __init__(self, root: Queue) -> None:
        self._root = root
        self.changed: dict[Application, None] = {}
        """Applications whose rank, or whose queues' ranks, may be out of date."""
        self._open: dict[Account, None] = {}
        """Accounts that may have room for a held ask, and no scout out."""
        self._scouting: set[Account] = set()
        self._moved: dict[Queue, None] = {}
        """Leaves whose line may have a new head."""

    def offer(self, ask: Ask) -> None:
        if ask.held_with:
            self._unhold(ask)
        application = ask.application
        application.offered.put(ask, ask.rank)
        self.changed[application] = None

    def withdraw(self, ask: Ask) -> None:
        application = ask.application
        if ask.held_with:
            self._unhold(ask)
        elif ask in application.offered.ranks:
            application.offered.discard(ask)
            self.changed[application] = None
            if account := ask.scouts_for:
                ask.scouts_for = None
                self._scouting.discard(account)
                self._open[account] = None

    def any(self) -> bool:
        """Bring every rank up to date, and tell whether an ask is on offer."""
        if self._moved:
            self._release_heads()
        if self._open:
            self._rerank()
            self._send_scouts()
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

    def hold(self, ask: Ask, blocked: Blocked) -> None:
        self.withdraw(ask)
        ask.held_with = blocked.asks or (ask,)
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
        need = application.queue, amounts, newcomers
        bucket = account.waiting.get(need)
        if bucket is None:
            bucket = account.waiting[need] = Bucket(account, need)
        if bucket not in application.buckets:
            application.buckets[bucket] = Ranking()
            bucket.applications.put(application, application_rank(application))
        application.buckets[bucket].put(ask, ask.rank)
        ask.bucket = bucket
        # Holding the line for one of these could stop the very pods that must end first.
        if blocked.never or newcomers or blocked.kind != "queue":
            self._excuse(ask.held_with, True)

    def _unhold(self, ask: Ask) -> None:
        application = ask.application
        if bucket := ask.bucket:
            ask.bucket = None
            asks = application.buckets[bucket]
            asks.discard(ask)
            if not asks.ranks:
                del application.buckets[bucket]
                bucket.applications.discard(application)
                if not bucket.applications.ranks:
                    del bucket.account.waiting[bucket.need]
            self._excuse(ask.held_with, False)
        else:
            del application.behind[ask]
        ask.held_with = ()

    def _excuse(self, asks: tuple[Ask, ...], excused: bool) -> None:
        for ask in asks:
            if ask.excused != excused:
                ask.excused = excused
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
            if account.waiting and account not in self._scouting:
                self._open[account] = None

    def started(self, application: Application) -> None:
        """The application now counts as running, so its other asks need no place of their own."""
        for bucket, asks in list(application.buckets.items()):
            if bucket.need[2]:
                for ask in list(asks.ranks):
                    self.offer(ask)

    def release(self, application: Application) -> None:
        """Offer all of its held asks, because the bounds that held them have changed."""
        held = [ask for asks in application.buckets.values() for ask in asks.ranks]
        for ask in (*held, *application.behind):
            self.offer(ask)

    def _send_scouts(self) -> None:
        for account in self._open:
            fitting = [bucket.first() for bucket in account.waiting.values() if bucket.fits()]
            if fitting:
                scout, _ = first_in_turn(fitting, account.queue)
                self.offer(scout)
                scout.scouts_for = account
                self._scouting.add(account)
        self._open.clear()

    def _release_heads(self) -> None:
        for queue in self._moved:
            if queue.line.ranks:
                for ask in list(queue.line.first().behind):
                    self.offer(ask)
        self._moved.clear()
