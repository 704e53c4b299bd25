"""What objectives and rewrites say of a request: its priority, its tenant and its target model."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from moorage.objects.inference import InferenceModel, InferenceModelRewrite, InferenceObjective
from moorage.routing.request import DEFAULT_FLOW, Request

Rule = InferenceObjective | InferenceModelRewrite | InferenceModel

# Each control header, and its older name.
OBJECTIVE = "x-llm-d-inference-objective", "x-gateway-inference-objective"
FAIRNESS_ID = "x-llm-d-inference-fairness-id", "x-gateway-inference-fairness-id"
MODEL_REWRITE = "x-llm-d-model-name-rewrite", "x-gateway-model-name-rewrite"
TTFT_TARGET = "x-llm-d-slo-ttft-ms", "x-slo-ttft-ms"
TPOT_TARGET = "x-llm-d-slo-tpot-ms", "x-slo-tpot-ms"

DESTINATION = "x-gateway-destination-endpoint"
PREFILLER = "x-prefiller-host-port"
ENCODERS = "x-encoder-hosts-ports"
DATA_PARALLEL = "x-data-parallel-host-port"
NOT_FOR_SERVERS = frozenset(
    (*OBJECTIVE, *FAIRNESS_ID, *MODEL_REWRITE, *TTFT_TARGET, *TPOT_TARGET)
) | {DESTINATION, PREFILLER, ENCODERS, DATA_PARALLEL}
"""Headers that are dropped when a client sends them. The last four would name a destination."""

# When InferenceModel was current, only Critical escaped shedding.
_PRIORITY_OF_CRITICALITY = {"Critical": 1, "Standard": -1, "Sheddable": -2}
_MAX_NAME_LENGTH = 256


def control_header(headers: Mapping[str, str], names: tuple[str, str]) -> str:
    return (headers.get(names[0]) or headers.get(names[1]) or "")[:_MAX_NAME_LENGTH]


@dataclass(frozen=True)
class _Split:
    """Target models and their weights."""

    source: str
    targets: list[str]
    weights: list[int]


class Catalog:
    def __init__(self, rules: Iterable[Rule] = ()) -> None:
        self._objectives: dict[str, int] = {}
        self._model_priorities: dict[str, int] = {}
        self._splits: dict[str | None, _Split] = {}  # None stands for every model
        for rule in sorted(rules, key=lambda rule: rule.created):
            if isinstance(rule, InferenceObjective):
                self._objectives[rule.name] = rule.spec.priority or 0
            elif isinstance(rule, InferenceModelRewrite):
                for each in rule.spec.rules:
                    targets = [(target.model_rewrite, target.weight) for target in each.targets]
                    for match in each.matches or (None,):
                        self._add_split(match.model.value if match else None, rule.name, targets)
            else:
                spec = rule.spec
                priority = _PRIORITY_OF_CRITICALITY[spec.criticality]
                self._model_priorities.setdefault(spec.model_name, priority)
                targets = [(target.name, target.weight) for target in spec.target_models]
                self._add_split(spec.model_name, rule.name, targets)

    def _add_split(
        self, model: str | None, source: str, targets: list[tuple[str, int | None]]
    ) -> None:
        weights = [1 if weight is None else weight for _, weight in targets]
        if any(weights):
            self._splits.setdefault(model, _Split(source, [name for name, _ in targets], weights))

    def resolve(self, request: Request) -> str | None:
        """Set the request's priority, tenant and target, and name the rule that rewrote it."""
        headers, model = request.headers, request.model
        request.priority = self._model_priorities.get(model, 0)
        if not NOT_FOR_SERVERS.isdisjoint(headers):
            request.fairness_id = control_header(headers, FAIRNESS_ID) or DEFAULT_FLOW
            objective = control_header(headers, OBJECTIVE)
            request.priority = self._objectives.get(objective, request.priority)
            request.target_model = model and (control_header(headers, MODEL_REWRITE) or model)
        if not model:
            return None
        split = self._splits.get(model) or self._splits.get(None)
        if split is None:
            return None
        request.target_model = request.random.choices(split.targets, split.weights)[0]
        return split.source
