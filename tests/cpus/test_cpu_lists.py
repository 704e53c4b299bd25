import pytest
from hypothesis import given
from hypothesis import strategies as st

from moorage.cpus.cpulist import MAX_CPUS, format_cpus, members, parse_cpus, union


@pytest.mark.parametrize(
    ("text", "canonical"),
    [
        ("", ""),
        ("\n", ""),
        ("0-3,8\n\0", "0-3,8"),
        ("8,0,1", "0-1,8"),
        ("0-5,3-7,7", "0-7"),
        ("0, 40\r\n", "0,40"),
        ("3-3", "3"),
        ("0-8191", "0-8191"),
    ],
)
def test_reads(text, canonical):
    assert format_cpus(parse_cpus(text)) == canonical


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        *((text, "not a CPU list") for text in ("a", "1,", ",", "-1", "1-", "1-2-3", "1 2", "+1")),
        *((text, "not a CPU list") for text in ("\u0663", "1_0", "1\0,2", "0-7:2/4", "9" * 5000)),
        ("3-1", "runs backwards"),
        ("0-999999999", "no CPU 999999999"),
        ("8192", "ids end at 8191"),
        ("0," * 100_000, "longer than"),
    ],
    ids=lambda value: ascii(value[:20]),
)
def test_refuses(text, cause):
    with pytest.raises(ValueError, match=cause):
        parse_cpus(text)


@given(st.sets(st.integers(0, 40) | st.integers(0, MAX_CPUS - 1)))
def test_what_is_written_reads_back(ids):
    assert members(parse_cpus(format_cpus(union(1 << cpu for cpu in ids)))) == sorted(ids)
