"""The kept answers and the pruned search, against working everything out the slow way."""

import random
from itertools import combinations, product

import pytest

from moorage.plugins.dynamic_resources.search import Option, Problem, solve
from tests.plugins.storage import manifests as m
from tests.plugins.storage.generator import device_case, volume_case
from tests.plugins.storage.memory import Memory


def _random_event(rng, make):
    case = make(rng.randrange(10**9))
    node = m.node(rng.choice(list(m.ZONES)), rng.choice(["a", "b", None]))
    running = m.pod(
        f"running-{rng.randint(0, 3)}", f"c{rng.randint(0, 7)}", on=rng.choice(list(m.ZONES))
    )
    taken = m.allocated(f"other-{rng.randint(0, 3)}", rng.choice(list(m.ZONES)), "d1", "x")
    attached = m.attachment(f"v{rng.randint(0, 3)}", rng.choice(list(m.ZONES)))
    return rng.choice([*m.flatten(case.objects), node, node, running, taken, attached])


@pytest.mark.parametrize("make", [volume_case, device_case])
@pytest.mark.parametrize("seed", range(6))
def test_after_any_history_answers_equal_those_of_a_new_engine(make, seed):
    rng, case = random.Random(seed), make(seed)
    probes = [manifest for manifest, _ in case.steps]
    present = {(e["kind"], e["metadata"]["name"]): e for e in m.flatten(m.nodes(), case.objects)}
    world = Memory(cluster=list(present.values()))
    for _ in range(30):
        event = _random_event(rng, make)
        key = event["kind"], event["metadata"]["name"]
        if key in present and (event["kind"] == "Pod" or rng.random() < 0.2):
            world.remove(present.pop(key))
        else:
            world.put(event)
            present[key] = event
        # A pod that comes and goes must leave nothing behind.
        visitor = rng.choice(probes)
        world.put(visitor).run().feasible(rng.choice(probes))
        world.remove(visitor)
        new = Memory(cluster=list(present.values()))
        assert list(map(world.feasible, probes)) == list(map(new.feasible, probes))


def _is_legal(problem, choice):
    for index, (one, mine) in enumerate(choice):
        for other, theirs in choice[:index]:
            rivals = one.claim == other.claim or (one.exclusive and other.exclusive)
            if rivals and {*mine} & {*theirs}:
                return False
    taken = [d for option, picked in choice if option.exclusive for d in picked]
    for counter, left in enumerate(problem.left):
        if sum(dict(problem.draws[device]).get(counter, 0) for device in taken) > left:
            return False
    return all(
        len({values[d] for option, picked in choice if rule in option.constraints for d in picked})
        < 2
        for rule, values in enumerate(problem.values)
    )


def test_the_search_finds_the_first_of_all_legal_choices():
    rng, solved = random.Random(1), 0

    def option(claim):
        candidates = tuple(each for each in range(5) if rng.random() < 0.8)
        constraints = (claim,) * (rng.random() < 0.5)
        return Option(claim, rng.randint(1, 2), candidates, rng.random() < 0.9, constraints)

    for _ in range(300):
        claims = sorted(rng.choices([0, 1], k=3))
        requests = tuple(tuple(option(c) for _ in range(rng.randint(1, 2))) for c in claims)
        values = tuple(tuple(rng.choices([0, 1], k=5)) for _ in range(2))
        draws = tuple(((rng.randint(0, 1), rng.randint(0, 2)),) for _ in range(5))
        problem = Problem(requests, values, draws, (rng.randint(1, 6), rng.randint(1, 6)))
        ways = [
            [(o, c) for o in one for c in combinations(o.candidates, o.size)] for one in requests
        ]
        first = next((each for each in product(*ways) if _is_legal(problem, each)), None)
        picks = solve(problem).picks
        found = picks and tuple(
            (r[p.option], p.devices) for r, p in zip(requests, picks, strict=True)
        )
        assert found == first
        solved += first is not None
    assert 50 < solved < 280
