"""The API server's defaults that depend on the object alone. They may be applied twice."""

from msgspec.structs import replace

from moorage.objects.container import Container, ResourceRequirements, exact, peak
from moorage.objects.kinds import Namespace
from moorage.objects.meta import Object
from moorage.objects.node import Node
from moorage.objects.pod_parts import PodSpec
from moorage.objects.quantity import Quantity

NAMESPACE_NAME_LABEL = "kubernetes.io/metadata.name"


def default_object(obj: Object) -> Object:
    if isinstance(obj, Node) and not obj.status.allocatable:
        return replace(obj, status=replace(obj.status, allocatable=obj.status.capacity))
    if isinstance(obj, Namespace):
        labels = obj.labels | {NAMESPACE_NAME_LABEL: obj.name}
        return replace(obj, metadata=replace(obj.metadata, labels=labels))
    return obj


def default_pod_spec(spec: PodSpec) -> PodSpec:
    spec = replace(
        spec,
        containers=tuple([_container(each, spec.host_network) for each in spec.containers]),
        init_containers=tuple(
            [_container(each, spec.host_network) for each in spec.init_containers]
        ),
        scheduler_name=spec.scheduler_name or "default-scheduler",
    )
    if spec.resources and spec.resources.limits:
        spec = replace(spec, resources=_pod_level(spec, spec.resources))
    return spec


def _container(container: Container, host_network: bool) -> Container:
    resources = container.resources
    if not resources.limits.keys() <= resources.requests.keys():
        requests = resources.limits | resources.requests
        container = replace(container, resources=replace(resources, requests=requests))
    if host_network:
        ports = [replace(p, host_port=p.host_port or p.container_port) for p in container.ports]
        container = replace(container, ports=tuple(ports))
    return container


def _pod_level(spec: PodSpec, resources: ResourceRequirements) -> ResourceRequirements:
    """A pod with limits requests what its containers do, or else its limits."""
    together = peak(
        (exact(each.resources.requests) for each in spec.containers),
        ((exact(each.resources.requests), each.is_sidecar) for each in spec.init_containers),
    )
    from_containers: dict[str, Quantity] = {
        name: f"{together[name]}n" for name in ("cpu", "memory") if name in together
    }
    return replace(resources, requests=resources.limits | from_containers | resources.requests)
