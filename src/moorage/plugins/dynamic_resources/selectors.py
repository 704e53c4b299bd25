"""CEL expressions over a device. The library is imported when the first one is compiled."""

import re
from collections.abc import Hashable
from functools import cache, lru_cache
from typing import Any

from moorage.objects.resource_claims import DeviceAttribute
from moorage.plugins.dynamic_resources import cel_values
from moorage.plugins.dynamic_resources.offer import Offer

_MAX_REMEMBERED = 65536
_STRING = re.compile(r"""["']([a-z0-9.-]+)["']""")
_FIELD = re.compile(
    r"""\bdevice\.(?:driver\b|(attributes|capacity)\[["']([a-z0-9.-]+)["']\]\.\??(\w+)\b(?!\s*[(/]))"""
)
_STATUS = re.compile(r"^[A-Z_]+: (ERROR: <input>:\d+:\d+: )?")


class Unusable(Exception):
    """An expression cannot be compiled here."""


class EvaluationError(Exception):
    """An expression has no answer for a device."""


@cache
def _environment() -> Any:
    from cel_expr_python import cel  # type: ignore[import-untyped]
    from cel_expr_python.ext import (  # type: ignore[import-untyped]
        ext_bindings,
        ext_lists,
        ext_optional,
        ext_strings,
    )

    def declare(name: str, method: bool, result: str, forms: Any, function: Any) -> Any:
        overloads = [
            cel.Overload(
                f"{name} {form}",
                return_type=getattr(cel.Type, result),
                parameters=[getattr(cel.Type, each) for each in form.split()],
                is_member=method,
                impl=function,
            )
            for form in forms
        ]
        return cel.FunctionDecl(name, overloads)

    return cel.NewEnv(
        variables={"device": cel.Type.Map(cel.Type.STRING, cel.Type.DYN)},
        extensions=[
            ext_bindings.ExtBindings(),
            ext_lists.ExtLists(),
            ext_optional.ExtOptional(),
            ext_strings.ExtStrings(),
        ],
        functions=[declare(*each) for each in cel_values.FUNCTIONS],
    )


class Selector:
    """Devices that agree on the fields that it names share one evaluation."""

    def __init__(self, expression: str) -> None:
        try:
            self._program = _environment().compile(expression)
        except ImportError:
            raise Unusable(
                "evaluating CEL needs the package cel-expr-python; "
                "in Moorage's folder, run: pip install '.[devices]'"
            ) from None
        except RuntimeError as error:
            raise Unusable(f"Moorage cannot compile this CEL: {_tidy(error)}") from None
        self.expression = expression
        self._fields: list[tuple[str, str]] | None = None
        """None if it uses the device in a way that we cannot see through."""
        if "device" not in _FIELD.sub("", expression):
            named = _FIELD.findall(expression)
            self._fields = [(part, f"{domain}/{name}") for part, domain, name in named if part]
        self._answers: dict[Hashable, bool | str] = {}

    def matches(self, offer: Offer) -> bool:
        key: Hashable = offer
        if self._fields is not None:
            device = offer.device
            values = [offer.look_up(getattr(device, part), name) for part, name in self._fields]
            key = offer.driver, *values
        answer = self._answers.get(key)
        if answer is None:
            if len(self._answers) >= _MAX_REMEMBERED:
                self._answers.clear()
            answer = self._answers[key] = self._evaluate(offer)
        if isinstance(answer, str):
            raise EvaluationError(answer)
        return answer

    def _evaluate(self, offer: Offer) -> bool | str:
        """The answer, or why there is none."""
        try:
            device = _as_cel(offer)
            result = self._program.eval(data={"device": device})
            if result.type().name() == "ERROR":
                # In Kubernetes an unknown domain is an empty map, and yet is not `in` the device.
                for domain in (offer.driver, *_STRING.findall(self.expression)):
                    device["attributes"].setdefault(domain, {})
                    device["capacity"].setdefault(domain, {})
                result = self._program.eval(data={"device": device})
        except (RuntimeError, ValueError) as error:
            return _tidy(error)
        if result.type().name() == "ERROR":
            return _tidy(result.value())
        value = result.value()
        return value if isinstance(value, bool) else "the result is not a bool"


compile_selector = lru_cache(maxsize=512)(Selector)


def _as_cel(offer: Offer) -> dict[str, Any]:
    def by_domain(values: dict[str, Any]) -> dict[str, dict[str, Any]]:
        domains: dict[str, dict[str, Any]] = {}
        for qualified_name, value in values.items():
            domain, _, name = qualified_name.rpartition("/")
            domains.setdefault(domain or offer.driver, {})[name] = value
        return domains

    device = offer.device
    return {
        "driver": offer.driver,
        "attributes": by_domain({name: _value(each) for name, each in device.attributes.items()}),
        "capacity": by_domain(
            {n: cel_values.quantity(c.value) for n, c in device.capacity.items()}
        ),
    }


def _value(attribute: DeviceAttribute) -> Any:
    if attribute.version is not None:
        return cel_values.semver(attribute.version)
    given = (attribute.integer, attribute.boolean, attribute.string)
    return next((each for each in given if each is not None), None)


def _tidy(problem: object) -> str:
    return _STATUS.sub("", str(problem).partition("\n")[0])[:200]
