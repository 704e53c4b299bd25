"""Prints the result of `explain`."""

from collections.abc import Iterator, Mapping

from moorage.cli._tables import counted, heading, listed, main_request, table
from moorage.explain.answers import JOBS_SHOWN, Explanation, Fate, Scores
from moorage.explain.remedies import Why
from moorage.explain.summary import OUTLOOKS

_NODES = 5
_HOLDERS = 4
_STATES = {
    "starts": ("would start on {}", "Would start", "green"),
    "running": ("runs on {}", "Running", "green"),
    "evicted": ("is evicted from {}", "Evicted", "red"),
    "ended": ("has ended, or is terminating", "Ended", None),
}


def print_text(found: Explanation, *, named: bool, everything: bool) -> None:
    """Pods that would start get their scores only if they were `named`."""
    limit = None if everything else JOBS_SHOWN
    whys = list({id(f.why): f.why for f in found.fates.values() if f.why is not None}.values())
    others = {key: fate for key, fate in found.fates.items() if fate.why is None}
    if named or len(found.fates) == 1:
        for key, fate in list(others.items())[:limit]:
            _print_fate(key, fate, found, everything)
            del others[key]
    _print_others(others, found, everything)
    whys.sort(key=lambda why: why.cause.outlook != "never")  # somebody has to act on those
    for why in whys[:limit]:
        _print_why(why, everything)
    if limit is not None and len(whys) > limit:
        print(f"And {counted(len(whys) - limit, 'more waiting job')}; --all or -o json shows them.")
    if not found.fates:
        print("No pod is pending.")


def _print_others(fates: Mapping[str, Fate], found: Explanation, everything: bool) -> None:
    """A line for each job."""
    for state, (_, title, colour) in _STATES.items():
        jobs: dict[str, list[Fate]] = {}
        for key, fate in fates.items():
            if fate.state == state:
                jobs.setdefault(fate.job_name or key, []).append(fate)
        if jobs:
            heading(title, colour)
            rows = (_job_row(*job, found, everything) for job in jobs.items())
            table(rows, len(jobs), None if everything else JOBS_SHOWN)
            print()


def _job_row(job: str, fates: list[Fate], found: Explanation, everything: bool) -> tuple[str, ...]:
    nodes = list(dict.fromkeys(fate.node for fate in fates if fate.node))
    said = fates[0].message or listed(nodes, everything)
    if fates[0].state == "starts" and job in found.evicts:
        said += f"; evicts {listed(found.evicts[job], everything)}"
    return job, counted(len(fates), "pod"), said


def _print_why(why: Why, everything: bool) -> None:
    job, outlook = why.job_name or why.pods[0], why.cause.outlook
    pods = counted(len(why.pods), "pod") if why.pods[1:] else f"pod {why.pods[0].partition('/')[2]}"
    facts = " ".join([pods] * (why.pods != [job]) + [f"in {why.queue}"] * bool(why.queue))
    title = f"{job} waits ({facts})" if facts else f"{job} waits"
    heading(f"{title}: {OUTLOOKS[outlook]}", "red" if outlook == "never" else "yellow")
    table(_why_rows(why, everything))
    print()


def _why_rows(why: Why, everything: bool) -> Iterator[tuple[str, str]]:
    yield "Cause", why.cause.message.removeprefix(f"gang {why.job_name} ")
    if why.in_use:
        yield "In use", why.in_use
    holders = (
        why.holders if everything or len(why.holders) <= _HOLDERS + 1 else why.holders[:_HOLDERS]
    )
    for number, each in enumerate(holders):
        queue = f" in {each.queue}" if each.queue else ""
        nodes = f" on {listed(each.nodes, everything)}" if each.nodes else ""
        said = f"{each.job}{queue}, {main_request(each.requests)}{nodes}"
        yield "" if number else "Held by", f"{said}: {each.why}" if each.why else said
    if more := len(why.holders) - len(holders):
        yield "", f"and {counted(more, 'more job')}"
    if why.nearest_miss is not None:
        yield "Nearest", f"{why.nearest_miss.node}: {'; '.join(why.nearest_miss.reasons)}"
    for number, step in enumerate(why.first_steps):
        yield "or" if number else "To fix", f"{step.description} (it may still have to wait)"
    for number, remedy in enumerate(why.remedies):
        displaced = remedy.displaces_jobs or remedy.displaces
        notes = [f"displaces {listed(displaced, everything)}"] if displaced else []
        notes += ["jobs ahead of it take some"] if remedy.serves_others else []
        notes += ["if it is next in the queue"] if remedy.verified_by == "trial" else []
        said = f"{remedy.description} ({', '.join(notes)})" if notes else remedy.description
        yield "or" if number else "To start", said


def _print_fate(key: str, fate: Fate, found: Explanation, everything: bool) -> None:
    phrase, _, colour = _STATES[fate.state]
    judgement = found.judgements.get(key, Scores([], {}, ""))
    heading(f"{key} {phrase.format(fate.node or 'its node')}", colour)
    if victims := fate.state == "starts" and found.evicts.get(fate.job_name):
        table([(f"It evicts {listed(victims, everything)}.",)])
    elif fate.message:
        table([(fate.message,)])
    elif fate.state != "ended" and judgement.feasible:
        _print_scores(judgement, fate.node, everything)
    elif fate.state == "starts" and judgement.message:
        table([("Only once others have started or left.",)])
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
