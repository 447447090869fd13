"""Each agent over a table or tiles, through the product's own nodes."""

import tomllib

import gymnasium
import numpy as np
import pytest

import midstride
from midstride.runtime.errors import BadInput

CORRIDOR = {"kind": "grid", "map": ["XS..G"], "step_limit": 20}
AGENTS = {
    "sarsa": {},
    "expected-sarsa": {"target_epsilon": 0.05, "noise_time": "20ms"},
    "q-learning": {"boredom": 0.001},
    "monte-carlo": {"sampling": "weighted", "epsilon": 0.3},
    "temporl": {"epsilon": 1, "final_epsilon": 0.1, "epsilon_episodes": 20},
    "actor-critic": {},
}
PLACEMENTS = ("separate", "agent-thread", "inline")
QUIET = {"clock": "virtual", "quiet": True}


def experiment(kind, placement):
    world = {"kind": "critterbot", "target_speed": 8} if kind == "actor-critic" else CORRIDOR
    return {"world": world, "agent": {"kind": kind, **AGENTS[kind]}, "run": {"placement": placement}}


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("kind", AGENTS)
def test_learns_checkpoints_and_resumes(kind, placement, tmp_path):
    first = midstride.run(experiment(kind, placement), episodes=80, out=tmp_path, **QUIET)
    second = midstride.resume(tmp_path, episodes=1, **QUIET)
    assert first.summary["updates"] < second.summary["updates"] == second.summary["steps"]
    assert midstride.eval(tmp_path, episodes=3, **QUIET).mean_return >= (-30 if kind == "actor-critic" else 1)


def on_the_wall(kind, placement):
    marks = () if (kind, placement) == ("actor-critic", "separate") else pytest.mark.slow
    return pytest.param(kind, placement, marks=marks)


@pytest.mark.parametrize(("kind", "placement"), [on_the_wall(kind, it) for kind in AGENTS for it in PLACEMENTS])
def test_the_wall_clock_goes_on_from_a_checkpoint(kind, placement, tmp_path):
    patient = {"world.expiry": "2s", "run.patience": "20s"}
    first = midstride.run(experiment(kind, placement), episodes=40, out=tmp_path, set=patient, **QUIET)
    second = midstride.resume(tmp_path, episodes=10, clock="wall", quiet=True)
    assert len(second.episodes) == 50 and second.summary["status"] == "finished"
    assert second.summary["updates"] > first.summary["updates"]
    assert second.summary["weights_sha256"] != first.summary["weights_sha256"]


def test_a_schedule_goes_on_where_it_stopped(tmp_path):
    midstride.run(experiment("temporl", "separate"), episodes=4, out=tmp_path, **QUIET)
    assert midstride.resume(tmp_path, episodes=6, **QUIET).weights["_epsilon"] == pytest.approx(0.55)


def test_the_robot_stays_lowered_across_a_resume(tmp_path):
    lowered = {"world.lower_at_episode": 60}
    before = midstride.run("critterbot", episodes=60, out=tmp_path, set=lowered, **QUIET).returns[-5:]
    after = midstride.resume(tmp_path, episodes=5, **QUIET).returns[-5:]
    assert max(after) < -25 < min(before)


class Thermostat(gymnasium.Env):
    """Shows a temperature in unbounded, offset units, and pays for heating just when it is cold."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (1,))
    action_space = gymnasium.spaces.Discrete(2, start=5)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cold = False
        return np.float32([29_400]), {}

    def step(self, action):
        reward, self.cold = 1e-4 * ((action == 6) == self.cold), self.np_random.random() < 0.5
        return np.float32([29_400 - 100 * self.cold]), reward, False, False, {}


@pytest.mark.parametrize("kind", ["sarsa", "expected-sarsa", "q-learning", "monte-carlo"])
def test_defaults_cope_with_unbounded_observations_in_any_units(kind, tmp_path, monkeypatch):
    monkeypatch.setitem(
        gymnasium.registry, "Thermostat-v0", gymnasium.envs.registration.EnvSpec("Thermostat-v0", Thermostat)
    )
    changes = {"agent.kind": kind, "agent.horizon": "10ms", "world.time_limit": "200ms"}
    midstride.run("Thermostat-v0", period="10ms", episodes=60, out=tmp_path, set=changes, **QUIET)
    assert tomllib.loads((tmp_path / "experiment.toml").read_text())["perception"]["low"] == [29_275]
    assert midstride.eval(tmp_path, episodes=2, **QUIET).mean_return == pytest.approx(20e-4)


@pytest.mark.parametrize("key", ["sensor_delay", "motor_delay"])
def test_a_delay_costs_its_steps_and_is_learned_through(key, tmp_path):
    target = {"world": CORRIDOR | {"map": ["S.G"], key: "20ms"}, "agent": {"kind": "q-learning", "initial_value": 1}}
    assert midstride.run(target, episodes=150, out=tmp_path, **QUIET).experiment.perception.actions == 2
    assert [row.steps for row in midstride.eval(tmp_path, episodes=2, **QUIET).episodes] == [2 + 2] * 2


def test_a_delayed_gymnasium_world_starts_on_its_safe_action():
    changes = {"agent.kind": "actor-critic", "world.motor_delay": "120ms", "world.sensor_jitter": "30ms"}
    assert midstride.run("Pendulum-v1", episodes=1, out=False, set=changes, **QUIET).episodes[0].steps == 200


def test_a_slow_sensor_does_not_expire_commands():
    slow = {"world.sensor_period": "200ms", "world.sensor_period_jitter": "50ms"}
    assert "safe_stops" not in midstride.run("critterbot", episodes=3, out=False, set=slow, **QUIET).summary["counts"]


def test_a_delayed_trace_replaces_the_action_history():
    target = {"world": {"kind": "critterbot"}, "agent": {"kind": "actor-critic", "trace_delay": "50ms"}}
    assert midstride.run(target, steps=5, out=False, **QUIET).experiment.perception.actions == 0
    with pytest.raises(BadInput, match=r"perception\.actions"):
        midstride.run(target, steps=5, out=False, set={"perception.actions": 2}, **QUIET)


class Growing(gymnasium.Env):
    """The right action is 1 at the higher of two readings. After 500 steps, both lie far outside the declared range."""

    observation_space, action_space = gymnasium.spaces.Box(0, 1, (1,)), gymnasium.spaces.Discrete(2)
    steps = 0

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.high = int(self.np_random.integers(2))
        return np.float32([(0.2, 0.8)[self.high] * (1 if self.steps < 500 else 50)]), {}

    def step(self, action):
        self.steps += 1
        return np.zeros(1, np.float32), float(action == self.high), True, False, {}


@pytest.mark.parametrize(("keys", "share_right"), [({}, 0.95), ({"perception.extend_tiles": False}, 0.5)])
def test_tiles_follow_a_range_that_grows_unless_they_clamp(keys, share_right, monkeypatch):
    monkeypatch.setitem(gymnasium.registry, "Growing-v0", gymnasium.envs.registration.EnvSpec("Growing-v0", Growing))
    tables = {"world": {"id": "Growing-v0", "period": "10ms"}, "agent": {"kind": "sarsa"}}
    returns = midstride.run(tables, episodes=1500, out=False, set=keys, **QUIET).returns
    assert np.mean(returns[200:500]) == pytest.approx(0.95, abs=0.05)  # ε = 0.1 errs in half of its draws
    assert np.mean(returns[-500:]) == pytest.approx(share_right, abs=0.07)
