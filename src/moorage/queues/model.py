"""The things in a queue tree. Others read them; only this package changes them."""

from collections.abc import Iterable, Iterator, Mapping
from enum import StrEnum
from typing import Any, Literal

from moorage.jobs.terms import NO_TERMS
from moorage.objects.pod import Pod
from moorage.objects.resources import MAX_AMOUNT, Resources
from moorage.queues.access import User
from moorage.queues.config import QueueSpec, Quota, Template
from moorage.queues.flavors import Choice, Group
from moorage.queues.meter import Meter
from moorage.queues.properties import Properties
from moorage.queues.ranking import Rank, Ranking

AccountKind = Literal["queue", "user", "group"]
_NOTHING: Resources = {}


class State(StrEnum):
    """An application's state, under YuniKorn's name."""

    ACCEPTED = "Accepted"
    RUNNING = "Running"
    COMPLETING = "Completing"
    COMPLETED = "Completed"
    FAILING = "Failing"
    FAILED = "Failed"


class Account:
    """What a queue's subtree uses, or one user or group within it, and the bounds on that."""

    __slots__ = (
        "applications",
        "kind",
        "max",
        "max_applications",
        "members",
        "name",
        "queue",
        "used",
        "waiting",
    )

    def __init__(self, kind: AccountKind, name: str, queue: "Queue") -> None:
        self.kind = kind
        self.name = name
        self.queue = queue
        self.max: Resources = {}
        self.max_applications = 0
        self.used: dict[str, int] = {}
        self.applications = 0
        """How many count against `max_applications`."""
        self.members = 0
        """How many applications are charged here, so that an idle user's account can go."""
        self.waiting: dict[Any, Bucket] = {}
        """The asks that these bounds hold back."""

    def standing(self, name: str, leaf: "Queue") -> tuple[int, int]:
        """What is used of a bounded resource, and the bound, for a pod of this leaf.

        What other queues never lend is left out of both.
        """
        used, most = self.used.get(name, 0), self.max[name]
        if not self.queue.keepers or self.kind != "queue":
            return used, most
        path = leaf.lineage[: len(leaf.lineage) - len(self.queue.lineage) + 1]
        others = (each for queue in path for each in queue.keepers if each not in path)
        kept, idle = _withheld(others, name)
        if self.queue.parent is None and not idle:
            return used, MAX_AMOUNT  # root's bound is the cluster's size, which the nodes enforce
        return used + idle - kept, most - kept


def _withheld(queues: Iterable["Queue"], name: str) -> tuple[int, int]:
    """How much these queues never lend, and how much of that is idle."""
    kept = idle = 0
    for queue in queues:
        own, below = queue.kept.get(name, 0), _withheld(queue.keepers, name)
        kept += max(own, below[0])
        idle += max(own - queue.used.get(name, 0), below[1])
    return kept, idle


