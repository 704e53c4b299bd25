"""What a pod's unallocated claims ask for, and how the devices of one node can meet it."""

from collections.abc import Callable, Container, Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from moorage.objects.resource_claims import (
    AllocationResult,
    DeviceAllocation,
    DeviceClass,
    DeviceId,
    DeviceResult,
    ResourceClaim,
    SubRequest,
)
from moorage.objects.selectors import NodeSelector, NodeSelectorTerm
from moorage.plugins._supply import only_node
from moorage.plugins.dynamic_resources.offer import UNMODELLED_FIELDS, Offer, Pool
from moorage.plugins.dynamic_resources.search import MAX_DEVICES_IN_CLAIM, Option, Problem, solve
from moorage.plugins.dynamic_resources.selectors import (
    EvaluationError,
    Selector,
    Unusable,
    compile_selector,
)

_MAX_AVOIDED = 2
_CANNOT = "cannot allocate all claims"
_GAVE_UP = "timed out trying to allocate devices"
_UNMODELLED = "node(s) had devices with {}, which Moorage does not model"
_MAX_ALTERNATIVES = 8
REASONS = (_CANNOT, _GAVE_UP, *map(_UNMODELLED.format, UNMODELLED_FIELDS))


def unmodelled_fields(claim: ResourceClaim) -> Iterator[tuple[str, str]]:
    """Each after the part of the claim that has it."""
    spec = claim.spec.devices
    if any(each.distinct_attribute for each in spec.constraints):
        yield "a constraint", "distinctAttribute"
    for request in spec.requests:
        for name, each in request.alternatives.items():
            if each.capacity:
                yield f"request {name}", "capacity"


class Unservable(Exception):
    """No node can serve a claim as it stands."""


@dataclass(frozen=True)
class _Wish:
    """An `exactly` request, or one alternative of a `firstAvailable`."""

    claim: int
    name: str
    request: SubRequest
    class_: DeviceClass
    selectors: tuple[Selector, ...]
    constraints: tuple[int, ...]

    def matches(self, offer: Offer) -> bool:
        for each in self.selectors:  # noqa: SIM110 - runs for every device
            if not each.matches(offer):
                return False
        return True


Solution = list[tuple[_Wish, list[Offer]]]


def _is_among(name: str, names: Sequence[str]) -> bool:
    """No names mean all requests, and a request's name covers its alternatives."""
    return not names or name in names or name.partition("/")[0] in names


class Demand:
    """Raises Unservable."""

    def __init__(
        self, claims: Sequence[ResourceClaim], find_class: Callable[[str], DeviceClass | None]
    ) -> None:
        self._claims = claims
        self._attributes: list[str] = []
        """For each constraint of any of the claims, the attribute that must match."""
        self._requests: list[list[_Wish]] = []
        for number, claim in enumerate(claims):
            self._requests += self._read(number, claim, find_class)

    @property
    def key(self) -> Hashable:
        """Equal for claims that ask for the same."""
        return tuple(self._attributes), *(
            tuple((w.claim, repr(w.request), w.selectors, w.constraints) for w in wishes)
            for wishes in self._requests
        )

    def _read(
        self, number: int, claim: ResourceClaim, find_class: Callable[[str], DeviceClass | None]
    ) -> Iterator[list[_Wish]]:
        spec, about = claim.spec.devices, f"claim {claim.key}"
        constraints = list(enumerate(spec.constraints, len(self._attributes)))
        self._attributes += [each.match_attribute for each in spec.constraints]
        for part, field in unmodelled_fields(claim):
            raise Unservable(f"{about}: {part} has {field}, which Moorage does not model")
        if not all(each.match_attribute for each in spec.constraints):
            raise Unservable(f"{about}: each of its constraints needs matchAttribute")
        for request in spec.requests:
            if not request.alternatives:
                raise Unservable(f"{about}: request {request.name} needs exactly or firstAvailable")
            wishes = []
            for name, each in request.alternatives.items():
                class_ = find_class(each.device_class_name)
                if class_ is None:
                    raise Unservable(
                        f"request {name}: device class {each.device_class_name} does not exist"
                    )
                selectors = _selectors(f"{about}: request {name}", each, class_)
                own = tuple(n for n, rule in constraints if _is_among(name, rule.requests))
                wishes.append(_Wish(number, name, each, class_, selectors, own))
            yield wishes
        least = sum(min(e.count for e in r.alternatives.values()) for r in spec.requests)
        if least > MAX_DEVICES_IN_CLAIM:
            raise Unservable(
                f"{about} asks for {least} devices; the limit is {MAX_DEVICES_IN_CLAIM}"
            )

    def concerns(self, offer: Offer) -> bool:
        if offer.draws:  # taking a partition that we do not want may rule out one that we do
            return True
        try:
            return any(wish.matches(offer) for wishes in self._requests for wish in wishes)
        except EvaluationError:
            return True

    def other_solutions(
        self, first: Solution, offers: Sequence[Offer], taken: Container[DeviceId]
    ) -> Iterator[Solution]:
        """With later alternatives of `firstAvailable`; then without each device that it took."""
        skips = range(1, max(map(len, self._requests), default=0))
        used = [offer for _, devices in first for offer in devices][:_MAX_AVOIDED]
        ways = [(offers, skip) for skip in skips]
        ways += [([each for each in offers if each is not one], 0) for one in used]
        for fewer, skip in ways:
            with suppress(EvaluationError):
                if not isinstance(found := self.solve(fewer, taken, skip), str) and found != first:
                    yield found

    def solve(
        self, offers: Sequence[Offer], taken: Container[DeviceId], skip: int = 0
    ) -> Solution | str:
        """The devices for each request, passing over `skip` alternatives; or one of REASONS.

        Raises EvaluationError if there is no solution and a selector failed on some device.
        """
        notes: list[str | EvaluationError] = []
        requests = [wishes[skip:] or wishes[-1:] for wishes in self._requests]
        options = tuple(
            tuple(self._option(wish, offers, taken, notes) for wish in wishes)
            for wishes in requests
        )
        values = tuple(_numbered(offers, each) for each in self._attributes)
        outcome = solve(Problem(options, values, *_counters(offers, taken)))
        if outcome.picks is not None:
            return [
                (wishes[pick.option], [offers[index] for index in pick.devices])
                for wishes, pick in zip(requests, outcome.picks, strict=True)
            ]
        for note in notes:
            if isinstance(note, EvaluationError):
                raise note
        return _GAVE_UP if outcome.gave_up else str(notes[0]) if notes else _CANNOT

    def _option(
        self,
        wish: _Wish,
        offers: Sequence[Offer],
        taken: Container[DeviceId],
        notes: list[str | EvaluationError],
    ) -> Option:
        request, everything = wish.request, wish.request.allocation_mode == "All"
        attributes = [self._attributes[each] for each in wish.constraints]
        candidates, matching = [], 0
        for index, offer in enumerate(offers):
            busy = offer.id in taken and not request.admin_access
            try:
                if (busy and not everything) or not wish.matches(offer):
                    continue
            except EvaluationError as error:
                about = f"claim {self._claims[wish.claim].key}: request {wish.name}"
                notes.append(EvaluationError(f"{about}: CEL runtime error: {error}"))
                matching += 1
                continue
            matching += 1
            if offer.unmodelled:
                notes.append(_UNMODELLED.format(offer.unmodelled[0]))
            elif not (
                busy
                or offer.draws is None
                or ((everything or offer.draws) and not offer.pool.complete)
                or (offer.taints and not offer.is_tolerated_by(request))
                or any(offer.look_up(offer.device.attributes, a) is None for a in attributes)
            ):
                candidates.append(index)
        count = max(matching if everything else request.count, 1)
        return Option(
            wish.claim, count, tuple(candidates), not request.admin_access, wish.constraints
        )

    def preference(self, solution: Solution) -> int:
        """Higher for earlier alternatives of `firstAvailable`, by kube-scheduler's count."""
        return sum(
            _MAX_ALTERNATIVES - wishes.index(wish)
            for wishes, (wish, _) in zip(self._requests, solution, strict=True)
            if "/" in wish.name
        )

    def allocations(self, solution: Solution, node: str) -> list[AllocationResult]:
        """One for each claim."""
        return [
            _allocation(claim, [each for each in solution if each[0].claim == number], node)
            for number, claim in enumerate(self._claims)
        ]


