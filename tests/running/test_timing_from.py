"""`run --timing-from`."""

import pytest

from midstride import BadInput

from support import toys


def test_timing_is_recovered_from_a_run_whose_costs_are_known(tmp_path):
    costs = {"link": 400e-6, "perceive": 50e-6, "act": 2e-3, "learn": 3e-3}
    changes = {f"virtual.{name}": f"{seconds}s" for name, seconds in costs.items()}
    toys.play(changes, steps=500, out=tmp_path)
    with pytest.raises(BadInput, match="measured nothing"):
        toys.play(steps=5, timing_from=tmp_path)
    experiment = tmp_path / "experiment.toml"
    experiment.write_text(experiment.read_text().replace('"virtual"', '"wall"'))
    recovered = toys.play(steps=5, timing_from=tmp_path).experiment.virtual
    assert {name: getattr(recovered, name) for name in costs} == pytest.approx(costs, rel=0.02)
    with pytest.raises(BadInput, match="--clock virtual"):
        toys.play(steps=5, timing_from=tmp_path, clock="wall")


def test_a_tail_of_late_commands_is_recovered_too(tmp_path):
    first = toys.play({"virtual.tail": ["1ms", "2ms", "4ms", "5ms", "6ms"]}, steps=3000, out=tmp_path).summary
    assert first["reaction_us"]["p99"] == pytest.approx(4105, rel=0.1)
    experiment = tmp_path / "experiment.toml"
    experiment.write_text(experiment.read_text().replace('"virtual"', '"wall"'))
    second = toys.play(steps=3000, timing_from=tmp_path, seed=1).summary
    assert second["reaction_us"]["p99"] == pytest.approx(first["reaction_us"]["p99"], rel=0.1)
