import contextlib
import copy
from itertools import pairwise
from pathlib import Path
from random import Random

import pytest
import yaml

from moorage.objects.errors import InputError
from moorage.queues import QueueTree, Rejected, read_queues
from moorage.queues.resources import parse_queue_quantity
from tests.queues.harness import document, pod, queue

WHOLE_SCHEMA = """\
partitions:
  - name: Default
    preemption: {enabled: yes, quotapreemptionenabled: true}
    nodesortpolicy: {type: binpacking, resourceweights: {vcore: 2, nvidia.com/gpu: 0.5}}
    usergroupresolver: {type: }
    placementrules:
      - name: Provided
        filter: {type: deny, users: ["^[[:alpha:]]+-bot$"]}
      - name: user
        create: true
        parent: {name: fixed, value: root.People}
    limits:
      - {limit: everyone, users: ["*"], maxapplications: 50}
    queues:
      - name: root
        submitacl: "sue,system:serviceaccount:ml:trainer dev"
        queues:
          - &batch
            name: batch
            maxapplications: 10
            properties: {priority.offset: 010, note: on}
            resources:
              guaranteed: {vcore: 500m, memory: 1 Gi}
              max: {vcore: 10, memory: 10G}
          - <<: *batch
            name: 007
          - name: people
            parent: true
            childtemplate: {maxapplications: 2, resources: {max: {vcore: 2}}}
"""


def errors(text):
    with pytest.raises(InputError) as raised:
        read_queues(text, "q.yaml")
    return raised.value.problems


def test_the_whole_schema_is_read_with_scalars_as_written():
    config = read_queues(WHOLE_SCHEMA, "q.yaml")
    partition = config.partition
    batch, copied, people = partition.root.children
    assert config.warnings == ()
    assert (partition.preemption, partition.quota_preemption) == (True, True)
    assert partition.node_sort.weights == {"cpu": 2, "nvidia.com/gpu": 0.5}
    assert partition.rules[0].filter.users.matches("ci-bot")
    assert partition.rules[1].parent.value == "root.people"
    assert partition.root.limits[0].max_applications == 50
    assert batch.properties == {"priority.offset": "010", "note": "on"}
    assert batch.quota.guaranteed == {"vcore": 500, "memory": 2**30}
    assert (copied.path, copied.quota) == ("root.007", batch.quota)
    assert people.template.quota.max == {"vcore": 2000}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_like_a_clean_one(encoding):
    saved = WHOLE_SCHEMA.replace("\n", "\r\n").encode(encoding)
    assert read_queues(saved, "q").partitions == read_queues(WHOLE_SCHEMA, "q").partitions


def test_the_manuals_example_does_what_the_manual_says():
    page = (Path(__file__).parents[2] / "docs/queues.md").read_text()
    config = read_queues(page.split("```")[1].removeprefix("yaml"), "the manual")
    tree = QueueTree(config)
    asks = [tree.add_pod(p, None, None, 0) for p in (pod("a", "root.training"), pod("b", ns="ml"))]
    assert [ask.application.queue.path for ask in asks] == ["root.training", "root.teams.ml"]
    assert config.warnings == ()


def test_root_is_put_above_other_queues():
    root = read_queues("partitions: [{queues: [{name: root}, {name: b}]}]", "q").partition.root
    assert [each.path for each in root.walk()] == ["root", "root.root", "root.b"]


def test_the_checksum_leaves_out_its_own_entry():
    checksum = read_queues(WHOLE_SCHEMA, "q").checksum
    assert read_queues(f"{WHOLE_SCHEMA}checksum: {checksum}\n", "q").checksum == checksum
    assert read_queues(f"{WHOLE_SCHEMA}#", "q").checksum != checksum


@pytest.mark.parametrize("text", ["1.5", "-1", "+1", "1e3", "1K", "", "1m", "8Ei", "٣", "9" * 5000])
def test_quantities_that_the_document_does_not_allow(text):
    with pytest.raises(ValueError, match=r"not a quantity|only vcore|64 bits"):
        parse_queue_quantity("memory", text)


