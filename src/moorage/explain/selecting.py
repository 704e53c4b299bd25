"""Which pods a question is about, and which of them share an answer."""

from collections.abc import Generator, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from difflib import get_close_matches
from itertools import islice

from moorage.engine.view import Task, View
from moorage.jobs.conventions import membership_of
from moorage.jobs.yunikorn_labels import given_application_id, is_placeholder
from moorage.objects.errors import InputError
from moorage.objects.pod import Pod
from moorage.objects.resources import add


def pod_key(name: str) -> str:
    return name if "/" in name else f"default/{name}"


def named_pods(
    known: Mapping[str, Pod], pods: Sequence[str], jobs: Sequence[str], where: str
) -> list[Pod]:
    """The pods named, and those of the jobs named. `where` words the error for an unknown one."""
    chosen = {}
    for key in map(pod_key, pods):
        if key not in known:
            name = key.partition("/")[2]
            close = [each for each in known if each.endswith(f"/{name}")]
            close = close or get_close_matches(key[:320], list(islice(known, 5000)), n=1)
            hint = f"; did you mean {close[0]}?" if close else ""
            raise InputError(f"--pod: there is no pod {key} {where}{hint}")
        chosen[key] = known[key]
    for job in jobs:
        members = {key: pod for key, pod in known.items() if is_of_job(pod, job)}
        if not members:
            raise InputError(f"--job: no pod belongs to a workload, gang or application {job}")
        chosen |= members
    return list(chosen.values())


def is_of_job(pod: Pod, job: str) -> bool:
    namespace, _, name = job.rpartition("/")
    return (
        namespace in ("", pod.namespace)
        and name in (_job_names(pod) or [pod.name])
        and not is_placeholder(pod)
    )


def _job_names(pod: Pod) -> list[str]:
    """What its job may be called, the best name first."""
    gang, owner = membership_of(pod), pod.controller
    names = [gang.name if gang else "", given_application_id(pod.labels, pod.annotations)]
    if owner:
        names += [owner.name.removesuffix(f"-{pod.labels.get('pod-template-hash')}"), owner.name]
    return list(filter(None, names))


def job_name(pod: Pod, task: Task | None) -> str:
    """That of its gang, or else of its application, its workload or itself."""
    if task is not None and task.gang is not None:
        return task.gang.name
    names = _job_names(pod)
    return f"{pod.namespace}/{names[0]}" if names else pod.key


def queue_name(task: Task | None) -> str:
    return task.ask.application.queue.path if task and task.ask else ""


def requests_of(pods: Iterable[Pod]) -> dict[str, int]:
    """In sum, leaving out pods with a malformed quantity."""
    total: dict[str, int] = {}
    for pod in pods:
        with suppress(ValueError):
            add(total, pod.requests)
    return total


def wait_of(task: Task) -> Hashable:
    """Pods that wait together, or are copies of each other and wait alike, share one answer."""
    pod = task.pod
    owner = pod.controller or given_application_id(pod.labels, pod.annotations)
    job = task.gang or (owner and (pod.namespace, owner)) or task
    return job, str(task.barred or task.cause)


def waiting_jobs(tasks: Iterable[Task]) -> list[list[Task]]:
    jobs: dict[Hashable, list[Task]] = {}
    for task in tasks:
        jobs.setdefault(wait_of(task), []).append(task)
    return [with_gang(alike) for alike in jobs.values()]


def with_gang(tasks: Sequence[Task]) -> list[Task]:
    """The pods, and those that their gang cannot start without."""
    gang = tasks[0].gang
    if gang is None or gang.under_way or gang.spec is None:
        return list(tasks)
    waiting = [each for each in gang.members if each.placed is None and not each.leaving]
    return list(dict.fromkeys([*tasks, *(t for t in waiting if not t.placeholder)]))


def select_live(
    view: View, gone: Iterable[Pod], pods: Sequence[str], jobs: Sequence[str]
) -> Generator[None, None, list[Pod]]:
    """With no names, all our pending pods. Raises InputError for a name that nothing has."""
    names = {pod_key(each).partition("/")[2] for each in pods}
    known = {}  # a pod that is there hides an evicted one of its name
    everyone: list[Pod | Task] = [*gone, *view.tasks.values()]
    for each in everyone:
        pod = each.pod if isinstance(each, Task) else each
        if pods or jobs:
            wanted = pod.metadata.name in names or any(is_of_job(pod, job) for job in jobs)
        else:
            wanted = isinstance(each, Task) and view.waits(each) and not each.placeholder
        if wanted:
            known[pod.key] = pod
        yield
    if not (pods or jobs):
        return list(known.values())
    return named_pods(known, pods, jobs, "that is pending, running or lately evicted")


def fellows_of(view: View, key: str) -> Generator[None, None, list[Task]]:
    """The pod of this key if it waits, along with all that wait like it."""
    namespace, alike, wanted = key.partition("/")[0], dict[Hashable, list[Task]](), list[Task]()
    for task in list(view.tasks.values()):
        if task.pod.namespace == namespace and view.waits(task) and not task.placeholder:
            fellows = alike.setdefault(wait_of(task), [])
            fellows.append(task)
            wanted = fellows if task.pod.key == key else wanted
        yield
    return wanted
