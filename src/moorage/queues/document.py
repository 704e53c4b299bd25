"""Reads `queues.yaml`. What one value can get wrong is found here; the rest in `validation`."""

import hashlib
import re
from collections.abc import Iterable
from dataclasses import replace

from moorage.framework.settings import NodeSort
from moorage.objects.documents import Limits, compose_documents
from moorage.objects.errors import InputError, printable
from moorage.objects.patterns import compile_pattern
from moorage.objects.resources import Resources
from moorage.objects.text import decode_text
from moorage.queues.access import EVERYONE, GROUP_NAME, USER_NAME, Acl, Filter, Names, parse_acl
from moorage.queues.config import (
    DEFAULT_PARTITION,
    MAX_QUEUE_DEPTH,
    QUEUE_NAME,
    QUEUE_NAME_RULE,
    RECOVERY,
    ROOT,
    Limit,
    Partition,
    QueueConfig,
    QueueSpec,
    Quota,
    Rule,
    Template,
)
from moorage.queues.fields import Field, Problems
from moorage.queues.flavors import DEFAULT_MODEL_LABEL, MODEL_LABEL, plain
from moorage.queues.lending import LENDING_LIMIT, kept_by
from moorage.queues.properties import REFUSED_IF_BAD, trap_in
from moorage.queues.resources import as_maximum, parse_queue_quantity, unless_zero
from moorage.queues.validation import check_partition, queue_place

# The webhook must refuse a bad document before the API server stops waiting and accepts it, so
# these keep the costliest one to a few seconds.
MAX_DOCUMENT_BYTES = 8 * 2**20
_LIMITS = Limits(
    depth=2 * MAX_QUEUE_DEPTH + 16,  # a list and a map for each level, and what surrounds them
    too_deep=f"nested too deeply; queues may be {MAX_QUEUE_DEPTH} levels deep, which is the limit",
    values=100_000,
)
_MOST = {
    "partitions": 100,
    "queues": 10_000,
    "names in ACLs": 100_000,
    "different names of resources and properties": 200,
    "characters of regular expressions": 20_000,
}
_START = re.compile(r"""(?:\s|#.*|---)*+\{?\s*["']?(?:partitions|checksum)["']?\s*:""")
_RULES = ("provided", "user", "tag", "fixed")
_TAGS = ("namespace", "namespace.parentqueue")
_REGEX_CHARACTERS = frozenset("^$*+?()[{}|")
_BEYOND_ASCII = re.compile(r"[^\0-\x7f]|\\[pP]|\\x\{")
_CHECKSUM_ENTRY = re.compile(r"checksum: .{64}\n?")
_MISTAKEN_NAMES = {
    "cpu": "vcore",
    "cpus": "vcore",
    "vcores": "vcore",
    "mem": "memory",
    "gpu": "nvidia.com/gpu or the like",
    "storage": "ephemeral-storage",
}
_BUILT_IN_NAMES = ("vcore", "memory", "pods", "ephemeral-storage")


def is_queue_document(text: str) -> bool:
    """Whether it plainly is one and no more, so that only its own limits need apply."""
    start = _START.match(text)
    return start is not None and text.find("\n---", start.end()) < 0


def read_queues(data: bytes | str, source: str) -> QueueConfig:
    """Read and check a queue document. The InputError lists every error, with its line."""
    if len(data) > MAX_DOCUMENT_BYTES:
        raise InputError(f"{source}: larger than the limit of {MAX_DOCUMENT_BYTES >> 20} MiB")
    text = decode_text(data, source)
    documents = compose_documents(text, source, _LIMITS)
    problems = Problems(source, _MOST)
    for later in documents[1:2]:
        problems.warn(later.start_mark.line + 1, "", "only the first YAML document is read")
    document = Field(documents[0] if documents else None, 1, "", "", problems)
    fields = document.fields("partitions", "checksum")
    fields["checksum"].text()
    partitions: dict[str, Partition] = {}
    for entry in fields["partitions"].items():
        problems.spend("partitions", 1)
        partition = _read_partition(entry)
        if partitions.setdefault(partition.name, partition) is not partition:
            entry.error(f"there are two partitions named {printable(partition.name)}; keep one")
    if DEFAULT_PARTITION not in partitions:
        if partitions:
            fields["partitions"].warn("none is named default, so every pod will be rejected")
            partitions[DEFAULT_PARTITION] = Partition(DEFAULT_PARTITION, QueueSpec(ROOT, 1))
        else:
            fields["partitions"].error("there is none; add one named default, with its queues")
    if problems.errors:
        raise InputError(*problems.listed(problems.errors))
    checksum = hashlib.sha256(_CHECKSUM_ENTRY.sub("", text).encode()).hexdigest().upper()
    warnings = tuple(problems.listed(problems.warnings))
    return QueueConfig(tuple(partitions.values()), text, checksum, warnings, source=source)


