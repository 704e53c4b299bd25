from moorage.framework.pod_plugin import PodPlugin, Reads, Reject
from moorage.objects.pod import Pod


class DynamicResources(PodPlugin):
    """Makes a pod wait if it claims devices."""

    reads = Reads(pod=["spec.resource_claims"])

    def applies_to(self, pod: Pod) -> bool:
        return bool(pod.spec.resource_claims)

    def pre_filter(self, pod: Pod) -> Reject:
        return Reject(True, "spec.resourceClaims names devices, which Moorage does not model")

    def post_filter(self, pod: Pod) -> str:
        return "no new claims to deallocate"
