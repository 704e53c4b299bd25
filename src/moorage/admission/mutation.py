"""What becomes of a pod, or of a workload's pod template, on its way in."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from moorage.admission.review import Operation, Request, UserInfo, Verdict
from moorage.admission.settings import Patterns, Settings, any_match
from moorage.objects.kinds import Namespace, PriorityClass
from moorage.objects.meta import Part
from moorage.queues import metadata
from moorage.queues.metadata import USER_INFO, USERNAME

WORKLOADS = {
    "": ("ReplicationController",),
    "apps": ("Deployment", "ReplicaSet", "StatefulSet", "DaemonSet"),
    "batch": ("Job", "CronJob"),
}
"""By API group, the kinds whose controllers are trusted, and copy their templates into pods."""


class _Claim(NamedTuple):
    """The two ways in which a pod names its user. The annotation beats the label."""

    annotation: str | None = None
    label: str | None = None


class _Metadata(Part, frozen=True):
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}


class _Spec(Part, frozen=True):
    scheduler_name: str = ""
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

    @property
    def claim(self) -> "_Claim":
        return _Claim(self.annotations.get(USER_INFO), self.labels.get(USERNAME))

    def pod_template(self, path: str = "") -> "tuple[_Manifest, str]":
        """The innermost template, and its JSON pointer."""
        if self.spec.job_template:
            return self.spec.job_template.pod_template(f"{path}/spec/jobTemplate")
        if self.spec.template:
            return self.spec.template, f"{path}/spec/template"
        return self, path


_decode = msgspec.json.Decoder(_Manifest).decode


@dataclass(frozen=True, slots=True)
class Scope:
    """Which pods are ours."""

    names: Sequence[str]
    """Those that the scheduler serves."""
    takes_all: bool
    """Whether pods for other schedulers are given the first of `names`."""
    own_namespace: str
    """Its pods keep their scheduler, since ours cannot place itself."""


@dataclass(frozen=True, slots=True)
class Mutator:
    settings: Settings
    scope: Scope
    namespace: Namespace | None
    """That of the request."""
    priority_classes: Mapping[str, PriorityClass]

    def review(self, request: Request) -> Verdict:
        group, kind = request.kind.group, request.kind.kind
        if request.operation not in ("CREATE", "UPDATE"):
            return Verdict()
        if (group, kind) == ("", "Binding"):  # the server copies its annotations to the pod
            return self._review_change(_decode(request.object).claim, _Claim())
        if (group, kind) != ("", "Pod") and kind not in WORKLOADS.get(group, ()):
            return Verdict()
        pod, path = _decode(request.object).pod_template()
        if not self._may_become_ours(pod):
            return Verdict()
        old = (
            _decode(request.old_object).pod_template()[0] if request.operation == "UPDATE" else None
        )
        if kind != "Pod":
            return self._review_template(request, pod, old, path)
        return self._review_change(pod.claim, old.claim) if old else self._review_pod(request, pod)

    def _review_change(self, claim: _Claim, before: _Claim) -> Verdict:
        if claim == before or self.settings.bypass_auth:
            return Verdict()
        return Verdict(
            f"the annotation {USER_INFO} and the label {USERNAME} of a pod cannot be changed"
        )

    def _review_pod(self, request: Request, pod: _Manifest) -> Verdict:
        if refusal := self._refuse_claim(pod.claim, request.user_info):
            return Verdict(refusal)
        if not self._manages(pod, request.namespace):
            return Verdict()
        labels, annotations = {}, self._stamp_for(pod.claim, request.user_info)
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
        patch = _add_metadata(pod, "", labels, annotations)
        if pod.spec.scheduler_name not in self.scope.names:
            patch.append({"op": "add", "path": "/spec/schedulerName", "value": self.scope.names[0]})
        return Verdict(patch=patch)

    def _labels_for(self, pod: _Manifest, namespace: str) -> dict[str, str]:
        labels = {}
        id_ = pod.labels.get(metadata.APP_ID)
        if not metadata.given_application_id(pod.labels, pod.annotations):
            id_ = metadata.generate_application_id(namespace, self.settings.unique_ids)
            labels[metadata.APP_ID] = id_
        # A label that the pod has may be one that its controller selects it by.
        for old, value in (
            (metadata.OLD_APP_ID, id_),
            (metadata.OLD_QUEUE, pod.labels.get(metadata.QUEUE)),
        ):
            if value and not pod.labels.get(old):
                labels[old] = value
        return labels

    def _review_template(
        self, request: Request, template: _Manifest, old: _Manifest | None, path: str
    ) -> Verdict:
        settings, requester, claim = self.settings, request.user_info, template.claim
        # A Deployment whose ReplicaSet differed from its template would make them without end.
        by_deployment = request.kind.kind == "ReplicaSet" and any_match(
            settings.system_users, [requester.username]
        )
        if settings.bypass_auth or by_deployment or not path:
            return Verdict()
        # Nobody checked the user of a template while it was another scheduler's.
        before = old.claim if old and self._may_become_ours(old) else _Claim()
        new = _Claim(*(None if now == was else now for now, was in zip(claim, before, strict=True)))
        if refusal := self._refuse_claim(new, requester):
            return Verdict(refusal)
        # An update only keeps the user: a new one would restart the pods, and a Job refuses it.
        # Those objections fall away if the update changes the template's scheduler or user anyway.
        annotations = {}
        if claim.annotation is None and before.annotation:
            annotations = {USER_INFO: before.annotation}
        elif self._manages(template, request.namespace) and (
            old is None
            or (old.spec.scheduler_name, old.claim) != (template.spec.scheduler_name, claim)
        ):
            annotations = self._stamp_for(claim, requester)
        return Verdict(patch=_add_metadata(template, path, {}, annotations))

    def _stamp_for(self, claim: _Claim, requester: UserInfo) -> dict[str, str]:
        """A user's own name in the label is not enough: it leaves out their groups, and limits."""
        named = claim.annotation is not None or (claim.label and self._trusts(requester))
        return {} if named or self.settings.bypass_auth else {USER_INFO: _stamp(requester)}

    def _trusts(self, requester: UserInfo) -> bool:
        settings, name = self.settings, [requester.username]
        return (
            (settings.trust_controllers and any_match(settings.system_users, name))
            or any_match(settings.external_users, name)
            or any_match(settings.external_groups, requester.groups)
        )

    def _refuse_claim(self, claim: _Claim, requester: UserInfo) -> str:
        if claim == _Claim() or self.settings.bypass_auth:
            return ""
        forged = ""
        if claim.annotation not in (None, _stamp(requester)):
            forged = f"annotation {USER_INFO}"
        elif claim.label not in (None, requester.username):
            forged = f"label {USERNAME}"
        if forged and not self._trusts(requester):
            return (
                f"user {requester.username} may not set the {forged}; "
                "remove it, and the user is filled in from your identity"
            )
        if claim.annotation is not None and metadata.parse_user(claim.annotation) is None:
            return f'the annotation {USER_INFO} must be like {{"user": "sue", "groups": ["dev"]}}'
        return ""

    def _may_become_ours(self, pod: _Manifest) -> bool:
        return self.scope.takes_all or pod.spec.scheduler_name in self.scope.names

    def _manages(self, pod: _Manifest, namespace: str) -> bool:
        """A pod that names our scheduler is scheduled by it, whatever the filters say."""
        settings = self.settings
        return pod.spec.scheduler_name in self.scope.names or (
            namespace != self.scope.own_namespace
            and self._selects(
                namespace, "enableYuniKorn", settings.process_namespaces, settings.bypass_namespaces
            )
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
