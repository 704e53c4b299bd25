"""What one endpoint is believed to have cached, judging by the prompts that were sent to it.

A prompt is cut into blocks, and a block's key stands for it and for all before it. Every block
belongs to the run of the latest prompt that used it, and the oldest run is evicted first, from
its tail. So the blocks held of any prompt are an unbroken beginning, whose length a binary search
finds, and adding a prompt takes no Python step per block.
"""

from collections import OrderedDict
from functools import partial
from io import BytesIO
from itertools import accumulate, count, repeat
from operator import xor

from msgspec import Struct
from xxhash import xxh64_intdigest

_serials = count()


def block_keys(prompt: bytes, block_bytes: int, seed: str) -> list[int]:
    """Each block is hashed with its place and the seed. Every router finds the same keys."""
    blocks = iter(partial(BytesIO(prompt).read, block_bytes), b"")
    first = xxh64_intdigest(seed.encode(errors="replace")) >> 1
    return list(accumulate(map(xxh64_intdigest, blocks, count(first)), xor))


class Run(Struct, eq=False, gc=False):
    """The blocks that one prompt was the latest to use."""

    keys: list[int]
    serial: int
    new_blocks: int
    """How many of them no earlier prompt had brought."""
    answered: bool = False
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
        low, high = 1, len(keys)
        while low < high:  # `bisect` would make a call for each step, at three times the cost
            middle = (low + high) // 2
            if keys[middle] in owners:
                low = middle + 1
            else:
                high = middle
        return low

    def add(self, keys: list[int], capacity: int) -> tuple[Run, Run | None]:
        """Hold these blocks as the newest, and evict down to `capacity` blocks.

        Returns their run, and the oldest run that held any of them.
        """
        owners, at, oldest = self._owners, 0, None
        while at < len(keys) and keys[at] in owners:
            oldest = owners[keys[at]]
            taken = _shared_length(keys, at, oldest.keys)
            del oldest.keys[:taken]
            if not oldest.keys:
                del self._runs[oldest]
            at += taken
        run = Run(keys.copy(), next(_serials), len(keys) - at)
        if keys:
            owners.update(zip(keys, repeat(run)))
            self._runs[run] = None
        while (excess := len(owners) - capacity) > 0:
            self._evict(next(iter(self._runs)), excess)
        self.fullness = len(owners) / (capacity or 1)
        return run, oldest

    def withdraw(self, run: Run) -> None:
        """The server never read the prompt."""
        if run in self._runs and (blocks := min(run.new_blocks, len(run.keys))):
            self._evict(run, blocks)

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
    """How far `keys`, from `start`, agree with `others`. The first of each are equal."""
    low, high = 1, min(len(keys) - start, len(others))
    while low < high:
        middle = (low + high) // 2
        if keys[start + middle] == others[middle]:
            low = middle + 1
        else:
            high = middle
    return low