class Queue:
    """A node of the tree: its configuration, its use, and the order of what waits below it."""

    __slots__ = (
        "account",
        "applications",
        "children",
        "denominators",
        "draining",
        "flavors",
        "guaranteed",
        "head",
        "is_leaf",
        "keepers",
        "kept",
        "limited",
        "line",
        "lineage",
        "meter",
        "namespace",
        "offered",
        "over_since",
        "parent",
        "path",
        "pending",
        "preempting",
        "priorities",
        "priority",
        "properties",
        "serial",
        "spec",
        "template",
        "template_quota",
        "unknown_limit",
        "written_properties",
    )

    def __init__(self, path: str, parent: "Queue | None", is_leaf: bool, serial: int) -> None:
        self.path = path
        self.parent = parent
        self.lineage: tuple[Queue, ...] = (self, *parent.lineage) if parent else (self,)
        """This queue, then its ancestors up to root."""
        self.is_leaf = is_leaf
        self.serial = serial
        self.children: dict[str, Queue] = {}
        self.applications: dict[str, Application] = {}

        self.spec: QueueSpec | None = None
        """None for a dynamic queue."""
        self.draining = False
        self.written_properties: Mapping[str, str] = {}
        self.properties = Properties()
        self.template: Template | None = None
        """For the dynamic queues below."""
        self.template_quota = Quota()
        """What its template gives a dynamic leaf, before any namespace's annotations."""
        self.namespace = ""
        """Whose annotations give a dynamic leaf its quota."""
        self.unknown_limit = ""
        """Why those cannot be read. Until they can, its maximum is no pods."""

        self.guaranteed: Resources = {}
        self.kept: Resources = {}
        """The part of that which it never lends."""
        self.keepers: dict[Queue, None] = {}
        """The children that keep something, themselves or further down."""
        self.flavors: tuple[Group, ...] = ()
        self.account = Account("queue", path, self)
        self.limited: dict[tuple[AccountKind, str], Account] = {}
        """The accounts of the users and groups that this queue's limits apply to."""
        self.preempting: dict[str, int] = {}
        """The part of what is used that is on its way out."""
        self.over_since: float | None = None

        self.pending = 0
        """The sum of all amounts pending. More in every resource gives a larger sum."""
        self.priorities: dict[int, int] = {}
        """How many children or applications have each priority."""
        self.priority: int | None = None
        """None while nothing is pending."""
        self.denominators: Resources = {}
        self.meter: Meter | None = None
        """Its past use, if it and its siblings take turns by that."""
        self.offered: Ranking[Any] = Ranking()
        """The children, or a leaf's applications, that have an ask on offer."""
        self.head: tuple[Ask, bool] | None = None
        """While it has one on offer: its next ask, and whether a guarantee covers that."""
        self.line: Ranking[Application] = Ranking()
        """Under strict FIFO, the applications that hold back later ones."""

    def __repr__(self) -> str:
        return f"<Queue {self.path}>"

    @property
    def max(self) -> Resources:
        return self.account.max

    @property
    def used(self) -> Resources:
        return self.account.used

    def staying(self, name: str) -> int:
        """How much of a resource is used by pods that are not being preempted."""
        return self.account.used.get(name, 0) - self.preempting.get(name, 0)

    def walk(self) -> Iterator["Queue"]:
        """This queue and its descendants, parents first."""
        yield self
        for child in self.children.values():
            yield from child.walk()

    def admits(self, user: User) -> bool:
        return any(
            queue.spec and (queue.spec.submit_acl.admits(user) or queue.spec.admin_acl.admits(user))
            for queue in self.lineage
        )


class Application:
    """The pods of one namespace that share an application id, a user and a queue."""

    __slots__ = (
        "accounts",
        "asks",
        "behind",
        "bounded",
        "buckets",
        "charged",
        "id",
        "in_line",
        "keeps_place",
        "meters",
        "name",
        "namespace",
        "offered",
        "originator",
        "placed",
        "priorities",
        "priority",
        "queue",
        "serial",
        "share",
        "since",
        "state",
        "submitted",
        "usages",
        "used",
        "user",
    )

    def __init__(
        self,
        id_: str,
        name: str,
        queue: Queue,
        user: User,
        originator: Pod,
        serial: int,
        now: float,
    ) -> None:
        self.id = id_
        """Unlike any other application's, in any namespace."""
        self.name = name
        """The id that its pods give."""
        self.namespace = originator.namespace
        self.queue = queue
        self.user = user
        self.originator = originator
        """The first pod seen, which fixed the queue and the user. It may be gone."""
        self.serial = serial
        self.submitted = originator.created
        self.state = State.ACCEPTED
        self.since = now
        """When the state last changed."""
        self.asks: dict[Ask, None] = {}

        self.used: dict[str, int] = {}
        self.charged = 0
        self.placed = 0
        self.keeps_place = False
        """Keeps its place among the queue's `maxapplications`, even between two of its pods."""
        self.accounts: tuple[Account, ...] = ()
        self.bounded: tuple[Account, ...] = ()
        """The accounts that have a bound, users and groups first."""
        self.usages: tuple[dict[str, int], ...] = ()
        """Its own `used` and that of each account."""
        self.share: Meter | None = None
        """Its user's past use, if the leaf's users take turns by that."""
        self.meters: tuple[Meter, ...] = ()
        """That one, and those of its queues."""

        self.priorities: dict[int, int] = {}
        """How many pending asks have each priority."""
        self.priority: int | None = None
        self.offered: Ranking[Ask] = Ranking()
        self.in_line = 0
        """How many of its asks hold back later applications under strict FIFO."""
        self.behind: dict[Ask, None] = {}
        """Its asks that strict FIFO holds back."""
        self.buckets: dict[Bucket, Ranking[Ask]] = {}
        """Its asks that quota holds back."""

    def __repr__(self) -> str:
        return f"<Application {self.id} in {self.queue.path}>"

    def counts_against(self, account: Account) -> bool:
        return self.charged > 0 or (self.keeps_place and account.kind == "queue")