def test_every_error_is_listed_with_its_queue_and_line():
    text = """\
partitions:
  - queues:
      - name: root
        submitacl: "a  b"
        queues:
          - name: ml
            maxApplications: 3
            resources:
              guaranteed: {vcore: 8}
              max: {vcore: 4, memory: 1.5Gi}
"""
    assert [error.partition(";")[0] for error in errors(text)] == [
        "q.yaml: line 4: queue root: submitacl: 'a  b' has more than one space",
        "q.yaml: line 7: queue root.ml: maxApplications: unknown key",
        "q.yaml: line 9: queue root.ml: guaranteed has vcore 8, above its max of 4",
        "q.yaml: line 10: queue root.ml: resources.max.memory: '1.5Gi' is not a quantity",
    ]
    assert errors(text)[1].endswith("did you mean maxapplications?")


def limit(users=(), groups=(), apps=None, **resources):
    names = {"users": list(users), "groups": list(groups)}
    return {**names, "maxapplications": apps, "maxresources": resources}


def limited(*limits, **fields):
    return document(queue("a", limits=list(limits), **fields))


def nested(above, below):
    return document(queue("a", queue("b", queue("c", limits=[below])), limits=[above]))


def ruled(**rule):
    return document(queue("leaf"), queue("top", parent=True), placementrules=[rule])


def cores(n):
    return {"vcore": n}


INVALID = [
    ("", "there is none"),
    ("partitions: [{queues: []}, {name: DEFAULT, queues: []}]", "two partitions"),
    ("partitions: [{name: x}]", "partition x: queues: is missing"),
    ("partitions: [{queues: [], queues: []}]", "is repeated"),
    ("partitions: [{queues: [{name: Root}]}]", "lower case"),
    (document(root={"resources": {"guaranteed": cores(1)}}), "root is as large"),
    (document(root={"limits": [limit("a", apps=1)]}, limits=[limit("b", apps=1)]), "differ"),
    (document(queue("a.b")), "is not allowed"),
    (document(queue("@recovery@")), "reserved"),
    (document(queue("a"), queue("A")), "duplicate"),
    (document(queue("a", maxapplications=-1)), "not a whole number"),
    (document(queue("a", parent="maybe")), "neither true nor false"),
    (document(queue("a", queue("b", queue("c", most=cores(3))), most=cores(2))), "ancestor's max"),
    (
        document(queue("a", queue("b", queue("c", guaranteed=cores(3))), guaranteed=cores(2))),
        "root.a: the sum of its children's guaranteed has vcore 3, above its guaranteed",
    ),
    (
        document(queue("a", *(queue(n, guaranteed=cores(2)) for n in "bc"), most=cores(3))),
        "has vcore 4, above its effective max",
    ),
    (document(queue("a", queue("b"), maxapplications=2)), "root.a.b: maxapplications must be set"),
    (document(queue("a", childtemplate={"resources": {"max": cores("x")}})), "childtemplate"),
    (limited(limit(apps=1)), "needs `users` or `groups`"),
    (limited(limit(["1st"], apps=1)), "neither a valid name"),
    (limited(limit("a")), "needs `maxresources`"),
    (limited(limit("a", apps=1, vcore=0)), "above zero"),
    (limited(limit("a", apps=1), limit("a", apps=2)), "listed twice"),
    (limited(limit("*a", apps=1)), "must come last"),
    (limited(limit(groups="*", apps=1)), "needs a named group"),
    (limited(limit("a", apps=3), maxapplications=2), "above the queue's 2"),
    (limited(limit("a", vcore=3), most=cores(2)), "above its max"),
    (nested(limit("a", vcore=1), limit("a", vcore=2)), "above an ancestor's limit"),
    (nested(limit("*", vcore=1), limit("a", vcore=2)), "above an ancestor's limit"),
    (nested(limit(groups="g", apps=1), limit(groups="g", vcore=2)), "maxapplications must be set"),
    (ruled(name="recovery"), "unknown rule"),
    (ruled(name="user", parent={"name": "tag"}), "parent.value: a tag rule needs a value"),
    (ruled(name="user", filter={"type": "maybe"}), "neither allow nor deny"),
    (ruled(name="user", filter={"users": ["a["]}), "not a regular expression"),
    (ruled(name="user", filter={"groups": ["a b"]}), "neither a valid name"),
    (ruled(name="fixed", value="root.leaf", parent={"name": "user"}), "cannot have a parent rule"),
    (ruled(name="fixed", value="top"), "root.top is a parent"),
    (ruled(name="user", parent={"name": "fixed", "value": "leaf"}), "`parent: true`"),
    (ruled(name="fixed", value="absent"), "does not exist"),
    (ruled(name="fixed", value="leaf.x", create=True), "under the leaf root.leaf"),
    (document(nodesortpolicy="fair"), "must be a map"),
    (document(nodesortpolicy={"type": "Fair"}), "neither fair nor binpacking"),
    (document(nodesortpolicy={"resourceweights": cores(-1)}), "cannot be negative"),
]


