from contextlib import suppress
from decimal import Decimal
from fractions import Fraction
from math import ceil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from moorage.objects.duration import format_duration, parse_duration
from moorage.objects.quantity import format_amount, parse_amount, parse_nanos
from tests.support.builders import pod


@pytest.mark.parametrize(
    ("resource", "text", "amount"),
    [
        ("cpu", "1", 1000),
        ("cpu", 0.5, 500),
        ("cpu", 1e-05, 1),
        ("cpu", "0.1m", 1),
        ("cpu", "150e-3", 150),
        ("cpu", "+5.", 5000),
        ("cpu", "1e-999999999", 1),
        ("memory", "1500m", 2),
        ("memory", ".5Gi", 2**29),
        ("memory", "1E", 10**18),
        ("memory", "1E3", 1000),
        ("memory", "Gi", 0),
        ("memory", "9Ei", 2**63 - 1),
        ("memory", "1e30", 10**30),
    ],
)
def test_amounts(resource, text, amount):
    assert parse_amount(resource, text) == amount


@pytest.mark.parametrize(
    "text", ["", "1K", "1ki", "1 Gi", "1e", "1e3m", "1\n", "\u0661", "9" * 999, True, float("nan")]
)
def test_what_is_no_quantity(text):
    with pytest.raises(ValueError, match="is not a quantity"):
        parse_nanos(text)


@given(st.from_regex(r"[0-9]{1,12}\.[0-9]{0,12}", fullmatch=True), st.integers(-20, 20))
def test_arithmetic_is_exact(digits, power):
    assert parse_nanos(f"{digits}e{power}") == ceil(
        Fraction(Decimal(digits)) * Fraction(10) ** (power + 9)
    )


@given(st.text("0123456789.+-eEKMGimk ", max_size=12))
def test_any_text_is_read_or_refused(text):
    with suppress(ValueError):
        assert isinstance(parse_nanos(text), int)


@given(
    st.sampled_from(["cpu", "memory", "pods"]),
    st.integers(0, 2**20),
    st.sampled_from([1, 1000, 2**20]),
)
def test_an_amount_is_written_as_it_reads_back(resource, count, unit):
    assert parse_amount(resource, format_amount(resource, count * unit)) == count * unit


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("1h0m0s", 3600), ("1m30.5s", 90.5), ("500ms", 0.5), ("10s", 10), ("0s", 0)],
)
def test_durations(text, seconds):
    assert (parse_duration(text), format_duration(seconds)) == (seconds, text)


def container(cpu, name="c", **more):
    return {"name": name, "resources": {"requests": {"cpu": cpu}}, **more}


SIDECAR = container(1, "s", restartPolicy="Always")
RESIZED = {
    "containerStatuses": [
        {"name": "main", "resources": {"requests": {"cpu": 1}}, "allocatedResources": {"cpu": 2}}
    ]
}
INFEASIBLE = {"conditions": [{"type": "PodResizePending", "reason": "Infeasible"}]}


@pytest.mark.parametrize(
    ("spec", "millicores"),
    [
        ({"initContainers": [container(4)]}, 4000),
        ({"initContainers": [SIDECAR]}, 4000),
        ({"initContainers": [SIDECAR, container(4)]}, 5000),
        ({"initContainers": [container(4), SIDECAR]}, 4000),
        ({"resources": {"requests": {"cpu": 5}}, "overhead": {"cpu": "1m"}}, 5001),
        ({"containers": [container("0.4m"), container("0.4m")]}, 1),
        ({"status": RESIZED}, 3000),
        ({"status": RESIZED | INFEASIBLE}, 2000),
    ],
)
def test_what_a_pod_of_three_cpus_requests(spec, millicores):
    assert pod("p", 3, **spec).requests == {"cpu": millicores}


def test_scoring_assumes_a_size_only_where_none_is_given():
    assert pod("p", None).size.non_zero == (100, 200 * 2**20)
    assert pod("p", 0, 0).size.non_zero == (0, 0)
