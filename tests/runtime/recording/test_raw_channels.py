"""A robot's recording holds every channel, and its report plots current and temperature."""

import re

import numpy as np
import pytest

import midstride
from midstride.devices.totals import Peaks

TASK = """
def goal(rng): return rng.uniform(-0.4, 0.4, 2)
def reward(s): return -abs(s.position - s.goal).sum()
def observe(s): return s.pan.speed
"""
EXPERIMENT = """
[world]
kind = "dynamixel"
port = "emulator"
reward = "task.py:reward"
observe = "task.py:observe"
goal = "task.py:goal"
time_limit = "1s"
limits = { speed = 1.0, current = 1.5, temperature = 60 }
joints = { pan = { id = 1, range = [-1, 1] }, tilt = { id = 2, range = [-1, 1] } }
emulator = { volts = 11.1 }

[agent]
warmup = 1000
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("raw")
    (folder / "task.py").write_text(TASK)
    (folder / "robot.toml").write_text(EXPERIMENT)
    midstride.run(folder / "robot.toml", clock="virtual", duration="4s", out=folder / "run", quiet=True)
    return folder / "run"


def test_the_reward_can_be_computed_again_from_channels_that_the_agent_never_saw(run):
    steps = midstride.read(run).steps
    raw = steps["raw"]
    assert steps["observation"].shape[1] == 3  # one speed, and the action
    assert steps["observation"][:, 0] == pytest.approx(raw["pan.speed"], abs=1e-6)
    assert set(raw["tilt.voltage"]) == {11.1}
    error = abs(raw["pan.position"] - raw["goal.0"]) + abs(raw["tilt.position"] - raw["goal.1"])
    within = np.flatnonzero(np.diff(steps["episode"]) == 0) + 1
    assert len(within) > 50 and len(set(raw["goal.0"])) >= 3
    assert steps["reward"][within] == pytest.approx(-0.05 * error[within])


def test_the_report_plots_each_joints_current_and_temperature(run):
    page = (run / "report.html").read_text()
    for title in ("Highest current, in A", "Highest temperature, in °C"):
        (figure,) = re.findall(f"<figcaption>{title}.*?</figure>", page)
        assert "</i>pan<" in figure and "</i>tilt<" in figure and figure.count("<polyline") == 2


def test_a_peak_is_the_largest_current_either_way_and_the_highest_temperature():
    peaks = Peaks([("knee.current", "A"), ("knee.speed", "rad/s"), ("heat", "degC")])
    peaks.readings += [np.array([0.5, 9, -20]), np.array([-0.7, 9, -5]), np.array([np.nan, 9, -10])]
    assert peaks.take() == {"current.knee": 0.7, "temperature.heat": -5}
    assert peaks.take() == {}