def _read_partition(entry: Field) -> Partition:
    name = entry.peek("name").lower() or DEFAULT_PARTITION
    fields = entry.at(f"partition {printable(name)}").fields(
        "name",
        "queues",
        "placementrules",
        "limits",
        "preemption",
        "nodesortpolicy",
        "usergroupresolver",
    )
    fields["name"].text()
    root = _QueueReader(name).read_root(fields["queues"])
    limits = _read_limits(fields["limits"])
    if limits and root.limits and limits != root.limits:
        fields["limits"].error("differ from the limits of root; keep only one of the two")
    preemption = fields["preemption"].fields("enabled", "quotapreemptionenabled")
    resolver = fields["usergroupresolver"].fields("type")["type"]
    if resolver.text() in ("os", "ldap"):
        resolver.warn("groups are not looked up; they come from each pod's user.info annotation")
    rules = [
        _read_rule(each.at(f"{fields['name'].place}: placement rule {n}"))
        for n, each in enumerate(fields["placementrules"].items(), 1)
    ]
    partition = Partition(
        name,
        replace(root, limits=root.limits or limits),
        tuple(rules),
        preemption["enabled"].boolean(default=True),
        preemption["quotapreemptionenabled"].boolean(),
        _read_node_sort(fields["nodesortpolicy"]),
        root.properties.get(MODEL_LABEL) or DEFAULT_MODEL_LABEL,
    )
    check_partition(partition, entry.problems)
    return partition


def _read_node_sort(policy: Field) -> NodeSort | None:
    fields = policy.fields("type", "resourceweights")
    type_ = fields["type"].text()
    if type_ not in ("", "fair", "binpacking"):
        fields["type"].error(f"{type_[:40]!r} is neither fair nor binpacking")
    weights = {}
    for name, entry in _named_entries(fields["resourceweights"]):
        weight = float(entry.number())
        if weight < 0:
            entry.error("a weight cannot be negative")
        _warn_of_name(name, entry)
        if name != "cpu":
            weights["cpu" if name == "vcore" else name] = weight
    if not (type_ or weights):
        return None
    return NodeSort(type_ or "fair", weights or {"cpu": 1.0, "memory": 1.0})


class _QueueReader:
    def __init__(self, partition: str) -> None:
        self._partition = partition

    def read_root(self, queues: Field) -> QueueSpec:
        if not queues:
            queues.error("is missing; list at least the queue root")
        entries = queues.items()
        if len(entries) == 1 and entries[0].peek("name").lower() == ROOT:
            return self._read(entries[0], ROOT)
        return QueueSpec(ROOT, queues.line, children=self._read_children(entries, ROOT))

    def _read_children(self, entries: list[Field], parent: str) -> tuple[QueueSpec, ...]:
        children: list[QueueSpec] = []
        lines: dict[str, int] = {}
        if entries:
            entries[0].problems.spend("queues", len(entries))
        for entry in entries:
            name = entry.peek("name")
            path = f"{parent}.{printable(name.lower())}"
            queue = entry.at(queue_place(self._partition, path))
            if not QUEUE_NAME.fullmatch(name):
                queue.error(f"the name {name[:80]!r} is not allowed: {QUEUE_NAME_RULE}")
            elif path in lines:
                queue.error(f"is a duplicate of the queue on line {lines[path]}; rename one")
            elif path == RECOVERY:
                queue.error("this name is reserved for pods that no rule can place")
            elif path.count(".") > MAX_QUEUE_DEPTH:
                queue.error(f"is more than {MAX_QUEUE_DEPTH} levels deep, which is the limit")
            lines.setdefault(path, entry.line)
            children.append(self._read(entry, path))
        return tuple(children)

    def _read(self, entry: Field, path: str) -> QueueSpec:
        fields = entry.at(queue_place(self._partition, path)).fields(
            "name",
            "parent",
            "resources",
            "maxapplications",
            "properties",
            "adminacl",
            "submitacl",
            "childtemplate",
            "queues",
            "limits",
        )
        resources = fields["resources"].fields("guaranteed", "max")
        if path == ROOT:
            if fields["name"].text() != ROOT:
                fields["name"].error("write root in lower case")
            for bound in filter(None, resources.values()):
                bound.error("root is as large as the cluster; set this on its children instead")
        lines = {key: each.line for key, each in resources.items()}
        spec = QueueSpec(
            path,
            entry.line,
            fields["parent"].boolean(),
            _read_quota(resources, fields),
            _read_properties(fields["properties"]),
            _read_acl(fields["adminacl"]),
            _read_acl(fields["submitacl"]),
            _read_template(fields["childtemplate"]),
            _read_limits(fields["limits"]),
            self._read_children(fields["queues"].items(), path),
            lines | {"maxapplications": fields["maxapplications"].line},
        )
        if path != ROOT and MODEL_LABEL in spec.properties:
            fields["properties"].warn(f"{MODEL_LABEL} counts only on root")
        if spec.is_leaf and spec.template:
            fields["childtemplate"].warn("has no effect on a leaf; add `parent: true`")
        return spec


