import math

import numpy as np
import pytest
from scipy import stats

from midstride.reports.intervals import Estimate, half_width


def test_intervals_are_students():
    estimate = Estimate.of([1, 2, 6])
    assert estimate.high - estimate.mean == pytest.approx(4.303 * math.sqrt(7 / 3), abs=1e-3)
    assert str(estimate) == "3.0 ± 6.6"
    assert not Estimate.of(100).above(estimate) and Estimate.of([20, 20.1]).above(estimate)


@pytest.mark.parametrize("samples", [2, 3, 4, 5, 10, 31, 1000, 100_000])
def test_intervals_are_students_at_any_size(samples):
    values = np.arange(samples) % 7
    assert half_width(values) == pytest.approx(stats.t.ppf(0.975, samples - 1) * stats.sem(values), rel=1e-9)
