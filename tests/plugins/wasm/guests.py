"""Small guests in WebAssembly's text format, and an engine that runs one."""

from moorage.framework import plugin as plugins
from tests.support.world import World

_GETTER = "(param i32 i32) (result i32)"
_BY_NAME = "(param i32 i32 i32 i32) (result i32)"
_SETTER = "(param i32 i32)"
_IMPORTS = {
    "pod": ("k8s.io/scheduler", "currentPod", _GETTER),
    "target": ("k8s.io/scheduler", "targetPod", _GETTER),
    "node_name": ("k8s.io/scheduler", "currentNodeName", _GETTER),
    "config": ("k8s.io/scheduler", "get_config", _GETTER),
    "feasible": ("k8s.io/scheduler", "filteredNodeList", _GETTER),
    "statuses": ("k8s.io/scheduler", "nodeToStatusMap", _GETTER),
    "scores": ("k8s.io/scheduler", "nodeScoreList", _GETTER),
    "images": ("k8s.io/scheduler", "nodeImageStates", _BY_NAME),
    "reason": ("k8s.io/scheduler", "result.status_reason", _SETTER),
    "only": ("k8s.io/scheduler", "result.node_names", _SETTER),
    "events": ("k8s.io/scheduler", "result.cluster_events", _SETTER),
    "normalized": ("k8s.io/scheduler", "result.normalized_score_list", _SETTER),
    "reject_waiting": ("k8s.io/scheduler", "handle.reject_waiting_pod", "(param i32 i32 i32 i32)"),
    "node": ("k8s.io/api", "node", _BY_NAME),
    "node_list": ("k8s.io/api", "nodeList", _GETTER),
    "log": ("k8s.io/klog", "log", "(param i32 i32 i32)"),
    "write": ("wasi_snapshot_preview1", "fd_write", _BY_NAME),
    "exit": ("wasi_snapshot_preview1", "proc_exit", "(param i32)"),
    "prestat": ("wasi_snapshot_preview1", "fd_prestat_get", _GETTER),
    "accept": ("wasi_snapshot_preview1", "sock_accept", "(param i32 i32 i32) (result i32)"),
}
_RESULTS = dict.fromkeys(("score", "postfilter", "permit"), "(result i64)")
_RESULTS |= dict.fromkeys(("_start", "enqueue", "unreserve", "postbind"), "")
# A short pod begins with two tags and two lengths, and then its name.
_HELPERS = """
  (func $initial (result i32)
    (drop (call $pod (i32.const 4096) (i32.const 4096)))
    (i32.load8_u (i32.const 4100)))
  (func $node_digit (result i32)
    (i32.sub
      (i32.load8_u offset=4095 (call $node_name (i32.const 4096) (i32.const 4096)))
      (i32.const 48)))
  (func $say (param $length i32) (call $log (i32.const 0) (i32.const 4096) (local.get $length)))
"""
BUFFER = "(i32.const 4096) (i32.const 4096)"
SCORE_BY_DIGIT = "(i64.shl (i64.extend_i32_u (call $node_digit)) (i64.const 32))"


def guest(text="", **exports):
    """Each keyword is an export's body. `text` lies at address 0, and `$n` is a global."""
    imports = [f'(import "{m}" "{name}" (func ${f} {t}))' for f, (m, name, t) in _IMPORTS.items()]
    functions = [
        f'(func (export "{name}") {_RESULTS.get(name, "(result i32)")} {body})'
        for name, body in exports.items()
    ]
    data = "".join(f"\\{byte:02x}" for byte in text.encode())
    return (
        f'(module {" ".join(imports)} (memory (export "memory") 1) '
        f'(global $n (mut i32) (i32.const 0)) (data (i32.const 0) "{data}") '
        f"{_HELPERS} {' '.join(functions)})"
    )


def for_bad_pods(body):
    """A body that does this for pods whose names begin with `b`, and passes the others."""
    return f"(if (i32.eq (call $initial) (i32.const 98)) (then {body})) (i32.const 0)"


def profile(url, point="multiPoint", **args):
    return {
        "plugins": {point: {"enabled": [{"name": "Guest", "weight": 10}]}},
        "pluginConfig": [{"name": "Guest", "args": {"guestURL": url, **args}}],
    }


async def started(lifetime, settings, *objects):
    world = World(profile=settings)
    step = world.engine.profiles.default.steps["Guest"]
    plugins.close_with(lifetime, step.plugin)
    await step.start()
    return world.add(*objects)
