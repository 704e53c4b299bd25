"""Prints the result of `explain`."""

from collections.abc import Iterator

from moorage.cli._tables import counted, heading, table
from moorage.explain.answers import Explanation, Fate, Scores
from moorage.explain.remedies import Why
from moorage.explain.summary import OUTLOOKS

_ANSWERS = 20
_NODES = 5
_STATES = {
    "starts": ("would start on {}", "green"),
    "running": ("runs on {}", "green"),
    "evicted": ("is evicted from {}", "red"),
    "ended": ("has ended, or is terminating", None),
}


def print_text(found: Explanation, *, named: bool, everything: bool) -> None:
    """Pods that would start get their scores only if they were `named`."""
    limit = None if everything else _ANSWERS
    whys = list({id(f.why): f.why for f in found.fates.values() if f.why is not None}.values())
    others = {key: fate for key, fate in found.fates.items() if fate.why is None}
    if named or everything or len(found.fates) == 1:
        for key, fate in list(others.items())[:limit]:
            _print_fate(key, fate, found.judgements.get(key, Scores([], {}, "")), everything)
            del others[key]
    if others:
        heading("Would start" if all(f.state == "starts" for f in others.values()) else "Others")
        rows = ((key, fate.message or fate.node) for key, fate in others.items())
        table(rows, len(others), limit)
        print()
    for why in whys[:limit]:
        print_why(why)
    if limit is not None and len(whys) > limit:
        print(f"And {counted(len(whys) - limit, 'more waiting job')}; --all or -o json shows them.")
    if not found.fates:
        print("No pod is pending.")


def print_why(why: Why) -> None:
    more = f" and {counted(len(why.pods) - 1, 'more pod')} wait" if why.pods[1:] else " waits"
    heading(f"{why.pods[0]}{more} ({OUTLOOKS[why.cause.outlook]})", "yellow")
    table(_why_rows(why))
    print()


def _why_rows(why: Why) -> Iterator[tuple[str, str]]:
    yield "Cause", why.cause.message
    if why.nearest_miss is not None:
        yield "Nearest", f"{why.nearest_miss.node}: {'; '.join(why.nearest_miss.reasons)}"
    for number, remedy in enumerate(why.remedies):
        cost = " (if it is next in the queue)" if remedy.verified_by == "trial" else ""
        if remedy.displaces:
            rest = len(remedy.displaces) - 1
            cost = f" (displaces {remedy.displaces[0]}{f' and {rest:,} more' if rest else ''})"
        yield "or" if number else "To start", remedy.description + cost


def _print_fate(key: str, fate: Fate, judgement: Scores, everything: bool) -> None:
    phrase, colour = _STATES[fate.state]
    heading(f"{key} {phrase.format(fate.node or 'its node')}", colour)
    if fate.message:
        table([(fate.message,)])
    elif fate.state != "ended" and judgement.feasible:
        _print_scores(judgement, fate.node, everything)
    elif fate.state == "starts" and judgement.message:
        table([(f"Only once others have started or left. Now: {judgement.message}",)])
    print()


def _print_scores(judgement: Scores, chosen: str, everything: bool) -> None:
    """A column for each of the best nodes, as the cluster is now."""
    totals = {node: sum(scores.values()) for node, scores in judgement.scores.items()}
    ranked = sorted(totals, key=lambda node: (node != chosen, -totals[node]))
    nodes = ranked if everything else ranked[:_NODES]
    rows = [
        (plugin, *(f"{judgement.scores[node][plugin]:g}" for node in nodes))
        for plugin in judgement.scores[nodes[0]]
    ]
    title = f"{counted(len(totals), 'node')} fit now" if len(totals) > 1 else "Only one fits now"
    table([(title, *nodes), *rows, ("Total", *(f"{totals[node]:g}" for node in nodes))])
