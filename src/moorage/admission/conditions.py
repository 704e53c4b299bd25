"""Which requests need the webhook, in CEL, so that the API server can tell while it is down."""

import json
from collections.abc import Sequence

from moorage.admission.settings import Patterns, Settings
from moorage.jobs.yunikorn_labels import USER_INFO, USERNAME
from moorage.queues import CONFIG_MAP_NAMES

# Helm writes every object at each upgrade, which must work while the webhook is down.
EDITS_QUEUES = (
    f"object.metadata.?name.orValue('') in {json.dumps(CONFIG_MAP_NAMES)} && (oldObject == null"
    " || object.?data != oldObject.?data || object.?binaryData != oldObject.?binaryData)"
)
POD_WITHOUT_USER = (
    "request.operation == 'CREATE' && request.kind.kind == 'Pod'"
    f" && !object.?metadata.?annotations[?'{USER_INFO}'].hasValue()"
)
_BINDS_ANY_POD = (
    "authorizer.group('').resource('pods').subresource('binding').check('create').allowed()"
)


def trusted(settings: Settings) -> str:
    """Whether the requester may name any user."""

    def match(patterns: Patterns, name: str) -> list[str]:
        return [f"{name}.matches({_literal(each.text)})" for each in patterns]

    users = settings.external_users + (settings.system_users if settings.trust_controllers else ())
    tests = match(users, "request.userInfo.username") + [
        f"request.userInfo.?groups.orValue([]).exists(name, {test})"
        for test in match(settings.external_groups, "name")
    ]
    return "true" if settings.bypass_auth else f"({' || '.join(tests) or 'false'})"


def wanted(names: Sequence[str], *, takes_all: bool) -> str:
    """Whether the webhook could change or refuse the request."""
    ours = _ours("new", names)
    changed = f"{_user('new')} != {_user('old')} || {ours} != {_ours('old', names)}"
    test = f"(request.operation == 'CREATE' || {changed})"
    if not takes_all:
        test += f" && {ours}"
    return _with_pods(f"request.kind.kind == 'Binding' ? {_names_a_user('new')} : {test}")


def needed(names: Sequence[str], settings: Settings, *, takes_all: bool) -> str:
    """Of the wanted requests, those that would let a user be forged or missing if unchecked."""
    if settings.bypass_auth:
        return "false"
    ours, claims = _ours("new", names), _names_a_user("new")
    # Where any pod may be taken over, a template for another scheduler can forge a user too.
    concerns_us = f"{ours} || {claims} || {_names_a_user('old')}" if takes_all else "true"
    # Controllers go on replacing pods, and the scheduler on making placeholders.
    harmless = (
        "request.operation == 'CREATE' && request.kind.kind != 'Binding' && "
        f"({claims} ? {trusted(settings)} : {_BINDS_ANY_POD})"
    )
    return _with_pods(f"({concerns_us}) && !({harmless})")


def _with_pods(test: str) -> str:
    """Gives `test` the pod or pod template as `new`, and as `old` the same before an update."""
    pod = "{0}.?spec.?jobTemplate.?spec.?template.or({0}.?spec.?template).orValue({0})"
    old = f"oldObject == null ? new : {pod.format('oldObject')}"
    return f"[{pod.format('object')}].exists(new, [{old}].exists(old, {test}))"


def _ours(pod: str, names: Sequence[str]) -> str:
    return f"({pod}.?spec.?schedulerName.orValue('') in [{', '.join(map(_literal, names))}])"


def _user(pod: str) -> str:
    annotation = f"{pod}.?metadata.?annotations[?'{USER_INFO}'].orValue('')"
    return f"[{annotation}, {pod}.?metadata.?labels[?'{USERNAME}'].orValue('')]"


def _names_a_user(pod: str) -> str:
    return f"({_user(pod)} != ['', ''])"


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
