"""The queue configuration in force, and the check of a proposed one."""

import re
from dataclasses import replace
from typing import Any

import yaml

from moorage.objects.errors import InputError
from moorage.objects.resources import Resources
from moorage.queues import QueueConfig, QueueTree, read_queues
from moorage.queues.access import Filter, Names
from moorage.queues.config import (
    DEFAULT_PARTITION,
    RECOVERY,
    Limit,
    Partition,
    QueueSpec,
    Quota,
    Rule,
)
from moorage.queues.resources import show
from moorage.web.yunikorn.forms import Json, sparse

_USERS_KEYS = ("Extra", "Properties", "Guaranteed", "Max", "MaxResources", "ResourceWeights")
"""The maps whose keys are the user's own, and so keep their case in YAML."""
_CHECKSUM = re.compile(r"^checksum: *[\"']?([0-9A-Fa-f]{64})", re.MULTILINE)


def idle_tree(partition: Partition) -> QueueTree:
    """The queues of a partition that no pod goes to."""
    return QueueTree(QueueConfig((replace(partition, name=DEFAULT_PARTITION),), "", ""))


def as_json(config: QueueConfig) -> Json:
    return {
        "Partitions": [_partition(each) for each in config.partitions],
        "Checksum": config.checksum,
        **sparse(Extra=dict(config.extra)),
        "DeadlockDetectionEnabled": False,
        "DeadlockTimeoutSeconds": 0,
    }


def as_yaml(config: QueueConfig) -> bytes:
    document = {k: v for k, v in as_json(config).items() if not k.startswith("Deadlock")}
    dumper = getattr(yaml, "CSafeDumper", yaml.SafeDumper)
    return yaml.dump(_lower(document), Dumper=dumper, sort_keys=False).encode()


def _lower(value: Any) -> Any:
    if isinstance(value, dict):
        return {k.lower(): v if k in _USERS_KEYS else _lower(v) for k, v in value.items()}
    return [_lower(each) for each in value] if isinstance(value, list) else value


def _partition(partition: Partition) -> Json:
    policy = partition.node_sort
    weights = policy and {"vcore" if k == "cpu" else k: v for k, v in policy.weights.items()}
    return {
        "Name": partition.name,
        "Queues": [_queue(partition.root)],
        "Preemption": {
            "Enabled": partition.preemption,
            "QuotaPreemptionEnabled": partition.quota_preemption,
        },
    } | sparse(
        PlacementRules=[_rule(each) for each in partition.rules],
        NodeSortPolicy=policy and {"Type": policy.type, "ResourceWeights": weights},
    )


def _quantities(resources: Resources) -> dict[str, str]:
    return {name: show(name, n) if name != "cpu" else str(n) for name, n in resources.items()}


def _quota(quota: Quota) -> Json:
    resources = sparse(Guaranteed=_quantities(quota.guaranteed), Max=_quantities(quota.max))
    return sparse(Resources=resources, MaxApplications=quota.max_applications)


def _queue(spec: QueueSpec) -> Json:
    template = spec.template
    return sparse(
        Name=spec.path.rpartition(".")[2],
        Parent=not spec.is_leaf,
        **_quota(spec.quota),
        Properties=dict(spec.properties),
        AdminACL=spec.admin_acl.text,
        SubmitACL=spec.submit_acl.text,
        ChildTemplate=template
        and sparse(**_quota(template.quota), Properties=dict(template.properties)),
        Queues=[_queue(child) for child in spec.children],
        Limits=[_limit(each) for each in spec.limits],
    )


def _limit(limit: Limit) -> Json:
    return {"Limit": limit.description} | sparse(
        Users=list(limit.users),
        Groups=list(limit.groups),
        MaxResources=_quantities(limit.max_resources),
        MaxApplications=limit.max_applications,
    )


def _rule(rule: Rule) -> Json:
    own = rule.filter
    names = sparse(Users=list(own.users.entries), Groups=list(own.groups.entries))
    return sparse(
        Name=rule.name,
        Create=rule.create,
        Filter=own != Filter() and {"Type": "deny" if own.deny else "allow", **names},
        Parent=rule.parent and _rule(rule.parent),
        Value=rule.value,
    )


def placement_rules(partition: Partition) -> list[Json]:
    recovery = {"name": "recovery", "parameters": {"queue": RECOVERY}}
    return [*map(_placement_rule, partition.rules or [Rule("provided")]), recovery]


def _placement_rule(rule: Rule) -> Json:
    parameters = {"create": str(rule.create).lower()}
    if rule.name == "tag":
        parameters["tagName"] = rule.value
    elif rule.name == "fixed":
        parameters |= {"queue": rule.value, "qualified": str(rule.is_full_path).lower()}
    own = rule.filter
    names = _names("user", own.users) | _names("group", own.groups)
    return sparse(
        name=rule.name,
        parameters=parameters,
        filter=own != Filter() and {"type": "deny" if own.deny else "allow", **names},
        parentRule=rule.parent and _placement_rule(rule.parent),
    )


def _names(whose: str, names: Names) -> Json:
    if names.pattern is not None:
        return {f"{whose}Exp": names.entries[0]}
    return {f"{whose}List": sorted(names.exact)} if names.exact else {}


def validate(document: bytes) -> Json:
    try:
        config = read_queues(document, "queues.yaml")
    except InputError as error:
        return {"allowed": False, "reason": "; ".join(error.problems)}
    stated = _CHECKSUM.search(config.text)
    return {"allowed": True, "checksum": config.checksum} | sparse(
        checksumMatch=stated is not None and stated[1].upper() == config.checksum,
        warnings=config.warnings,
    )