@pytest.mark.parametrize(("text", "message"), INVALID, ids=[each[1] for each in INVALID])
def test_one_mistake_gives_one_error(text, message):
    (error,) = errors(text)
    assert message in error


TRAPS = [
    (document(queue("a", most={"cpu": 4})), "write vcore"),
    (document(queue("a", most={"memory": 4096})), "4096 bytes"),
    (document(queue("a", most={"vcore": 0})), "no maximum at all"),
    (document(queue("a", properties={"preemption.delay": 10})), "the default applies"),
    (document(queue("a", properties={"moorage.dev/wieght": 2})), "mean moorage.dev/weight"),
    (document(queue("a", properties={"quota.preemption.delay": "1m"})), "quotapreemptionenabled"),
    (document(queue("a", childtemplate={"maxapplications": 1})), "no effect on a leaf"),
    (document(root={"submitacl": ""}), "no queue has an ACL"),
    (document(root={"submitacl": "sue,*"}), "matches nobody"),
    (document(usergroupresolver={"type": "ldap"}), "not looked up"),
    (ruled(name="tag", value="team"), "never matches"),
    (ruled(name="user", filter={"type": "Deny"}), "takes it for allow"),
    (ruled(name="user", filter={"users": ["sue", "b.*"]}), "must stand alone"),
]


@pytest.mark.parametrize(("text", "message"), TRAPS, ids=[each[1] for each in TRAPS])
def test_traps_are_warned_of(text, message):
    (warning,) = read_queues(text, "q.yaml").warnings
    assert message in warning


def test_a_document_beyond_the_limits_is_refused():
    assert "8 MiB" in errors("#" * (9 << 20))[0]
    assert "nested" in errors("partitions: " + "[" * 5000)[0]
    assert "too many errors" in errors("".join(f"k{n}:\n" for n in range(6000)))[-1]
    names = "abcdefgh"
    levels = "".join(
        f"  - &{name} {{name: {name}, queues: [{', '.join([f'*{last}'] * 9)}]}}\n"
        for last, name in pairwise(names)
    )
    assert "limit" in errors(f"partitions:\n- queues:\n  - &a {{name: a}}\n{levels}")[0]


ODD_VALUES = [
    None,
    "",
    "*",
    "root",
    "a.b",
    "(",
    "\x1b",
    -1,
    1.5,
    1e99,
    10**30,
    True,
    [],
    {},
    [None],
]


def mangle(rng):
    """The whole schema, with a few values swapped for odd ones or for each other."""
    top = copy.deepcopy(WHOLE_SCHEMA_VALUE)
    slots, containers = [], [top]
    for container in containers:
        for key in container if isinstance(container, dict) else range(len(container)):
            slots.append((container, key))
            if isinstance(container[key], dict | list):
                containers.append(container[key])
    for container, key in rng.sample(slots, rng.randint(1, 3)):
        other, other_key = rng.choice(slots)
        container[key] = copy.deepcopy(rng.choice([rng.choice(ODD_VALUES), other[other_key]]))
    text = yaml.dump(top, Dumper=yaml.CSafeDumper)
    if rng.random() < 0.3:
        at = rng.randrange(len(text))
        text = text[:at] + rng.choice([*'\t\n*&?:-[{!"\0', "<<: ", "!!null ", "? "]) + text[at:]
    return text


WHOLE_SCHEMA_VALUE = yaml.safe_load(WHOLE_SCHEMA)


def reads(text):
    try:
        config = read_queues(text, "q.yaml")
    except InputError as error:
        assert all(each.startswith("q.yaml: ") and each.isprintable() for each in error.problems)
        return False
    tree = QueueTree(config)
    with contextlib.suppress(Rejected):
        tree.blocked([tree.add_pod(pod("p", user="sue"), None, None, 0)])
    return True


def test_a_mangled_document_gives_a_working_tree_or_clear_errors():
    rng = Random(1)
    assert {reads(mangle(rng)) for _ in range(400)} == {True, False}
