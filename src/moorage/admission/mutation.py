"""What becomes of a pod, or of a workload's pod template, on its way in."""

from collections.abc import Mapping
from dataclasses import dataclass

import msgspec

from moorage.admission.review import Operation, Request, UserInfo, Verdict
from moorage.admission.settings import Patterns, Settings, any_match
from moorage.objects.kinds import Namespace, PriorityClass
from moorage.objects.meta import Part
from moorage.queues import metadata
from moorage.queues.metadata import USER_INFO

WORKLOADS = {
    "": ("ReplicationController",),
    "apps": ("Deployment", "ReplicaSet", "StatefulSet", "DaemonSet"),
    "batch": ("Job", "CronJob"),
}
"""By API group, the kinds whose controllers are trusted, and copy their templates into pods."""

_SCHEDULERS_OWN = {("app", "yunikorn"), ("app", "moorage"), ("app.kubernetes.io/name", "moorage")}


class _Metadata(Part, frozen=True):
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}


class _Spec(Part, frozen=True):
    priority_class_name: str = ""
    template: "_Manifest | None" = None
    job_template: "_Manifest | None" = None


class _Manifest(Part, frozen=True):
    """A pod, a workload or a template."""

    metadata: _Metadata | None = None
    spec: _Spec = _Spec()

    @property
    def labels(self) -> dict[str, str]:
        return self.metadata.labels if self.metadata else {}

    @property
    def annotations(self) -> dict[str, str]:
        return self.metadata.annotations if self.metadata else {}

    def pod_template(self, path: str = "") -> "tuple[_Manifest, str]":
        """The innermost template, and its JSON pointer."""
        if self.spec.job_template:
            return self.spec.job_template.pod_template(f"{path}/spec/jobTemplate")
        if self.spec.template:
            return self.spec.template, f"{path}/spec/template"
        return self, path


_decode = msgspec.json.Decoder(_Manifest).decode


@dataclass(frozen=True, slots=True)
class Mutator:
    settings: Settings
    scheduler_name: str
    namespace: Namespace | None
    """That of the request."""
    priority_classes: Mapping[str, PriorityClass]

    def review(self, request: Request) -> Verdict:
        if request.operation in ("CREATE", "UPDATE"):
            if (request.kind.group, request.kind.kind) == ("", "Pod"):
                return self._review_pod(request)
            if request.kind.kind in WORKLOADS.get(request.kind.group, ()):
                return self._review_workload(request)
        return Verdict()

    def _review_pod(self, request: Request) -> Verdict:
        pod = _decode(request.object)
        claimed = pod.annotations.get(USER_INFO)
        if request.operation == "UPDATE":
            before = _decode(request.old_object).annotations.get(USER_INFO)
            if claimed != before and not self.settings.bypass_auth:
                return Verdict(f"the annotation {USER_INFO} of a pod cannot be changed")
            return Verdict()
        if refusal := self._refuse_claim(claimed, request.user_info):
            return Verdict(refusal)
        if not self._manages(pod, request.namespace):
            return Verdict()
        labels, annotations = {}, {}
        if claimed is None and not self.settings.bypass_auth:
            annotations[USER_INFO] = _stamp(request.user_info)
        settings = self.settings
        if self._selects(
            request.namespace,
            "generateAppId",
            settings.label_namespaces,
            settings.no_label_namespaces,
        ):
            labels = self._labels_for(pod, request.namespace)
            if metadata.ALLOW_PREEMPTION not in pod.annotations:
                class_ = self.priority_classes.get(pod.spec.priority_class_name)
                allowed = metadata.allows_preemption({}, class_)
                annotations[metadata.ALLOW_PREEMPTION] = "true" if allowed else "false"
        scheduler = {"op": "add", "path": "/spec/schedulerName", "value": self.scheduler_name}
        return Verdict(patch=[scheduler, *_add_metadata(pod, "", labels, annotations)])

    def _labels_for(self, pod: _Manifest, namespace: str) -> dict[str, str]:
        labels = {}
        id_ = pod.labels.get(metadata.APP_ID)
        if not metadata.given_application_id(pod.labels, pod.annotations):
            generated = metadata.generate_application_id(namespace, self.settings.unique_ids)
            id_ = labels[metadata.APP_ID] = generated.rstrip("-")  # it may have been cut there
        # A label that the pod has may be one that its controller selects it by.
        for old, value in (
            (metadata.OLD_APP_ID, id_),
            (metadata.OLD_QUEUE, pod.labels.get(metadata.QUEUE)),
        ):
            if value and not pod.labels.get(old):
                labels[old] = value
        return labels

    def _review_workload(self, request: Request) -> Verdict:
        settings, requester = self.settings, request.user_info
        template, path = _decode(request.object).pod_template()
        # A Deployment whose ReplicaSet differed from its template would make them without end.
        by_deployment = request.kind.kind == "ReplicaSet" and any_match(
            settings.system_users, [requester.username]
        )
        if settings.bypass_auth or by_deployment or not path:
            return Verdict()
        before = None
        if request.operation == "UPDATE":
            before = _decode(request.old_object).pod_template()[0].annotations.get(USER_INFO)
        claimed = template.annotations.get(USER_INFO)
        if claimed is not None:
            return Verdict("" if claimed == before else self._refuse_claim(claimed, requester))
        # An update only keeps the stamp: a new one would restart the pods, and a Job refuses it.
        stamp = before
        if request.operation == "CREATE" and self._manages(template, request.namespace):
            stamp = _stamp(requester)
        return Verdict(patch=_add_metadata(template, path, {}, {USER_INFO: stamp} if stamp else {}))

    def _refuse_claim(self, claimed: str | None, requester: UserInfo) -> str:
        settings, name = self.settings, [requester.username]
        if claimed is None or settings.bypass_auth:
            return ""
        if not (
            (settings.trust_controllers and any_match(settings.system_users, name))
            or any_match(settings.external_users, name)
            or any_match(settings.external_groups, requester.groups)
        ):
            return (
                f"user {requester.username} may not set the annotation {USER_INFO}; "
                "remove it, and it is filled in from your identity"
            )
        if metadata.parse_user(claimed) is None:
            return f'the annotation {USER_INFO} must be like {{"user": "sue", "groups": ["dev"]}}'
        return ""

    def _manages(self, pod: _Manifest, namespace: str) -> bool:
        settings = self.settings
        return _SCHEDULERS_OWN.isdisjoint(pod.labels.items()) and self._selects(
            namespace, "enableYuniKorn", settings.process_namespaces, settings.bypass_namespaces
        )

    def _selects(self, namespace: str, override: str, include: Patterns, exclude: Patterns) -> bool:
        annotations = self.namespace.annotations if self.namespace else {}
        said = annotations.get(metadata.NAMESPACE_PREFIX + override, "").lower()
        if said in ("true", "false"):
            return said == "true"
        included = not include or any_match(include, [namespace])
        return included and not any_match(exclude, [namespace])


def _stamp(requester: UserInfo) -> str:
    return msgspec.json.encode({"user": requester.username, "groups": requester.groups}).decode()


def _add_metadata(
    manifest: _Manifest, path: str, labels: dict[str, str], annotations: dict[str, str]
) -> list[Operation]:
    maps = {
        "labels": labels and manifest.labels | labels,
        "annotations": annotations and manifest.annotations | annotations,
    }
    patch = [
        {"op": "add", "path": f"{path}/metadata/{key}", "value": value}
        for key, value in maps.items()
        if value
    ]
    if patch and manifest.metadata is None:
        patch.insert(0, {"op": "add", "path": f"{path}/metadata", "value": {}})
    return patch
