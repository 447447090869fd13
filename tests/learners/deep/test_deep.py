"""SAC, DQN and the skip head as whole agents, on small worlds whose answers are known."""

import math
import tomllib

import gymnasium
import numpy as np
import pytest
from gymnasium.envs.classic_control import PendulumEnv
from gymnasium.envs.registration import EnvSpec
from gymnasium.spaces import Box, Discrete
from gymnasium.wrappers import TransformAction
from pydantic import ValidationError

import midstride
from midstride.actors.nets.network import mlp
from midstride.actors.policy import Problem
from midstride.config.agents.dqn import DqnSettings
from midstride.config.agents.sac import SacSettings
from midstride.config.agents.temporl import TemporlSettings
from midstride.learners.deep.replay import ReplayBuffer
from midstride.learners.deep.temporl import cut_to_holds
from midstride.runtime.arrays import sha256, snapshot
from midstride.runtime.errors import BadInput
from midstride.runtime.experience import Choice, Transition

from support import oracle

SMALL = {"hidden": (32,), "batch": 32, "updates_per_step": 4, "warmup": 20}
UNIT, THREE = Box(-1, 1, (1,)), Discrete(3)
AGENTS = [(SacSettings, UNIT), (DqnSettings, THREE), (TemporlSettings, UNIT), (TemporlSettings, THREE)]


def build(settings, space, size=2, horizon_s=1.0, **problem):
    return settings.build(Problem(size, space, 0.1, horizon_s, **problem), np.random.default_rng(0))


def slide(agent, space, steps, seed=0, sensor=lambda x: [x, 0], reward_unit=1.0, learn=True):
    """Push a point to 0, in episodes of 20 steps. Gives its mean distance, and the share of steps with a decision."""
    rng, distances, decisions = np.random.default_rng(seed), [], 0
    policy = agent.policy if learn else agent.greedy
    for number in range(steps):
        if number % 20 == 0:
            x, choice = rng.uniform(-1, 1), Choice(0)
            policy.begin_episode()
        state, choice = np.float32(sensor(x)), choice._replace(held=choice.held + 1)
        if choice.held == choice.hold:
            choice, decisions = policy.choose(agent.learner.weights(), state, rng), decisions + 1
            assert space.contains(choice.action)
        push = (
            choice.action - 1
            if space is THREE
            else np.interp(choice.action[0], [*space.low[:1], *space.high[:1]], [-1, 1])
        )
        x = float(np.clip(x + 0.2 * push, -1, 1))
        distances.append(abs(x))
        if learn:
            after = np.float32(sensor(x))
            agent.learner.observe(
                Transition(state, choice, -abs(x) * reward_unit, 0.1, after, None, False, number % 20 > 0)
            )
            while agent.learner.train(rng):
                pass
    return np.mean(distances), decisions / steps


@pytest.mark.parametrize(("kind", "space"), AGENTS[:2])
@pytest.mark.parametrize(
    ("unit", "offset", "reward_unit"), [(1, 0, 1), (1e3, 5e4, 1e-3), (1e-3, 0, 1e3), (1e-12, 0, 1e12)]
)
def test_learning_is_alike_in_any_units(kind, space, unit, offset, reward_unit):
    if space is UNIT and unit != 1:
        space = Box(np.float32([3 * unit, 7]), np.float32([4 * unit, 7]))  # the second part cannot move
    agent, world = build(kind(**SMALL), space), {"sensor": lambda x: [x * unit + offset, 1234.5]}
    slide(agent, space, 1200, reward_unit=reward_unit, **world)
    assert slide(agent, space, 400, seed=1, learn=False, **world)[0] < 0.13  # standing still gives 0.5


@pytest.mark.parametrize("space", [UNIT, THREE])
def test_the_skip_head_saves_decisions(space):
    agent = build(TemporlSettings(**SMALL), space)
    slide(agent, space, 4000)
    distance, share = slide(agent, space, 400, seed=1, learn=False)
    assert distance < 0.15
    assert share < 0.6


@pytest.mark.parametrize(("terminated", "value"), [(True, 2), (False, 2 / (1 - math.exp(-0.5)))])
def test_only_termination_stops_the_bootstrap(terminated, value):
    agent, rng, state = build(DqnSettings(**SMALL), Discrete(1)), np.random.default_rng(0), np.zeros(2, np.float32)
    for _ in range(500):
        agent.learner.observe(Transition(state, Choice(0), 2.0, 0.5, state, None, terminated, False))
        agent.learner.train(rng)
    rule = agent.learner.rule
    learned = oracle.network(rule.values.layout, rule.values.parameters, [state]).item()
    assert learned / rule.memory.reward_scale + rule.memory.baseline == pytest.approx(value, rel=0.02)


