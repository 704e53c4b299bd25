"""Random cases. No two choices tie, so two schedulers that follow the same rules end alike."""

import random

from moorage.objects.node import ZONE
from tests.plugins.storage import manifests as m
from tests.plugins.storage.cases import ONE_POD, SHARED, Case

_PLACES = [*m.ZONES, "a", "b", None]


def _modes(rng):
    return rng.choice([None, None, None, SHARED, ONE_POD])


def volume_case(seed):
    rng = random.Random(seed)
    sizes = rng.sample(range(1, 30), 8)
    objects = [
        m.storage_class("local"),
        m.storage_class("cloud", m.CSI, rng.choice([None, "a", "b"])),
        [m.capacity_tracking()] * (rng.random() < 0.5),
        [
            m.capacity(f"k{n}", rng.choice(_PLACES), rng.randint(5, 25), of="cloud")
            for n in range(3)
        ],
        [m.limit(node, rng.randint(0, 3)) for node in m.ZONES if rng.random() < 0.4],
    ]
    for number, size in enumerate(sizes):
        of = rng.choice(["local", "local", "local", "cloud"])
        objects.append(m.volume(f"v{number}", rng.choice(_PLACES), size, of=of, modes=_modes(rng)))
    for number, size in enumerate(rng.sample(range(1, 18), 6)):
        of = rng.choice(["local", "cloud"])
        objects.append(m.claim(f"c{number}", size, of=of, modes=_modes(rng)))
    for number in (6, 7):
        labels = rng.choice([{}, {ZONE: rng.choice("ab")}])
        objects += m.bound(f"c{number}", rng.choice(_PLACES[3:]), _modes(rng), labels=labels)
    names = [f"c{number}" for number in range(8)]
    pods = [
        m.pod(f"p{n}", *rng.sample(names, rng.randint(1, 2)), only=rng.choice(_PLACES + [None] * 9))
        for n in range(5)
    ]
    return Case(objects, [(each, None) for each in pods])


def _want(rng, alternative=False):
    expressions = [
        f"{m.attribute('model')} == '{rng.choice('xy')}'",
        f"!{m.MEMORY}.isLessThan(quantity('{rng.randint(1, 3)}Gi'))",
    ]
    count = rng.choice([1, 1, 1, 2, 2, 3] + ["All"] * (not alternative))
    return m.want(count, *rng.sample(expressions, rng.choice([0, 0, 1, 1, 2])))


def device_case(seed):
    """Each node reaches one slice, since kube-scheduler visits pools in no fixed order."""
    rng = random.Random(seed)

    def device(number):
        numa = {"numa": rng.randint(0, 1)} if rng.random() < 0.9 else {}
        return m.device(f"d{number}", f"{rng.randint(1, 3)}Gi", model=rng.choice("xy"), **numa)

    def request():
        return _want(rng) if rng.random() < 0.7 else [_want(rng, True), _want(rng, True)]

    places = rng.choice([m.ZONES, m.ZONES, ["a", "n3", "n4"], [None]])
    objects = [m.devices(place, *map(device, range(rng.randint(2, 6)))) for place in places]
    for spec in (each["spec"] for each in objects if seed % 2):
        spec["sharedCounters"] = [{"name": "set", "counters": {"units": {"value": "6"}}}]
        for each in spec["devices"]:
            counters = {"units": {"value": str(rng.randint(1, 4))}}
            each["consumesCounters"] = [{"counterSet": "set", "counters": counters}]
    if seed % 3 == 2:
        objects.append(m.taint_rule(device=f"d{rng.randint(0, 2)}"))
    names = [f"c{number}" for number in range(8)]
    for name in names:
        requests = [request() for _ in range(rng.choice([1, 1, 2]))]
        objects.append(m.device_claim(name, *requests, match=rng.choice([None, None, "numa"])))
    pods = [
        m.pod(
            f"p{n}",
            claims=rng.sample(names, rng.choice([1, 1, 2])),
            only=rng.choice(_PLACES + [None] * 9),
        )
        for n in range(5)
    ]
    return Case([m.device_class(), objects], [(each, None) for each in pods])
