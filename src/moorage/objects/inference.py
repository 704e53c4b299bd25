"""The objects of the Gateway API inference extension, in each API group that has served them."""

from typing import Annotated, Literal

import msgspec

from moorage.objects.meta import Int32, Object, Part
from moorage.objects.selectors import LabelSelector

Port = Annotated[int, msgspec.Meta(ge=1, le=65535)]
Weight = Annotated[int, msgspec.Meta(ge=0, le=1_000_000)]
_OLD_VERSION = "inference.networking.x-k8s.io/v1alpha2"


class TargetPort(Part, frozen=True):
    number: Port


class InferencePoolSpec(Part, frozen=True):
    selector: LabelSelector | None = None
    target_ports: tuple[TargetPort, ...] = ()
    app_protocol: str = "http"


class InferencePool(Object, frozen=True):
    API_VERSION = "inference.networking.k8s.io/v1"
    KIND = "InferencePool"
    PLURAL = "inferencepools"

    spec: InferencePoolSpec = InferencePoolSpec()


class OldInferencePoolSpec(Part, frozen=True):
    selector: dict[str, str] | None = None
    target_port_number: Port = 8000


class OldInferencePool(Object, frozen=True):
    API_VERSION = _OLD_VERSION
    KIND = "InferencePool"
    PLURAL = "inferencepools"

    spec: OldInferencePoolSpec = OldInferencePoolSpec()


class PoolReference(Part, frozen=True):
    group: str = ""
    kind: str = ""
    name: str = ""


class InferenceObjectiveSpec(Part, frozen=True):
    pool_ref: PoolReference = PoolReference()
    priority: Int32 | None = None


class InferenceObjective(Object, frozen=True):
    API_VERSION = "llm-d.ai/v1alpha2"
    KIND = "InferenceObjective"
    PLURAL = "inferenceobjectives"

    spec: InferenceObjectiveSpec = InferenceObjectiveSpec()


class OldInferenceObjective(InferenceObjective, frozen=True):
    API_VERSION = _OLD_VERSION


class ModelName(Part, frozen=True):
    value: str = ""
    type: Literal["Exact"] = "Exact"


class RewriteMatch(Part, frozen=True):
    model: ModelName = ModelName()


class RewriteTarget(Part, frozen=True):
    model_rewrite: str
    weight: Weight | None = None


class RewriteRule(Part, frozen=True):
    matches: tuple[RewriteMatch, ...] = ()
    targets: tuple[RewriteTarget, ...] = ()


class InferenceModelRewriteSpec(Part, frozen=True):
    pool_ref: PoolReference = PoolReference()
    rules: tuple[RewriteRule, ...] = ()


class InferenceModelRewrite(Object, frozen=True):
    API_VERSION = "llm-d.ai/v1alpha2"
    KIND = "InferenceModelRewrite"
    PLURAL = "inferencemodelrewrites"

    spec: InferenceModelRewriteSpec = InferenceModelRewriteSpec()


class OldInferenceModelRewrite(InferenceModelRewrite, frozen=True):
    API_VERSION = _OLD_VERSION


class TargetModel(Part, frozen=True):
    name: str
    weight: Weight | None = None


class InferenceModelSpec(Part, frozen=True):
    pool_ref: PoolReference = PoolReference()
    model_name: str = ""
    criticality: Literal["Critical", "Standard", "Sheddable"] = "Standard"
    target_models: tuple[TargetModel, ...] = ()


class InferenceModel(Object, frozen=True):
    API_VERSION = _OLD_VERSION
    KIND = "InferenceModel"
    PLURAL = "inferencemodels"

    spec: InferenceModelSpec = InferenceModelSpec()
