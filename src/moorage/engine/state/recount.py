"""Checking the running totals against the pods."""

from collections import Counter

from moorage.cluster.nodes import Nodes
from moorage.engine.state.ledger import Ledger
from moorage.objects.quantity import MAX_REQUEST


def recount(ledger: Ledger) -> list[str]:
    cluster, problems = ledger.cluster, []
    for uid, placed in (cluster.pods | cluster.strays).items():
        task = ledger.tasks.get(uid)
        if task is None or placed is not (task.hold.placed if task.hold else task.placed):
            problems.append(f"pod {placed.pod.key} is on {placed.node} without a record of it")
    for task in ledger.tasks.values():
        if task.placed is not None and cluster.find(task.pod.uid) is not task.placed:
            problems.append(f"pod {task.pod.key} is not counted on {task.placed.node}")
        if (
            task.ask
            and not task.leaving
            and task.ask.charged != bool(task.nominated or task.placed)
        ):
            problems.append(
                f"pod {task.pod.key} is wrongly {'' if task.ask.charged else 'un'}charged"
            )
    for node in Nodes(cluster):
        totals = Counter(pods=len(node.pods))
        for pod in node.pods:
            totals.update(pod.requests)
        for name in cluster.table.requested:
            if node.requested(name) != min(totals[name], MAX_REQUEST):
                problems.append(
                    f"node {node.name} counts {node.requested(name)} {name}, not {totals[name]}"
                )
    return problems + (ledger.tree.recount() if ledger.tree else [])
