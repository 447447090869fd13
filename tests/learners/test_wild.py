"""Wild readings and rewards. The oracle is a twin learner that was never given the steps with wild values."""

from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
from gymnasium.envs.classic_control import PendulumEnv
from gymnasium.envs.registration import EnvSpec
from gymnasium.spaces import Box, Discrete, MultiDiscrete

import midstride
from midstride.actors.nets.network import mlp
from midstride.actors.perception.history import Perception, PerceptionConfig
from midstride.actors.policy import Problem
from midstride.config.agents import KINDS
from midstride.devices.device import Sample
from midstride.learners.deep.mcts import MctsRule, SearchMemory
from midstride.learners.deep.off_policy import ReplayLearner
from midstride.learners.wild_values import WildValueFilter
from midstride.running.tile_ranges import tile_ranges
from midstride.runtime.arrays import sha256, snapshot
from midstride.runtime.experience import Choice, Transition

from support import linear_agents

LINEAR = ["sarsa", "expected-sarsa", "q-learning", "monte-carlo", "temporl", "actor-critic"]
DEEP = ["sac", "dqn", "temporl", "pipeline", "mcts"]
NEW_IN_CHECKPOINTS = ("reward_bounds", "reading_bounds", "wild_counts", "erased_before")
TIMES = [(0,), (0, 1, 2), (1, 2), (5,), (150, 151, 152), (0, 90, 199)]


def linear(kind):
    return linear_agents.agent(kind, linear_agents.problem(([-1], [1]) if kind == "actor-critic" else 2)).learner


def linear_steps(kind, rewards):
    """Episodes of one step, so that leaving one out changes no other."""
    for number, reward in enumerate(rewards):
        choice = Choice(number % 2, np.log(0.5))
        if kind == "actor-critic":
            choice = Choice(np.zeros(1, "f"), extras=np.array([0, 0.3 - number % 2, 0.1, 1, 0]))
        yield linear_agents.step(number % 3, choice, reward, 5, None, terminated=True, follows=False)


def deep(kind, sensors=2, **problem):
    rng = np.random.default_rng(0)
    task = Problem(sensors, Box(-1, 1, (1,)) if kind == "sac" else Discrete(2), 0.1, 1.0, **problem)
    if kind == "mcts":
        keys = {"batch": 8, "step_size": 1e-3, "exploration": 0.1, "exploration_steps": 0, "curiosity": 0}
        return ReplayLearner(MctsRule(SearchMemory(task, 3, 500), mlp(2, (8,), 3), rng, period_s=0.1, **keys), 1, 0)
    keys = {"hidden": (8,), "batch": 8, "warmup": 0, "updates_per_step": 1, "replay_size": 500}
    if kind == "pipeline":
        kind, keys = "dqn", keys | {"pipeline": "parallel"}
    return KINDS[kind](kind=kind, **keys).build(task, rng).learner


def deep_steps(kind, readings, rewards):
    readings = np.float32(readings)
    for number, reward in enumerate(rewards):
        extras = {"pipeline": readings[max(number - 2, 0)], "mcts": np.float32([*readings[number], 0.5, 0.5, -3])}
        choice = Choice(np.zeros(1, "f") if kind == "sac" else 0, extras=extras.get(kind))
        yield Transition(readings[number], choice, float(reward), 0.1, readings[number + 1], choice, False, number > 0)


def fed(learner, steps):
    rng = np.random.default_rng(0)
    for step in steps:
        learner.observe(step)
        learner.train(rng)
    return learner


def ordinary(steps=200):
    rng = np.random.default_rng(1)
    return rng.uniform(-1, 1, (steps + 1, 2)), -rng.uniform(0.5, 2, steps)


def filtered(readings, rewards):
    """The wild_filter, and the steps that it let through."""
    wild_filter = WildValueFilter(lambda: None, len(readings[0]))
    return wild_filter, [sound for step in deep_steps("dqn", readings, rewards) for sound in wild_filter.admit(step)]


def table(learner):
    return {name: array for name, array in learner.weights().items() if not name.startswith("_")}


