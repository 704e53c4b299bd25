"""Putting each pool's devices together from its slices and the DeviceTaintRules."""

from collections.abc import Iterator, Mapping, Sequence

from moorage.objects.meta import Object
from moorage.objects.quantity import parse_nanos
from moorage.objects.resource_claims import (
    CLASS_RESOURCE_PREFIX,
    DeviceClass,
    DeviceSelector,
    DeviceTaintRule,
    DeviceTaintSelector,
    ResourceSlice,
    ResourceSliceSpec,
)
from moorage.plugins.dynamic_resources.offer import Offer, Pool
from moorage.plugins.dynamic_resources.selectors import EvaluationError, Unusable, compile_selector

PoolId = tuple[str, str]
"""Its driver and name."""
POOL_KINDS = DeviceClass, DeviceTaintRule, ResourceSlice


class Pools:
    def __init__(self) -> None:
        self.changed: dict[PoolId, None] = {}
        """The pools that `rebuilt` has yet to give."""
        self.by_resource: dict[str, DeviceClass] = {}
        """The class that serves each extended resource."""
        self._classes: dict[str, DeviceClass] = {}
        self._rules: dict[str, DeviceTaintRule] = {}
        self._slices: dict[PoolId, dict[str, ResourceSlice]] = {}
        self._pool_of: dict[str, PoolId] = {}

    def update(self, obj: Object, present: bool) -> None:
        """An object of one of POOL_KINDS came, changed or went."""
        if isinstance(obj, ResourceSlice):
            if (pool := self._pool_of.pop(obj.name, None)) is not None:
                del self._slices[pool][obj.name]
                self.changed[pool] = None
            if present:
                pool = self._pool_of[obj.name] = obj.spec.driver, obj.spec.pool.name
                self._slices.setdefault(pool, {})[obj.name] = obj
                self.changed[pool] = None
        elif isinstance(obj, DeviceTaintRule):
            old = self._rules.pop(obj.name, None)
            if present:
                self._rules[obj.name] = obj
            for rule in filter(None, (old, obj)):
                self.changed.update((p, None) for p in self._slices if _covers(rule.selector, p))
        elif isinstance(obj, DeviceClass):
            self._classes.pop(obj.name, None)
            if present:
                self._classes[obj.name] = obj
            self._find_served()
            self.change_all()

    def change_all(self) -> None:
        self.changed.update(dict.fromkeys(self._slices))

    def _find_served(self) -> None:
        """Of two classes that name one resource, the newer has it, and then the first by name."""
        self.by_resource = {}
        for each in sorted(self._classes.values(), key=lambda c: (-c.created, c.name)):
            self.by_resource[CLASS_RESOURCE_PREFIX + each.name] = each
            if each.spec.extended_resource_name:
                self.by_resource.setdefault(each.spec.extended_resource_name, each)

    def rebuilt(self) -> Iterator[tuple[PoolId, Pool]]:
        """Each pool that has changed. One that is gone has no offers."""
        changed, self.changed = self.changed, {}
        for pool in changed:
            specs = [slice_.spec for _, slice_ in sorted(self._slices[pool].items())]
            if not specs:
                del self._slices[pool]
            yield pool, self._build(pool, specs) if specs else Pool(complete=False)

    def _build(self, name: PoolId, specs: Sequence[ResourceSliceSpec]) -> Pool:
        newest = max(each.pool.generation for each in specs)
        specs = [each for each in specs if each.pool.generation == newest]
        pool = Pool(len(specs) == specs[0].pool.resource_slice_count)
        numbered = [_number_counters(spec, pool) for spec in specs]
        anywhere = {key: number for own in numbered for key, number in own.items()}
        rules = [rule for rule in self._rules.values() if _covers(rule.selector, name)]
        for spec, own in zip(specs, numbered, strict=True):
            # Kubernetes 1.34 keeps counters in their devices' slice, and later ones in another.
            numbers = anywhere | own if own else anywhere
            for device in spec.devices:
                offer = Offer(device, spec, pool)
                offer.draws = _draws(offer, numbers)
                offer.taints += tuple(r.spec.taint for r in rules if self._picks(r.selector, offer))
                pool.offers.append(offer)
        return pool

    def _picks(self, selector: DeviceTaintSelector, offer: Offer) -> bool:
        class_ = self._classes.get(selector.device_class_name)
        if selector.device not in ("", offer.device.name) or (
            selector.device_class_name and class_ is None
        ):
            return False
        return may_match(selector.selectors + (class_.spec.selectors if class_ else ()), offer)


def may_match(selectors: Sequence[DeviceSelector], offer: Offer) -> bool:
    """True too if a selector cannot be compiled here."""
    try:
        return all(compile_selector(each.cel.expression).matches(offer) for each in selectors)
    except EvaluationError:
        return False
    except Unusable:
        return True


def _covers(selector: DeviceTaintSelector, pool: PoolId) -> bool:
    return selector.driver in ("", pool[0]) and selector.pool in ("", pool[1])


def _number_counters(spec: ResourceSliceSpec, pool: Pool) -> dict[tuple[str, str], int]:
    """Adds the slice's counters to the pool's, and gives their places by set and name."""
    numbers = {}
    for counter_set in spec.shared_counters:
        for name, counter in sorted(counter_set.counters.items()):
            numbers[counter_set.name, name] = len(pool.counters)
            pool.counters.append(parse_nanos(counter.value))
    return numbers


def _draws(
    offer: Offer, numbers: Mapping[tuple[str, str], int]
) -> tuple[tuple[int, int], ...] | None:
    draws: dict[int, int] = {}
    for each in offer.device.consumes_counters:
        for name, counter in each.counters.items():
            if (number := numbers.get((each.counter_set, name))) is None:
                return None
            draws[number] = draws.get(number, 0) + parse_nanos(counter.value)
    return tuple(sorted(draws.items()))
