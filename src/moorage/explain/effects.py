"""What a plan, or a change to one, does to each job. Tables and pages are printed from these."""

from typing import Literal

import msgspec

from moorage.explain.summary import Summary

Effect = Literal["breaks", "evicted", "shrinks", "restarts", "starts", "spared", "waits"]
"""
| Effect   | The job                                                                  |
|----------|--------------------------------------------------------------------------|
| breaks   | ran, and is left below its minimum, without its driver, or with no pod   |
| evicted  | loses all its pods for good                                              |
| shrinks  | loses some pods, and goes on                                             |
| restarts | has pods that are drained, and all of those start again on other nodes   |
| starts   | has pending pods that get nodes                                          |
| spared   | loses pods only without the changes                                      |
| waits    | has pods that stay pending                                               |
"""


class JobEffect(msgspec.Struct, frozen=True):
    """A job has one for each effect on its pods, and one for each cause for which they wait."""

    job: str
    effect: Effect
    queue: str
    pods: list[str]
    """Those that it is about."""
    size: int
    """How many pods the job has in all."""
    requests: dict[str, int]
    """Of `pods`; if it breaks, of all that ran. Millicores of cpu, and whole units of the rest."""
    nodes: list[str] = []
    """Where `pods` start."""
    left: list[str] = []
    """The nodes that they leave."""
    cause: Summary | None = None
    """Why they wait."""
    reason: str = ""
    """Why they have to leave."""
    evicted_by: list[str] = []
    evicts: list[str] = []
    """Both are jobs."""
