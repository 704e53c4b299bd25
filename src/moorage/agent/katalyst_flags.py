"""Those of Katalyst's CPU flags that the agent cannot honour.

A command line may name one with the value that asks for nothing. Any other value is refused.
"""

from collections.abc import Iterator

from moorage.cpus.options import parse_boolean
from moorage.objects.errors import InputError

_SWITCHES = (
    "--enable-cpu-burst",
    "--enable-cpu-burst-for-main-container-only",
    "--enable-default-dedicated-cores-cpu-burst",
    "--enable-default-shared-cores-cpu-burst",
    "--enable-irq-tuner",
    "--enable-metric-preferred-numa-allocation",
    "--enable-reclaim-numa-binding",
    "--enable-snb-high-numa-preference",
    "--memory-bandwidth-ignore-negative-hint",
    "--memory-bandwidth-prefer-spreading",
    "--numa-cpu-pressure-eviction-enable",
    "--numa-sys-cpu-pressure-eviction-enable",
    "--prefer-use-exist-numa-hint-result",
    "--qrm-enable-in-memory-state",
)
_OPTIONS = {
    "--cpu-numa-hint-prefer-low-threshold": "0",
    "--dedicated-cores-hint-optimizer-policies": "",
    "--forbidden-container-runtime-annotation-keys": "",
    "--forbidden-container-runtime-annotation-vals": "",
    "--forbidden-container-runtime-class": "",
    "--main-container-annotation-key": "kubernetes.io/main-container-name",
    "--memory-resource-plugin-reserved": "0",
    "--numa-binding-result-annotation-key": "katalyst.kubewharf.io/numa_bind_result",
    "--numa-ids-annotation-key": "katalyst.kubewharf.io/numa_ids",
    "--numa-number-annotation-key": "katalyst.kubewharf.io/numa_number",
    "--pod-annotation-kept-keys": "",
    "--pod-label-kept-keys": "",
    "--qrm-extra-state-file": "",
    "--qrm-state-dir-in-memory": "/dev/shm/qrm/state",
    "--reserved-resource-for-reclaimed-cores": "cpu=0,memory=0",
    "--shared-cores-hint-optimizer-policies": "metric_based,canonical",
}


def without_unsupported(args: Iterator[str]) -> Iterator[str]:
    """Raises InputError, which names every flag that asks for something."""
    refused = []
    for arg in args:
        name, equals, value = arg.partition("=")
        if name in _SWITCHES:
            try:
                if not equals or parse_boolean(name, value):
                    refused.append(f"Katalyst's {name} is not supported; remove it")
            except ValueError as error:
                refused.append(str(error))
        elif name in _OPTIONS:
            if (value if equals else next(args, None)) != _OPTIONS[name]:
                only = f"supported only as {_OPTIONS[name]}" if _OPTIONS[name] else "not supported"
                refused.append(f"Katalyst's {name} is {only}; remove it")
        else:
            yield arg
    if refused:
        raise InputError("\n".join(refused))
