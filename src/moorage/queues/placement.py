"""Placement rules: which queue a new application goes to."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from moorage.objects.errors import printable
from moorage.queues.access import User
from moorage.queues.config import MAX_QUEUE_DEPTH, QUEUE_NAME, QUEUE_NAME_RULE, RECOVERY, ROOT, Rule
from moorage.queues.directory import ADMITTED
from moorage.queues.model import Queue

_WITHOUT_RULES = (Rule("provided"),)
_LAST_RESORT = "root.default"


class Rejected(Exception):
    """No queue takes the application. The message says why."""

    def __init__(self, message: str, denied: str = "") -> None:
        super().__init__(message)
        self.denied = denied
        """The first queue that would have, but for its ACL."""


class Submission(NamedTuple):
    user: User
    queue: str
    tags: Mapping[str, str]
    bound: bool
    """The pod already has a node, so it cannot be turned away."""


class _NoResult(Rejected):
    """This rule gives no queue, and the next may be tried."""


def place(submission: Submission, rules: Sequence[Rule], queues: Mapping[str, Queue]) -> str:
    """The path of a leaf that exists or may be created, or raise Rejected."""
    try:
        return _apply_rules(submission, rules, queues)
    except Rejected:
        if submission.bound:
            return RECOVERY
        raise


def _apply_rules(submission: Submission, rules: Sequence[Rule], queues: Mapping[str, Queue]) -> str:
    reasons, denied = [], ""
    for number, rule in enumerate(rules or _WITHOUT_RULES, 1):
        try:
            path = _follow(rule, submission, queues)
            _check_destination(path, submission.user, queues)
        except _NoResult as reason:
            reasons.append(f"rule {number} ({rule.name}): {reason}" if rules else str(reason))
            denied = denied or reason.denied
        else:
            return path
    if _LAST_RESORT in queues:
        try:
            _check_destination(_LAST_RESORT, submission.user, queues)
        except _NoResult as reason:
            reasons.append(str(reason))
            denied = denied or reason.denied
        else:
            return _LAST_RESORT
    raise Rejected(f"no placement rule gives a queue: {'; '.join(reasons)}", denied)


def _follow(rule: Rule, submission: Submission, queues: Mapping[str, Queue]) -> str:
    if not rule.filter.passes(submission.user):
        raise _NoResult(f"its filter leaves out user {printable(submission.user.name)}")
    name = _candidate(rule, submission).lower()
    if rule.is_full_path or (rule.name != "user" and name.startswith("root.")):
        path = name
    else:
        parent = _follow(rule.parent, submission, queues) if rule.parent else ROOT
        if parent in queues and queues[parent].is_leaf:
            raise Rejected(f"a parent rule gives {parent}, which is a leaf")
        path = f"{parent}.{name if rule.name == 'fixed' else name.replace('.', '_dot_')}"
    if path not in queues:
        if path.count(".") > MAX_QUEUE_DEPTH:
            raise Rejected(f"queue {printable(path)} is more than {MAX_QUEUE_DEPTH} levels deep")
        if not all(map(QUEUE_NAME.fullmatch, path.split("."))):
            raise Rejected(f"{printable(path)} is not a valid queue: {QUEUE_NAME_RULE}")
        if not rule.create:
            raise _NoResult(f"queue {path} does not exist")
    return path


def _candidate(rule: Rule, submission: Submission) -> str:
    if rule.name == "fixed":
        return rule.value
    if rule.name == "user":
        return submission.user.name
    if rule.name == "provided":
        if not submission.queue:
            raise _NoResult("the pod names no queue")
        return submission.queue
    if not submission.tags.get(rule.value):
        raise _NoResult(f"the application has no tag {printable(rule.value)}")
    return submission.tags[rule.value]


def _check_destination(path: str, user: User, queues: Mapping[str, Queue]) -> None:
    for reserved in (RECOVERY, ADMITTED):
        if f"{path}.".startswith(f"{reserved}."):
            raise _NoResult(f"queue {reserved} takes no submissions")
    nearest = path
    while nearest not in queues:
        nearest = nearest.rpartition(".")[0]
    queue = queues[nearest]
    if not queue.admits(user):
        raise _NoResult(f"no ACL lets user {printable(user.name)} submit to queue {path}", path)
    if nearest == path:
        if not queue.is_leaf:
            raise _NoResult(f"queue {path} is a parent, and applications go only to leaves")
        if queue.draining:
            raise _NoResult(f"queue {path} is draining")
    elif queue.is_leaf or queue.draining:
        state = "draining" if queue.draining else "a leaf"
        raise Rejected(f"cannot create queue {path}, because {nearest} is {state}")
