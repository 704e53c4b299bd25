"""The other schedulers of a cluster, known by their images and by the names that pods give."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from moorage.live.checking.findings import Finding, Level, some_of
from moorage.objects.pod import Pod

_DEFAULT = "default-scheduler"
_OWN_NODES = "taint some nodes for Moorage alone, since two schedulers can give away the same room"


class _Product(NamedTuple):
    title: str
    image: str
    scheduler_name: str = ""
    fix: str = _OWN_NODES


_PRODUCTS = (
    _Product("YuniKorn", r"yunikorn:scheduler", "yunikorn"),
    _Product("Volcano", r"vc-scheduler[:@]", "volcano"),
    _Product("KAI", r"kai-scheduler/scheduler[:@]", "kai-scheduler"),
    _Product("Koordinator", r"koord-scheduler[:@]", "koord-scheduler"),
    _Product("scheduler-plugins", r"scheduler-plugins/kube-sched", "scheduler-plugins-scheduler"),
    _Product(
        "YuniKorn's webhook",
        r"yunikorn:admission",
        fix="it gives every pod to yunikorn, so serve that name, or add the namespaces of Moorage "
        "and its pods to its admissionController.filtering.bypassNamespaces",
    ),
    _Product(
        "Kueue",
        r"kueue/kueue[:@]",
        fix="Moorage places what it admits, so keep each quota in only one of the two",
    ),
)


def check_schedulers(pods: Collection[Pod], names: Sequence[str]) -> Iterator[Finding]:
    running: dict[str, list[str]] = {}
    for pod in pods:
        for container in pod.spec.containers if pod.spec.node_name else ():
            running.setdefault(container.image, []).append(pod.key)
    known = {_DEFAULT, *names}
    for product in _PRODUCTS:
        keys = [k for image, own in running.items() if re.search(product.image, image) for k in own]
        if not keys:
            continue
        known.add(product.scheduler_name)
        message = f"{product.title} runs as {some_of(keys)}"
        if product.scheduler_name in names:
            message += f", and would place the pods of {product.scheduler_name} too"
            yield Finding("schedulers", Level.PROBLEM, message, "scale it to zero first")
        else:
            yield Finding("schedulers", Level.WARNING, message, product.fix)
    counts = Counter(pod.spec.scheduler_name for pod in pods)
    for name in sorted(counts.keys() - known):
        message = f"{counts[name]:,} pod(s) name the scheduler {name}"
        fix = f"serve that name in its place; or {_OWN_NODES}"
        yield Finding("schedulers", Level.WARNING, message, fix)
    if _DEFAULT in names:
        message = f"kube-scheduler, unless it is stopped, places the pods of {_DEFAULT} too"
        fix = "take turns with it on the Lease kube-system/kube-scheduler"
        yield Finding("schedulers", Level.WARNING, message, fix)
    shown = ", ".join(f"{counts[name]:,} for {name}" for name in dict.fromkeys((*names, _DEFAULT)))
    yield Finding("schedulers", Level.OK, f"pods: {shown}")