def _selectors(about: str, request: SubRequest, class_: DeviceClass) -> tuple[Selector, ...]:
    if request.allocation_mode not in ("ExactCount", "All"):
        raise Unservable(f"{about}: allocationMode must be ExactCount or All")
    try:
        written = class_.spec.selectors + request.selectors
        return tuple(compile_selector(each.cel.expression) for each in written)
    except Unusable as error:
        raise Unservable(f"{about}: selectors: {error}") from None


def _numbered(offers: Sequence[Offer], attribute: str) -> tuple[int, ...]:
    numbers: dict[Hashable, int] = {}
    values = (offer.look_up(offer.device.attributes, attribute) for offer in offers)
    return tuple(numbers.setdefault(value, len(numbers)) for value in values)


def _counters(
    offers: Sequence[Offer], taken: Container[DeviceId]
) -> tuple[tuple[tuple[tuple[int, int], ...], ...], tuple[int, ...]]:
    """What each device draws, and what is left, with all the pools' counters in one row."""
    left: list[int] = []
    starts: dict[Pool, int] = {}
    draws = []
    for offer in offers:
        if offer.draws and offer.pool not in starts:
            starts[offer.pool] = len(left)
            left += offer.pool.left(taken)
        start = starts.get(offer.pool)
        own = offer.draws or ()
        draws.append(tuple((start + counter, n) for counter, n in own) if start else own)
    return tuple(draws), tuple(left)


def _allocation(claim: ResourceClaim, solution: Solution, node: str) -> AllocationResult:
    results = tuple(
        DeviceResult(wish.name, *offer.id, wish.request.admin_access, wish.request.tolerations)
        for wish, offers in solution
        for offer in offers
    )
    config: list[dict[str, Any]] = [
        {
            "source": "FromClass",
            "requests": [w.name for w, _ in solution if w.class_ is class_],
            **each,
        }
        for class_ in {wish.class_.name: wish.class_ for wish, _ in solution}.values()
        for each in class_.spec.config
    ]
    config += [
        {"source": "FromClaim", **each}
        for each in claim.spec.devices.config
        if not (names := each.get("requests")) or any(_is_among(w.name, names) for w, _ in solution)
    ]
    chosen = [offer for _, offers in solution for offer in offers]
    return AllocationResult(DeviceAllocation(results, tuple(config)), _reach(chosen, node))


def _reach(offers: Sequence[Offer], node: str) -> NodeSelector | None:
    """The nodes that reach all of these devices."""
    selectors = [offer.reach for offer in offers if offer.reach is not None]
    # The API server allows a slice only one term.
    if any(offer.local for offer in offers) or any(s.node_selector_terms[1:] for s in selectors):
        return only_node(node)
    terms = [each.node_selector_terms[0] for each in selectors]
    merged = NodeSelectorTerm(
        tuple(dict.fromkeys(each for term in terms for each in term.match_expressions)),
        tuple(dict.fromkeys(each for term in terms for each in term.match_fields)),
    )
    return NodeSelector((merged,)) if terms else None
