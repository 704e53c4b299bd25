"""Prints the result of `plan`."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from moorage.cli._tables import counted, heading, listed, main_request, table
from moorage.explain.effects import Effect, JobEffect
from moorage.explain.summary import OUTLOOKS
from moorage.objects.quantity import format_amount
from moorage.offline.planning import Outcome, QueueUse
from moorage.offline.whatif import Result

_ROWS = 40
_IDLE = QueueUse({}, {}, {})
# The heading of each effect in a plan and in a what-if, and its colour.
_SECTIONS: dict[Effect, tuple[str, str, str]] = {
    "starts": ("Placed", "Would start", "green"),
    "spared": ("", "Would no longer be evicted", "green"),
    "restarts": ("", "Would restart elsewhere", "yellow"),
    "breaks": ("Broken", "Would break", "red"),
    "evicted": ("Evicted", "Would be evicted", "red"),
    "shrinks": ("Partly evicted", "Would lose pods, and go on", "red"),
    "waits": ("Pending", "Would wait", "yellow"),
}


def as_json(result: Result) -> dict[str, Any]:
    outcome, difference = result.outcome, result.difference
    found: dict[str, Any] = {
        "placed": outcome.placed,
        "pending": outcome.pending,
        "evicted": outcome.evicted,
        "warnings": outcome.warnings,
    }
    if result.jobs:
        found["jobs"] = result.jobs
    if outcome.gaps:
        found["gaps"] = [gap.note for gap in outcome.gaps]
    if outcome.queues:
        found["queue_source"], found["queues"] = outcome.queue_source, _queues_as_json(outcome)
    if difference is not None:
        found["difference"] = {
            "starts": difference.starts,
            "waits": difference.waits,
            "evicted": difference.evicted,
            "spared": difference.spared,
            "drained": difference.drained,
            "jobs": difference.jobs,
            "baseline_queues": _queues_as_json(difference.baseline),
        }
    if result.fits is not None:
        found["fits"] = result.fits
    return found


def _queues_as_json(outcome: Outcome) -> dict[str, Any]:
    return {
        path: {
            part: {name: format_amount(name, amount) for name, amount in amounts.items()}
            for part, amounts in vars(use).items()
        }
        for path, use in outcome.queues.items()
    }


def print_text(result: Result, everything: bool) -> None:
    outcome, difference = result.outcome, result.difference
    limit = None if everything else _ROWS
    jobs = difference.jobs if difference else result.jobs
    for effect, (plain, what_if, colour) in _SECTIONS.items():
        if own := [job for job in jobs if job.effect == effect]:
            heading(what_if if difference else plain, colour)
            table(
                (_job_row(job, everything) for job in sorted(own, key=_is_possible)),
                len(own),
                limit,
            )
            print()
    if difference is not None and not jobs:
        print("The changes make no difference to who starts, waits or is evicted.\n")
    before = difference.baseline if difference else outcome
    rows = list(_queue_rows(outcome, before, unchanged=everything or not difference))
    if rows:
        heading(f"Queues, from {outcome.queue_source}")
        header = ("QUEUE", "RESOURCE", "USED", "GUARANTEED", "MAX")
        table([header, *rows], len(rows) + 1, limit)
        print()
    print(f"With the changes: {_summary(outcome)}" if difference else _summary(outcome))
    if difference is not None:
        print(f"Without them:     {_summary(difference.baseline)}")
    if result.fits is not None:
        print()
        heading(f"{result.fits.count:,} more would fit")
        table([("then:", result.fits.reason)])
    elif outcome.pending and difference is None:
        print("`moorage explain` says who holds the room, and what would start the jobs that wait.")


def _summary(outcome: Outcome) -> str:
    placed, pending, evicted = len(outcome.placed), len(outcome.pending), len(outcome.evicted)
    return f"{counted(placed, 'pod')} placed, {pending:,} pending, {evicted:,} evicted."


def _is_possible(job: JobEffect) -> bool:
    """The others come first, since somebody has to act on them."""
    return job.cause is None or job.cause.outlook != "never"


def _job_row(job: JobEffect, everything: bool) -> Sequence[str]:
    few = partial(listed, everything=everything)
    count, cause = len(job.pods), job.cause
    name, pods = job.job, counted(job.size, "pod")
    if job.size == 1 and job.pods[0] != name:
        pods = f"pod {job.pods[0].partition('/')[2]}"
    some = f"{count:,} of {pods}" if count < job.size else pods
    said = cause.message.removeprefix(f"gang {job.job} ") if cause else ""
    if cause and job.effect == "waits":
        return name, some, main_request(job.requests), OUTLOOKS[cause.outlook], said
    notes = []
    if job.effect == "breaks":
        some, notes = pods, [f"loses {counted(count, 'pod')}"]
    if job.left:
        by = f" for {few(job.evicted_by)}" if job.evicted_by else ""
        notes.append(f"from {few(job.left)}{by}: {job.reason}")
    story = [" ".join(notes), job.nodes and f"{'now on ' * bool(job.left)}{few(job.nodes)}"]
    story += [job.evicts and f"evicts {few(job.evicts)}", said and f"then waits: {said}"]
    return name, some, main_request(job.requests), "; ".join(str(each) for each in story if each)


def _queue_rows(outcome: Outcome, baseline: Outcome, unchanged: bool) -> Iterator[tuple[str, ...]]:
    """Each queue's use of the resources that some quota names, or else of cpu and memory."""
    queues = baseline.queues.keys() | outcome.queues.keys()
    named = {name for use in outcome.queues.values() for name in use.guaranteed | use.max}
    for path in sorted(queues, key=lambda each: each.split(".")):
        use, old = outcome.queues.get(path, _IDLE), baseline.queues.get(path, _IDLE)
        if use == old and not unchanged:
            continue
        present = old.used | use.used | use.guaranteed | use.max
        label = path
        for name in sorted(present.keys() & (named or {"cpu", "memory"})):
            before, after = (format_amount(name, each.used.get(name, 0)) for each in (old, use))
            bounds = [
                format_amount(name, each[name]) if name in each else "-"
                for each in (use.guaranteed, use.max)
            ]
            yield label, name, after if before == after else f"{before} -> {after}", *bounds
            label = ""
