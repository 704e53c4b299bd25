"""Flags as Go programs take them, so that the arguments in an existing manifest keep working."""

import sys
from collections.abc import Iterator
from typing import Any

from typer.core import TyperCommand

from moorage.objects.errors import InputError

_TRUE = ("1", "t", "T", "true", "True", "TRUE")
_FALSE = ("0", "f", "F", "false", "False", "FALSE")
_IDLE_SWITCHES = (
    "--alsologtostderr",
    "--authentication-skip-lookup",
    "--authentication-tolerate-lookup-failure",
    "--contention-profiling",
    "--disable-http2-serving",
    "--log-json-split-stream",
    "--log-text-split-stream",
    "--logtostderr",
    "--permit-address-sharing",
    "--permit-port-sharing",
    "--profiling",
)
_IDLE_OPTIONS = (
    "--allow-metric-labels",
    "--allow-metric-labels-manifest",
    "--authentication-token-webhook-cache-ttl",
    "--authorization-webhook-cache-authorized-ttl",
    "--authorization-webhook-cache-unauthorized-ttl",
    "--disabled-metrics",
    "--emulated-version",
    "--feature-gates",
    "--http2-max-streams-per-connection",
    "--kube-api-content-type",
    "--log-flush-frequency",
    "--log-json-info-buffer-size",
    "--log-text-info-buffer-size",
    "--pod-max-in-unschedulable-pods-duration",
    "--requestheader-allowed-names",
    "--requestheader-client-ca-file",
    "--requestheader-extra-headers-prefix",
    "--requestheader-group-headers",
    "--requestheader-uid-headers",
    "--requestheader-username-headers",
    "--show-hidden-metrics-for-version",
    "--tls-cipher-suites",
    "--tls-sni-cert-key",
    "--vmodule",
)


class GoFlags(TyperCommand):
    """Takes `--switch=true` and `-v=4`, and skips kube-scheduler's flags that do nothing here."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        return super().parse_args(ctx, list(self._translate(iter(args))))

    def _translate(self, args: Iterator[str]) -> Iterator[str]:
        switches = {
            name: each
            for each in self.params
            if getattr(each, "is_flag", False)
            for name in each.opts
        }
        for arg in args:
            name, equals, value = arg.partition("=")
            if name in _IDLE_SWITCHES or name in _IDLE_OPTIONS:
                if name in _IDLE_OPTIONS and not equals:
                    next(args, None)
                print(f"moorage: {name} has no effect here", file=sys.stderr)
            elif equals and name in switches:
                if value not in _TRUE + _FALSE:
                    raise InputError(f"{name} takes true or false, not {value!r}")
                yield from [name] if value in _TRUE else switches[name].secondary_opts
            else:
                yield f"-{arg}" if equals and name == "-v" else arg
