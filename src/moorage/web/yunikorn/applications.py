"""Applications and their pods."""

from collections.abc import Iterable

from moorage.engine.causes import UNSCHEDULABLE
from moorage.engine.view import Task
from moorage.jobs.yunikorn_labels import is_placeholder
from moorage.objects.pod import Pod
from moorage.queues import pinned_node
from moorage.web.answers import Body, array, encode, record
from moorage.web.yunikorn.forms import Json, amounts, nanos, sparse
from moorage.web.yunikorn.records import App, AppPod, peak_of

NO_PRIORITY = -(2**31)
ACTIVE_STATES = ("new", "accepted", "running", "completing", "failing", "resuming")
_ENDED = ("Completed", "Failed", "Rejected")


def applications(apps: Iterable[App], partition: str) -> Body:
    yield from array(application(app, partition) for app in list(apps))


def application(app: App, partition: str) -> Body:
    fields = {"applicationID": app.id, "partition": partition, "queueName": app.queue}
    fields |= _details(app)
    placed, waiting, reservations = [], [], []
    priority = NO_PRIORITY
    for member in list(app.pods.values()) if app.state not in _ENDED else ():
        if member.node:
            placed.append(member)
        else:
            waiting.append(member)
            priority = max(priority, member.task.pod.priority)
            reservations += (
                [member.task.pod.uid] if member.task.hold or member.task.job.awaited else []
            )
        yield None
    yield from record(
        fields
        | sparse(
            hasReserved=bool(reservations), reservations=reservations, maxRequestPriority=priority
        ),
        requests=array(_one(_ask(each)) for each in waiting) if waiting else None,
        allocations=array(_one(allocation(each)) for each in placed) if placed else None,
    )


def _one(fields: Json) -> Body:
    yield encode(fields)


def _details(app: App) -> Json:
    history: dict[str, Json] = {}
    for (field, instance_type), seconds in app.history.items():
        history.setdefault(field, {})[instance_type] = amounts(seconds)
    return sparse(
        usedResource=amounts(app.used),
        maxUsedResource=amounts(peak_of(app)),
        pendingResource=amounts(app.pending),
        submissionTime=nanos(app.submitted),
        finishedTime=nanos(app.log[-1][0]) if app.state in _ENDED else 0,
        applicationState=app.state,
        user=app.user.name,
        groups=app.user.groups,
        rejectedMessage=app.message,
        stateLog=[{"time": nanos(time), "applicationState": state} for time, state in app.log],
        placeholderData=[
            sparse(
                taskGroupName=role,
                count=tally.count,
                minResource=amounts({**tally.resources, "pods": 1}),
                replaced=tally.replaced,
                timedout=tally.timed_out,
            )
            for role, tally in app.placeholders.items()
        ],
        startTime=round(app.started * 1000),
        resourceHistory=history,
    )


def tags(pod: Pod) -> dict[str, str]:
    meta = pod.metadata
    found = {f"kubernetes.io/label/{key}": value for key, value in meta.labels.items()}
    found["kubernetes.io/meta/namespace"] = meta.namespace
    found["kubernetes.io/meta/podName"] = meta.name
    found["creationTime"] = str(int(pod.created))
    if node := pinned_node(pod):
        found["yunikorn.apache.org/requiredNode"] = node
    return found


def _common(member: AppPod) -> Json:
    task = member.task
    pod = task.pod
    return {
        "allocationKey": pod.uid,
        "allocationTags": tags(pod),
        "requestTime": nanos(pod.created),
        "resource": amounts({**member.requests, "pods": 1}),
        "priority": str(pod.priority),
        "applicationId": member.app.id,
        "placeholder": is_placeholder(pod),
        "taskGroupName": task.role,
        "originator": task.ask is not None and task.ask.is_originator,
    }


def allocation(member: AppPod) -> Json:
    fields, since = _common(member), nanos(member.since)
    tally = member.app.placeholders.get(member.task.role)
    return sparse(
        **fields,
        allocationTime=since,
        allocationDelay=max(since - fields["requestTime"], 0),
        nodeId=member.node,
        placeholderUsed=bool(tally and tally.replaced) and not fields["placeholder"],
        preempted=member.evicted,
    )


def _ask(member: AppPod) -> Json:
    task = member.task
    waiting = task.barred or task.cause
    log = waiting and sparse(
        message=str(waiting), lastOccurrence=nanos(member.told), count=max(task.attempts, 1)
    )
    return sparse(
        **_common(member),
        requiredNodeId=pinned_node(task.pod),
        allocationLog=log and [log],
        triggeredPreemption=bool(task.nominated),
        schedulingAttempted=waiting is not None,
        triggeredScaleUp=_asks_for_nodes(task),
    )


def _asks_for_nodes(task: Task) -> bool:
    return task.told is not None and task.told[0] == UNSCHEDULABLE