@pytest.mark.parametrize(("kind", "space"), AGENTS)
def test_a_restored_learner_goes_on_bit_for_bit(kind, space):
    first, again, restored = (build(kind(**SMALL), space) for _ in range(3))
    for agent in (first, again):
        slide(agent, space, 100)
    saved = snapshot(first.learner.save())
    assert sha256(saved) == sha256(again.learner.save())
    assert sum(array.nbytes for array in saved.values()) < 20_000
    restored.learner.replay.load(0, first.learner.replay.rows(0, 100))
    restored.learner.restore(saved)
    for agent in (first, restored):
        slide(agent, space, 40, seed=1)
    assert sha256(restored.learner.save()) == sha256(first.learner.save()) != sha256(saved)
    assert restored.learner.updates == 4 * 121
    with pytest.raises(BadInput, match="another network"):
        build(kind(), space).learner.restore(saved)


def test_updates_wait_for_the_warmup_and_do_not_pile_up():
    learner, rng = build(SacSettings(warmup=3), UNIT, horizon_s=math.inf).learner, np.random.default_rng(0)
    step = Transition(np.zeros(2, "f"), Choice(np.zeros(1, "f")), 0.0, 0.1, np.zeros(2, "f"), None, False, True)
    learner.observe(step)
    assert (learner.train(rng), learner.updates, "1 of 3" in learner.waiting) == (False, 0, True)
    for _ in range(1000):
        learner.observe(step)
    assert learner.train(rng)
    assert learner.updates * learner.train_s < 1e-3
    while learner.train(rng):
        pass
    assert (learner.updates, learner.waiting) == (201, "")
    assert all(np.isfinite(array).all() for array in learner.save().values())


def test_a_learner_restored_without_its_replay_warms_up_again():
    trained, restored = (build(DqnSettings(**SMALL), THREE) for _ in range(2))
    slide(trained, THREE, 40)
    restored.learner.restore(snapshot(trained.learner.save()))
    slide(restored, THREE, 19)
    assert (restored.learner.updates, "19 of 20" in restored.learner.waiting) == (trained.learner.updates, True)
    slide(restored, THREE, 1)
    assert restored.learner.updates == trained.learner.updates + 4


def test_a_fraction_of_an_update_for_each_step():
    agent = build(DqnSettings(updates_per_step=0.25, warmup=0), THREE)
    slide(agent, THREE, 100)
    assert agent.learner.updates == 25


@pytest.mark.parametrize(
    ("task", "key", "given", "stored"),
    [
        ("CartPole-v1", "n_step", None, 3),
        ("FrozenLake-v1", "n_step", None, 1),
        ("FrozenLake-v1", "n_step", 3, 3),
        ("Pendulum-v1", "entropy", None, -1),
        ("FourMotors-v0", "entropy", None, -0.5),
        ("FourMotors-v0", "entropy", -1, -1),
    ],
)
def test_defaults_follow_the_spaces_and_are_stored(task, key, given, stored, monkeypatch):
    def four_motors():
        return TransformAction(PendulumEnv(), lambda action: action[0, :1], Box(-2, 2, (2, 2)))

    monkeypatch.setitem(gymnasium.registry, "FourMotors-v0", EnvSpec("FourMotors-v0", four_motors))
    result = midstride.run(task, steps=5, clock="virtual", out=False, quiet=True, set={f"agent.{key}": given})
    assert tomllib.loads(result.experiment.toml())["agent"][key] == stored


def test_hardware_keeps_a_narrow_policy_however_many_its_joints():
    arm = Problem(2, Box(-1, 1, (6,)), 0.02, 2.0, hardware=True)
    assert SacSettings().resolved(arm).entropy == -1


def test_states_pass_unchanged_without_normalising():
    agent = build(DqnSettings(**SMALL), THREE, normalise=False)
    slide(agent, THREE, 40, sensor=lambda x: [x, 1234.5])
    assert (agent.learner.rule.batch.states[:, 1] == 1234.5).all()


def choices(agent, count=20_000, **changed):
    rng, weights = np.random.default_rng(0), agent.learner.weights() | changed
    return [agent.policy.choose(weights, np.zeros(2, np.float32), rng) for _ in range(count)]


@pytest.mark.parametrize(
    ("noise_time", "hardware", "correlation"),
    [(None, False, 0), (None, True, math.exp(-1 / 4)), ("1s", False, math.exp(-0.1)), ("0s", True, 0)],
)
def test_sacs_noise_is_correlated_in_clock_time(noise_time, hardware, correlation):
    made = choices(build(SacSettings(noise_time=noise_time), UNIT, hardware=hardware))
    noise = np.arctanh([choice.action[0] for choice in made])
    assert np.corrcoef(noise[1:], noise[:-1])[0, 1] == pytest.approx(correlation, abs=0.02)
    assert noise.std() == pytest.approx(1, abs=0.05)


def test_sacs_choice_matches_the_oracle():
    agent = build(SacSettings(hidden=(8,)), Box(np.float32([0, -30]), np.float32([1, 10])))
    parameters = np.random.default_rng(1).normal(0, 0.3, 80).astype("f")
    (choice,) = choices(agent, 1, actor=parameters)
    noise = np.random.default_rng(0).standard_normal((1, 2), np.float32)
    unit, log_density = oracle.squashed(oracle.network(mlp(2, (8,), 4), parameters, [[0, 0]]), noise)
    np.testing.assert_allclose(choice.action, [0.5, -10] + unit[0] * [0.5, 20], rtol=1e-5)
    assert choice.log_probability == pytest.approx(log_density[0] - math.log(0.5 * 20), abs=1e-4)


