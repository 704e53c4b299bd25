"""A model of an LLM server: continuous batching, chunked prefill and a prefix cache.

It reads no clock, so the same model serves HTTP in real time and replays traces on virtual time.
It is a model for comparing routing policies, and predicts no real server's latency.
"""

import heapq
import math
from collections import OrderedDict, deque
from dataclasses import dataclass, field

from moorage.routing.gauges import Reading
from moorage.routing.prefix_index import block_keys
from moorage.routing.request import BYTES_PER_TOKEN


@dataclass(frozen=True)
class Hardware:
    """The defaults resemble a model of 32 billion parameters on two H100s."""

    cache_tokens: int = 307_328
    block_tokens: int = 64
    max_running: int = 256
    batch_tokens: int = 8192
    """The most prompt tokens in one step."""
    prefill_tokens_per_second: float = 15_928
    step_seconds: float = 0.012
    """Reading the weights, which every step does."""
    context_token_seconds: float = 4e-8
    """Reading one token of a running request's context, which every step does too."""


@dataclass(slots=True, eq=False)
class Generation:
    prompt: bytes
    output_tokens: int
    model: str = ""
    prompt_tokens: int = 0
    cached_tokens: int = 0
    unread_tokens: int = 0
    keys: list[int] = field(default_factory=list)
    pinned: int = 0
    """How many of its leading blocks it holds in the cache."""
    private_blocks: int = 0
    first_step: int | None = None
    done: bool = False


class _Cache:
    """Blocks that requests hold cannot be evicted; of the rest, the least recently used goes."""

    def __init__(self, blocks: int) -> None:
        self.blocks = blocks
        self.private = 0
        self.users: dict[int, int] = {}
        self.idle: OrderedDict[int, None] = OrderedDict()

    @property
    def used(self) -> int:
        return len(self.users) + self.private

    def admit(self, job: Generation, blocks: int) -> bool:
        users, idle = self.users, self.idle
        hits = shared = 0
        for key in job.keys:
            if key in users:
                shared += 1
            elif key not in idle:
                break
            hits += 1
        if self.used + blocks - shared > self.blocks:
            return False
        job.private_blocks = blocks
        self.private += blocks
        self.pin(job, hits)
        for _ in range(self.used + len(idle) - self.blocks):
            idle.popitem(last=False)
        return True

    def pin(self, job: Generation, count: int) -> None:
        """Share the job's first `count` blocks."""
        users, idle = self.users, self.idle
        for key in job.keys[job.pinned : count]:
            users[key] = users.get(key, 0) + 1
            idle.pop(key, None)
        self.private -= count - job.pinned
        job.private_blocks -= count - job.pinned
        job.pinned = count

    def release(self, job: Generation) -> None:
        users = self.users
        self.private -= job.private_blocks
        for key in reversed(job.keys[: job.pinned]):
            users[key] -= 1
            if not users[key]:
                del users[key]
                self.idle[key] = None


