import math
import re
from fractions import Fraction
from functools import partial
from unittest.mock import Mock

import gymnasium
import numpy as np
import pytest
from gymnasium.envs.classic_control import CartPoleEnv
from scipy.integrate import solve_ivp

from midstride import check_device
from midstride.actors.planning.model import Model, advance
from midstride.devices.sim.gym import GymDevice
from midstride.devices.sim.gym_state import ExposedState
from midstride.devices.sim.models import bundled
from midstride.devices.sim.racecar import RaceCar
from midstride.runtime.errors import BadInput

from support import planned  # noqa: F401 - registers its environments


@pytest.fixture(scope="module")
def call():
    """Steps a model as the search does, and gives [next state, reward, terminated], or None if it failed."""
    import numba

    compiled = numba.njit(lambda *arguments: advance(*arguments))

    def step(model, state, action):
        sound = compiled(model.address, model.exchange, np.array(state, float), action)
        return model.exchange[len(state) + 1 : 2 * len(state) + 3].tolist() if sound else None

    return step


@pytest.mark.parametrize(
    ("name", "options", "changes"),
    [
        ("CartPole-v1", {}, {}),
        ("CartPole-v1", {"sutton_barto_reward": True}, {"kinematics_integrator": "semi", "gravity": 3.7, "tau": 0.05}),
        ("MountainCar-v0", {}, {}),
        ("MountainCar-v0", {"goal_velocity": 0.03}, {"force": 0.002}),
    ],
)
def test_bundled_models_match_gymnasium_step_for_step(call, name, options, changes):
    env, rng, endings = gymnasium.make(name, **options), np.random.default_rng(0), 0
    vars(env.unwrapped).update(changes)
    step, parameters = bundled(GymDevice(lambda: env))
    model = Model(step, env.observation_space.shape[0], parameters)
    assert model.compiled
    for episode in range(20):
        env.reset(seed=episode)
        state, over = env.unwrapped.state, False
        while not over:  # the model goes on from its own states
            pumping = name == "MountainCar-v0" and rng.random() < 0.9
            action = 2 * int(state[1] >= 0) if pumping else int(rng.integers(env.action_space.n))
            *state, reward, terminated = call(model, state, action)
            _, their_reward, their_end, truncated, _ = env.step(action)
            assert state == pytest.approx(list(env.unwrapped.state), abs=1e-9)
            assert (reward, terminated) == (their_reward, their_end)
            endings, over = endings + their_end, their_end or truncated
    assert endings >= 10


def test_a_bundled_model_goes_by_the_class_and_never_by_the_name():
    class Windy(CartPoleEnv):
        pass

    assert bundled(GymDevice(CartPoleEnv))
    assert bundled(GymDevice(Windy)) is None
    assert bundled(GymDevice(lambda: gymnasium.wrappers.TransformReward(gymnasium.make("CartPole-v1"), abs))) is None


def test_racecar_and_its_model_follow_a_kinematic_bicycle(call):
    car, rng = RaceCar(), np.random.default_rng(0)
    step, parameters = bundled(car)
    model, pose = Model(step, 2, parameters), np.zeros(3)
    car.reset(0, rng)
    ball = seen = car.read(0).observation
    assert 5 <= math.hypot(*ball) <= 7
    for number, action in enumerate([*range(9), *rng.integers(9, size=11).tolist()], 1):
        speed, steering = (-0.95, 0, 0.95)[action // 3], (-0.3, 0, 0.3)[action % 3]

        def rates(_, pose, speed=speed, steering=steering):
            return speed * math.cos(pose[2]), speed * math.sin(pose[2]), speed * math.tan(steering) / 0.325

        pose = solve_ivp(rates, (0, 0.5), pose, rtol=1e-9, atol=1e-9).y[:, -1]
        away = complex(*(ball - pose[:2])) * np.exp(-1j * pose[2])
        expected = pytest.approx([away.real, away.imag, -abs(away), 0], abs=1e-4)
        assert call(model, seen, action) == expected
        car.write(0, action)
        seen, reward, terminated, truncated, *_ = car.read(0)
        assert [*seen, reward, terminated] == expected
        assert truncated == (number == 20)


def test_racecar_is_a_sound_device():
    check_device(RaceCar)


def double(x):
    return 2 * x


def in_place(state, action):
    state[0], state[1] = double(state[0]), state[1] + action
    return state, 1, state[1] > 2


def mixed(state, action):
    return (2 * state[0], int(state[1]) + action), 1.0, True


def exact(state, action):
    return [float(Fraction(2) * state[0]), state[1] + action], 1, True


@pytest.mark.parametrize(("step", "compiles"), [(in_place, True), (mixed, True), (exact, False)])
def test_a_users_function_is_compiled_if_it_can_be(call, step, compiles):
    model = Model(step, 2)
    assert (model.compiled, "Fraction" in model.why_slow) == (compiles, not compiles)
    assert call(model, [1.5, 2], 1) == [3, 3, 1, 1]


def risky(state, action):
    if action == 1:
        raise ValueError("off the map")
    return np.array([np.inf if action == 2 else state[5 * (action == 3)]]), 1 / (action - 4), False


@pytest.mark.parametrize("compiles", [True, False])
def test_a_failure_is_explained(call, compiles):
    model = Model(risky if compiles else partial(risky), 1)
    assert model.compiled == compiles
    causes = ["ValueError: off the map .*test_models.py, line", "NaN or infinity", "IndexError", "ZeroDivisionError"]
    for action, cause in enumerate(causes, 1):
        assert call(model, [2.5], action) is None
        assert re.search(rf"action {action} in state \[2.5\]: .*{cause}", model.explain_failure())
        assert call(model, [2.5], 0) == [2.5, -0.25, 0]


def test_an_interrupt_in_a_python_model_is_not_swallowed(call):
    model = Model(Mock(side_effect=KeyboardInterrupt, spec=[]), 1)
    assert call(model, [0], 0) is None
    with pytest.raises(KeyboardInterrupt):
        model.explain_failure()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Acrobot-v1", {}),
        ("CartPole-v1", {}),
        ("MountainCar-v0", {}),
        ("CliffWalking-v1", {}),
        ("FrozenLake-v1", {"is_slippery": False}),
        ("Vault-v0", {}),
    ],
)
def test_a_copy_made_elsewhere_foresees_the_world(name, options):
    world, elsewhere = (ExposedState(gymnasium.make(name, **options)) for _ in range(2))
    rng, first = np.random.default_rng(1), world.action_space.start
    state, _ = world.reset(seed=99)
    for action in rng.integers(world.action_space.n, size=300).tolist():
        world.simulate(state.astype(float), 0)  # leaves the world itself alone
        foreseen, *outcome = elsewhere.simulate(state.astype(float), action)
        state, reward, terminated, truncated, _ = world.step(action + first)
        assert state in world.observation_space
        assert foreseen == pytest.approx(state, abs=1e-4)
        assert outcome == [reward, terminated]
        if terminated or truncated:
            state, _ = world.reset()


@pytest.mark.parametrize("memory", ["set", "global"])
def test_an_environment_that_a_copy_cannot_follow_is_refused(memory):
    with pytest.raises(BadInput, match=r"Vault cannot be copied.*agent\.model"):
        ExposedState(gymnasium.make("Vault-v0", memory=memory))
