"""`run --init-from`."""

import numpy as np
import pytest
from gymnasium.spaces import Box

import midstride
from midstride import BadInput

from support import toys
from support.recorded import record_agent


class OtherShape(toys.Counter):
    action_space = Box(-1, 1, (1, 1))


def test_a_run_starts_as_the_trained_agent_and_counts_from_nothing(tmp_path):
    trained = record_agent("sac", tmp_path / "simulator", steps=300)
    frozen = {"agent.updates_per_step": 0, "world.options.g": 3.0}
    started = toys.play(
        frozen, "Pendulum-v1", steps=30, init_from=tmp_path / "simulator", out=tmp_path / "robot", seed=5
    )
    assert started.experiment.agent.hidden == (16,) and started.summary["steps"] == 30
    np.testing.assert_array_equal(started.weights["actor"], trained.weights["actor"])
    assert midstride.replay(tmp_path / "robot").complete
    learning = toys.play(None, "Pendulum-v1", steps=30, init_from=tmp_path / "simulator")
    assert learning.summary["updates"] >= trained.summary["updates"] + 29  # no second warm-up
    assert midstride.resume(tmp_path / "robot", steps=10, quiet=True).summary["steps"] == 40


@pytest.mark.parametrize(
    ("target", "changes", "complaint"),
    [
        ("Pendulum-v1", {"agent.hidden": 8}, "do not fit"),
        ("Pendulum-v1", {"agent.kind": "actor-critic"}, "trained sac"),
        ("Pendulum-v1", {"perception.history": 2}, "perception.history differs"),
        ("MountainCarContinuous-v0", {}, "do not fit"),
    ],
)
def test_an_agent_that_does_not_fit_is_refused_before_a_folder_is_made(tmp_path, target, changes, complaint):
    record_agent("sac", tmp_path / "first", steps=20)
    with pytest.raises(BadInput, match=complaint):
        toys.play(changes, target, steps=5, init_from=tmp_path / "first", out=tmp_path / "second")
    assert not (tmp_path / "second").exists()


def test_a_world_with_other_actions_is_refused_even_if_the_weights_fit(tmp_path):
    toys.play(steps=20, out=tmp_path)
    with pytest.raises(BadInput, match="actions of this world do not match"):
        toys.play({"world.kind": f"{__name__}:OtherShape"}, steps=5, init_from=tmp_path)
