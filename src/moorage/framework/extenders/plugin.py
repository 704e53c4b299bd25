"""All of a configuration's extenders, as the last plugin of each profile."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from moorage.cluster.columns import Ints, Mask
from moorage.cluster.nodes import Nodes
from moorage.framework.extenders.advice import Advice, Question
from moorage.framework.extenders.manifests import Manifests, as_kept
from moorage.framework.extenders.protocol import Caller, CallFailed, Manifest
from moorage.framework.pod_plugin import PodPlugin, Reject
from moorage.framework.settings import Extender
from moorage.framework.step import PluginError
from moorage.objects.node import Node
from moorage.objects.paths import object_path
from moorage.objects.pod import Pod

log = logging.getLogger("moorage")

LEFT_OUT = "node(s) were left out by an extender"
NOT_APPROVED = "node(s) had victims that an extender did not approve"
_NOT_ASKED = "node(s) had no room when the extenders were asked"
# Each reason costs a mask, and some extenders word one for each node.
_MAX_REASONS = 32
_SCORE_SCALE = 10
_MAX_SCORE = 2**40


@dataclass(frozen=True)
class Ruling:
    """What holds for a pod during one decision."""

    refused: Mapping[str, str]
    only: Advice | None = None
    """If set, the nodes that it was not asked about are ruled out too."""


class Extenders(PodPlugin):
    """The driver calls `answer`. The engine then sets `rulings`, which the hooks apply."""

    def __init__(self, extenders: Sequence[Extender]) -> None:
        self._callers = [Caller(each) for each in sorted(extenders, key=lambda e: e.ignorable)]
        self.rulings: dict[str, Ruling] = {}
        """By pod UID."""
        self._allocated_keys: set[str] = set()

    async def start(self) -> None:
        for caller in self._callers:
            await caller.open()

    async def close(self) -> None:
        for caller in self._callers:
            await caller.close()

    def having(self, pod: Pod, *verbs: str) -> list[Caller]:
        """The extenders that are interested in the pod and have any of these verbs."""
        return [
            each
            for each in self._callers
            if any(getattr(each.settings, f"{verb}_verb") for verb in verbs)
            and each.is_interested(pod)
        ]

    def applies_to(self, pod: Pod) -> bool:
        return any(each.is_interested(pod) for each in self._callers)

    def filter(self, pod: Pod, nodes: Nodes) -> list[Reject] | None:
        if (ruling := self.rulings.get(pod.uid)) is None:
            return None
        by_reason: dict[str, list[str]] = {}
        for name, reason in ruling.refused.items():
            room = reason in by_reason or len(by_reason) < _MAX_REASONS
            by_reason.setdefault(reason if room else LEFT_OUT, []).append(name)
        rejects = [Reject(nodes.has_name(names), reason) for reason, names in by_reason.items()]
        if ruling.only is not None:
            rejects.append(
                Reject(~nodes.has_name(ruling.only.asked | {*ruling.refused}), _NOT_ASKED)
            )
        return rejects

    def barred(self, pod: Pod, nodes: Nodes) -> Mask:
        """The nodes on which making room would be of no use."""
        ruling = self.rulings.get(pod.uid)
        return nodes.has_name(ruling.refused if ruling else ())

    def score(self, pod: Pod, nodes: Nodes) -> Ints | None:
        ruling = self.rulings.get(pod.uid)
        if ruling is None or ruling.only is None or not (scores := ruling.only.scores):
            return None
        return np.array([scores.get(name, 0) for name in nodes.names], np.int64)

    async def bind(self, pod: Pod, node: str) -> bool:
        for caller in self.having(pod, "bind"):
            await self._annotate(pod)
            try:
                await caller.bind(pod, node)
                return True
            except CallFailed as error:
                _pass_over(caller, "bind", pod, error)
        return False

    async def _annotate(self, pod: Pod) -> None:
        """An extender's Binding cannot carry what plugins allocated to the pod."""
        if pod.allocations and (api := self.cluster.api):
            (stored,) = await self._manifests.pods([pod])
            # Others' annotations may be newer than our copy. Ours may be from a failed attempt.
            theirs = (stored["metadata"].get("annotations") or {}).keys() - self._allocated_keys
            added = {key: text for key, text in pod.annotations.items() if key not in theirs}
            self._allocated_keys.update(added)
            patch = {"metadata": {"uid": pod.uid, "annotations": added}}
            merge = "application/merge-patch+json"
            await api.request("PATCH", f"{object_path(pod)}/status", patch, content_type=merge)

    async def answer(self, questions: Sequence[Question]) -> list[Advice] | PluginError:
        """The error is that of an extender that is not ignorable."""
        try:
            return [await self._advise(each) for each in questions]
        except CallFailed as error:
            return PluginError(self.name, "filter", str(error))
        except PluginError as error:
            return error

    async def _advise(self, question: Question) -> Advice:
        (manifest,) = await self._manifests.pods([question.pod])
        advice = Advice(frozenset(node.name for node in question.nodes))
        nodes = await self._filter(question, manifest, advice)
        if question.victims:
            await self._approve(question, manifest, advice)
        elif len(nodes) > 1:
            await self._prioritize(question.pod, manifest, nodes, advice)
        return advice

    @cached_property
    def _manifests(self) -> Manifests:
        return Manifests(self.cluster.api)

    async def _shown(self, caller: Caller, nodes: Sequence[Node]) -> Sequence[Any]:
        if caller.settings.node_cache_capable:
            return [node.name for node in nodes]
        return await self._manifests.nodes(nodes)

    async def _filter(self, question: Question, pod: Manifest, advice: Advice) -> Sequence[Node]:
        nodes = question.nodes
        for caller in self.having(question.pod, "filter"):
            if not nodes:
                break
            try:
                result = await caller.filter(pod, await self._shown(caller, nodes))
                if strange := result.passed - {node.name for node in nodes}:
                    raise CallFailed(
                        f"{caller.name} passed {min(strange)!r}, which it was not sent"
                    )
            except CallFailed as error:
                _pass_over(caller, "filter", question.pod, error)
                continue
            # It sees the node with the victims still there. If it counts what pods use, or has
            # its own say on victims, their going may change its answer.
            curable = question.victims and (
                caller.settings.preempt_verb or caller.settings.managed_resources
            )
            for name in (node.name for node in nodes):
                if name not in result.passed and (not curable or name in result.unresolvable):
                    advice.refused[name] = result.reasons.get(name) or LEFT_OUT
            nodes = [node for node in nodes if node.name not in advice.refused]
        return nodes

    async def _prioritize(
        self, pod: Pod, manifest: Manifest, nodes: Sequence[Node], advice: Advice
    ) -> None:
        for caller in self.having(pod, "prioritize"):
            try:
                scores = await caller.prioritize(manifest, await self._shown(caller, nodes))
            except CallFailed as error:
                log.warning("%s is ranked without an extender: %s", pod.key, error)
                continue
            for name, score in scores.items():
                total = advice.scores.get(name, 0) + score * caller.settings.weight * _SCORE_SCALE
                advice.scores[name] = max(-_MAX_SCORE, min(total, _MAX_SCORE))

    async def _approve(self, question: Question, pod: Manifest, advice: Advice) -> None:
        """An extender may add victims. Without any one of ours the pod would not fit."""
        planned = {n: v for n, v in question.victims.items() if n not in advice.refused}
        advice.victims = {n: frozenset(pod.uid for pod in v.pods) for n, v in planned.items()}
        for caller in self.having(question.pod, "preempt"):
            if not planned:
                break
            try:
                shown = {
                    node: (await self._victims_shown(caller, pods), violations)
                    for node, (pods, violations) in planned.items()
                }
                kept = await caller.preempt(pod, shown)
            except CallFailed as error:
                _pass_over(caller, "post_filter", question.pod, error)
                continue
            for node, victims in list(planned.items()):
                if kept.get(node, frozenset()) >= {each.uid for each in victims.pods}:
                    advice.victims[node] |= kept[node]
                else:
                    advice.refused[node] = NOT_APPROVED
                    del planned[node], advice.victims[node]

    async def _victims_shown(self, caller: Caller, pods: Sequence[Pod]) -> list[Manifest]:
        if caller.settings.node_cache_capable:
            return [as_kept(each) for each in pods]
        return await self._manifests.pods(pods)


def _pass_over(caller: Caller, hook: str, pod: Pod, error: CallFailed) -> None:
    if caller.settings.ignorable:
        log.warning("%s goes on without an ignorable extender: %s", pod.key, error)
    elif hook == "bind":
        raise error  # the driver names the plugin
    else:
        raise PluginError(Extenders.name, hook, str(error)) from error