def _read_quota(resources: dict[str, Field], fields: dict[str, Field]) -> Quota:
    bounds = {key: _read_resources(field) for key, field in resources.items()}
    if bounds["max"] and not as_maximum(bounds["max"]):
        resources["max"].warn("is zero throughout, which counts as no maximum at all")
    guaranteed, kept = unless_zero(bounds["guaranteed"]), {}
    if lending := fields["properties"].entries().get(LENDING_LIMIT):
        try:
            kept = kept_by(_property_text(LENDING_LIMIT, lending), guaranteed)
        except ValueError as error:
            lending.error(str(error))
    return Quota(guaranteed, as_maximum(bounds["max"]), fields["maxapplications"].count(), kept)


def _property_text(key: str, entry: Field) -> str:
    if key == LENDING_LIMIT and entry.is_map:
        return ",".join(f"{name}={each.text()}" for name, each in entry.entries().items())
    return entry.text()


def _named_entries(field: Field) -> Iterable[tuple[str, Field]]:
    """Each queue is checked against every name that its ancestors use, so names are limited."""
    entries, names = field.entries(), field.problems.names
    if new := entries.keys() - names:
        field.problems.spend("different names of resources and properties", len(new))
        names |= new
    return entries.items()


def _read_resources(resources: Field) -> Resources:
    amounts = {}
    for name, entry in _named_entries(resources):
        try:
            amounts[name] = parse_queue_quantity(name, entry.text())
        except ValueError as error:
            entry.error(str(error))
            continue
        if name.endswith("@") or name.count("@") > 1:
            entry.error("write one model after the @, like nvidia.com/gpu@H100")
        _warn_of_name(plain(name), entry)
        if name == "memory" and 0 < amounts[name] < 2**20:
            entry.warn(f"is {amounts[name]} bytes; add a unit such as Mi or Gi")
    return amounts


def _warn_of_name(name: str, entry: Field) -> None:
    if name not in _BUILT_IN_NAMES and "/" not in name and not name.startswith("hugepages-"):
        meant = name.lower() if name.lower() in _BUILT_IN_NAMES else None
        meant = _MISTAKEN_NAMES.get(name.lower(), meant)
        hint = f"; write {meant}" if meant else ""
        entry.warn(f"has no effect, since no pod's request is counted under this name{hint}")


def _read_properties(properties: Field) -> dict[str, str]:
    written = {}
    for key, entry in _named_entries(properties):
        written[key] = _property_text(key, entry)
        if trap := trap_in(key, written[key]):
            (entry.error if key in REFUSED_IF_BAD else entry.warn)(trap)
    return written


def _read_acl(field: Field) -> Acl:
    if not field:
        return Acl()
    field.problems.spend("names in ACLs", field.text().count(",") + 1)
    try:
        acl, dropped = parse_acl(field.text())
    except ValueError as error:
        field.error(str(error))
        return Acl()
    for name in dropped:
        field.warn(f"{name[:80]!r} is not a valid name, and matches nobody")
    return acl


