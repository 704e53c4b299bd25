"""containerd, kubelet and the agent, for a scenario that `enter.sh` has shut off from the host."""

import contextlib
import hashlib
import io
import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import time
from pathlib import Path

WORK = Path(os.environ["WORK"])
IMAGE = "localhost/busybox:test"
CONTAINERD_SOCKET = Path("/run/containerd/containerd.sock")
NRI_SOCKET = "/run/nri/nri.sock"
KUBELET_ROOT = Path("/var/lib/kubelet")
NODE_NAME = "127.0.0.1"

_CONTAINERD = f"""
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.snapshotter.v1.aufs"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{IMAGE}"
restrict_oom_score_adj = true
disable_apparmor = true
cni.conf_dir = "{WORK}/cni"
[plugins."io.containerd.nri.v1.nri"]
disable = false
socket_path = "{NRI_SOCKET}"
"""
_KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "containerRuntimeEndpoint": f"unix://{CONTAINERD_SOCKET}",
    "staticPodPath": f"{WORK}/pods",
    "volumePluginDir": f"{WORK}/volumes",
    "cgroupDriver": "cgroupfs",
    "address": "127.0.0.1",
    "enableServer": False,
    "healthzPort": 0,
    "readOnlyPort": 0,
    "authentication": {"webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "protectKernelDefaults": True,
    "failSwapOn": False,
    "oomScoreAdj": 0,
    "maxOpenFiles": 10000,
    "makeIPTablesUtilChains": False,
    "resolvConf": "",
    "imageGCHighThresholdPercent": 100,
    "evictionHard": {"memory.available": "1Mi"},
    "localStorageCapacityIsolation": False,
}


def wait_until(check, what, timeout=60):
    deadline = time.monotonic() + timeout
    while not (result := check()):
        assert time.monotonic() < deadline, f"waited {timeout} s for {what}"
        time.sleep(0.05)
    return result


def start(name, *command):
    with (WORK / f"{name}.log").open("a") as log:
        return subprocess.Popen(command, stdout=log, stderr=log)


def log_of(name):
    return (WORK / f"{name}.log").read_text()


def start_containerd():
    (WORK / "cni").mkdir(exist_ok=True)
    network = {"cniVersion": "1.0.0", "name": "none", "plugins": [{"type": "loopback"}]}
    (WORK / "cni/none.conflist").write_text(json.dumps(network))
    (WORK / "containerd.toml").write_text(_CONTAINERD)
    CONTAINERD_SOCKET.unlink(missing_ok=True)
    process = start("containerd", "containerd", "--config", WORK / "containerd.toml")
    wait_until(CONTAINERD_SOCKET.exists, "containerd")
    (WORK / "image.tar").write_bytes(_image())
    load = ["ctr", "-a", CONTAINERD_SOCKET, "-n", "k8s.io", "images", "import", WORK / "image.tar"]
    subprocess.run(load, check=True, stdout=subprocess.DEVNULL)
    return process


def start_kubelet(*flags, **config):
    (WORK / "pods").mkdir(exist_ok=True)
    (WORK / "kubelet.json").write_text(json.dumps(_KUBELET | config))
    flags = (f"--config={WORK}/kubelet.json", f"--hostname-override={NODE_NAME}", *flags)
    return start("kubelet", "kubelet", *flags)


def start_agent(*flags):
    return start(
        "agent",
        *(sys.executable, "-m", "moorage", "agent", "--listen=127.0.0.1:0"),
        *(f"--nri-socket={NRI_SOCKET}", f"--qrm-state-dir={WORK}/state", "--reconcile-period=1s"),
        *(f"--kubelet-config={WORK}/kubelet.json", *flags),
    )


def container(name, cpus=None, *, seconds=None, image=IMAGE, **fields):
    """It sleeps under its own name, by which `process_of` finds it."""
    limits = {"cpu": str(cpus), "memory": "32Mi"} if cpus else {}
    script = f"trap exit TERM; /bin/busybox sleep {seconds or 999} & wait; : container={name}"
    return {
        "name": name,
        "image": image,
        "imagePullPolicy": "Never",
        "command": ["/bin/busybox", "sh", "-c", script],
        "resources": {"limits": limits},
        **fields,
    }


def pod(name, containers, init=(), annotations=None, **spec):
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "namespace": "default", "annotations": annotations or {}},
        "spec": {
            "hostNetwork": True,
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
            "terminationGracePeriodSeconds": 1,
            "initContainers": list(init),
            "containers": containers,
            **spec,
        },
    }


def add_static(manifest):
    (WORK / "pod.new").write_text(json.dumps(manifest))
    (WORK / "pod.new").rename(WORK / f"pods/{manifest['metadata']['name']}.json")


def remove_static(name):
    (WORK / f"pods/{name}.json").unlink()


def process_of(name):
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if (process / "cmdline").read_text().endswith(f"container={name}\0"):
                return process
    return None


def allowed_cpus(name):
    with contextlib.suppress(OSError):
        if process := process_of(name):
            return re.search(r"Cpus_allowed_list:\s*(\S+)", (process / "status").read_text())[1]
    return None


def cgroup_of(name, controller):
    """The container's own cgroup namespace hides the path, so look for its process."""
    pid = process_of(name).name
    files = Path("/sys/fs/cgroup", controller, "kubepods").rglob("cgroup.procs")
    return next(file.parent for file in files if pid in file.read_text().split())


def expect_cpus(**expected):
    def actual():
        return {name: allowed_cpus(name) for name in expected}

    try:
        wait_until(lambda: actual() == expected, expected)
    finally:
        print("Cpus_allowed_list:", actual(), flush=True)


def _tar(files):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w") as archive:
        for name, content in files.items():
            info = tarfile.TarInfo(name)
            info.size, info.mode = len(content), 0o755
            archive.addfile(info, io.BytesIO(content))
    return data.getvalue()


def _image():
    layer = _tar({"bin/busybox": Path(shutil.which("busybox")).read_bytes()})
    config = {
        "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[os.uname().machine],
        "os": "linux",
        "config": {"Entrypoint": ["/bin/busybox", "sleep", "999"]},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
    }
    manifest = [{"Config": "config.json", "RepoTags": [IMAGE], "Layers": ["layer.tar"]}]
    documents = {"config.json": config, "manifest.json": manifest}
    return _tar({"layer.tar": layer} | {n: json.dumps(d).encode() for n, d in documents.items()})