class SimulatedServer:
    """Call `step` at `next_time`. Room for a job's whole output is set aside when it starts."""

    def __init__(self, hardware: Hardware) -> None:
        self.hardware = hardware
        self.next_time = math.inf
        self.steps = 0
        self._cache = _Cache(hardware.cache_tokens // hardware.block_tokens)
        self._waiting: deque[Generation] = deque()
        self._reading: list[Generation] = []
        self._decoding: list[tuple[int, int, Generation]] = []  # a heap, by the step that ends each
        self._serial = 0
        self._running = 0
        self._context_tokens = 0
        self._stride = 0  # how many steps end at `next_time`
        self._step_seconds = 0.0

    def fits(self, prompt_tokens: int, output_tokens: int) -> bool:
        return self._blocks(prompt_tokens + output_tokens) <= self._cache.blocks

    def submit(self, job: Generation, now: float) -> None:
        """The job must fit."""
        block_bytes = self.hardware.block_tokens * BYTES_PER_TOKEN
        job.prompt_tokens = -(-len(job.prompt) // BYTES_PER_TOKEN)
        # The last token is always computed, since it yields the first of the output.
        whole = max(len(job.prompt) - 1, 0) // block_bytes
        job.keys = block_keys(job.prompt, block_bytes, job.model)[:whole]
        job.prompt = b""
        self._waiting.append(job)
        if self.next_time == math.inf:
            self._plan(now, 1)
        elif self._stride > 1:  # cut a long run of decoding short, at the end of this step
            spared = min(int((self.next_time - now) / self._step_seconds), self._stride - 1)
            self._stride -= spared
            self.next_time -= spared * self._step_seconds

    def cancel(self, job: Generation) -> None:
        if job in self._waiting:
            self._waiting.remove(job)
        elif not job.done:
            self._finish(job)
            self._reading = [each for each in self._reading if each is not job]

    def step(self, max_stride: int = 1) -> tuple[list[Generation], list[Generation]]:
        """Return the jobs that have just got their first token, and those that have ended.

        Steps in which nothing starts or ends are taken together, up to `max_stride` of them.
        """
        self.steps += self._stride
        begun = [job for job in self._reading if not job.unread_tokens]
        self._reading = [job for job in self._reading if job.unread_tokens]
        for job in begun:
            job.first_step = self.steps
            self._serial += 1
            self._context_tokens += _mean_context(job)
            heapq.heappush(self._decoding, (self.steps + job.output_tokens - 1, self._serial, job))
        ended = []
        while self._decoding and (self._decoding[0][0] <= self.steps or self._decoding[0][2].done):
            job = heapq.heappop(self._decoding)[2]
            if not job.done:
                self._finish(job)
                ended.append(job)
        self._plan(self.next_time, max_stride)
        return begun, ended

    def tokens_made(self, job: Generation) -> int:
        if job.first_step is None:
            return 0
        return min(self.steps - job.first_step + 1, job.output_tokens)

    def reading(self) -> Reading:
        return Reading(
            waiting=len(self._waiting),
            running=self._running,
            kv_usage=self._cache.used / self._cache.blocks,
            block_tokens=self.hardware.block_tokens,
            blocks=self._cache.blocks,
        )

    def _plan(self, now: float, max_stride: int) -> None:
        hardware, budget = self.hardware, self.hardware.batch_tokens
        for job in self._reading:
            budget -= self._read(job, budget)
        while budget and self._waiting and self._running < hardware.max_running:
            job = self._waiting[0]
            if not self._cache.admit(job, self._blocks(job.prompt_tokens + job.output_tokens)):
                break
            self._reading.append(self._waiting.popleft())
            self._running += 1
            job.cached_tokens = job.pinned * hardware.block_tokens
            job.unread_tokens = job.prompt_tokens - job.cached_tokens
            budget -= self._read(job, budget)
        if not self._running:
            self.next_time, self._stride = math.inf, 0
            return
        computed = hardware.batch_tokens - budget + self._running - len(self._reading)
        self._step_seconds = (
            hardware.step_seconds
            + self._context_tokens * hardware.context_token_seconds
            + computed / hardware.prefill_tokens_per_second
        )
        self._stride = 1 if self._reading else min(self._decoding[0][0] - self.steps, max_stride)
        self.next_time = now + self._stride * self._step_seconds

    def _read(self, job: Generation, budget: int) -> int:
        tokens = min(job.unread_tokens, budget)
        job.unread_tokens -= tokens
        blocks = (job.prompt_tokens - job.unread_tokens) // self.hardware.block_tokens
        self._cache.pin(job, min(blocks, len(job.keys)))
        return tokens

    def _finish(self, job: Generation) -> None:
        job.done = True
        self._running -= 1
        self._cache.release(job)
        if job.first_step is not None:
            self._context_tokens -= _mean_context(job)

    def _blocks(self, tokens: int) -> int:
        return -(-tokens // self.hardware.block_tokens)


def _mean_context(job: Generation) -> int:
    return job.prompt_tokens + job.output_tokens // 2
