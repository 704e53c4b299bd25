import pytest

from moorage.queues import Rejected, application_id, conflicts_in
from moorage.queues.access import User, parse_acl
from moorage.queues.metadata import user_of
from tests.queues.harness import YK, Harness, namespace, pod, queue

QUEUES = (
    queue("open", submitacl="*"),
    queue("closed"),
    queue("people", parent=True, adminacl=" staff"),
    queue("rooted", submitacl="*"),
)


def rule(name, value=None, **fields):
    return {"name": name, "value": value, **fields}


PROVIDED = rule("provided", create=True)
TO_OPEN = rule("fixed", "open")
PEOPLE = rule("fixed", "root.people")
STAFF = {"user": "Sue.Li", "groups": ["staff"]}


def placed(rules, *more, **fields):
    world = Harness(*QUEUES, *more, root={"submitacl": "boss"}, placementrules=rules)
    world.namespaces["ml"] = namespace("ml", parentqueue="root.people")
    try:
        return world.add("p", **fields).application.queue.path
    except Rejected as reason:
        assert not world.tree.applications
        return str(reason)


@pytest.mark.parametrize(
    ("rules", "fields", "path"),
    [
        ([], {"queue": "ROOT.Open"}, "root.open"),
        ([], {"queue": "open"}, "root.open"),
        ([], {"labels": {"queue": "open"}}, "root.open"),
        ([], {"labels": {"queue": "x"}, "annotations": {YK + "queue": "open"}}, "root.open"),
        ([], {"queue": "closed", "user": "boss"}, "root.closed"),
        ([PROVIDED], {"queue": "root.people.a.b", **STAFF}, "root.people.a.b"),
        ([PROVIDED], {"queue": "a.b", "user": "boss"}, "root.a_dot_b"),
        ([PROVIDED, TO_OPEN], {"queue": "closed"}, "root.open"),
        ([PROVIDED, TO_OPEN], {"queue": "people", **STAFF}, "root.open"),
        ([PROVIDED, TO_OPEN], {"queue": "root.@recovery@", "user": "boss"}, "root.open"),
        ([rule("provided", parent=PEOPLE)], {"queue": "root.open"}, "root.open"),
        ([rule("fixed", "rooted")], {}, "root.rooted"),
        ([rule("user", create=True, parent=PEOPLE)], STAFF, "root.people.sue_dot_li"),
        ([rule("user", create=True, parent=rule("provided")), TO_OPEN], STAFF, "root.open"),
        (
            [rule("tag", "Namespace", create=True, parent=rule("tag", "namespace.parentqueue"))],
            {"ns": "ml", **STAFF},
            "root.people.ml",
        ),
        ([], {"queue": "closed", "nodeName": "n"}, "root.@recovery@"),
        ([PROVIDED], {"queue": "root.bad name", "nodeName": "n"}, "root.@recovery@"),
    ],
)
def test_where_an_application_goes(rules, fields, path):
    assert placed(rules, **fields) == path


@pytest.mark.parametrize(
    ("rules", "fields", "reason"),
    [
        ([], {}, "the pod names no queue"),
        ([], {"queue": "absent"}, "queue root.absent does not exist"),
        ([], {"queue": "closed"}, "no ACL lets user nobody submit to queue root.closed"),
        ([PROVIDED], {"queue": "root.people.x"}, "rule 1 (provided): no ACL"),
        ([PROVIDED, TO_OPEN], {"queue": "root.open.x"}, "root.open is a leaf"),
        ([PROVIDED, TO_OPEN], {"queue": "root..x"}, "not a valid queue"),
        ([PROVIDED], {"queue": "root" + ".x" * 5000}, "levels deep"),
        ([rule("user", parent=rule("provided")), TO_OPEN], {"queue": "open"}, "which is a leaf"),
    ],
)
def test_why_an_application_is_rejected(rules, fields, reason):
    assert reason in placed(rules, **fields)


def test_root_default_is_the_last_resort_also_after_a_restart():
    default = queue("default", submitacl="*")
    assert placed([], default, queue="absent") == "root.default"
    assert placed([], default, queue="absent", nodeName="n") == "root.default"
    assert placed([], queue("a"), queue="absent", nodeName="n") == "root.@recovery@"
    assert "submit to queue root.default" in placed([], queue("default"))


@pytest.mark.parametrize(
    ("filter_", "runs"),
    [
        ({}, True),
        ({"type": "deny"}, False),
        ({"users": ["bob", "Sue.Li"]}, True),
        ({"users": ["Sue"]}, False),
        ({"users": ["u+e"]}, True),
        ({"users": ["bob", "S.*"]}, False),
        ({"users": ["bob"], "groups": ["^sta"]}, True),
        ({"type": "deny", "groups": ["staff"]}, False),
        ({"type": "Deny", "groups": ["ops"]}, True),
    ],
)
def test_filters(filter_, runs):
    assert (placed([TO_OPEN | {"filter": filter_}], **STAFF) == "root.open") == runs


@pytest.mark.parametrize(
    ("text", "admitted"),
    [
        *(
            (text, True)
            for text in ("*", " *", " * ", "bob *", "* ops", "bob,sue", " dev", "bob ops,dev")
        ),
        *((text, False) for text in ("", " ", "dev", " sue", "bob,*")),
    ],
)
def test_acls(text, admitted):
    assert parse_acl(text)[0].admits(User("sue", ("dev",))) == admitted


def test_the_first_pod_fixes_queue_and_user():
    world = Harness(queue("a"), queue("b"))
    first = world.add("driver", "a", app="job", user="sue")
    second = world.add("executor", "b", app="job", user="system:serviceaccount:default:spark")
    assert second.application is first.application
    assert (second.application.queue.path, second.application.user.name) == ("root.a", "sue")
    assert (first.is_originator, second.is_originator) == (True, False)


@pytest.mark.parametrize(
    ("fields", "unique", "id_"),
    [
        ({"labels": {"applicationId": "old", "spark-app-selector": "s"}}, False, "old"),
        ({"labels": {"applicationId": "old"}, "annotations": {YK + "app-id": "new"}}, False, "new"),
        ({"labels": {"spark-app-selector": "s"}}, True, "s"),
        ({}, False, "yunikorn-default-autogen"),
        ({"ns": "n" * 40}, True, "n" * 26 + "-uid-p"),
        ({"labels": {"applicationId": "ml-uniqueautogen"}}, False, "ml-uid-p"),
    ],
)
def test_application_ids(fields, unique, id_):
    assert application_id(pod("p", app="", **fields), unique) == id_


def test_conflicting_sources_give_a_warning():
    assert conflicts_in(pod("p", "a", labels={"queue": "a"})) == []
    (warning,) = conflicts_in(pod("p", "a", labels={"queue": "b"}))
    assert "disagree on the queue; using 'a'" in warning


@pytest.mark.parametrize(
    "text", ["sue", "[]", '{"user": 1}', '{"user": "a", "groups": [1]}', "[" * 9999]
)
def test_a_malformed_user_is_nobody(text):
    assert user_of(pod("p", annotations={YK + "user.info": text})).name == "nobody"
