"""kube-scheduler's /metrics/resources: what each pod requests, and its limits."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import suppress

from aiohttp import web

from moorage.objects.container import Nanos, add_to, exact, peak
from moorage.objects.pod import Pod
from moorage.objects.quantity import NANO
from moorage.web.metric_lines import metric_head, metric_line

_PODS_PER_WRITE = 200


async def write_resource_metrics(request: web.Request, pods: Sequence[Pod]) -> web.StreamResponse:
    """Streamed, since a large cluster has a million lines and scheduling must go on meanwhile."""
    response = web.StreamResponse(headers={"Content-Type": "text/plain; version=0.0.4"})
    await response.prepare(request)
    with suppress(ConnectionError):
        for field in ("limits", "requests"):
            metric = f"kube_pod_resource_{field.removesuffix('s')}"
            head = metric_head(metric, "gauge", f"The {field} of each pod.")
            await response.write(head.encode())
            for start in range(0, len(pods), _PODS_PER_WRITE):
                some = pods[start : start + _PODS_PER_WRITE]
                lines = [line for pod in some for line in _lines(metric, pod, field)]
                await response.write("".join(lines).encode())
                await asyncio.sleep(0)
    return response


def _lines(metric: str, pod: Pod, field: str) -> Iterator[str]:
    spec = pod.spec
    if pod.finished or (pod.terminating and not spec.node_name):
        return
    try:
        amounts = _total(pod, field)
    except ValueError:
        return
    for resource, nanos in sorted(amounts.items()):
        labels = {
            "namespace": pod.namespace,
            "node": spec.node_name,
            "pod": pod.name,
            "priority": "" if spec.priority is None else str(spec.priority),
            "resource": resource,
            "scheduler": spec.scheduler_name,
            "unit": _unit(resource),
        }
        if nanos:
            yield metric_line(metric, labels, nanos / NANO)


def _total(pod: Pod, field: str) -> Nanos:
    spec = pod.spec
    amounts = peak(
        (exact(getattr(each.resources, field)) for each in spec.containers),
        ((exact(getattr(each.resources, field)), each.is_sidecar) for each in spec.init_containers),
    )
    amounts.update(exact(getattr(spec.resources, field, {})))
    overhead = exact(spec.overhead or {})
    # A resource without a limit stays without one.
    add_to(amounts, {k: v for k, v in overhead.items() if field == "requests" or amounts.get(k)})
    return amounts


def _unit(resource: str) -> str:
    if resource == "cpu":
        return "cores"
    if resource in ("memory", "storage", "ephemeral-storage") or resource.startswith("hugepages-"):
        return "bytes"
    return "integer" if resource.startswith("attachable-volumes-") else ""
