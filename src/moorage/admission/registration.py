"""Keeps the API server calling the webhook, and trusting its certificate."""

import asyncio
import logging
from base64 import b64encode
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from moorage.admission import certificates, conditions
from moorage.admission.mutation import WORKLOADS, Scope
from moorage.admission.settings import Settings
from moorage.certificates import KeyPair
from moorage.kube.client import Client, Patch
from moorage.kube.errors import Conflict, Forbidden, Invalid, KubeError, NotFound
from moorage.objects.meta import Object

log = logging.getLogger(__name__)

NAME = "moorage-admission"
"""Of the Secret and of both webhook configurations."""
POLICIES = "moorage-no-forged-users", "moorage-no-missing-users"
"""The ValidatingAdmissionPolicies of deploy/."""
TIMEOUT_SECONDS = 10
_CHECK_SECONDS = 60.0
_MAX_CONFLICTS = 5
_NAMESPACE_NAME = "kubernetes.io/metadata.name"


class _Secret(Object, frozen=True):
    API_VERSION = "v1"
    KIND = "Secret"
    PLURAL = "secrets"

    data: dict[str, bytes] = {}


class _Mutating(Object, frozen=True):
    API_VERSION = "admissionregistration.k8s.io/v1"
    KIND = "MutatingWebhookConfiguration"
    PLURAL = "mutatingwebhookconfigurations"
    NAMESPACED = False


class _Validating(_Mutating, frozen=True):
    KIND = "ValidatingWebhookConfiguration"
    PLURAL = "validatingwebhookconfigurations"


class _AdmissionPolicy(_Mutating, frozen=True):
    KIND = "ValidatingAdmissionPolicy"
    PLURAL = "validatingadmissionpolicies"


@dataclass(frozen=True, slots=True)
class Endpoint:
    """Where the API server finds the webhook: at `url`, or else at port 443 of the Service."""

    namespace: str
    service: str = ""
    url: str = ""

    @property
    def host(self) -> str:
        return urlsplit(self.url).hostname or f"{self.service}.{self.namespace}.svc"

    def client_config(self, path: str, bundle: bytes) -> dict[str, Any]:
        trust = {"caBundle": b64encode(bundle).decode()}
        if self.url:
            return {"url": self.url.rstrip("/") + path, **trust}
        return {
            "service": {"namespace": self.namespace, "name": self.service, "path": path},
            **trust,
        }


async def has_run_before(client: Client, namespace: str) -> bool:
    try:
        return bool((await client.get(_Secret, NAME, namespace)).data)
    except NotFound:
        return False