def _read_template(template: Field) -> Template | None:
    if not template:
        return None
    fields = template.fields("maxapplications", "properties", "resources")
    quota = _read_quota(fields["resources"].fields("guaranteed", "max"), fields)
    found = Template(quota, _read_properties(fields["properties"]))
    return None if found == Template() else found


def _read_limits(limits: Field) -> tuple[Limit, ...]:
    found = []
    for entry in limits.items():
        fields = entry.fields("limit", "users", "groups", "maxresources", "maxapplications")
        errors_before = len(entry.problems.errors)
        limit = Limit(
            fields["limit"].text(),
            _read_limit_names(fields["users"], USER_NAME),
            _read_limit_names(fields["groups"], GROUP_NAME),
            _read_resources(fields["maxresources"]),
            fields["maxapplications"].count(),
            entry.line,
        )
        found.append(limit)
        if len(entry.problems.errors) > errors_before:
            continue  # what is missing below would only be what could not be read
        if not (limit.users or limit.groups):
            entry.error("a limit needs `users` or `groups`")
        if limit.max_resources and not any(limit.max_resources.values()):
            fields["maxresources"].error("needs at least one amount above zero")
        elif not (limit.max_resources or limit.max_applications):
            entry.error("a limit needs `maxresources`, or `maxapplications` above zero")
    return tuple(found)


def _read_limit_names(names: Field, valid: re.Pattern[str]) -> tuple[str, ...]:
    found = []
    for entry in names.items():
        found.append(name := entry.text())
        if name != EVERYONE and not valid.fullmatch(name):
            entry.error(f'{name[:80]!r} is neither a valid name nor "*"')
    return tuple(found)


def _read_rule(entry: Field) -> Rule:
    fields = entry.fields("name", "create", "value", "parent", "filter")
    name, value = fields["name"].text().lower(), fields["value"].text().lower()
    if name not in _RULES:
        fields["name"].error(f"unknown rule {name[:40]!r}; the rules are {', '.join(_RULES)}")
    elif name in ("tag", "fixed") and not value:
        fields["value"].error(f"a {name} rule needs a value")
    elif name == "tag" and value not in _TAGS:
        fields["value"].warn(f"this rule never matches; the tags are {' and '.join(_TAGS)}")
    elif name == "fixed" and not all(map(QUEUE_NAME.fullmatch, value.split("."))):
        fields["value"].error(f"{value[:80]!r} is not a queue's path: {QUEUE_NAME_RULE}")
    parent = _read_rule(fields["parent"]) if fields["parent"] else None
    create = fields["create"].boolean()
    return Rule(name, create, value, parent, _read_filter(fields["filter"]), entry.line)


def _read_filter(entry: Field) -> Filter:
    fields = entry.fields("type", "users", "groups")
    type_ = fields["type"].text()
    if type_.lower() not in ("", "allow", "deny"):
        fields["type"].error(f"{type_[:40]!r} is neither allow nor deny")
    elif type_.lower() == "deny" and type_ != "deny":
        fields["type"].warn(f"{type_} denies here, but YuniKorn takes it for allow; write deny")
    return Filter(
        type_.lower() == "deny",
        _read_filter_names(fields["users"], USER_NAME),
        _read_filter_names(fields["groups"], GROUP_NAME),
    )


def _read_filter_names(names: Field, valid: re.Pattern[str]) -> Names:
    entries = names.items()
    texts = tuple(entry.text() for entry in entries)
    if len(texts) == 1 and not _REGEX_CHARACTERS.isdisjoint(texts[0]):
        # Compiling a range or a Unicode class beyond ASCII takes milliseconds.
        size = len(texts[0]) + 100 * len(_BEYOND_ASCII.findall(texts[0]))
        names.problems.spend("characters of regular expressions", size)
        try:
            return Names(texts, pattern=compile_pattern(texts[0]))
        except ValueError as error:
            entries[0].error(str(error))
            return Names(texts)
    for entry, text in zip(entries, texts, strict=True):
        if valid.fullmatch(text):
            continue
        if len(texts) == 1:
            entry.error(f"{text[:80]!r} is neither a valid name nor a regular expression")
        else:
            entry.warn(f"{text[:80]!r} matches nobody; a regular expression must stand alone")
    return Names(texts, frozenset(filter(valid.fullmatch, texts)))
