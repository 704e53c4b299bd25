"""The records that a scheduler holds in memory, as a source of answers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from operator import attrgetter

from moorage.history.records import By, PodRecord, Selection, Stretch


@dataclass(frozen=True)
class Recent:
    records: Sequence[PodRecord]
    now: float
    complete_since: float

    def jobs(self, selection: Selection, most: int | None) -> list[PodRecord]:
        chosen = [
            record
            for record in self.records
            if record.created < selection.until and (record.ended or self.now) >= selection.since
            if selection.is_of(record) and selection.job in ("", record.job, record.pod)
        ]
        chosen.sort(key=attrgetter("created"), reverse=True)
        names = set(islice(dict.fromkeys(record.job for record in chosen), most))
        return [record for record in self.records if record.job in names]

    def stretches(
        self, selection: Selection, by: By, origin: float, step: float
    ) -> Iterator[Stretch]:
        sums: dict[tuple[str, str, int, int], tuple[int, float, float]] = {}
        # Counting earlier use of only the pods that still run would show a rise that never was.
        since = max(selection.since, self.complete_since)
        for record in filter(selection.is_of, self.records):
            if record.started is not None:
                start = max(record.started, since) - origin
                end = min(record.ended or self.now, selection.until) - origin
                if start < end:
                    key = getattr(record, by), record.requests, int(start / step), int(end / step)
                    runs, starts, ends = sums.get(key, (0, 0.0, 0.0))
                    sums[key] = runs + 1, starts + start, ends + end
        return (Stretch(*key, *own) for key, own in sums.items())
