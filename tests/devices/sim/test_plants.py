from itertools import pairwise

import numpy as np
import pytest
from gymnasium.spaces import Discrete
from scipy.sparse.csgraph import shortest_path

from midstride.devices.device import Device, Sample
from midstride.devices.sim.critterbot import ON_FLOOR, SUSPENDED, Critterbot, spin
from midstride.devices.sim.delay import Delayed, Lag
from midstride.devices.sim.grid import LAYOUTS, Grid
from midstride.runtime.durations import MILLISECOND as MS
from midstride.runtime.errors import BadInput


@pytest.mark.parametrize("load", [ON_FLOOR, SUSPENDED])
@pytest.mark.parametrize(("speed", "command"), [(0, 60), (0, 1), (10, -80), (10, 0), (-3, 93), (20, 65)])
def test_exact_integration_matches_small_steps(load, speed, command):
    final, heat = spin(speed, command, 0.2, load)
    squares = 0.0
    for _ in range(20_000):
        current = 1.2 * (command - 2.9 * speed)
        speed += 1e-5 * load.gain * (current - load.friction * ((speed > 0) - (speed < 0)))
        squares += 1e-5 * current**2
    assert final == pytest.approx(speed, abs=5e-3)
    assert heat == pytest.approx(squares, rel=2e-3, abs=1e-3)


def full_throttle(robot, period_ms, until_ms):
    robot.reset(0, np.random.default_rng(0))
    robot.write(0, np.float32([93]))
    return [robot.read(at * MS) for at in range(period_ms, until_ms + 1, period_ms)]


def test_the_cost_does_not_depend_on_the_period():
    fast, slow = (sum(sample.reward for sample in full_throttle(Critterbot(), period, 250)) for period in (1, 250))
    assert fast == pytest.approx(slow) and fast < -25


def test_the_robot_is_lowered_at_its_episode():
    robot, times = Critterbot(suspended=True, lower_at=2), []
    for episodes in range(3):
        robot.episodes_completed(episodes)
        times.append([it.terminated for it in full_throttle(robot, 1, 100)].index(True))
    assert times[0] == times[1] < times[2] / 2


@pytest.mark.parametrize(("layout", "steps"), [("cliff", 15), ("bridge", 13), ("zigzag", 20)])
def test_shortest_paths_are_the_published_ones(layout, steps):
    grid = Grid(LAYOUTS[layout])
    links = np.zeros((60, 60))
    for cell, onward in enumerate(grid.neighbours):
        links[cell, onward] = not grid.arrivals[cell].terminated
    assert shortest_path(links)[grid.start, "".join(LAYOUTS[layout]).index("G")] == steps


def test_a_grid_episode_ends_at_a_pit_or_the_limit():
    grid = Grid(["S.X"], step_limit=2)
    for action, last in [(2, Sample(2, -1.0, True)), (1, Sample(0, 0.0, False, True))]:
        grid.reset(0, None)
        assert grid.read(0) == Sample(0)
        grid.write(0, action)
        assert [grid.read(1), grid.read(2)][1] == last


@pytest.mark.parametrize("rows", [[], ["S.", "."], ["..G"], ["SS"], ["S?"]])
def test_bad_maps_are_refused(rows):
    with pytest.raises(BadInput, match="equal length"):
        Grid(rows)


class Clock(Device):
    hardware = False
    """Shows its own time, pays 1 a reading, and logs the calls."""

    observation_space = action_space = Discrete(2)
    safe_action = 1

    def reset(self, now, rng):
        self.writes, self.times = [], [now]

    def write(self, now, action):
        self.writes += [(now, action)] * (action != "safe")
        self.times.append(now)

    def read(self, now):
        self.times.append(now)
        return Sample(now, 1.0)

    def halt(self):
        pass


def delayed(sensor=(), motor=(), sampling=()):
    clock = Clock()
    device = Delayed(clock, "safe", *(Lag(*(ms * MS for ms in lag)) for lag in (sensor, motor, sampling)))
    device.reset(0, np.random.default_rng(0))
    return device, clock


def test_delays_are_exact_within_a_period():
    device, clock = delayed(sensor=[3], motor=[12])
    assert device.read(0) is None
    assert device.read(10 * MS).observation == 7 * MS
    device.write(11 * MS, 1)
    device.read(20 * MS)
    assert clock.writes == []
    device.read(30 * MS)
    assert clock.writes == [(23 * MS, 1)]
    assert (device.delay_s, device.safe_action) == (0.015, 1)


def test_jitter_never_reorders_commands_or_turns_time_back():
    device, clock = delayed(sensor=[0, 25], motor=[5, 40])
    for tick in range(500):
        device.read(tick * 10 * MS)
        device.write(tick * 10 * MS, tick)
    lags = [at - tick * 10 * MS for at, tick in clock.writes]
    assert [tick for _, tick in clock.writes] == list(range(len(lags)))
    assert all(early <= late for early, late in pairwise(clock.times))
    assert 5 * MS <= min(lags) < 15 * MS and 40 * MS < max(lags) <= 45 * MS


@pytest.mark.parametrize("end", [lambda device: device.halt(), lambda device: device.reset(0, np.random.default_rng())])
def test_commands_in_flight_never_outlive_a_halt_or_a_reset(end):
    device, clock = delayed(motor=[20])
    device.write(0, 1)
    end(device)
    device.read(50 * MS)
    assert clock.writes == []


def test_a_slow_sensor_loses_no_reward():
    device, _ = delayed(sampling=[25])
    samples = [device.read(tick * 10 * MS) for tick in range(11)]
    assert [(it.observation // MS, it.reward) for it in samples if it] == [(0, 1), (30, 3), (50, 2), (80, 3), (100, 2)]