@pytest.mark.parametrize("kind", LINEAR)
@pytest.mark.parametrize("wild", [1e6, -1e9, 1e30])
@pytest.mark.parametrize("times", TIMES)
def test_a_table_ends_as_if_wild_rewards_had_never_come(kind, wild, times):
    _, rewards = ordinary()
    rewards[list(times)] = wild
    steps = list(linear_steps(kind, rewards))
    learner, twin = fed(linear(kind), steps), fed(linear(kind), [step for step in steps if step.reward != wild])
    assert learner.gauges()["wild_rewards"] == len(times)
    for name, array in table(twin).items():
        # The actor's steps shrink with the number of updates, which includes those that were undone.
        columns = 1 if kind == "actor-critic" else None
        np.testing.assert_array_equal(table(learner)[name][:, :columns], array[:, :columns])
        assert np.abs(table(learner)[name]).max() < 10


@pytest.mark.parametrize("kind", LINEAR)
@pytest.mark.parametrize(
    "rewards", [[1] * 99 + [1000], [-1] * 99 + [-1000], [0] * 99 + [1e9], [0] * 99 + [1e-9], [-1e-7] * 99 + [100]]
)
def test_a_table_learns_a_rare_prize_at_its_true_size(kind, rewards):
    *before, last = linear_steps(kind, rewards)
    learner = fed(linear(kind), [*before, last._replace(state=linear_agents.active(4))])
    share = {"monte-carlo": 1, "actor-critic": 1, "temporl": 0.5}.get(kind, 0.3)  # the step size
    row = next(iter(table(learner).values()))[4]
    assert row[0 if kind == "actor-critic" else 1] == pytest.approx(share * rewards[-1])
    assert learner.gauges()["wild_rewards"] == 0


@pytest.mark.parametrize("kind", LINEAR)
def test_a_wild_reward_after_zeros_is_taken_back_from_the_actor_too_and_across_a_restore(kind):
    steps = list(linear_steps(kind, [0] * 30 + [1e9] + [0] * 31 + [1]))
    first, learner = fed(linear(kind), steps[:50]), linear(kind)
    learner.restore(snapshot(first.save()))
    published = snapshot(table(learner))
    rows, values = fed(learner, steps[50:]).changes()
    for name, array in published.items():
        array[rows] = values[name]
        np.testing.assert_array_equal(array, table(learner)[name])
        assert 0 < np.abs(array).max() <= 1
    assert learner.gauges()["wild_rewards"] == 1


@pytest.mark.parametrize("kind", DEEP)
@pytest.mark.parametrize("wild", [1e6, -1e9, 1e30])
@pytest.mark.parametrize("times", TIMES)
def test_wild_rewards_stay_out_of_replay_and_its_scale(kind, wild, times):
    readings, rewards = ordinary()
    rewards[list(times)] = wild
    learner, sound = fed(deep(kind), deep_steps(kind, readings, rewards)), np.delete(rewards, times)
    memory, replay = learner.rule.memory, learner.replay
    assert learner.gauges() == {"wild_readings": 0, "wild_rewards": len(times)}
    assert 1 / memory.reward_scale == pytest.approx(np.sqrt(np.mean(sound**2)), rel=0.02)
    assert np.abs(replay.rows(replay.oldest, replay.written)["reward"]).max() <= 2
    assert all(np.isfinite(array).all() for array in learner.save().values())


@pytest.mark.parametrize("kind", DEEP)
@pytest.mark.parametrize(("wild", "sensors"), [(65535, [0]), (999, [1]), (65535, [0, 1]), (-1e30, [0, 1])])
@pytest.mark.parametrize("times", TIMES)
def test_wild_readings_stay_out_of_replay_and_the_normaliser(kind, wild, sensors, times):
    readings, rewards = ordinary()
    readings[np.ix_(times, sensors)] = wild
    learner = fed(deep(kind), deep_steps(kind, readings, rewards))
    (mean, scale, _), sound = learner.weights()["normaliser"], np.delete(readings, times, 0)
    assert learner.gauges() == {"wild_readings": len(times), "wild_rewards": 0}
    np.testing.assert_allclose([mean, 1 / scale], [sound.mean(0), sound.std(0)], atol=0.03)
    rows = learner.replay.rows(learner.replay.oldest, learner.replay.written)
    assert np.abs([rows["state"], rows["next_state"]]).max() <= 1
    joined = rows["follows"][1:, 0] == 1
    np.testing.assert_array_equal(rows["state"][1:][joined], rows["next_state"][:-1][joined])


