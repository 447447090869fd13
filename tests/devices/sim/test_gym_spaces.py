"""Composite actions, and observations with parts that no agent can use."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple

import midstride
from midstride.devices.spaces import Actions
from midstride.devices.usable_parts import usable_parts

from support import environments as envs


def test_few_choices_become_an_index_of_their_combinations():
    actions = Actions(MultiDiscrete([3, 2], start=[-1, 5]), [0, 6], hardware=False)
    combinations = [[-1, 5], [-1, 6], [0, 5], [0, 6], [1, 5], [1, 6]]
    assert actions.agent_space == Discrete(6)
    assert [actions.for_device(index).tolist() for index in range(6)] == combinations
    assert [actions.from_user(combination) for combination in combinations] == list(range(6))
    assert actions.safe == 3
    assert [actions.from_user(wrong) for wrong in ([2, 5], [0.5, 5], [0], None)] == [None] * 4


def test_mixed_actions_become_a_box_whose_choices_are_rounded():
    space = Tuple([Box(0, 4, (1, 2), np.float64), Dict(grip=Discrete(3, start=1), lamps=MultiBinary(2))])
    actions = Actions(space, None, hardware=False)
    assert actions.agent_space == Box(np.float32([0, 0, 0.5, -0.5, -0.5]), np.float32([4, 4, 3.5, 1.5, 1.5]))
    assert actions.safe.tolist() == [2, 2, 1, 0, 0]
    chosen = np.float32([1.25, 9, 3.5, 0.4, 1.5])
    given = actions.for_device(chosen)
    np.testing.assert_equal(given, ([[1.25, 4]], {"grip": 3, "lamps": [0, 1]}))
    assert envs.types_of(given) == envs.types_of(space.sample())
    assert actions.as_applied(chosen, given).tolist() == [1.25, 4, 3, 0, 1]
    assert actions.for_device(np.float32([np.nan, 0, 1, 0, 0])) is None


@pytest.mark.parametrize("kind", [envs.Button, envs.Levers, envs.Switches, envs.Gripper])
def test_the_default_agent_learns_and_its_export_acts_in_the_environments_form(tmp_path, kind):
    envs.learn(envs.target(kind), steps=1200, out=tmp_path / "run", set={"agent.horizon": "20ms"})
    policy, env = midstride.load_policy(midstride.export(tmp_path / "run")), kind()
    assert env.step(policy(env.reset()[0]))[1] == 1


@pytest.mark.parametrize("kind", [envs.Levers, envs.Gripper])
def test_make_env_takes_the_environments_own_actions(kind):
    best = {envs.Levers: np.array([1, 5]), envs.Gripper: {"arm": np.ones(2), "grip": 1}}[kind]
    with midstride.make_env(envs.target(kind), clock="virtual") as env:
        assert env.action_space == kind.action_space
        env.reset()
        assert env.step(best)[1] == 1


def test_unusable_parts_are_left_out_with_a_notice(tmp_path):
    result = envs.learn(envs.target(envs.Worded), out=tmp_path / "run")
    left_out = [notice.partition(" is left out")[0] for notice in result.summary["notices"] if "left out" in notice]
    assert sorted(left_out) == ["observation['nested'][0]", "observation['order']"]
    policy = midstride.load_policy(midstride.export(tmp_path / "run"))
    assert policy(envs.Worded().observe()) in envs.Worded.action_space


def test_a_perception_function_sees_text(tmp_path, monkeypatch):
    orders = []
    monkeypatch.setattr(envs, "length_of_order", lambda seen: [orders.append(seen["order"]) or 0.0])
    changes = {"perception.function": "support.environments:length_of_order", "run.replayable": True}
    envs.learn(envs.target(envs.Worded), steps=3, out=tmp_path / "run", set=changes)
    assert {"", "go", "gogo"} <= set(orders)
    policy = midstride.load_policy(midstride.export(tmp_path / "run"))  # it runs the stored function, not the spy
    assert policy(envs.Worded().observe() | {"order": "go"}) in envs.Worded.action_space
    with pytest.raises(ValueError, match="jump"):
        policy(envs.Worded().observe() | {"order": "jump!"})


def test_text_alone_is_refused():
    with pytest.raises(midstride.BadInput, match=r"nothing to learn from.*perception\.function"):
        usable_parts(Dict(order=Text(8)), keep_text=False)