class Ask:
    """A pod in the tree, whether it is pending or placed."""

    __slots__ = (
        "admitted",
        "application",
        "blocked_with",
        "bucket",
        "charged",
        "claimed",
        "classes",
        "confined",
        "created",
        "flavors",
        "hopeless",
        "in_line",
        "job_requests",
        "metered",
        "next_for",
        "out_of_line",
        "owner",
        "pending",
        "pinned",
        "placed_at",
        "placeholder",
        "pod",
        "preempted",
        "preemptible",
        "priority",
        "rank",
        "requests",
        "resources",
        "terms",
    )

    def __init__(
        self, pod: Pod, application: Application, resources: Resources, serial: int
    ) -> None:
        self.pod = pod
        self.application = application
        self.requests = resources
        """The pod's own, and the devices of `claimed`."""
        self.claimed: Resources = _NOTHING
        self.flavors: Choice = ()
        self.confined = False
        """Whether it must go to the nodes of its `flavors`."""
        self.classes: Choice = ()
        """Flavours that it has wherever it runs."""
        self.resources = resources
        """What it is charged: `requests`, and those again under its flavours' names."""
        self.job_requests: Resources = _NOTHING
        """Those of its whole gang, while it is on offer for them all."""
        self.terms = NO_TERMS
        """Its job's, with what its queue adds."""
        self.admitted = False
        """Another system gave it its quota, so ours neither holds it back nor evicts for it."""
        self.priority = pod.spec.priority or 0
        self.created = pod.created
        self.rank: Rank = (-self.priority, self.created, serial)
        self.pinned = ""
        """The node of a DaemonSet's pod."""
        self.preemptible = True
        """False if the pod opted out, which moves it to the back of the line of victims."""
        self.placeholder = False
        self.owner: Any = None
        """For the caller's own use."""

        self.charged = False
        self.placed_at: float | None = None
        """When its charge was committed."""
        self.metered: Resources | None = None
        """What its application's meters count it as running with."""
        self.preempted = False
        self.pending = False
        self.hopeless = False
        self.out_of_line = False
        """Held by a limit that does not concern the applications behind it."""
        self.in_line = False
        self.bucket: Bucket | None = None
        self.blocked_with: tuple[Ask, ...] = ()
        self.next_for: Account | None = None
        """The account that has offered it as the best of its blocked asks."""

    def __repr__(self) -> str:
        return f"<Ask {self.pod.key}>"

    @property
    def may_preempt(self) -> bool:
        return self.pod.spec.preemption_policy != "Never"

    @property
    def preemption_delay(self) -> float:
        return max(self.application.queue.properties.preemption_delay, self.terms.preemption_delay)

    @property
    def is_originator(self) -> bool:
        first, own = self.application.originator.metadata, self.pod.metadata
        return own.uid == first.uid and own.name == first.name and own.namespace == first.namespace

    @property
    def protected_until(self) -> float:
        """The end of its own or its queue's minimum run time."""
        started = self.pod.status.start_time
        start = started.timestamp() if started else self.placed_at or 0.0
        min_run_time = max(self.application.queue.properties.min_run_time, self.terms.min_run_time)
        return start + min_run_time if min_run_time else float("-inf")


# The leaf, what is needed of each bounded resource, how many applications would start, and whose
# past use ranks them.
_Need = tuple[Queue, tuple[tuple[str, int], ...], int, Meter | None]


class Bucket:
    """Blocked asks of one leaf that need the same of an account, so one test serves them all."""

    __slots__ = ("account", "applications", "need")

    def __init__(self, account: Account, need: _Need) -> None:
        self.account = account
        self.need = need
        self.applications: Ranking[Application] = Ranking()

    def fits(self) -> bool:
        account = self.account
        leaf, amounts, newcomers, _ = self.need
        if newcomers and account.applications + newcomers > account.max_applications:
            return False
        for name, amount in amounts:
            used, most = account.standing(name, leaf)
            if used + amount > most:
                return False
        return True

    def first(self) -> Ask:
        return self.applications.first().buckets[self].first()
