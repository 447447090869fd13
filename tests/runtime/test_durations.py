import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from midstride import BadInput
from midstride.runtime.durations import format_seconds, nanos, parse_seconds
from midstride.runtime.storage.metrics import Histogram


@pytest.mark.parametrize(
    "text", ["10ms", "10 ms", "0.01s", "100Hz", " 10MS ", "0.1 kHz", ".01 sec", "1e4us", "10000µs"]
)
def test_spellings_of_one_period(text):
    assert nanos(parse_seconds(text)) == 10_000_000


@pytest.mark.parametrize("text", ["fast", "10", 10, 0.01, "-1s", "0Hz", "1,5s", "nan", "", "1s2", True, "1e999s"])
def test_what_is_not_a_duration(text):
    with pytest.raises(BadInput, match="number and a unit"):
        parse_seconds(text)


@settings(derandomize=True)
@given(st.integers(0, 10**14))
def test_durations_read_back_to_the_nanosecond(duration_ns):
    assert nanos(parse_seconds(format_seconds(duration_ns / 1e9))) == duration_ns
    assert parse_seconds(format_seconds(math.inf)) == math.inf


def test_quantiles_are_within_half_a_percent_above_the_truth():
    durations_ns = np.random.default_rng(0).lognormal(12, 1, 20_000).astype(int)
    histogram = Histogram()
    histogram.add(durations_ns.tolist())
    found = Histogram(histogram.save()).quantiles_us()
    for name, share in (("p50", 0.5), ("p99", 0.99), ("p999", 0.999), ("max", 1)):
        truth = np.quantile(durations_ns, share, method="inverted_cdf") / 1e3
        assert truth - 0.05 <= found[name] <= truth * 1.0051 + 0.05
