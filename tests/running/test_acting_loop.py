"""World, perception, actor and learner together on the virtual clock, against hand-worked numbers."""

import os
import subprocess
import sys

import gymnasium
import numpy as np
import pytest

import midstride

from support import toys
from support.toys import play, tables, writes

FREE = {"virtual.link": "0s", "virtual.perceive": "0s", "virtual.act": "0s"}
PLACEMENTS = ["separate", "agent-thread", "inline", {"perception": "actor", "learner": "spare"}]


@pytest.mark.parametrize("placement", PLACEMENTS, ids=str)
@pytest.mark.parametrize("ending", ["terminated", "truncated"])
def test_every_step_reaches_the_learner_once(placement, ending):
    result = play({"run.placement": placement}, tables(length=3, ending=ending), episodes=2)
    seen = [
        (s.state[0], s.reward, s.next_state[0], s.follows, s.terminated, s.next_choice is None) for s in toys.observed
    ]
    last = (2, 3, 3, True, ending == "terminated", True)
    assert seen == [(0, 1, 1, False, False, False), (1, 2, 2, True, False, False), last] * 2
    assert [step.choice.action[0] for step in toys.observed] == pytest.approx([0, 0.1, 0.2] * 2)
    assert [step.elapsed_s for step in toys.observed] == pytest.approx([0.01] * 6)
    assert result.episodes == [(1, 0.03, 3, 3, 6.0), (2, 0.07, 3, 3, 6.0)]
    assert (result.summary["steps"], result.summary["on_time"], result.weights["seen"][0]) == (6, 1.0, 6)


@pytest.mark.parametrize(("placement", "links"), [("separate", 3), ("agent-thread", 2), ("inline", 0)])
def test_reaction_is_the_sum_of_links_and_work_and_never_includes_learning(placement, links):
    costs = {"virtual.link": "100us", "virtual.perceive": "200us", "virtual.act": "1ms", "virtual.learn": "5ms"}
    reaction = play(costs | {"run.placement": placement}, steps=30).summary["reaction_us"]
    assert reaction["max"] == reaction["p50"] == 1200 + 100 * links


def test_learning_first_delays_the_command():
    changes = FREE | {"virtual.learn": "5ms", "run.placement": "agent-thread", "agent.learn_first": True}
    assert play(changes, steps=30).summary["reaction_us"]["p50"] == 5000


def test_a_slow_learner_never_delays_acting():
    summary = play({"virtual.learn": "300ms"}, steps=200).summary
    assert (summary["on_time"], summary["reaction_us"]["max"]) == (1.0, 105)
    assert 0 < summary["updates"] < 12


def test_the_actor_sees_an_update_only_once_it_is_published():
    play({"virtual.learn": "15ms"}, tables(length=99), steps=4)
    # The first transition leaves at 10 ms, so its weights arrive after 25 ms: in time for the choice at 30 ms.
    assert [step.choice.extras["seen"] for step in toys.observed] == [0, 0, 0, 1]


def test_a_command_expires_into_the_safe_action_between_ticks():
    faults = [{"kind": "freeze", "node": "actor", "at": "25ms", "duration": "200ms"}]
    play(FREE | {"world.expiry": "35ms", "faults": faults}, tables(length=999), steps=24)
    # At 225 ms the actor answers only the newest reading, the 22nd, and its command is clipped to the space.
    assert writes()[:6] == [(0, -0.5), (0, 0), (10, 0.1), (20, 0.2), (55, -0.5), (225, 1)]
    assert [step.state[0] for step in toys.observed] == [0, 1, 22, 23]
    assert not toys.observed[2].follows


@pytest.mark.parametrize("node", ["perception", "actor"])
def test_a_spinning_agent_does_not_delay_the_safe_action(node):
    play(FREE | {"faults": [{"kind": "spin", "node": node, "at": "25ms"}]}, tables(length=999), steps=20)
    assert writes()[3:] == [(20, 0.2), (70, -0.5)]


def test_commands_later_than_the_period_are_late_unless_that_is_declared():
    slow = {"virtual.link": "4ms"}
    assert play(slow, tables(length=999), steps=100).summary["on_time"] == 0
    declared = play(slow | {"agent.options.latency_s": 0.01}, tables(length=999), steps=100)
    assert declared.summary["on_time"] > 0.98
    assert declared.experiment.world.expiry == 0.06


def test_a_late_world_skips_ticks_and_never_bursts():
    faults = [{"kind": "freeze", "node": "world", "at": "25ms", "duration": "44ms"}]
    summary = play({"faults": faults}, tables(length=999), steps=6).summary
    reads = [now for what, now, _ in toys.calls if what == "read"]
    assert np.diff(reads) / toys.MS == pytest.approx([10, 10, 49, 11, 10, 10], abs=0.05)
    assert summary["counts"]["ticks_skipped"] == 4
    assert summary["on_time"] == 6 / 10


def test_nothing_out_of_range_or_non_finite_reaches_the_device():
    play({"agent.options.gain": -1e30}, steps=3)
    assert [action for _, action in writes()] == [-0.5, 0, -1, -1]
    summary = play({"agent.options.gain": float("nan")}, steps=3).summary
    assert [action for _, action in writes()] == [-0.5]
    assert (summary["counts"]["commands_refused"], toys.observed) == (3, [])


