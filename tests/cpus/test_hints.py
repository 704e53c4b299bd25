from itertools import combinations

from hypothesis import given
from hypothesis import strategies as st

from moorage.cpus.cpulist import members, union
from moorage.cpus.hints import Hint, HintSearch
from moorage.cpus.take import take_distributed
from tests.support.machines import machine

EIGHT = machine(2, 8, 16)


def by_listing_every_set(topology, available, count, required, by_socket, closest):
    """The definition, at exponential cost."""
    ids = sorted(topology.numa_nodes)
    sets = [nodes for size in range(1, len(ids) + 1) for nodes in combinations(ids, size)]
    ideal = min(len(n) for n in sets if topology.cpus_of_nodes(n).bit_count() >= count)
    sockets = -(-ideal * len(topology.sockets) // len(ids))
    ranked = []
    for nodes in sets:
        cpus = topology.cpus_of_nodes(nodes)
        if (cpus & available).bit_count() >= count and required <= set(nodes):
            aligned = by_socket and len(topology.sockets_of(cpus)) == sockets
            preferred = len(nodes) == ideal or aligned
            distance = closest * sum(topology.distance(a, b) for a in nodes for b in nodes)
            mask = sum(1 << node for node in nodes)
            ranked.append((not preferred, len(nodes), distance, mask, Hint(nodes, preferred)))
    return min(ranked)[-1] if ranked else None


@given(
    st.lists(st.integers(0, 4), min_size=8, max_size=8),
    st.integers(1, 20),
    st.sets(st.integers(0, 7), max_size=1),
    st.booleans(),
    st.booleans(),
)
def test_the_best_hint_is_the_one_that_listing_finds(free, count, required, by_socket, closest):
    per_node = (members(EIGHT.numa_nodes[node])[:n] for node, n in enumerate(free))
    available = union(1 << cpu for cpus in per_node for cpu in cpus)
    options = {"required": required, "by_socket": by_socket, "closest": closest}
    found = HintSearch(EIGHT, available, count, **options).best()
    assert found == by_listing_every_set(EIGHT, available, count, **options)


def test_sixty_four_nodes_would_never_finish_if_sets_were_listed():
    topology = machine(4, 64, 256)
    available = topology.cpus & ~1
    search = HintSearch(topology, available, 256, by_socket=True, closest=True)
    assert search.best() == Hint(tuple(range(1, 33)), preferred=True)
    assert list(search.every()) == [search.best()]
    assert HintSearch(topology, topology.cpus & ~0xFF, 128, closest=True).best().nodes[0] == 16
    shares = topology.count_by_node(take_distributed(topology, available, 243))
    assert (len(shares), set(shares.values())) == (31, {7, 8})
