"""Copies an engine's state into a `Page`, in steps between which the engine may go on."""

from collections.abc import Sequence

from moorage.cluster.usage import total
from moorage.engine.view import View
from moorage.objects.resources import add
from moorage.queues import Queue
from moorage.web.dashboard.jobs import job_rows
from moorage.web.dashboard.model import Amounts, Configuration, JobRow, Page, QueueRow, Source
from moorage.web.dashboard.nodes import node_columns
from moorage.web.pacing import Work


def build_page(view: View, source: Source, now: float) -> Work[Page]:
    usage = view.usage()
    nodes = yield from node_columns(view, usage, now)
    jobs = yield from job_rows(view, {name: index for index, name in enumerate(nodes.names)})
    queues = yield from (_queues(view, jobs) if view.tree else _namespaces(jobs))
    config = view.queues
    return Page(
        time=now,
        source=source,
        capacity={name: total(column) for name, column in usage.allocatable.items()},
        used={name: total(column) for name, column in usage.requested.items()},
        has_queues=config is not None,
        queues=queues,
        nodes=nodes,
        jobs=jobs,
        configuration=Configuration(
            list(view.profiles.by_name),
            config.checksum if config else "",
            list(config.warnings) if config else [],
        ),
    )


def _namespaces(jobs: Sequence[JobRow]) -> Work[list[QueueRow]]:
    rows: dict[str, QueueRow] = {}
    for job in jobs:
        namespace = job.name.partition("/")[0]
        row = rows.get(namespace) or rows.setdefault(namespace, QueueRow(namespace, {}, {}))
        add(row.used, job.used)
        add(row.pending, {} if job.foreign else job.pending)
        yield
    return sorted(rows.values(), key=lambda row: row.path)


def _queues(view: View, jobs: Sequence[JobRow]) -> Work[list[QueueRow]]:
    rows = {}
    for queue in list(view.tree.root.walk()) if view.tree else ():
        rows[queue.path] = _row(queue)
        yield
    for job in (job for job in jobs if job.pending):
        path = job.queue
        while path in rows:
            add(rows[path].pending, job.pending)
            path = path.rpartition(".")[0]
        yield
    return list(rows.values())


def _row(queue: Queue) -> QueueRow:
    properties, account = queue.properties, queue.account
    notes = {
        "dynamic": queue.spec is None,
        "draining": queue.draining,
        "fair": queue.is_leaf and properties.fair,
        "strict FIFO": queue.is_leaf and properties.strict_fifo,
        f"{account.applications} of {account.max_applications} apps": account.max_applications,
    }
    # Room that is held for a pod is charged while its victims still are, so leave those out.
    used: Amounts = {name: queue.staying(name) for name in queue.used}
    return QueueRow(
        queue.path,
        used,
        {},
        dict(queue.guaranteed),
        dict(queue.max),
        len(queue.lineage) - 1,
        queue.is_leaf,
        [note for note, applies in notes.items() if applies],
    )