def test_a_hold_is_renewed_without_asking_the_policy():
    result = play({"agent.options.hold": 8}, tables(length=10), episodes=1)
    assert [action for _, action in writes()] == [-0.5, *[0] * 8, 0.8, 0.8, -0.5]
    assert [step.choice.held for step in toys.observed] == [0, 1, 2, 3, 4, 5, 6, 7, 0, 1]
    assert result.episodes[0].decisions == 2


def test_a_slow_sensor_gives_longer_transitions():
    play(None, tables(length=3, every=3), episodes=1)
    assert [step.elapsed_s for step in toys.observed] == pytest.approx([0.03] * 3)


def test_a_time_limit_truncates():
    assert play({"world.time_limit": "40ms"}, tables(length=99), episodes=1).episodes[0][2:] == (4, 4, 10.0)
    assert not toys.observed[-1].terminated


def test_evaluation_episodes_are_greedy_and_not_learned_from():
    result = play({"run.evaluate_every": 2}, tables(length=2), episodes=2)
    assert [action for _, action in writes() if abs(action) == 0.1] == [0.1, 0.1, -0.1]
    assert (len(result.episodes), len(result.evaluations), len(toys.observed)) == (2, 1, 4)


class EndsOnlyWhenPushed(toys.Counter):
    def write(self, now, action):
        self.length = self.step + 1 if action[0] > 0 else None


def test_an_evaluation_that_would_never_end_is_cut():
    result = play({"run.evaluate_every": 1, "world.kind": EndsOnlyWhenPushed}, episodes=1)
    assert (result.episodes[0].steps, result.evaluations[0].steps) == (2, 10_000)


def test_the_device_is_halted_last():
    play(steps=3)
    assert toys.calls[-1][0] == "halt"


def test_nested_observations_are_flattened():
    play(None, tables(toys.Nested), steps=2)
    speed, one_hot = [0.5, -2], [0, 1, 0]
    assert toys.observed[1].state.tolist() in ([*speed, *one_hot, 1], [*one_hot, 1, *speed])


def test_history_holds_observations_and_chosen_actions_and_never_crosses_an_episode():
    play({"perception.history": 2, "perception.actions": 2, "perception.applied": True}, tables(length=3), episodes=2)
    episode = [[0, 0, -0.5, -0.5, -0.5], [1, 0, 0, -0.5, 0], [2, 1, 0.1, 0, 0.1]]
    np.testing.assert_allclose([step.state for step in toys.observed], episode * 2)


def squared(observation):
    return [observation[0] ** 2, 7]


def test_a_users_perception_function():
    play({"perception.function": squared}, steps=3)
    assert [step.next_state.tolist() for step in toys.observed] == [[1, 7], [4, 7], [9, 7]]


def test_a_gymnasium_world_is_the_environment_stepped_once_a_period():
    play({"agent.kind": "support.toys:echo"}, "Pendulum-v1", steps=50)
    env = gymnasium.make("Pendulum-v1").unwrapped
    for step in toys.observed:
        cos, sin, speed = step.state.astype(float)
        env.state = np.array([np.arctan2(sin, cos), speed])
        observation, reward, *_ = env.step(step.choice.action)
        np.testing.assert_allclose(
            [*step.next_state, step.reward, step.elapsed_s], [*observation, reward, 0.05], 0, 1e-4
        )
    assert len(toys.observed) == 50


@pytest.mark.parametrize("target", ["Pendulum-v1", "CartPole-v1", "Blackjack-v1", "FrozenLake-v1"])
def test_a_seed_decides_the_weights(target):
    changes = {"agent.updates_per_step": 1, "agent.warmup": 100}
    runs = [play(changes, target, steps=150, seed=seed, period="50ms").summary for seed in (1, 1, 2)]
    assert runs[0]["updates"] > 0
    assert runs[0]["weights_sha256"] == runs[1]["weights_sha256"] != runs[2]["weights_sha256"]


@pytest.mark.slow
def test_a_run_that_compiles_gives_the_weights_of_one_that_loads_from_the_cache(tmp_path):
    code = (
        "import midstride; options = dict(clock='virtual', steps=130, out=False, quiet=True)\n"
        "print(midstride.run('CartPole-v1', **options).summary['weights_sha256'])"
    )
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    first, second = (subprocess.check_output([sys.executable, "-c", code], env=environment) for _ in range(2))
    assert first == second


def test_the_defaults_learn_pendulum_and_eval_shows_it(tmp_path):
    play(None, "Pendulum-v1", episodes=8, out=tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    assert midstride.eval(tmp_path, quiet=True).mean_return > -400  # a random policy gets about -1200
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}


@pytest.mark.slow
def test_mujoco_runs():
    pytest.importorskip("mujoco", reason="needs the mujoco extra")
    assert [row.steps for row in play({"agent.updates_per_step": 1}, "Reacher-v5", episodes=3).episodes] == [50] * 3
