"""Which application a pod belongs to.

A pod names its application, and that name counts only inside its namespace. Pods that give no name
share one, and are told apart by their user and their queue.
"""

from collections.abc import Container
from itertools import count

from moorage.objects.pod import Pod
from moorage.queues import metadata
from moorage.queues.access import User
from moorage.queues.model import Application

_SERVICE_ACCOUNT = "system:serviceaccount:"


def distinct_id(name: str, namespace: str, taken: Container[str]) -> str:
    """YuniKorn's REST API knows an application by its id alone. The first keeps the plain name."""
    if name not in taken:
        return name
    ids = (f"{name}.{namespace}" + (f".{n}" if n > 1 else "") for n in count(1))
    return next(id_ for id_ in ids if id_ not in taken)


class Applications:
    """The applications that have not finished."""

    def __init__(self) -> None:
        self.by_id: dict[str, Application] = {}
        self._by_name: dict[tuple[str, str], dict[tuple[User, str], Application]] = {}

    def add(self, application: Application) -> None:
        self.by_id[application.id] = application
        namesakes = self._by_name.setdefault((application.namespace, application.name), {})
        namesakes[application.user, application.queue.path] = application

    def remove(self, application: Application) -> None:
        del self.by_id[application.id]
        key = application.namespace, application.name
        del self._by_name[key][application.user, application.queue.path]
        if not self._by_name[key]:
            del self._by_name[key]

    def get(self, namespace: str, name: str, user: User, queue: str) -> Application | None:
        return self._by_name.get((namespace, name), {}).get((user, queue))

    def joined_by(
        self, pod: Pod, name: str, user: User, parent: Application | None
    ) -> Application | None:
        """The application whose user and queue the pod takes. `parent` is that of its owner."""
        namesakes = self._by_name.get((pod.namespace, name))
        if not namesakes:
            return None
        # A job's later pods are often made by its first, as a driver makes its executors.
        made_for_another = user is metadata.NOBODY or user.name.startswith(_SERVICE_ACCOUNT)
        if parent is not None and (parent.namespace, parent.name) != (pod.namespace, name):
            parent = None
        if parent is not None and metadata.is_placeholder(pod):
            return parent
        if name == metadata.generate_application_id(pod.namespace, unique=False):
            return None
        if parent is not None and made_for_another:
            return parent
        own = (each for each in namesakes.values() if each.user.name == user.name)
        return next(own, next(iter(namesakes.values())) if made_for_another else None)
