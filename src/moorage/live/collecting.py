"""Garbage collection for a process that holds many objects, and makes few cycles."""

import asyncio
import gc
from itertools import count

_YOUNG_EVERY_SECONDS = 5.0  # each pass holds the loop, for as long as there are new objects
_ALL_EVERY_TURNS = 120


async def collect_now_and_then() -> None:
    """Python collects when the number of objects grows, which under steady churn it hardly does.

    The cycles that failed requests leave in their tracebacks would then stay for hours.
    """
    # Objects come by the hundred thousand, and frequent passes over them find nothing.
    gc.set_threshold(50_000, 20, 100)
    for turn in count(1):
        await asyncio.sleep(_YOUNG_EVERY_SECONDS)
        gc.collect(1 if turn % _ALL_EVERY_TURNS else 2)
