"""Prints the result of `plan`."""

from collections.abc import Iterator, Mapping
from typing import Any

from moorage.cli._tables import counted, heading, table
from moorage.objects.quantity import format_amount
from moorage.offline.planning import Outcome, QueueUse
from moorage.offline.whatif import Difference, Result

_ROWS = 40
_IDLE = QueueUse({}, {}, {})


def as_json(result: Result) -> dict[str, Any]:
    outcome, difference = result.outcome, result.difference
    found: dict[str, Any] = {
        "placed": outcome.placed,
        "pending": outcome.pending,
        "evicted": outcome.evicted,
        "warnings": outcome.warnings,
    }
    if outcome.gaps:
        found["gaps"] = [gap.note for gap in outcome.gaps]
    if outcome.queues:
        found["queues"] = _queues_as_json(outcome)
    if difference is not None:
        found["difference"] = {
            "starts": difference.starts,
            "waits": difference.waits,
            "evicted": difference.evicted,
            "spared": difference.spared,
            "drained": difference.drained,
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
    if difference is None:
        _section("Placed", outcome.placed, "green", limit)
        _section("Evicted", outcome.evicted, "red", limit)
        _section("Pending", _briefly(outcome, outcome.pending), "yellow", limit)
    else:
        _print_difference(outcome, difference, limit)
    rows = list(_queue_rows(outcome, difference.baseline if difference else outcome))
    if rows:
        heading("Queues")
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
        print("`moorage explain` says what would start the pending pods.")


def _summary(outcome: Outcome) -> str:
    placed, pending, evicted = len(outcome.placed), len(outcome.pending), len(outcome.evicted)
    return f"{counted(placed, 'pod')} placed, {pending:,} pending, {evicted:,} evicted."


def _briefly(outcome: Outcome, pods: Mapping[str, str]) -> dict[str, str]:
    causes = outcome.causes
    return {key: str(causes[key]) if key in causes else said for key, said in pods.items()}


def _section(title: str, pods: Mapping[str, str], colour: str, limit: int | None) -> None:
    if pods:
        heading(title, colour)
        table(pods.items(), len(pods), limit)
        print()


def _print_difference(outcome: Outcome, difference: Difference, limit: int | None) -> None:
    starts = {
        key: f"{node} (from {difference.drained[key]})" if key in difference.drained else node
        for key, node in difference.starts.items()
    }
    _section("Would start", starts, "green", limit)
    _section("Would be evicted", difference.evicted, "red", limit)
    _section("Would no longer be evicted", dict.fromkeys(difference.spared, ""), "green", limit)
    _section("Would wait", _briefly(outcome, difference.waits), "yellow", limit)
    if not (starts or difference.evicted or difference.spared or difference.waits):
        print("The changes make no difference to who starts, waits or is evicted.\n")


def _queue_rows(outcome: Outcome, baseline: Outcome) -> Iterator[tuple[str, ...]]:
    """Each queue's use of the resources that some quota names, or else of cpu and memory."""
    queues = baseline.queues.keys() | outcome.queues.keys()
    named = {name for use in outcome.queues.values() for name in use.guaranteed | use.max}
    for path in sorted(queues, key=lambda each: each.split(".")):
        use, old = outcome.queues.get(path, _IDLE), baseline.queues.get(path, _IDLE)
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
