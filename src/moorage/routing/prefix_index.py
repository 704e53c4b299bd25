"""What one endpoint is believed to have cached, judging by the prompts that were sent to it.

A prompt is cut into blocks, and a block's key stands for it and for all before it. Every block
belongs to the run of the latest prompt that used it, and the oldest run is evicted first, from
its tail. So the blocks held of any prompt are an unbroken beginning, whose length a binary search
finds, and adding a prompt takes no Python step per block.
"""

from bisect import bisect_left
from collections import OrderedDict
from itertools import count

_serials = count()


def block_keys(prompt: bytes, block_bytes: int, seed: object, limit_bytes: int = 0) -> list[int]:
    """Python's hash is keyed for each process, so clients cannot arrange collisions."""
    key = hash(seed)
    end = min(len(prompt), limit_bytes or len(prompt))
    return [key := hash((key, prompt[at : at + block_bytes])) for at in range(0, end, block_bytes)]


class Run:
    """The blocks that one prompt was the latest to use."""

    __slots__ = ("answered", "keys", "serial")

    def __init__(self, keys: list[int], serial: int) -> None:
        self.keys = keys
        self.serial = serial
        self.answered = False
        """Whether the server has surely read the prompt by now."""


class PrefixIndex:
    def __init__(self) -> None:
        self.fullness = 0.0
        """The share of its capacity that was in use after the last addition."""
        self._owners: dict[int, Run] = {}
        self._runs: OrderedDict[Run, None] = OrderedDict()

    def __len__(self) -> int:
        return len(self._owners)

    def match(self, keys: list[int]) -> int:
        """How many of the leading blocks are held."""
        owners = self._owners
        if not keys or keys[0] not in owners:
            return 0
        if keys[-1] in owners:
            return len(keys)
        return bisect_left(keys, True, key=lambda key: key not in owners)

    def owner(self, key: int) -> Run | None:
        return self._owners.get(key)

    def add(self, keys: list[int], capacity: int) -> Run:
        """Hold these blocks as the newest, and evict down to `capacity` blocks."""
        owners = self._owners
        at = 0
        while at < len(keys) and (older := owners.get(keys[at])) is not None:
            taken = _shared_length(keys, at, older.keys)
            del older.keys[:taken]
            if not older.keys:
                del self._runs[older]
            at += taken
        run = Run(keys.copy(), next(_serials))
        if keys:
            owners.update(dict.fromkeys(keys, run))
            self._runs[run] = None
        while (excess := len(owners) - capacity) > 0:
            self._evict(next(iter(self._runs)), excess)
        self.fullness = len(owners) / (capacity or 1)
        return run

    def forget_through(self, run: Run) -> None:
        """The server has evicted `run`, and therefore everything older."""
        while self._runs and (oldest := next(iter(self._runs))).serial <= run.serial:
            self._evict(oldest, len(oldest.keys))

    def _evict(self, run: Run, blocks: int) -> None:
        owners = self._owners
        for key in run.keys[-blocks:]:
            del owners[key]
        del run.keys[-blocks:]
        if not run.keys:
            del self._runs[run]


def _shared_length(keys: list[int], start: int, others: list[int]) -> int:
    """How far `keys`, from `start`, agree with `others`."""
    longest = min(len(keys) - start, len(others))
    if keys[start + longest - 1] == others[longest - 1]:
        return longest
    return bisect_left(range(longest), True, key=lambda i: keys[start + i] != others[i])
