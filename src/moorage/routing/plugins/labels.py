"""Filters and scorers that look at an endpoint's labels or address."""

import re
from collections.abc import Sequence

from moorage.objects.selectors import LabelSelector
from moorage.routing.config import Section
from moorage.routing.endpoint import Endpoint
from moorage.routing.plugins.base import BuiltIn
from moorage.routing.pool import is_listed
from moorage.routing.request import Request

ROLE_LABEL = "llm-d.ai/role"
_STAGES_OF_ROLE: dict[str | None, list[str]] = {
    role: role.split("-")
    for role in (
        *("encode", "prefill", "decode"),
        *("encode-prefill", "prefill-decode", "encode-prefill-decode"),
    )
}
_STAGES_OF_ROLE.update({"both": ["prefill", "decode"], None: ["decode"]})


def serves_stage(endpoint: Endpoint, stage: str) -> bool:
    return stage in _STAGES_OF_ROLE.get(endpoint.labels.get(ROLE_LABEL), ())


class _RoleFilter(BuiltIn):
    stage: str

    def filter(self, request: Request, endpoints: Sequence[Endpoint]) -> Sequence[Endpoint]:
        return [each for each in endpoints if serves_stage(each, self.stage)]


class DecodeFilter(_RoleFilter):
    name = "decode-filter"
    stage = "decode"


class PrefillFilter(_RoleFilter):
    name = "prefill-filter"
    stage = "prefill"


class EncodeFilter(_RoleFilter):
    name = "encode-filter"
    stage = "encode"


class _Selector(LabelSelector, frozen=True, forbid_unknown_fields=True):
    pass


class LabelSelectorFilter(BuiltIn):
    name = "label-selector-filter"
    parameters: _Selector

    def filter(self, request: Request, endpoints: Sequence[Endpoint]) -> Sequence[Endpoint]:
        return [each for each in endpoints if self.parameters.matches(each.labels)]


class _ByLabel(Section, frozen=True):
    label: str
    valid_values: tuple[str, ...] = ()
    allows_no_label: bool = False


class ByLabelFilter(BuiltIn):
    name = "by-label"
    parameters: _ByLabel

    def filter(self, request: Request, endpoints: Sequence[Endpoint]) -> Sequence[Endpoint]:
        label, unlabelled = self.parameters.label, self.parameters.allows_no_label
        valid = {*self.parameters.valid_values, *([None] if unlabelled else [])}
        return [each for each in endpoints if each.labels.get(label) in valid]


class _HeaderLabel(Section, frozen=True):
    header_name: str
    label_key: str


class HeaderLabelScorer(BuiltIn):
    name = "header-label-affinity-scorer"
    parameters: _HeaderLabel

    def score(self, request: Request, endpoints: Sequence[Endpoint]) -> Sequence[float]:
        wanted = request.headers.get(self.parameters.header_name.lower())
        key = self.parameters.label_key
        return [float(bool(wanted) and each.labels.get(key) == wanted) for each in endpoints]


class _ContextLength(Section, frozen=True):
    label: str = "llm-d.ai/context-length-range"
    enable_filtering: bool = False


class ContextLengthAware(BuiltIn):
    """Prefers the endpoint whose range of prompt lengths, `min-max`, fits most closely."""

    name = "context-length-aware"
    parameters: _ContextLength

    def filter(self, request: Request, endpoints: Sequence[Endpoint]) -> Sequence[Endpoint]:
        if not self.parameters.enable_filtering:
            return endpoints
        ranges = [self._range(each) for each in endpoints]
        return [
            each
            for each, span in zip(endpoints, ranges, strict=True)
            if span is None or span[0] <= request.prompt_tokens <= span[1]
        ]

    def score(self, request: Request, endpoints: Sequence[Endpoint]) -> Sequence[float]:
        ranges = [self._range(each) for each in endpoints]
        return [_closeness(request.prompt_tokens, *span) if span else 0.5 for span in ranges]

    def _range(self, endpoint: Endpoint) -> tuple[int, int] | None:
        value = endpoint.labels.get(self.parameters.label, "")
        match = re.fullmatch(r"([0-9]{1,12})-([0-9]{1,12})", value)
        return (int(match[1]), int(match[2])) if match else None


def _closeness(length: int, low: int, high: int) -> float:
    if not low <= length <= high:
        return 0.3 / (1 + max(low - length, length - high) / 1000)
    width = high - low
    if width == 0:
        return 1.0
    return 0.3 + 0.7 * (0.7 / (1 + width / 10_000) + 0.3 * (high - length) / width)


class HeaderBasedTestingFilter(BuiltIn):
    """For the gateway conformance tests: a header narrows the pool."""

    name = "header-based-testing-filter"

    def filter(self, request: Request, endpoints: Sequence[Endpoint]) -> Sequence[Endpoint]:
        listed = request.headers.get("test-epp-endpoint-selection", "").split(",")
        addresses = frozenset(address.strip() for address in listed)
        return [each for each in endpoints if is_listed(each, addresses)]


class ServedVerifier(BuiltIn):
    """For the gateway conformance tests: has the gateway's served report echoed in a header."""

    name = "destination-endpoint-served-verifier"
