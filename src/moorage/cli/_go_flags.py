"""Flags as Go programs take them, so that the arguments in an existing manifest keep working."""

import re
import sys
from collections.abc import Collection, Iterator
from typing import Any

from typer.core import TyperCommand

from moorage.objects.errors import InputError

_FLAG = re.compile(r"--?([A-Za-z][A-Za-z0-9-]+|v(?==))(?:=(.*))?", re.DOTALL)
_TRUTHS = dict.fromkeys(("1", "t", "true"), True) | dict.fromkeys(("0", "f", "false"), False)
_IDLE_SWITCHES = (
    "alsologtostderr",
    "authentication-skip-lookup",
    "authentication-tolerate-lookup-failure",
    "contention-profiling",
    "disable-http2-serving",
    "log-json-split-stream",
    "log-text-split-stream",
    "logtostderr",
    "permit-address-sharing",
    "permit-port-sharing",
    "profiling",
)
_IDLE_OPTIONS = (
    "allow-metric-labels",
    "allow-metric-labels-manifest",
    "authentication-token-webhook-cache-ttl",
    "authorization-webhook-cache-authorized-ttl",
    "authorization-webhook-cache-unauthorized-ttl",
    "disabled-metrics",
    "emulated-version",
    "feature-gates",
    "http2-max-streams-per-connection",
    "kube-api-content-type",
    "log-flush-frequency",
    "log-json-info-buffer-size",
    "log-text-info-buffer-size",
    "pod-max-in-unschedulable-pods-duration",
    "requestheader-allowed-names",
    "requestheader-client-ca-file",
    "requestheader-extra-headers-prefix",
    "requestheader-group-headers",
    "requestheader-uid-headers",
    "requestheader-username-headers",
    "show-hidden-metrics-for-version",
    "tls-cipher-suites",
    "tls-sni-cert-key",
    "vmodule",
)


class GoFlags(TyperCommand):
    """Takes `--switch=true`, `-v=4` and `-poolName`, and the original's flags that we lack.

    Those are kube-scheduler's, unless a subclass names others.
    """

    idle_switches: Collection[str] = _IDLE_SWITCHES
    foreign_options: Collection[str] = _IDLE_OPTIONS

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        return super().parse_args(ctx, list(self._translate(ctx, iter(args))))

    def stand_in(self, ctx: Any, name: str, value: str) -> list[str]:
        """Our own arguments for one of the flags that we lack."""
        print(f"moorage: --{name} has no effect here", file=sys.stderr)
        return []

    def _translate(self, ctx: Any, args: Iterator[str]) -> Iterator[str]:
        switches = {
            name: each
            for each in self.params
            if getattr(each, "is_flag", False)
            for name in each.opts
        }
        for arg in args:
            if (match := _FLAG.fullmatch(arg)) is None:
                yield arg
                continue
            name, value = re.sub("(?<=[a-z])(?=[A-Z])", "-", match[1]).lower(), match[2]
            flag, is_on = f"--{name}", _TRUTHS.get("1" if value is None else value.lower())
            if name in self.foreign_options:
                yield from self.stand_in(ctx, name, next(args, "") if value is None else value)
            elif name in self.idle_switches:
                yield from self.stand_in(ctx, name, "true") if is_on else ()
            elif flag not in switches:
                yield flag if value is None else f"{flag}={value}"
            elif is_on is None:
                raise InputError(f"{flag} takes true or false, not {value!r}")
            else:
                yield from [flag] if is_on else switches[flag].secondary_opts
