"""Applications of pods whose queue no placement rule chooses: a queue object's, or Kueue's."""

from moorage.jobs.conventions import membership_of
from moorage.jobs.terms import Admission, Terms
from moorage.jobs.yunikorn_labels import given_application_id
from moorage.objects.kinds import Namespace
from moorage.objects.pod import Pod
from moorage.queues.config import QueueConfig
from moorage.queues.directory import ADMITTED, Destination
from moorage.queues.model import Application, Ask

_POD_SET = "kueue.x-k8s.io/podset"


def destination_of(
    config: QueueConfig, pod: Pod, terms: Terms, namespace: Namespace | None
) -> Destination | None:
    """None if the placement rules decide."""
    directory = config.directory
    if terms.admission and not (directory and directory.COUNTS_ADMITTED):
        return Destination(ADMITTED, admitted=True)
    return directory.destination(pod, terms, namespace) if directory else None


def job_name(pod: Pod, terms: Terms) -> str:
    """Each job is an application, so that jobs take turns by their own age."""
    if terms.admission:
        return terms.admission.workload
    named = given_application_id(pod.labels, pod.annotations)
    return named or (membership_of(pod) or pod.controller or pod).name


def beyond_admission(application: Application, admission: Admission) -> bool:
    """Whether it has as many pods of this pod set as were admitted."""
    return (
        len(application.asks)
        >= max(admission.pods, 1)
        <= sum(
            not ask.pod.terminating and admission.pod_set in ("", ask.pod.labels.get(_POD_SET))
            for ask in application.asks
        )
    )


def must_move(ask: Ask, new: Destination | None, old: QueueConfig, config: QueueConfig) -> bool:
    """Whether a new configuration has a pod elsewhere. One that runs stays in a deleted queue."""
    leaf = ask.application.queue
    if new is None or type(old.directory) is not type(config.directory):
        return old.directory is not None or new is not None
    if not new.path and ask.charged and (directory := config.directory):
        leaves = set(directory.paths.values()) - directory.parents
        return any(queue.path in leaves for queue in leaf.lineage[1:])
    return new.path != leaf.path or bool(new.refusal and not ask.pod.spec.node_name)
