"""Choosing devices by backtracking. Devices are numbers here, so like nodes share one search."""

from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

MAX_DEVICES_IN_CLAIM = 32
# The engine reads no clock, so a search is bounded by its steps.
_MAX_STEPS = 50_000


class Option(NamedTuple):
    """One way to meet a request."""

    claim: int
    size: int
    candidates: tuple[int, ...]
    exclusive: bool
    constraints: tuple[int, ...]


class Problem(NamedTuple):
    requests: tuple[tuple[Option, ...], ...]
    values: tuple[tuple[int, ...], ...]
    """For each constraint and device, a number for the value on which devices must agree."""
    draws: tuple[tuple[tuple[int, int], ...], ...]
    """For each device, the counters that it takes from, and how much."""
    left: tuple[int, ...]
    """Of each counter."""


class Pick(NamedTuple):
    option: int
    devices: tuple[int, ...]


class Outcome(NamedTuple):
    picks: tuple[Pick, ...] | None
    """One for each request, or None if no solution was found."""
    gave_up: bool = False


@lru_cache(maxsize=4096)
def solve(problem: Problem) -> Outcome:
    """The first solution, preferring earlier options, then earlier devices."""
    search = _Search(problem)
    picks: list[Pick] = []
    open_: list[Iterator[Pick]] = []
    while len(picks) < len(problem.requests):
        if len(open_) == len(picks):
            open_.append(search.ways(problem.requests[len(picks)]))
        if (pick := next(open_[-1], None)) is not None:
            picks.append(pick)
        elif picks and search.steps <= _MAX_STEPS:
            open_.pop()
            picks.pop()
        else:
            return Outcome(None, search.steps > _MAX_STEPS)
    return Outcome(tuple(picks))


class _Search:
    """Its generators hold a choice while they are suspended, and take it back when resumed."""

    def __init__(self, problem: Problem) -> None:
        self.steps = 0
        self._values = problem.values
        self._draws, self._left = problem.draws, list(problem.left)
        self._exclusive: set[int] = set()
        self._in_claim: set[tuple[int, int]] = set()
        self._sizes: Counter[int] = Counter()
        self._agreed: dict[int, int] = {}
        wanted_by: dict[int, list[int]] = {}
        for number, option in enumerate(each for one in problem.requests for each in one):
            for device in option.candidates:
                wanted_by.setdefault(device, []).append(number)
        # Devices of one kind can stand in for each other, so only one of them need be tried.
        self._kind = {
            device: (
                tuple(options),
                self._draws[device],
                *(values[device] for values in problem.values),
            )
            for device, options in wanted_by.items()
        }

    def ways(self, options: tuple[Option, ...]) -> Iterator[Pick]:
        for number, option in enumerate(options):
            if self._sizes[option.claim] + option.size > MAX_DEVICES_IN_CLAIM:
                continue
            self._sizes[option.claim] += option.size
            for devices in self._extend(option, option.candidates, ()):
                yield Pick(number, devices)
            self._sizes[option.claim] -= option.size

    def _extend(
        self, option: Option, candidates: tuple[int, ...], chosen: tuple[int, ...]
    ) -> Iterator[tuple[int, ...]]:
        needed = option.size - len(chosen)
        if needed <= 0:
            yield chosen
            return
        self.steps += len(candidates)
        usable = tuple(each for each in candidates if self._may_take(option, each))
        tried = set()
        for index, device in enumerate(usable[: max(0, len(usable) - needed + 1)]):
            if self._kind[device] in tried or self.steps > _MAX_STEPS:
                continue
            tried.add(self._kind[device])
            settled = [each for each in option.constraints if each not in self._agreed]
            self._agreed.update((each, self._values[each][device]) for each in settled)
            self._flip(option, device)
            yield from self._extend(option, usable[index + 1 :], (*chosen, device))
            self._flip(option, device)
            for each in settled:
                del self._agreed[each]

    def _may_take(self, option: Option, device: int) -> bool:
        if (option.exclusive and device in self._exclusive) or (
            option.claim,
            device,
        ) in self._in_claim:
            return False
        if option.exclusive and any(self._left[each] < n for each, n in self._draws[device]):
            return False
        return all(
            self._agreed.get(each) in (None, self._values[each][device])
            for each in option.constraints
        )

    def _flip(self, option: Option, device: int) -> None:
        """Take the device, or give it back."""
        self._in_claim ^= {(option.claim, device)}
        if option.exclusive:
            self._exclusive ^= {device}
            sign = -1 if device in self._exclusive else 1
            for counter, amount in self._draws[device]:
                self._left[counter] += sign * amount
