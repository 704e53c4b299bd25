"""A configuration made ready to run: its plugins, its profiles, and whatever it left implied."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from moorage.framework import plugin as plugins
from moorage.framework.loading import load_file
from moorage.lifetime import Lifetime
from moorage.objects.errors import InputError
from moorage.routing.config import BandSpec, Config, ProfileSpec, Weighted, read_config
from moorage.routing.endpoint import Endpoint
from moorage.routing.hooks import Hook
from moorage.routing.plugin import RequestPlugin, defines
from moorage.routing.plugins import sources
from moorage.routing.plugins.base import BuiltIn
from moorage.routing.plugins.fairness import Fairness, FcfsOrdering, GlobalStrictFairness, Ordering
from moorage.routing.plugins.handlers import ProfileHandler, SingleProfileHandler
from moorage.routing.plugins.labels import ServedVerifier
from moorage.routing.plugins.load import InflightLoadProducer
from moorage.routing.plugins.pickers import MaxScorePicker
from moorage.routing.plugins.precise import PrecisePrefixProducer
from moorage.routing.plugins.prefix import ApproxPrefixProducer, PrefixProducer, find_producer
from moorage.routing.plugins.saturation import (
    Detector,
    ProbabilisticAdmitter,
    StaticUsageLimit,
    UsageLimit,
    UtilizationDetector,
)
from moorage.routing.profile import Decision, Profile
from moorage.routing.refusal import SATURATED, Refusal
from moorage.routing.request import Request, Response
from moorage.routing.roster import Roster
from moorage.routing.tally import Tally

log = logging.getLogger("moorage.route")
T = TypeVar("T")

_BAND_BYTES = 10**9
_BAND_REQUESTS = 5000
_PARSERS = sources.OpenAiParser, sources.AnthropicParser, sources.VllmParser


@dataclass(frozen=True)
class BandRules:
    max_bytes: int
    max_requests: int
    ttl: float
    fairness: Fairness
    ordering: Ordering


class RoutingPolicy:
    """Raises InputError, with every problem found, if the configuration is wrong.

    `classes` are a user's plugins. Those that the configuration does not mention join every
    profile, after its own.
    """

    def __init__(
        self,
        config: Config,
        source: str,
        classes: Sequence[type[RequestPlugin]] = (),
        tally: Tally | None = None,
    ) -> None:
        self.config = config
        self.tally = tally or Tally()
        self.roster = roster = Roster(config.plugins, classes, source, self.tally)
        self.tickets = 0
        """How many requests are between `post_schedule` and `post_response`."""
        self.prefixes = find_producer(roster)
        self.prefixes.primary = True
        self.load = roster.one(InflightLoadProducer)
        self.reports_served = bool(roster.all(ServedVerifier))
        self._admitters = roster.all(ProbabilisticAdmitter)
        self._build_profiles()
        with roster.noting("flowControl"):
            self._build_flow_control()
        with roster.noting("dataLayer"):
            self._build_data_layer()
        with roster.noting("parsers"):
            references = [*config.request_handler.parsers, config.parser]
            names = [each.plugin_ref for each in references if each.plugin_ref]
            parsers = [roster.named(name, sources.Parser, "parser") for name in names]
            self.parsed_paths = tuple(path for each in parsers or _PARSERS for path in each.paths)
        roster.check()
        # Producers come first, since the others read what they leave; of them, the approximate.
        self.estimators = roster.all(ApproxPrefixProducer)
        first = *self.estimators, *roster.all(PrefixProducer)
        ordered = list(dict.fromkeys((*first, *roster.plugins.values())))
        self._pre_schedule = self._hooks(ordered, "pre_schedule")
        self._post_schedule = self._hooks(ordered, "post_schedule")
        self._post_response = self._hooks(ordered, "post_response")
        self.reads_late = any(
            defines(each, "post_response") and not isinstance(each, BuiltIn) for each in ordered
        )
        """Whether a request's body and prompt must be kept until it ends."""
        self.follows_kv_events = bool(roster.all(PrecisePrefixProducer))

    async def start(self, lifetime: Lifetime) -> None:
        """Run the plugins' `start` hooks, and have `lifetime` close them."""
        for plugin in self.roster.plugins.values():
            plugins.close_with(lifetime, plugin)
        for plugin in self.roster.plugins.values():
            await plugins.start(plugin)

    def inherit(self, previous: "RoutingPolicy") -> None:
        for plugin in self.roster.all(BuiltIn):
            if isinstance(older := previous.roster.plugins.get(plugin.name), BuiltIn):
                plugin.inherit(older)

    def decide(self, request: Request, decision: Decision) -> None:
        """Choose among `decision.candidates`, or raise a Refusal."""
        request.picks, request.added_headers = {}, {}
        for hook in self._pre_schedule:
            hook(request, decision.candidates)
        decision.cached_tokens = request.cached_tokens
        for admitter in self._admitters:
            if not admitter.admits(request, decision.candidates):
                raise Refusal(429, f"shed by {admitter.name}", SATURATED)
        self._handler.handle(request, decision)
        if not decision.picked:
            run = decision.primary
            cause = run.filters[-1][0] if run and not run.survivors else "the picker"
            raise Refusal(429, f"no endpoint can take the request: {cause} left none", SATURATED)

    def post_schedule(self, request: Request, endpoint: Endpoint) -> None:
        """Every plugin hears of it, even after one has failed, since all will hear of the end."""
        self.tickets += 1
        failure = None
        for hook in self._post_schedule:
            try:
                hook(request, endpoint)
            except Refusal as refusal:
                failure = failure or refusal.bare()
        if failure:
            raise failure.bare()

    def post_response(self, request: Request, endpoint: Endpoint, response: Response) -> None:
        self.tickets -= 1
        for hook in self._post_response:
            try:
                hook(request, endpoint, response)
            except Refusal as refusal:
                log.error("%s", refusal)

    def band(self, priority: int) -> BandRules:
        return self.bands.get(priority) or (self._sheddable if priority < 0 else self._any_band)

    def _hooks(self, among: Iterable[RequestPlugin], hook: str) -> list[Hook]:
        return [self.roster.hook(plugin, hook) for plugin in among if defines(plugin, hook)]

    def _build_profiles(self) -> None:
        roster = self.roster
        everything = tuple(Weighted(plugin.name) for plugin in roster.declared)
        profiles: dict[str, Profile] = {}
        for spec in self.config.scheduling_profiles or [ProfileSpec("default", everything)]:
            with roster.noting(f"profile {spec.name}"):
                if spec.name in profiles:
                    raise InputError("two profiles have this name")
                profiles[spec.name] = self._profile(spec)
        roster.check()
        handlers = roster.all(ProfileHandler) or [roster.add(SingleProfileHandler)]
        self._handler = handlers[0]
        with roster.noting(f"plugin {handlers[-1].name}"):
            if len(handlers) > 1:
                raise InputError(f"there is already a profile handler, {handlers[0].name}")
            self._handler.take(profiles)

    def _profile(self, spec: ProfileSpec) -> Profile:
        roster = self.roster
        members = [roster.named(each.plugin_ref, RequestPlugin, "plugin") for each in spec.plugins]
        weights = [each.weight for each in spec.plugins] + [None] * len(roster.extras)
        scorers = [
            (roster.hook(plugin, "score"), plugin.weight if weight is None else weight)
            for plugin, weight in zip(members + roster.extras, weights, strict=True)
            if defines(plugin, "score")
        ]
        pickers = self._hooks(roster.extras, "pick") or self._hooks(members, "pick")
        if len(pickers) > 1:
            raise InputError(f"it has several pickers: {', '.join(each.name for each in pickers)}")
        pickers = pickers or self._hooks(roster.declared, "pick")
        picker = pickers[0] if pickers else roster.hook(roster.one(MaxScorePicker), "pick")
        return Profile(spec.name, self._hooks(members + roster.extras, "filter"), scorers, picker)

    def _choose(self, name: str, kind: type[T], role: str, default: type[T]) -> T:
        return self.roster.named(name, kind, role) if name else self.roster.one(default)

    def _build_flow_control(self) -> None:
        given, older = self.config.flow_control, dict(self.config.saturation_detector)
        name = given.saturation_detector.plugin_ref or str(older.get("pluginRef", ""))
        older.pop("pluginRef", None)
        if older and not name:
            name = self.roster.add(UtilizationDetector, **older).name
        self.detector = self._choose(name, Detector, "saturation detector", UtilizationDetector)
        self.usage_limit = self._choose(
            given.usage_limit_policy_plugin_ref, UsageLimit, "usage limit policy", StaticUsageLimit
        )
        self.bands = {each.priority: self._band(each) for each in given.priority_bands}
        if len(self.bands) < len(given.priority_bands):
            raise InputError("two of priorityBands have the same priority")
        self._any_band = self._band(given.default_priority_band)
        negative = given.default_negative_priority_band
        self._sheddable = self._band(negative) if negative else self._any_band

    def _band(self, spec: BandSpec) -> BandRules:
        turns, order = spec.fairness_policy_ref, spec.ordering_policy_ref
        return BandRules(
            spec.max_bytes or _BAND_BYTES,
            spec.max_requests or _BAND_REQUESTS,
            self.config.flow_control.ttl if spec.ttl is None else spec.ttl,
            self._choose(turns, Fairness, "fairness policy", GlobalStrictFairness),
            self._choose(order, Ordering, "ordering policy", FcfsOrdering),
        )

    def _build_data_layer(self) -> None:
        given, roster = self.config.data_layer, self.roster
        peers = given.discovery.peers.plugin_ref or given.peer_discovery.plugin_ref
        if peers or given.cross_replica.syncer_plugin_ref or given.cross_replica_syncer_plugin_ref:
            raise InputError("routers share state through --state; remove the peers and the syncer")
        listed = [
            roster.named(each.plugin_ref, RequestPlugin, "plugin")
            for source in given.sources
            for each in (source, *source.extractors)
        ]
        self.metrics_source = next(
            (each for each in listed if isinstance(each, sources.MetricsSource)),
            roster.one(sources.MetricsSource) if given.inject_defaults else None,
        )
        self.extractor = next(
            (each for each in listed if isinstance(each, sources.MetricsExtractor)),
            roster.one(sources.MetricsExtractor),
        )
        self.tokenizer = next(
            (each for each in roster.all(sources.TokenProducer) if each.url), None
        )
        self.discovery = next(iter(roster.all(sources.FileDiscovery)), None)
        if name := given.discovery.endpoints.plugin_ref or given.discovery.plugin_ref:
            self.discovery = roster.named(name, sources.FileDiscovery, "discovery plugin")


def load_plugins(files: Iterable[Path]) -> list[type[RequestPlugin]]:
    """The request plugins that `--plugin` files define."""
    return [kind for path in files for kind in load_file(path, RequestPlugin)]


def check_config(data: bytes | str, source: str, files: Iterable[Path] = ()) -> list[str]:
    """Check an EndpointPickerConfig, starting nothing. Returns warnings, or raises InputError."""
    return RoutingPolicy(read_config(data, source), source, load_plugins(files)).roster.warnings
