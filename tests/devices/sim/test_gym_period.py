"""The default period is a step's real length."""

import gymnasium
import pytest

import midstride
from midstride.devices.sim.gym_period import UnclearPeriod, step_length_s

from support import environments as envs


def having(fps=None, **figures):
    return type("Figures", (gymnasium.Env,), {"metadata": {"render_fps": fps}, **figures})()


def holding(simulator, fps):
    env = having(fps)
    env.simulator = simulator
    return env


@pytest.mark.parametrize(
    ("env", "seconds"),
    [
        (gymnasium.make("CartPole-v1"), 0.02),
        (gymnasium.make("Pendulum-v1"), 0.05),
        (gymnasium.make("Acrobot-v1"), 0.2),
        (gymnasium.make("MountainCar-v0"), 1 / 30),
        (gymnasium.wrappers.MaxAndSkipObservation(gymnasium.make("CartPole-v1"), 3), 0.06),
        (having(10, dt=0.01, control_hz=10), 0.1),  # as PushT
        (having(2, config={"policy_frequency": 1, "simulation_frequency": 15}), 1),  # as highway-env
        (having(30, ale=None, _frameskip=4), 4 / 60),  # as Atari
        (having(30, ale=None, _frameskip=(2, 5)), 3 / 60),
        (having(10, dt=property(lambda _: 0.01)), 0.01),  # as dm_control
        (holding(having(dt=property(lambda _: 0.01)), fps=50), 0.01),  # as PointMaze
        (having(25, dt=0.01, frame_skip=4), 0.04),
        (having(tau=[1.0, 2.0]), None),
    ],
)
def test_the_length_of_a_step(env, seconds):
    assert step_length_s(env) == pytest.approx(seconds)


@pytest.mark.parametrize("env", [having(10, dt=0.01), having(dt=0.01, n_substeps=10)])
def test_figures_that_disagree_are_a_question(env):
    with pytest.raises(UnclearPeriod, match=r"--period 10ms.*--period 100ms"):
        step_length_s(env)


def test_a_given_period_answers_it(monkeypatch):
    monkeypatch.setattr(envs.Dial, "metadata", {"render_fps": 5, "render_modes": []})
    with pytest.raises(midstride.BadInput, match="How long is one step"):
        envs.learn("Dial-v0")
    assert envs.learn("Dial-v0", period="200ms").experiment.world.period == 0.2
