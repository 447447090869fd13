from types import SimpleNamespace

import numpy as np
import pytest

import midstride
from midstride.studies.delay import learning_curve, ratio_samples


def test_a_ratio_carries_the_errors_of_both_its_sides():
    assert ratio_samples(np.array([1.0, 3]), np.array([4.0, 4])).tolist() == [0.25, 0.75]
    assert ratio_samples(np.array([2.0, 2]), np.array([3.0, 5])).tolist() == [0.625, 0.375]


def test_an_episode_counts_in_the_tenth_where_it_ended():
    steps = [4, 6, *[10] * 9]
    trial = SimpleNamespace(episodes=[SimpleNamespace(steps=count) for count in steps], returns=list(range(11)))
    assert learning_curve(trial, 100).tolist() == [0.5, *range(2, 11)]


@pytest.mark.slow
def test_every_variant_learns_at_the_quick_size(tmp_path):
    study = midstride.study("delay", quick=True, out=tmp_path, jobs=1, quiet=True)
    means = {row.measure: row.estimate.mean for row in study.rows}
    for name in ("instant", "sequential", "parallel", "skip"):
        assert means[f"Pendulum-v1, {name}: return"] > -1000  # untrained, about -1400
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
