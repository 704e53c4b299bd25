"""Users, and the ACLs and filters that name them."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from moorage.objects.patterns import Pattern

USER_NAME = re.compile(r"[_a-zA-Z][a-zA-Z0-9:#/_.@-]*[$]?")
GROUP_NAME = re.compile(r"[_a-zA-Z][a-zA-Z0-9:_.-]*")
EVERYONE = "*"


class User(NamedTuple):
    name: str
    groups: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Acl:
    text: str = ""
    users: frozenset[str] = frozenset()
    groups: frozenset[str] = frozenset()
    everyone: bool = False

    def admits(self, user: User) -> bool:
        return self.everyone or user.name in self.users or not self.groups.isdisjoint(user.groups)


def parse_acl(text: str) -> tuple[Acl, list[str]]:
    """Return the ACL and the names in it that can match nobody, or raise ValueError."""
    if text.strip() == EVERYONE:
        return Acl(text, everyone=True), []
    if text.count(" ") > 1 or len(text.split()) > 2:
        raise ValueError(
            f"{text[:80]!r} has more than one space; write users, one space, then groups, "
            'like "sue,bob dev"'
        )
    user_list, _, group_list = text.partition(" ")
    if EVERYONE in (user_list, group_list):
        return Acl(text, everyone=True), []
    users, groups = user_list.split(","), group_list.split(",")
    valid_users = frozenset(filter(USER_NAME.fullmatch, users))
    valid_groups = frozenset(filter(GROUP_NAME.fullmatch, groups))
    dropped = [name for name in users if name and name not in valid_users]
    dropped += [name for name in groups if name and name not in valid_groups]
    return Acl(text, valid_users, valid_groups), dropped


@dataclass(frozen=True, slots=True)
class Names:
    """A filter's list: exact names, or one unanchored regular expression."""

    entries: tuple[str, ...] = ()
    exact: frozenset[str] = frozenset()
    pattern: Pattern | None = None

    def matches(self, name: str) -> bool:
        return name in self.exact or bool(self.pattern and self.pattern.search(name))


@dataclass(frozen=True, slots=True)
class Filter:
    """Says for which users a placement rule runs."""

    deny: bool = False
    users: Names = Names()
    groups: Names = Names()

    def passes(self, user: User) -> bool:
        matched = (
            not (self.users.entries or self.groups.entries)
            or self.users.matches(user.name)
            or any(map(self.groups.matches, user.groups))
        )
        return matched != self.deny
