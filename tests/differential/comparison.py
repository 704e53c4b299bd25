"""Put the same questions to Moorage's engine, and list where its answers differ."""

import io
import json
from contextlib import redirect_stdout
from unittest.mock import patch

import msgspec
import pytest

from moorage.cli import main
from moorage.engine.actions import Bind, Evict, SetCondition
from moorage.engine.engine import Engine
from moorage.framework.profile import create_profiles
from moorage.framework.registry import Registry
from moorage.framework.settings import read_settings
from moorage.objects.pod import Pod
from moorage.plugins import BUILT_IN

_NOW = 4_000_000_000.0


def _configuration(profiles):
    kind = {"apiVersion": "kubescheduler.config.k8s.io/v1", "kind": "KubeSchedulerConfiguration"}
    return json.dumps(kind | {"profiles": profiles})


def new_engine(objects, profiles):
    settings = read_settings(_configuration(profiles), "profiles")
    engine = Engine(create_profiles(settings, Registry(BUILT_IN)), take_all=True)
    engine.set_time(_NOW)
    for kind in engine.kinds:
        for manifest in objects:
            if (manifest["apiVersion"], manifest["kind"]) == (kind.API_VERSION, kind.KIND):
                engine.apply(msgspec.convert(manifest, kind))
    return engine


def disagreements(objects, probes, verdicts, profiles):
    """Both paths are compared: `judge`, which explains, and the cached one that schedules.

    One engine takes the probes in turn, so that what a probe leaves behind would show.
    """
    engine = new_engine(objects, profiles)
    for manifest in probes:
        probe = msgspec.convert(manifest, Pod)
        theirs = verdicts[probe.key]
        judgement = engine.view.judge(probe)
        engine.apply(probe)
        actions = engine.step()
        engine.delete(probe)
        judged = _judged(
            judgement.feasible,
            judgement.scores,
            judgement.cause.message if judgement.cause else "",
            theirs,
        )
        yield from _differences(probe.key, [*judged, *_acted(actions, theirs)])
        if any(isinstance(action, Evict) for action in actions):
            engine = new_engine(objects, profiles)


def disagreements_of_explain(case, verdicts, folder):
    """The command gets the manifests as written, so it must also do the API server's defaulting."""
    items = {"apiVersion": "v1", "kind": "List", "items": [*case.objects, *case.probes]}
    (folder / "cluster.json").write_text(json.dumps(items))
    (folder / "config.json").write_text(_configuration(case.profiles))
    args = ["explain", f"{folder}/cluster.json", f"--config={folder}/config.json", "-o", "json"]
    with (
        patch("moorage.offline.explaining.MAX_JOBS_REMEDIED", 0),  # slow, and not compared
        redirect_stdout(io.TextIOWrapper(io.BytesIO())) as output,
        pytest.raises(SystemExit) as raised,
    ):
        main(args)
    assert raised.value.code == 0
    pods = json.loads(output.buffer.getvalue())["pods"]
    for key, theirs in verdicts.items():
        ours = pods[key]
        judged = _judged(ours["feasible"], ours["scores"], ours["message"], theirs)
        yield from _differences(f"explain {key}", judged)


def _differences(subject, comparisons):
    for what, ours, theirs in comparisons:
        if ours != theirs:
            yield f"{subject}: {what}: ours {ours!r}, kube-scheduler's {theirs!r}"


def _judged(feasible, scores, message, theirs):
    yield "feasible", sorted(feasible), theirs.get("feasible", [])
    yield "explanation", message, theirs.get("message", "")
    for node, wanted in theirs.get("scores", {}).items():
        yield f"scores of {node}", scores.get(node), wanted


def _acted(actions, theirs):
    def only(kind):
        return [action for action in actions if isinstance(action, kind)]

    totals = {node: sum(scores.values()) for node, scores in theirs.get("scores", {}).items()}
    best = [
        n for n in theirs.get("feasible", []) if not totals or totals[n] == max(totals.values())
    ]
    chosen = [bind.node for bind in only(Bind)]
    yield "node", chosen, chosen if chosen and chosen[0] in best else best
    told = [(each.message, each.nominated_node) for each in only(SetCondition)]
    failed = "message" in theirs
    yield "condition", told, [(theirs["message"], theirs.get("nominated", ""))] if failed else []
    yield "victims", sorted(each.pod.key for each in only(Evict)), theirs.get("victims", [])
