"""Which of the kinds that we do not read are known to make no pods. Any other may."""

_ALL = "*"
_WITHOUT_PODS: dict[str, str] = {
    "": "APIGroup APIGroupList APIResourceList APIVersions Binding ComponentStatus Endpoints Event "
    "PersistentVolume PersistentVolumeClaim PodTemplate Secret Service "
    "ServiceAccount",
    "apps": "ControllerRevision",
    "extensions": "Ingress NetworkPolicy PodSecurityPolicy",
    "admissionregistration.k8s.io": _ALL,
    "apiextensions.k8s.io": _ALL,
    "apiregistration.k8s.io": _ALL,
    "autoscaling": _ALL,
    "certificates.k8s.io": _ALL,
    "coordination.k8s.io": _ALL,
    "discovery.k8s.io": _ALL,
    "events.k8s.io": _ALL,
    "flowcontrol.apiserver.k8s.io": _ALL,
    "metrics.k8s.io": _ALL,
    "networking.k8s.io": _ALL,
    "policy": _ALL,
    "rbac.authorization.k8s.io": _ALL,
    "resource.k8s.io": _ALL,
    "storage.k8s.io": _ALL,
    # Not built in, but in most charts
    "cert-manager.io": "Certificate ClusterIssuer Issuer",
    "gateway.networking.k8s.io": "GRPCRoute HTTPRoute ReferenceGrant TCPRoute TLSRoute UDPRoute",
    "kueue.x-k8s.io": _ALL,
    "monitoring.coreos.com": "PodMonitor Probe PrometheusRule ServiceMonitor",
    # Every support bundle's version.yaml
    "troubleshoot.sh": "SupportBundle",
}
"""By API group."""


def may_make_pods(api_version: str, kind: str) -> bool:
    kinds = _WITHOUT_PODS.get(api_version.rpartition("/")[0], "")
    return kinds != _ALL and kind not in kinds.split()
