import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from daskstack.protocol.quantities import (
    GIB,
    format_bytes,
    format_cores,
    parse_bytes,
    parse_cores,
    parse_memory,
    parse_seconds,
)


@pytest.mark.parametrize(
    ("parse", "expected", "spellings"),
    [
        (parse_memory, 4 * 10**9, ["4G", "4GB", "4 gb", "4000M", "4e9", "4_000_000_000", 4e9, 4 * 10**9]),
        (parse_memory, 4 * GIB, ["4Gi", "4 GiB", "4gib", "4096Mi", " 4.0Gi ", "4\N{NO-BREAK SPACE}GiB"]),
        (parse_memory, 1_100_000_000, ["1.1G"]),
        (parse_cores, 0.5, ["500m", "0.5", ".5", 0.5]),
        (parse_cores, 2, ["2", "2000m", 2]),
        (parse_seconds, 5400, ["1h30m", "1h 30min", "90m", "90 Minutes", "1.5H", "5400", 5400]),
        (parse_seconds, 365 * 86400, ["365d", "1y", "52w 1d"]),
        (parse_seconds, math.inf, ["never", "Never", math.inf]),
    ],
)
def test_spellings_of_one_quantity(parse, expected, spellings):
    assert [parse(spelling) for spelling in spellings] == [expected] * len(spellings)


@pytest.mark.parametrize(
    ("parse", "values", "words"),
    [
        (parse_memory, ["500m"], "Write 500Mi or 500M"),
        (parse_memory, ["4", "4096", "0", "1.000 MB"], "too little"),
        (parse_memory, ["4000Ti"], "more memory than any machine"),
        (
            parse_memory,
            ["", "4,5Gi", "-4Gi", "4 Gx", "Gi", "nan", "4Gi 2Mi", "1e999", True, [4]],
            "not a size",
        ),
        (parse_cores, ["0", "0.0001"], "no CPU at all"),
        (parse_cores, ["4000"], "write 4000m"),
        (parse_cores, ["500M", "1,5", "2 cores", "-1", True], "not a number of cores"),
        (
            parse_seconds,
            ["", "1:30", "1h30", "-5s", "5 parsecs", "forever", "1s" * 99, False],
            "not a duration",
        ),
        (parse_seconds, ["6M", "1h 6 M"], "minutes or months"),
        (parse_seconds, ["1e30"], "hundred years"),
    ],
)
def test_what_makes_no_sense_is_refused_with_a_hint(parse, values, words):
    for value in values:
        with pytest.raises(ValueError, match=words):
            parse(value)


@given(st.integers(1, 2**16), st.sampled_from([1, 1000, 1024, 10**6, 2**20, 10**9, 2**30]))
def test_a_size_is_written_exactly(number, unit):
    assert parse_bytes(format_bytes(number * unit)) == number * unit


@given(st.integers(1, 2_048_000))
def test_cores_are_written_exactly(millicores):
    assert parse_cores(format_cores(millicores / 1000)) == millicores / 1000


@given(st.text("0123456789._eE+- mMGisdh", max_size=12) | st.text(max_size=6) | st.floats() | st.integers())
def test_anything_gives_a_number_or_a_hint(value):
    for parse in (parse_memory, parse_cores, parse_seconds):
        try:
            assert parse(value) >= 0
        except ValueError as error:
            assert str(error).endswith(".")
