"""The jobs that have what a waiting job needs."""

import msgspec

from moorage.engine.view import Task, View, Want
from moorage.explain.selecting import job_name, queue_name, requests_of


class Holder(msgspec.Struct, frozen=True):
    """If all the holders were gone, the job would start, or wait for something else."""

    job: str
    queue: str
    pods: list[str]
    requests: dict[str, int]
    """Of those pods: millicores of cpu, and whole units of everything else."""
    nodes: list[str]
    why: str
    """What keeps it there, if that is not the same for every holder."""
    reserving: bool = False
    """It waits too, and the room or quota is being kept for it."""


def find_holders(view: View, want: Want) -> list[Holder]:
    held, found = view.holding(want), []
    for job in held.reserved_by:
        tasks, nodes = job.pending or [], list(view.reservations[job].held)
        name = job.gang_name or job_name(tasks[0].pod, tasks[0])
        pods = [task.pod for task in tasks]
        queue = queue_name(tasks[0]) if tasks else ""
        keys, why = [pod.key for pod in pods], "waits too, and has reserved it"
        found.append(Holder(name, queue, keys, requests_of(pods), nodes, why, reserving=True))
    jobs: dict[str, list[Task]] = {}
    for task in held.by:
        jobs.setdefault(job_name(task.pod, task), []).append(task)
    for name, tasks in jobs.items():
        shield = next(filter(None, map(held.by.get, tasks)), None)
        notes = [shield.of_one] if shield and shield.of_one else []
        notes += ["a service, which does not end"] if tasks[0].is_service else []
        nodes = list(dict.fromkeys(task.placed.node for task in tasks if task.placed))
        pods = [task.pod for task in tasks]
        keys = [pod.key for pod in pods]
        found.append(
            Holder(name, queue_name(tasks[0]), keys, requests_of(pods), nodes, "; ".join(notes))
        )
    return found