class Registration:
    """Replicas share the authorities through a Secret, and each issues its own certificate."""

    def __init__(
        self, client: Client, endpoint: Endpoint, scope: Scope, fail_closed: bool, folder: Path
    ) -> None:
        self.certificate = folder / "serving.pem"
        self._client = client
        self._endpoint = endpoint
        self._scope = scope
        self._fail_closed = fail_closed
        self._settings = Settings()
        self._queue_namespaces = [endpoint.namespace]
        self._changed = asyncio.Event()
        self._signer = b""
        self._bundle = b""

    async def issue(self) -> None:
        """Renew the authorities if it is time, and write the file `certificate` if that is."""
        now = datetime.now(UTC)
        authorities = await self._share_authorities(now)
        self._bundle = certificates.bundle(authorities)
        signer = certificates.signer(authorities, now)
        if signer.pem != self._signer:
            fresh = self.certificate.with_suffix(".new")
            fresh.write_bytes(certificates.issue(signer, [self._endpoint.host], now))
            fresh.replace(self.certificate)
            self._signer = signer.pem

    async def _share_authorities(self, now: datetime) -> dict[str, KeyPair]:
        for _ in range(_MAX_CONFLICTS):
            try:
                return await self._renew_stored(now)
            except Conflict:
                log.info("another replica renewed the authorities first; taking its")
        return await self._renew_stored(now)

    async def _renew_stored(self, now: datetime) -> dict[str, KeyPair]:
        metadata = {"name": NAME, "namespace": self._endpoint.namespace}
        try:
            stored = await self._client.get(_Secret, NAME, self._endpoint.namespace)
        except NotFound:
            stored = None
        authorities = certificates.renew(stored.data if stored else {}, now)
        data = {name: each.pem for name, each in authorities.items()}
        manifest = {"data": {name: b64encode(pem).decode() for name, pem in data.items()}}
        if stored is None:
            await self._client.create(_Secret, {"metadata": metadata, **manifest})
        elif not data.items() <= stored.data.items():
            version = {"resourceVersion": stored.metadata.resource_version}
            patch = {"metadata": version, **manifest}
            await self._client.patch(_Secret, NAME, self._endpoint.namespace, patch)
        return authorities

    def follow(self, settings: Settings, queue_namespaces: list[str]) -> None:
        """The API server is told whom the settings trust, so that it knows while we are down."""
        self._settings, self._queue_namespaces = settings, queue_namespaces
        self._changed.set()

    async def register(self) -> None:
        """Create or repair both webhook configurations. Writes nothing if they are right."""
        try:
            await self._register(self._settings)
        except Invalid as error:  # such as a regular expression that only Python can read
            log.error(
                "the API server refuses our settings, so it trusts no external user: %s", error
            )
            await self._register(Settings())

    async def _register(self, settings: Settings) -> None:
        names, takes_all = self._scope.names, self._scope.takes_all
        wanted = conditions.wanted(names, takes_all=takes_all)
        needed = conditions.needed(names, settings, takes_all=takes_all)
        if self._fail_closed:
            needed = "true"
        pods = {"": ["pods", "pods/status", "pods/binding", "bindings"]}
        for group, kinds in WORKLOADS.items():
            pods.setdefault(group, []).extend(f"{kind.lower()}s" for kind in kinds)
        # Our being down must not stop our own pods, or the cluster's, from starting.
        spared = sorted({self._scope.own_namespace, "kube-system"} - {""})
        mutate = partial(self._webhook, path="/mutate", resources=pods)
        mutating = [
            mutate("vouch", "Fail", ("NotIn", spared), [wanted, needed]),
            mutate("mutate", "Ignore", ("NotIn", spared), [wanted, f"!({needed})"]),
            mutate("mutate-system", "Ignore", ("In", spared), [wanted]),
        ]
        if not takes_all:
            # Another webhook, such as Spark's, may yet give a pod our scheduler's name. The server
            # then asks us again, but only if it has asked before.
            early = mutate("look-again", "Ignore", ("NotIn", spared), [conditions.POD_WITHOUT_USER])
            mutating.append(early | {"reinvocationPolicy": "IfNeeded", "timeoutSeconds": 2})
        validate = partial(self._webhook, path="/validate-conf", resources={"": ["configmaps"]})
        queues = "In", self._queue_namespaces
        validating = [validate("validate", "Fail", queues, [conditions.EDITS_QUEUES])]
        for kind, webhooks in ((_Mutating, mutating), (_Validating, validating)):
            await self._client.apply(kind, {"metadata": {"name": NAME}, "webhooks": webhooks}, NAME)
        await self._share_trust(settings)

    async def _share_trust(self, settings: Settings) -> None:
        condition = {"name": "not-trusted", "expression": f"!{conditions.trusted(settings)}"}
        patch = {"spec": {"matchConditions": [condition]}}
        for name in POLICIES:
            # Whoever has not installed the policies has not granted this either.
            with suppress(NotFound, Forbidden):
                await self._client.patch(_AdmissionPolicy, name, "", patch, how=Patch.STRATEGIC)

    def _webhook(
        self,
        name: str,
        failure_policy: str,
        namespaces: tuple[str, list[str]],
        tests: list[str],
        *,
        path: str,
        resources: dict[str, list[str]],
    ) -> dict[str, Any]:
        selector = {"key": _NAMESPACE_NAME, "operator": namespaces[0], "values": namespaces[1]}
        return {
            "name": f"{name}.admission.moorage.dev",
            "clientConfig": self._endpoint.client_config(path, self._bundle),
            "rules": [
                {
                    "operations": ["CREATE", "UPDATE"],
                    "apiGroups": [group],
                    "apiVersions": ["v1"],
                    "resources": plurals,
                    "scope": "Namespaced",
                }
                for group, plurals in resources.items()
            ],
            "namespaceSelector": {"matchExpressions": [selector]},
            "matchConditions": [
                {"name": f"test-{number}", "expression": test} for number, test in enumerate(tests)
            ],
            "failurePolicy": failure_policy,
            "timeoutSeconds": TIMEOUT_SECONDS,
            "sideEffects": "None",
            "admissionReviewVersions": ["v1"],
        }

    async def maintain(self) -> None:
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), _CHECK_SECONDS)
            self._changed.clear()
            try:
                await self.issue()
                await self.register()
            except (KubeError, OSError) as error:
                log.warning("cannot check the webhook's registration; will try again: %s", error)
