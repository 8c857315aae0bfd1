from datetime import timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tpu_pools.spec.durations import format_duration, parse_go_duration, seconds

GO_READS = {
    "0": 0, "+0": 0, "-0": 0, "5.s": 5, ".5s": 0.5, "+5s": 5, "10.5s4m": 250.5, "-2m3.4s": -123.4,
    "1.508146036s": 1.508146036,
    "1h30m": 5400, "1s1s": 2, "1ms": 1e-3, "1us": 1e-6, "1\u00b5s": 1e-6, "1\u03bcs": 1e-6,
    "0.3333333333333333333h": 1200, "0.100000000000000000000h": 360,
    "9223372036854775807ns": 9223372036.854775807, "-9223372036854775808ns": -9223372036.854775808,
}  # fmt: skip
GO_REFUSES = [
    "", "3", "-", "s", ".", ".s", "+.s", "1d", "00", "0.0", "1h 30m", "1h-5m", "1H", "1e3s",
    "\u0663s", "1s\n", "9223372036854775808ns", "-9223372036854775809ns",
]  # fmt: skip


@pytest.mark.parametrize(("text", "expected"), GO_READS.items())
def test_reads_what_go_reads(text, expected):
    assert parse_go_duration(text) == expected


@pytest.mark.parametrize("text", GO_REFUSES)
def test_refuses_what_go_refuses(text):
    with pytest.raises(ValueError, match=r"not a duration|too long"):
        parse_go_duration(text)


@pytest.mark.parametrize(("text", "fix"), [("600", "600s"), ("2d", "48h")])
def test_the_message_gives_the_right_spelling(text, fix):
    with pytest.raises(ValueError, match=fix):
        parse_go_duration(text)


@pytest.mark.parametrize("value", [90, 90.0, "90", " 90s ", "1m30s", timedelta(seconds=90)])
def test_a_bare_number_in_config_is_seconds(value):
    assert seconds(value) == 90


@pytest.mark.parametrize("value", [-1, "-5m", True, float("nan"), float("inf"), 10**400, None])
def test_config_refuses_what_is_no_length_of_time(value):
    with pytest.raises(ValueError, match="write"):
        seconds(value)


def test_formats_without_empty_units():
    spelt = [format_duration(amount) for amount in (0, 0.2, 45, 600, 5400, 360000, -61)]
    assert spelt == ["0s", "0.2s", "45s", "10m", "1h30m", "100h", "-1m1s"]


@settings(derandomize=True, deadline=None, database=None)
@given(st.floats(0, 1e6))
def test_a_formatted_duration_reads_back_the_same(amount):
    assert seconds(format_duration(seconds(amount))) == seconds(amount)