@pytest.mark.parametrize("kind", ["dqn", "pipeline"])
def test_a_wild_reading_does_not_overflow_a_network_without_a_normaliser(kind):
    readings, rewards = ordinary()
    readings[[0, 50]] = -1e30
    learner = fed(deep(kind, normalise=False), deep_steps(kind, readings, rewards))
    assert all(np.isfinite(array).all() for array in learner.save().values())


def test_rows_that_a_checkpoint_took_before_they_proved_wild_are_erased_again():
    readings, rewards = ordinary()
    readings[:100, 1], readings[20, 1], rewards[:100], rewards[30] = 0, 65535, 0, 1e9
    steps, learner, restored = list(deep_steps("dqn", readings, rewards)), deep("dqn"), deep("dqn")
    early = fed(learner, steps[:50]).replay.rows(0, 50)
    assert (early["reward"].max(), early["state"].max()) == (1e9, 65535)
    restored.replay.load(0, early)
    restored.replay.load(50, fed(learner, steps[50:]).replay.rows(50, 200))
    restored.restore(snapshot(learner.save()))
    assert restored.gauges() == {"wild_readings": 1, "wild_rewards": 1}
    assert sha256(restored.replay.rows(0, 200)) == sha256(learner.replay.rows(0, 200))
    assert np.abs(restored.replay.table).max() <= 2


@pytest.mark.parametrize("kind", ["q-learning", "actor-critic", "dqn"])
def test_a_checkpoint_without_bounds_is_guarded_from_its_first_step(kind):
    readings, rewards = ordinary()
    rewards[100], rewards[101], readings[103] = 1e6, 1000, 65535
    make = deep if kind == "dqn" else linear
    steps = list(deep_steps(kind, readings, rewards) if kind == "dqn" else linear_steps(kind, rewards))
    old, learner = fed(make(kind), steps[:100]), make(kind)
    if kind == "dqn":
        learner.replay.load(0, old.replay.rows(0, 100))
    learner.restore({name: array for name, array in old.save().items() if name not in NEW_IN_CHECKPOINTS})
    assert sha256(fed(learner, steps[100:101]).weights()) == sha256(old.weights())
    gauges = fed(learner, steps[101:]).gauges()
    assert (gauges["wild_rewards"], gauges.get("wild_readings", 1)) == (1, 1)


@pytest.mark.parametrize(("before", "after"), [(1, 1e3), (1, 1e9), (0, 1e6), (1e-9, 1e5)])
def test_a_sensor_that_grows_or_wakes_is_followed_and_no_step_is_lost(before, after):
    readings, rewards = ordinary()
    readings[:100, 0] *= before
    readings[100:, 0] *= after
    learner = fed(deep("dqn"), deep_steps("dqn", readings, rewards))
    assert (len(learner.replay), learner.gauges()["wild_readings"]) == (200, 0)
    assert 1 / learner.weights()["normaliser"][1, 0] == pytest.approx(readings[1:, 0].std(), rel=1e-4)


def test_a_wild_reading_is_not_let_in_with_a_range_that_grows():
    readings, rewards = ordinary()
    readings[100:] *= 1000
    readings[105] = 1e12
    wild_filter, steps = filtered(readings, rewards)
    assert (wild_filter.wild_readings, len(steps)) == (1, 198)


def test_a_sensor_that_settles_at_a_new_level_is_followed_but_a_recurring_error_code_is_not():
    readings, rewards = ordinary(2000)
    readings[50::50, 0] = 65535
    assert filtered(readings, rewards)[0].wild_readings == 40
    readings[1000:, 0] = 65535
    assert filtered(readings, rewards)[0].wild_readings == 0


