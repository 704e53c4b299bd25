"""The status that scheduler-plugins and Volcano share: a phase, and counts of members."""

from typing import Any

import msgspec

from moorage.jobs.convention import MemberCounts
from moorage.objects.meta import Part

_ENDED = ("Completed", "Failed", "Finished")


class PhaseStatus(Part, frozen=True):
    phase: str = ""
    running: int = 0
    succeeded: int = 0
    failed: int = 0

    def changes(self, phase: str, counts: MemberCounts) -> dict[str, Any]:
        ended = self.phase in _ENDED and not counts.unfinished
        if ended and counts.succeeded + counts.failed <= self.succeeded + self.failed:
            return {}  # deleting its finished pods does not undo what they did
        wanted = PhaseStatus(phase, counts.running, counts.succeeded, counts.failed)
        return {} if wanted == self else msgspec.structs.asdict(wanted)
