"""An environment's mistakes are named, with the fix and the author's line."""

import inspect

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

import midstride
from midstride.devices.sim.gym import GymDevice
from midstride.devices.spaces import Actions, observation_copier

from support import environments as envs


class FourValues(envs.Dial):
    def step(self, action):
        seen = self.observe()
        return seen, 0.0, False, {}


class BareReset(envs.Dial):
    def reset(self, **given):
        return self.observe()


class Unseeded(envs.Dial):
    def reset(self):
        return self.observe(), {}


def returning(observation=(1.0,), reward=0.0, done=False, space=envs.Dial.observation_space):
    class Returning(envs.Dial):
        observation_space = space

        def observe(self):
            return space.sample()

        def step(self, action):
            return observation, reward, done, False, {}

    return Returning


def first_step(make):
    device = GymDevice(make)
    device.reset(0, np.random.default_rng(0))
    device.read(0)
    return device.read(0)


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize(
    ("method", "lines_in", "fix"),
    [
        (FourValues.step, 2, "return observation, reward, terminated, truncated, info"),
        (BareReset.reset, 1, "return observation, {}"),
        (Unseeded.reset, 0, "seed=None, options=None"),
    ],
)
def test_the_old_api(method, lines_in, fix, wrapped):
    def make():
        env = globals()[method.__qualname__.partition(".")[0]]()
        return gymnasium.wrappers.TimeLimit(gymnasium.wrappers.FlattenObservation(env), 9) if wrapped else env

    with pytest.raises(midstride.BadInput) as refusal:
        first_step(make)
    line = inspect.getsourcelines(method)[1] + lines_in
    assert f"{method.__qualname__} ({__file__}, line {line})" in str(refusal.value)
    assert fix in str(refusal.value)


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (returning([1.0, 2.0]), r"shape \(2,\).*has \(1,\)"),
        (returning(None), "observation: None"),
        (returning([0.5], space=Box(-1, 1, (1,), np.int32)), "0.5.*int32.*float32"),
        (returning([300], space=Box(0, 255, (1,), np.uint8)), "300.*uint8"),
        (returning(0.5, space=Discrete(2)), "0.5"),
        (returning({"pos": 0}, space=Dict(position=Discrete(2))), r"\['pos'\].*'position'"),
        (returning(reward=None), "reward None"),
        (returning(reward=np.ones(2)), "one number"),
        (returning(done=np.ones(2, bool)), "`terminated`"),
    ],
)
def test_a_wrong_result(kind, message):
    with pytest.raises(midstride.BadInput, match=rf"Returning\.step \(.*, line \d+\).*{message}"):
        first_step(kind)


@pytest.mark.parametrize("call", ["step", "reset"])
@pytest.mark.parametrize("wrong", [{"pos": [1]}, {"position": [1, 2]}, {"position": [0.5]}, None])
def test_a_mistake_that_shows_only_later(call, wrong):
    class Later(envs.Dial):
        observation_space = Dict(position=Box(0, 9, (1,), np.int32))
        calls = 0

        def observe(self):
            self.calls += 1
            return wrong if self.calls > 20 and (self.count > 0) == (call == "step") else {"position": [1]}

    with pytest.raises(midstride.RunFailed, match=rf"Later\.{call} \(.*environments\.py, line \d+\) returned a wrong"):
        envs.learn(Later, steps=40)


def test_harmless_forms_pass():
    assert first_step(returning(reward=np.array([[1.5]]))).reward == 1.5
    assert observation_copier(Box(0, 9, (2,), np.int32))([1.0, 2.0]).tolist() == [1, 2]


def test_an_error_of_the_environments_own_is_not_taken_for_the_old_api():
    class Buggy(envs.Dial):
        def step(self, action):
            _, _ = action

    with pytest.raises(ValueError, match="not enough values"):
        first_step(lambda: gymnasium.wrappers.TimeLimit(Buggy(), 9))


def test_a_missing_space():
    with pytest.raises(midstride.BadInput, match=r"Set self\.observation_space"):
        GymDevice(gymnasium.Env)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.int32, np.int64])
def test_the_largest_number_is_no_bound(dtype):
    largest = np.finfo(dtype).max if np.dtype(dtype).kind == "f" else np.iinfo(dtype).max
    actions = Actions(Box(-largest, largest, (1,), dtype), None, hardware=False)
    assert actions.agent_space == Box(-np.inf, np.inf, (1,))


@pytest.mark.parametrize(
    ("typed", "meant"),
    [("dm_control/walker-walk-v0", "shimmy:dm_control/walker-walk-v0"), ("gym_x/Y-v0", "gym_x:gym_x/Y-v0")],
)
def test_an_unknown_id_says_which_package_to_name(typed, meant):
    for target in (typed, {"world": {"id": typed}}):
        with pytest.raises(midstride.BadInput, match=meant):
            envs.learn(target)
