"""Keeps the API server calling the webhook, and trusting its certificate."""

import asyncio
import logging
from base64 import b64encode
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from moorage.admission import certificates
from moorage.admission.certificates import Authority
from moorage.admission.mutation import WORKLOADS
from moorage.kube.client import Client, path_of
from moorage.kube.errors import Conflict, KubeError, NotFound
from moorage.objects.meta import Object

log = logging.getLogger(__name__)

NAME = "moorage-admission"
"""Of the Secret and of both webhook configurations."""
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


class Registration:
    """Replicas share the authorities through a Secret, and each issues its own certificate."""

    def __init__(self, client: Client, endpoint: Endpoint, fail_closed: bool, folder: Path) -> None:
        self.certificate = folder / "serving.pem"
        self._client = client
        self._endpoint = endpoint
        self._fail_closed = fail_closed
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

    async def _share_authorities(self, now: datetime) -> dict[str, Authority]:
        for _ in range(_MAX_CONFLICTS):
            try:
                return await self._renew_stored(now)
            except Conflict:
                log.info("another replica renewed the authorities first; taking its")
        return await self._renew_stored(now)

    async def _renew_stored(self, now: datetime) -> dict[str, Authority]:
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

    async def register(self) -> None:
        """Create or repair both webhook configurations. Writes nothing if they are right."""
        own = self._endpoint.namespace
        rules = {"": ["pods"]}
        for group, kinds in WORKLOADS.items():
            rules.setdefault(group, []).extend(f"{kind.lower()}s" for kind in kinds)
        # Failing closed must not stop the webhook's own pods, or the cluster's, from starting.
        spared = sorted({own, "kube-system"})
        policy = "Fail" if self._fail_closed else "Ignore"
        mutating = [
            self._webhook("mutate", "/mutate", rules, "NotIn", spared, policy),
            self._webhook("mutate-system", "/mutate", rules, "In", spared, "Ignore"),
        ]
        maps = {"": ["configmaps"]}
        validating = [self._webhook("validate", "/validate-conf", maps, "In", [own], "Ignore")]
        for kind, webhooks in ((_Mutating, mutating), (_Validating, validating)):
            manifest = {"apiVersion": kind.API_VERSION, "kind": kind.KIND, "webhooks": webhooks}
            await self._client.request(
                "PATCH",
                path_of(kind, name=NAME),
                {"metadata": {"name": NAME}, **manifest},
                params={"fieldManager": NAME, "force": "true"},
                content_type="application/apply-patch+yaml",
            )

    def _webhook(
        self,
        name: str,
        path: str,
        resources: dict[str, list[str]],
        operator: str,
        namespaces: list[str],
        failure_policy: str,
    ) -> dict[str, Any]:
        selector = {"key": _NAMESPACE_NAME, "operator": operator, "values": namespaces}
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
            "failurePolicy": failure_policy,
            "sideEffects": "None",
            "admissionReviewVersions": ["v1"],
        }

    async def maintain(self) -> None:
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            try:
                await self.issue()
                await self.register()
            except (KubeError, OSError) as error:
                log.warning("cannot check the webhook's registration; will try again: %s", error)
