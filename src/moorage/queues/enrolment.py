"""Finding the leaf that takes a pod, and its application there."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import count

from moorage.jobs.terms import Terms
from moorage.jobs.yunikorn_labels import application_id, is_placeholder
from moorage.objects.errors import printable
from moorage.objects.kinds import Namespace, PriorityClass
from moorage.objects.pod import Pod
from moorage.objects.resources import Resources
from moorage.objects.size import Size
from moorage.queues import accounts, billing, metadata, naming
from moorage.queues.access import User
from moorage.queues.applications import Applications, distinct_id
from moorage.queues.config import RECOVERY, QueueConfig
from moorage.queues.directory import Destination
from moorage.queues.model import Application, Ask, Queue, State
from moorage.queues.placement import Rejected, Submission, place
from moorage.queues.usage import Usage

_MAX_REMEMBERED = 16384


class Enrolment:
    """`leaf` gives the queue at a path, made if need be, for an application of a namespace."""

    def __init__(
        self,
        queues: Mapping[str, Queue],
        applications: Applications,
        usage: Usage,
        leaf: Callable[[str, str], Queue],
    ) -> None:
        self._queues, self._applications, self._usage = queues, applications, usage
        self._leaf = leaf
        self.version = 0
        self._paths: dict[tuple[User, str, str, str], str] = {}
        """What the placement rules have answered since `version` changed."""
        self._serials = count()
        self._sizes: dict[Size, dict[str, int]] = {}
        self._beyond_admission: set[Application] = set()
        """Those that were refused a pod for having as many as Kueue admitted."""

    def configure(self, config: QueueConfig) -> None:
        self._config = config
        self._sizes.clear()
        self.queues_changed()

    def queues_changed(self) -> None:
        self.version += 1
        self._paths.clear()

    def join(
        self,
        pod: Pod,
        namespace: Namespace | None,
        priority_class: PriorityClass | None,
        now: float,
        owner: Ask | None,
        terms: Terms,
    ) -> Ask:
        """Raises Rejected, unless the pod is bound."""
        resources = self.resources_of(pod)
        named = terms.admission or self._config.directory
        if found := named and naming.destination_of(self._config, pod, terms, namespace):
            application = self._application_at(found, pod, terms, now)
        else:
            application = self._application_for(pod, namespace, owner, now)
        if application.state is State.FAILING and not pod.spec.node_name:
            raise Rejected(f"application {printable(application.name)} has failed")
        ask = Ask(pod, application, resources, next(self._serials))
        ask.terms = terms
        if found:
            if found.protected:
                ask.terms = terms._replace(preemptible=False)
            ask.admitted, ask.classes = found.admitted, found.classes
            billing.bill(ask, resources, ())
        annotations = pod.metadata.annotations
        if annotations or priority_class:
            ask.preemptible = metadata.allows_preemption(annotations, priority_class)
            ask.placeholder = is_placeholder(pod)
        if pod.spec.affinity:
            ask.pinned = metadata.pinned_node(pod)
        application.asks[ask] = None
        if ask.created < application.submitted and not ask.placeholder:
            application.submitted = ask.created
        return ask

    def leave(self, ask: Ask) -> None:
        del ask.application.asks[ask]
        if ask.admitted and ask.application in self._beyond_admission:
            self._beyond_admission.remove(ask.application)
            self.queues_changed()

    def path_for(self, pod: Pod, namespace: Namespace | None) -> str:
        """Where the placement rules would put a pod by itself, if anywhere."""
        with suppress(Rejected):
            return self._place(pod, namespace, metadata.user_of(pod))
        return ""

    def resources_of(self, pod: Pod) -> Resources:
        size = pod.size
        resources = self._sizes.get(size)
        if resources is None:
            if len(self._sizes) >= _MAX_REMEMBERED:
                self._sizes.clear()
            resources = self._sizes[size] = {**size.requests, "pods": 1}
            directory = self._config.directory
            for name, other in directory.COUNTS_AS.items() if directory else ():
                if name in resources:
                    resources[other] = resources.get(other, 0) + resources[name]
        return resources

    def _application_for(
        self, pod: Pod, namespace: Namespace | None, owner: Ask | None, now: float
    ) -> Application:
        name = application_id(pod, self._config.service.generate_unique_app_id)
        user = metadata.user_of(pod)
        parent = owner.application if owner else None
        joined = self._applications.joined_by(pod, name, user, parent)
        # The recovery queue has no quota, so no pod gets in merely because its fellows are there.
        if joined is not None and joined.queue.path != RECOVERY:
            return joined
        user = joined.user if joined else user
        try:
            path = self._place(pod, namespace, user)
        except Rejected as reason:
            message = f"application {printable(name)} was rejected: {reason}"
            raise Rejected(message, reason.denied) from None
        return self._application(pod, name, user, path, now)

    def _application_at(
        self, found: Destination, pod: Pod, terms: Terms, now: float
    ) -> Application:
        pending, admission = not pod.spec.node_name, terms.admission
        if found.refusal and pending:
            raise Rejected(found.refusal)
        name, user = naming.job_name(pod, terms), metadata.user_of(pod)
        application = self._application(pod, name, user, found.path or RECOVERY, now)
        if admission and pending and naming.beyond_admission(application, admission):
            self._beyond_admission.add(application)
            pods = f"{admission.pods} pod(s)" + (admission.pod_set and f" of {admission.pod_set}")
            raise Rejected(f"Kueue admitted its Workload {name} with {pods}, and it has those")
        return application

    def _application(self, pod: Pod, name: str, user: User, path: str, now: float) -> Application:
        application = self._applications.get(pod.namespace, name, user, path)
        if application is None:
            leaf = self._leaf(path, pod.namespace)
            id_ = distinct_id(name, pod.namespace, self._applications.by_id)
            application = Application(id_, name, leaf, user, pod, next(self._serials), now)
            self._applications.add(application)
            leaf.applications[id_] = application
            accounts.open_accounts(application)
            self._usage.attach(application)
        return application

    def _place(self, pod: Pod, namespace: Namespace | None, user: User) -> str:
        meta = pod.metadata
        requested = metadata.requested_queue(meta.labels, meta.annotations)
        parent = namespace.annotations.get(metadata.PARENT_QUEUE, "") if namespace else ""
        key = user, requested, meta.namespace, parent
        path = self._paths.get(key)
        if path is None:
            tags = {"namespace": meta.namespace, "namespace.parentqueue": parent}
            submission = Submission(user, requested, tags, bool(pod.spec.node_name))
            path = place(submission, self._config.partition.rules, self._queues)
            if path != RECOVERY and len(self._paths) < _MAX_REMEMBERED:
                self._paths[key] = path
        return path
