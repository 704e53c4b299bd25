"""Ask the real kube-scheduler what it makes of each probe, alone, on a fixed cluster.

It runs under an account that may neither bind nor delete, so no probe changes the cluster. Its
verdicts are read from the probe's status and from its own verbose log.
"""

import asyncio
import contextlib
import re
from collections import defaultdict

from moorage.kube.errors import NotFound
from moorage.kube.informer import Informer
from moorage.lifetime import Lifetime
from moorage.objects.pod import Pod
from tests.support.sandbox import TIMEOUT_SECONDS

_ACCOUNT = """
{apiVersion: v1, kind: ServiceAccount, metadata: {name: judge}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: judge}
rules:
- {apiGroups: ["*"], resources: ["*"], verbs: [get, list, watch]}
- {apiGroups: [""], resources: [pods/status], verbs: [patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: judge}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: judge}
subjects: [{kind: ServiceAccount, name: judge, namespace: default}]
"""
_VERBOSE = "--vmodule=schedule_one=10,default_preemption=5"
_LOG_LINE = re.compile(r'\] "([^"]+)" (.*)')
_LOG_FIELD = re.compile(r'(\w+)=(?:"([^"]*)"|(\S+))')


async def consult(cluster, case):
    """Return the cluster's objects and the probes as the server stored them, and the verdicts.

    A verdict has `feasible` and `scores`, or `message` and perhaps `nominated` and `victims`.
    """
    await cluster.apply(_ACCOUNT, case.objects)
    objects = []
    for manifest in case.objects:
        with contextlib.suppress(NotFound):  # a finished pod does not linger when deleted
            objects.append(await cluster.get(await cluster.manifests.path(manifest)))
    outcomes = defaultdict(asyncio.get_running_loop().create_future)

    def note(pod):
        if pod.condition("PodScheduled") and not outcomes[pod.key].done():
            outcomes[pod.key].set_result(pod)

    # The long backoff keeps a probe whose bind was refused from being assumed a second time.
    backoff = {"podInitialBackoffSeconds": 3600, "podMaxBackoffSeconds": 3600}
    probes = []
    async with Lifetime() as lifetime:
        scheduler = await cluster.plane.start_kube_scheduler(
            lifetime,
            {"profiles": case.profiles, **backoff},
            flags=[_VERBOSE],
            kubeconfig=cluster.write_kubeconfig(token=await cluster.token("default", "judge")),
        )
        await Informer(cluster.client, Pod, note).start(lifetime).synced.wait()
        for probe in case.probes:
            probes += await cluster.apply(probe)
            await _outcome(outcomes[key_of(probe)], scheduler)
            await cluster.delete_pod(key_of(probe))
        attempts = _first_attempts(scheduler.log())
    keys = map(key_of, probes)
    return objects, probes, {key: _verdict(outcomes[key].result(), attempts[key]) for key in keys}


def key_of(manifest):
    return "{namespace}/{name}".format_map(manifest["metadata"])


async def _outcome(future, scheduler):
    async with asyncio.timeout(TIMEOUT_SECONDS):
        while not future.done():
            scheduler.check()
            await asyncio.wait([future], timeout=0.5)


def _first_attempts(log):
    """By pod, the messages and fields that were logged during its first attempt."""
    attempts, current = {}, []
    for message, rest in _LOG_LINE.findall(log):
        fields = {name: quoted or bare for name, quoted, bare in _LOG_FIELD.findall(rest)}
        if message == "Attempting to schedule pod":
            current = []
            attempts.setdefault(fields["pod"], current)
        current.append((message, fields))
    return attempts


def _verdict(pod, attempt):
    scores, victims, chosen = defaultdict(dict), defaultdict(list), None
    for message, fields in attempt:
        if message == "Plugin scored node for pod":
            scores[fields["node"]][fields["plugin"]] = int(fields["score"])
        elif message == "Pod is a potential preemption victim on node":
            victims[fields["node"]].append(fields["pod"])
        elif message == "Plugin Failed" and fields["plugin"] == "DefaultBinder":
            chosen = fields["node"]
    if chosen:
        return {"feasible": sorted(scores) or [chosen], "scores": dict(scores)}
    verdict = {"message": pod.condition("PodScheduled").message}
    if node := pod.status.nominated_node_name:
        verdict |= {"nominated": node, "victims": sorted(victims[node])}
    return verdict
