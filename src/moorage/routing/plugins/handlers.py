"""Profile handlers, which say which profiles run for a request, and disaggregation's deciders."""

from collections.abc import Mapping, Sequence

from moorage.objects.errors import InputError
from moorage.objects.inference import Port
from moorage.routing.catalog import DATA_PARALLEL, ENCODERS, PREFILLER
from moorage.routing.config import Count, Section
from moorage.routing.endpoint import Endpoint
from moorage.routing.plugins.base import BuiltIn, Siblings
from moorage.routing.profile import Decision, Profile
from moorage.routing.request import Request


class ProfileHandler(BuiltIn):
    def take(self, profiles: Mapping[str, Profile]) -> None:
        """Called once with the profiles. Raises InputError if they do not suit the handler."""
        raise NotImplementedError

    def handle(self, request: Request, decision: Decision) -> None:
        """Run profiles, and name the one whose picks are the destination in `decision.primary`."""
        raise NotImplementedError


def _required(profiles: Mapping[str, Profile], name: str) -> Profile:
    if name not in profiles:
        raise InputError(f"it needs a scheduling profile named {name!r}")
    return profiles[name]


def _via_sidecar(request: Request, decision: Decision, port: int) -> None:
    if port and decision.picked:
        decision.port = port
        request.added_headers[DATA_PARALLEL] = decision.picked[0].address


class SingleProfileHandler(ProfileHandler):
    name = "single-profile-handler"

    def take(self, profiles: Mapping[str, Profile]) -> None:
        if len(profiles) != 1:
            raise InputError(
                f"it runs one profile and there are {len(profiles)}; "
                "declare a disagg-profile-handler or a header-profile-handler"
            )
        (self._profile,) = profiles.values()

    def handle(self, request: Request, decision: Decision) -> None:
        decision.primary = self._profile.run(request, decision)


class _DataParallel(Section, frozen=True):
    primary_port: Port = 8000


class DataParallelHandler(SingleProfileHandler):
    name = "data-parallel-profile-handler"
    parameters: _DataParallel

    def handle(self, request: Request, decision: Decision) -> None:
        super().handle(request, decision)
        _via_sidecar(request, decision, self.parameters.primary_port)


class _ByHeader(Section, frozen=True):
    header_name: str = "EPP-Profile"
    default_profile: str = "decode"


class HeaderProfileHandler(ProfileHandler):
    name = "header-profile-handler"
    parameters: _ByHeader

    def take(self, profiles: Mapping[str, Profile]) -> None:
        self._profiles = profiles
        self._default = _required(profiles, self.parameters.default_profile)

    def handle(self, request: Request, decision: Decision) -> None:
        name = request.headers.get(self.parameters.header_name.lower(), "")
        decision.primary = self._profiles.get(name, self._default).run(request, decision)


class Decider(BuiltIn):
    def wants(self, request: Request, decode: Endpoint) -> bool:
        """Whether the stage should run elsewhere than on the decode endpoint."""
        raise NotImplementedError


class _ByPrefix(Section, frozen=True):
    non_cached_tokens: Count = 0
    prompt_tokens: Count = 0


class PrefixDecider(Decider):
    name = "prefix-based-pd-decider"
    parameters: _ByPrefix

    def wants(self, request: Request, decode: Endpoint) -> bool:
        uncached = request.prompt_tokens - request.cached_tokens[decode]
        long_enough = request.prompt_tokens >= self.parameters.prompt_tokens
        return long_enough and 0 < self.parameters.non_cached_tokens <= uncached


class AlwaysDecider(Decider):
    name = "always-disagg-pd-decider"

    def wants(self, request: Request, decode: Endpoint) -> bool:
        return True


class MultimodalDecider(Decider):
    name = "always-disagg-multimodal-decider"

    def wants(self, request: Request, decode: Endpoint) -> bool:
        return request.has_media


class _StageProfiles(Section, frozen=True):
    decode: str = "decode"
    prefill: str = "prefill"
    encode: str = "encode"


class _Deciders(Section, frozen=True):
    prefill: str = ""
    encode: str = ""


class _Disaggregation(Section, frozen=True):
    profiles: _StageProfiles = _StageProfiles()
    deciders: _Deciders = _Deciders()


class _Disaggregating(ProfileHandler):
    """Picks for decode, then for each other stage whose decider agrees and that finds anything."""

    _port = 0

    def _set_up(self, given: _Disaggregation, siblings: Siblings) -> None:
        self._names = given.profiles
        self._deciders = {
            stage: siblings.named(name, Decider, "decider")
            for stage in ("encode", "prefill")
            if (name := getattr(given.deciders, stage))
        }

    def take(self, profiles: Mapping[str, Profile]) -> None:
        self._decode = _required(profiles, self._names.decode)
        self._profiles = {
            stage: _required(profiles, getattr(self._names, stage)) for stage in self._deciders
        }

    def handle(self, request: Request, decision: Decision) -> None:
        decision.primary = self._decode.run(request, decision)
        if not decision.picked:
            return
        stages = []
        if encoders := self._run("encode", request, decision):
            request.added_headers[ENCODERS] = ",".join(each.address for each in encoders)
            stages.append("encode")
        prefillers = self._run("prefill", request, decision)
        if prefillers and prefillers[0] is not decision.picked[0]:
            decision.prefill = prefillers[0]
            request.added_headers[PREFILLER] = prefillers[0].address
            stages.append("prefill")
        decision.stages = "-".join([*stages, "decode"]) if stages else "decode-only"
        _via_sidecar(request, decision, self._port)

    def _run(self, stage: str, request: Request, decision: Decision) -> Sequence[Endpoint]:
        decider = self._deciders.get(stage)
        if decider is None or not decider.wants(request, decision.picked[0]):
            return ()
        return self._profiles[stage].run(request, decision).picked


class DisaggHandler(_Disaggregating):
    name = "disagg-profile-handler"
    parameters: _Disaggregation

    def link(self, siblings: Siblings) -> None:
        self._set_up(self.parameters, siblings)


class _PrefillDecode(Section, frozen=True):
    decode_profile: str = "decode"
    prefill_profile: str = "prefill"
    decider_plugin_name: str = PrefixDecider.name
    primary_port: Count = 0
    prefix_plugin_type: str = ""
    prefix_plugin_name: str = ""


class PdHandler(_Disaggregating):
    """The older spelling."""

    name = "pd-profile-handler"
    parameters: _PrefillDecode

    def link(self, siblings: Siblings) -> None:
        given = self.parameters
        self._port = given.primary_port
        profiles = _StageProfiles(given.decode_profile, given.prefill_profile)
        self._set_up(_Disaggregation(profiles, _Deciders(given.decider_plugin_name)), siblings)


class _Headers(Section, frozen=True):
    prefill_profile: str = "prefill"
    encode_profile: str = "encode"


class DisaggHeadersHandler(BuiltIn):
    """Accepted for older files: the profile handler sets these headers itself."""

    name = "disagg-headers-handler"
    parameters: _Headers