@pytest.mark.parametrize(("noise_time", "periods"), [("0s", 1), ("500ms", 5)])
def test_dqn_explores_for_a_share_epsilon_of_the_time(noise_time, periods):
    agent = build(DqnSettings(noise_time=noise_time), Discrete(50))
    made = choices(agent, epsilon=np.array([0.3]))
    actions = np.array([choice.action for choice in made])
    assert np.mean(actions == np.bincount(actions).argmax()) == pytest.approx(0.706, abs=0.03)
    assert sorted({round(math.exp(choice.log_probability), 3) for choice in made}) == [0.006, 0.706]
    spells = np.diff(np.flatnonzero(np.diff([choice.action for choice in choices(agent)])))  # ε starts at 1
    assert spells.mean() == pytest.approx(periods, rel=0.07)
    assert periods == 1 or spells.max() > 8 * np.median(spells)


def test_windows_are_cut_to_holds():
    replay, state = ReplayBuffer(1, 1, 9, extras=1), np.zeros(1, np.float32)
    for held, elapsed_s, terminated in [(0, 1, 0), (1, 2, 0), (3, 1, 0), (0, 1, 0), (0, 1, 0), (1, 1, 1)]:
        replay.add(Transition(state, Choice(0), 0, elapsed_s, state, None, terminated, True), 0, np.array([held > 0]))
    for uniform, steps, periods in [
        (0, [2, 2, 1, 1, 2, 1], [3, 3, 1, 1, 2, 2]),
        (0.99, [3, 2, 1, 1, 2, 1], [4, 3, 1, 1, 7, 7]),
    ]:
        spans, chosen = np.array([[start, 6 - start] for start in range(6)]), np.zeros((6, 1), np.float32)
        cut_to_holds(replay.table, np.full(6, uniform, float), 1.0, 7, spans, chosen)
        assert (spans[:, 1].tolist(), (chosen[:, 0] + 1).tolist()) == (steps, periods)


def test_temporl_takes_its_form_and_defaults_from_the_problem():
    settings = TemporlSettings.model_validate(TemporlSettings(step_size=0.25).model_dump())
    assert "q" in build(settings, THREE, size=1, features=9).learner.weights()
    assert {"values", "skip"} < build(settings, THREE).learner.weights().keys()
    assert {"actor", "skip"} < build(TemporlSettings(noise_time="1s", hidden=8), UNIT).learner.weights().keys()


@pytest.mark.parametrize(
    ("space", "own"),
    [
        (UNIT, {"step_size": 5e-4, "updates_per_step": 20, "n_step": 1, "actor_every": 2, "temperature": 0.1}),
        (THREE, {"step_size": 1e-3, "updates_per_step": 4, "n_step": 3, "epsilon": 0.05, "epsilon_steps": 1000}),
    ],
)
def test_temporl_keeps_the_defaults_that_stored_runs_leave_unsaid(space, own):
    shared = {"hidden": (64, 64), "layer_norm": True, "batch": 100, "warmup": 100, "target_rate": 0.02}
    agents = [build(TemporlSettings(**keys), space) for keys in ({}, own | shared)]
    for agent in agents:
        slide(agent, space, 110)
    assert sha256(agents[0].learner.save()) == sha256(agents[1].learner.save())


@pytest.mark.parametrize(
    ("settings", "space", "problem", "message"),
    [
        (SacSettings(), THREE, {}, 'kind = "dqn"'),
        (SacSettings(), Box(-np.inf, 1, (1,)), {}, "finite limits"),
        (DqnSettings(), UNIT, {}, 'kind = "sac"'),
        (DqnSettings(), THREE, {"features": 10}, "vector state"),
        (SacSettings(hidden=(4096, 4096)), UNIT, {}, "agent.hidden"),
        (SacSettings(batch=16_000), UNIT, {"size": 10_000}, "agent.batch"),
        (SacSettings(replay_size=10**15), UNIT, {}, "agent.replay_size"),
        (SacSettings(noise_time="inf"), UNIT, {}, "agent.noise_time"),
        (TemporlSettings(epsilon=0.1), UNIT, {}, "agent.epsilon does not apply"),
        (TemporlSettings(hidden=8), THREE, {"features": 10}, "agent.hidden does not apply"),
        (TemporlSettings(final_epsilon=0), THREE, {"features": 10}, "a schedule needs"),
    ],
)
def test_what_cannot_work_is_refused(settings, space, problem, message):
    with pytest.raises(BadInput, match=message):
        build(settings, space, **problem)


@pytest.mark.parametrize("kind", [SacSettings, DqnSettings, TemporlSettings])
@pytest.mark.parametrize("keys", [{"hidden": [0]}, {"hidden": [8] * 99}, {"batch": 0}, {"step_size": -1}, {"hiden": 8}])
def test_absurd_settings_are_refused(kind, keys):
    with pytest.raises(ValidationError):
        kind(**keys)
