import pytest

import midstride
from midstride.commands.doctor_pipeline import advise

MS = 1e-3


def advice(layers_ms, stand_in_ms=0, period_ms=1, cores=8, skip_ms=None):
    layers_s = {"skip": [ms * MS for ms in skip_ms or layers_ms], "parallel": [ms * MS for ms in layers_ms]}
    return advise(layers_s, stand_in_ms * MS, 0.05 * MS, period_ms * MS, cores)


@pytest.mark.parametrize(
    ("given", "reason"),
    [
        (advice([0.01, 0.04, 0.01], period_ms=0.02), "your layers are faster than a message"),
        (advice([0.3, 0.3, 0.3]), "within one period"),
        (advice([0.1, 5, 0.1]), "one worker acts every 5.2 ms, and a pipeline would need 5.25 ms"),
        (advice([2, 2, 2], cores=1), "would need 6.05 ms"),
    ],
)
def test_when_not_to_pipeline(given, reason):
    assert (given.variant, given.placement) == ("instant", {})
    assert given.text.startswith("do not pipeline: ")
    assert reason in given.text


@pytest.mark.parametrize(
    ("given", "variant", "workers"),
    [
        (advice([0.1, 2, 2, 0.1], cores=2), "skip", "1122"),
        (advice([0.1, 2, 2, 0.1]), "skip", "1122"),  # two more workers would gain only 5%
        (advice([0.4] * 6), "skip", "112233"),
        (advice([2, 2, 2]), "skip", ""),
        (advice([2, 2, 2], skip_ms=[2, 4, 3]), "parallel", ""),
        (advice([0.01] * 3, stand_in_ms=10, period_ms=10, cores=1), "skip", ""),
        (advice([0.01] * 3, stand_in_ms=10, period_ms=20), "skip", "112"),
        (advice([0.01] * 3, stand_in_ms=10, period_ms=50), "sequential", "rrr"),  # on the actor
    ],
)
def test_variant_and_grouping(given, variant, workers):
    assert (given.variant, "".join(worker[-1] for worker in given.placement.values())) == (variant, workers)


def test_doctor_measures_and_advises():
    small = midstride.doctor("Pendulum-v1").figures["pipeline"]
    assert len(small["layers_us"]) == 3
    assert 0 < max(small["layers_us"]) < small["link_us"]
    assert "your layers are faster than a message" in small["text"]


def test_doctor_finds_a_layer_time_that_is_too_short():
    checkup = midstride.doctor("Pendulum-v1", set={"agent.pipeline": "skip", "agent.layer_time": "1ns"})
    assert [check.name for check in checkup.checks if check.fix] == ["layer time"]
