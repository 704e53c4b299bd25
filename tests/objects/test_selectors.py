"""Selectors give one answer, whether asked about one object or through columns and indexes."""

from hypothesis import example, given, settings
from hypothesis import strategies as st

from moorage.cluster.nodes import Nodes
from moorage.cluster.placed import Placed
from moorage.cluster.state import Cluster
from moorage.objects.meta import ObjectMeta
from moorage.objects.node import Node
from moorage.objects.pod import Pod
from moorage.objects.selectors import LabelSelector, NodeSelectorTerm, Requirement

KEYS = st.sampled_from(["x", "y", ""])
VALUES = st.sampled_from(["", "a", "1", "-1", "+2", "9" * 19, "\u0661"])
LABELS = st.dictionaries(KEYS, VALUES)
OPERATORS = ("In", "NotIn", "Exists", "DoesNotExist")


def requirements(*operators):
    values = st.lists(VALUES, max_size=2).map(tuple)
    one = st.builds(Requirement, KEYS, st.sampled_from(operators), values)
    return st.lists(one, max_size=2).map(tuple)


@settings(derandomize=True, deadline=None)
@given(requirements(*OPERATORS, "Gt", "Lt", "in"), st.lists(LABELS, min_size=1, max_size=4))
def test_node_selectors(expressions, labelled):
    cluster, term = Cluster(), NodeSelectorTerm(expressions)
    for number, labels in enumerate(labelled):
        cluster.put_node(Node(ObjectMeta(f"n{number}", labels=labels)))
    assert Nodes(cluster).matches(term).tolist() == [term.matches("", each) for each in labelled]


@settings(derandomize=True, deadline=None)
@given(st.builds(LabelSelector, LABELS, requirements(*OPERATORS)), st.lists(LABELS, max_size=4))
@example(LabelSelector(), [{}, {"": ""}])
def test_pod_counts(selector, labelled):
    cluster, expected = Cluster(), 0
    cluster.put_node(Node(ObjectMeta("n")))
    for number, labels in enumerate(labelled):
        cluster.add(Placed(Pod(ObjectMeta("p", "default", str(number), labels=labels)), "n"))
        expected += selector.matches(labels)
        assert Nodes(cluster).count_pods(selector.requirements, ["default"])[0] == expected