def test_a_switch_is_guarded_and_history_counts_a_reading_once():
    switch = np.arange(203.0) % 2
    switch[100] = 255
    wild_filter, steps = filtered(np.column_stack([switch[2:], switch[1:-1], switch[:-2]]), [0] * 200)
    assert (wild_filter.wild_readings, len(steps)) == (1, 196)


def test_a_huge_prize_that_keeps_coming_is_real():
    readings, rewards = ordinary(2000)
    rewards[50::100] = 1e6
    wild_filter, steps = filtered(readings, rewards)
    assert (wild_filter.wild_rewards, sorted(step.reward for step in steps)) == (0, sorted(rewards))


def test_prizes_do_not_open_the_way_for_a_wild_reward():
    readings, rewards = ordinary(1000)
    rewards[::100], rewards[[1, 950]] = 1000, 1e6
    learner = fed(deep("dqn"), deep_steps("dqn", readings, rewards))
    assert (learner.gauges()["wild_rewards"], learner.replay.table[:, 0].max()) == (2, 1000)


def test_a_wild_reading_and_a_wild_reward_in_one_step_are_both_counted():
    readings, rewards = ordinary()
    readings[[101, 102], 1], rewards[[100, 101]] = 65535, 1e9
    wild_filter, _ = filtered(readings, rewards)
    assert (wild_filter.wild_readings, wild_filter.wild_rewards) == (2, 2)


def test_rewards_computed_from_an_error_code_do_not_vouch_for_a_wild_reward():
    readings, rewards = ordinary(2000)
    readings[51::50, 0], rewards[50::50], rewards[1990] = 65535, 1e6, 1e6
    _, steps = filtered(readings, rewards)
    assert max(abs(step.reward) for step in steps) <= 2


def test_a_search_that_met_a_wild_reward_in_its_model_is_not_learned():
    steps = list(deep_steps("mcts", *ordinary()))
    for number, value in [(100, 1e30), (101, 1e29), (110, 1000)]:
        steps[number].choice.extras[-1] = value
    learner = fed(deep("mcts"), steps)
    assert (learner.gauges()["wild_rewards"], learner.replay.rows(0, 200)["action"].max()) == (1, 1000)


def test_found_tile_ranges_leave_out_wild_readings():
    def device():
        def read(now):
            step = now // 10**9
            return Sample(np.float32([65535 if step in (0, 1, 500) else step % 5, -1e30 if step == 7 else 0]), 0.0)

        idle = dict.fromkeys(("reset", "write", "halt", "close"), lambda *_: None)
        return SimpleNamespace(observation_space=space, action_space=Discrete(2), read=read, **idle)

    space = Box(-np.inf, np.inf, (2,))
    assert tile_ranges(device, space, None, 1.0) == {"low": [-1, -1], "high": [5, 1]}


@pytest.mark.parametrize("features", [True, False])
def test_a_reading_outside_a_discrete_space_gives_no_state(features):
    perception = Perception(PerceptionConfig(features=features), MultiDiscrete([3, 3]), Discrete(2), 0)
    assert (perception.perceive(np.array([1, 65535]), 0, 0), perception.wild) == (None, True)
    assert (perception.perceive(np.array([1, 2]), 0, 0) is None, perception.wild) == (False, False)


class Glitching(PendulumEnv):
    steps = 0

    def step(self, action):
        observation, reward, *rest = super().step(action)
        self.steps += 1
        if self.steps in (1, 120):
            observation[2] = 65535
        return observation, 1e9 if self.steps in (3, 140, 141) else reward, *rest


@pytest.mark.parametrize("kind", ["sac", "actor-critic"])
def test_a_run_reports_its_wild_values(kind, monkeypatch):
    monkeypatch.setitem(gymnasium.registry, "Glitching-v0", EnvSpec("Glitching-v0", Glitching))
    keys = {"agent.kind": kind}
    counts = midstride.run("Glitching-v0", steps=160, clock="virtual", out=False, quiet=True, set=keys).summary[
        "counts"
    ]
    assert (counts["wild_readings"], counts["wild_rewards"]) == (2, 3)
