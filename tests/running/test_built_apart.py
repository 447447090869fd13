"""Policies and learners are built only where they run, and built-in agents can be wrapped."""

import tomllib

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import midstride
from midstride import BadInput, Problem
from midstride.config.load import draft
from midstride.learners.deep.replay import ReplayBuffer
from midstride.running.dry_run import dry_run
from midstride.running.prepare import set_up
from midstride.running.saved_runs.transfer import check_fit

from support import builders, toys

QUIET = {"clock": "virtual", "quiet": True}
SMALL = {"hidden": [8], "batch": 8, "warmup": 20, "updates_per_step": 1}
REMOTE = {"run.clock": "wall", "run.hosts": {"learner": {"resources": {"GPU": 1}}}}


def apart(**options):
    builders.made.clear()
    return toys.tables() | {"agent": {"kind": "support.builders:Apart", "options": options}}


def test_the_actor_and_an_evaluation_build_no_learner(tmp_path, monkeypatch):
    with set_up(draft(apart())) as setup:
        assert "learner" not in builders.made
        setup = dry_run(setup, acting=True, learning=True)
        assert builders.made.count("learner") == 1
        assert dry_run(setup, acting=True, learning=False).choose_s > 0  # on the weights that the driver kept
        setup.policies()
        assert builders.made.count("learner") == 1
    trained = midstride.run(apart(), steps=20, out=tmp_path, **QUIET)
    assert trained.weights["seen"] == [20]
    monkeypatch.setenv("HOST_WITHOUT_GPU", "1")  # these run the stored copy of the code, with a list of its own
    midstride.eval(tmp_path, episodes=1, **QUIET)
    assert midstride.load_policy(midstride.export(tmp_path))([3.0]) == pytest.approx([-0.3])


@pytest.mark.parametrize("example", [None, 1])
def test_a_learner_on_another_host_is_built_only_in_its_own_worker(example):
    with set_up(draft(apart(example=example), REMOTE)) as setup:
        setup = dry_run(setup, acting=True, learning=True)  # as the driver and the spare do
        check_fit(setup, {"seen": np.zeros(1)})
        assert "learner" not in builders.made
        assert (setup.choose_s > 0) == bool(example)
        dry_run(setup, acting=False, learning=True)
        assert builders.made.count("learner") == 1


def test_example_weights_must_be_like_the_learners():
    with pytest.raises(BadInput, match=r"\{'seen': \(1,\)\}.*example_weights.*\{'seen': \(2,\)\}"):
        midstride.run(apart(example=2), steps=1, out=False, **QUIET)


@pytest.mark.parametrize("target", ["Pendulum-v1", "CartPole-v1", "pendulum-pipeline", "racecar", "wrapped-agent"])
def test_a_built_in_actor_allocates_no_replay_buffer(target, monkeypatch):
    monkeypatch.delattr(ReplayBuffer, "add")
    monkeypatch.setattr(ReplayBuffer, "__init__", lambda *_: pytest.fail("a replay buffer was allocated"))
    with set_up(draft(target)) as setup:
        assert dry_run(setup, acting=True, learning=False).choose_s > 0
        assert setup.searches == (target == "racecar")


@pytest.mark.parametrize(
    ("target", "kind", "keys"),
    [("Pendulum-v1", "sac", SMALL), ("CliffWalking-v1", "dqn", SMALL), ("CliffWalking-v1", "sarsa", {})],
)
def test_a_wrapped_agent_learns_resumes_and_replays_as_the_built_in_one(target, kind, keys, tmp_path):
    wrapper = "support.builders:WrappedTable" if kind == "sarsa" else "support.builders:Wrapped"
    agents = {"plain": {"kind": kind, **keys}, "wrapped": {"kind": wrapper, "options": {"kind": kind, **keys}}}
    hashes = {}
    for name, agent in agents.items():
        tables = {"world": {"id": target, "period": "50ms"}, "agent": agent, "run": {"replayable": True}}
        first = midstride.run(tables, steps=120, out=tmp_path / name, **QUIET)
        second = midstride.resume(tmp_path / name, steps=15, quiet=True)  # shorter than a second warm-up
        assert second.summary["updates"] > first.summary["updates"] > 0
        hashes[name] = second.summary["weights_sha256"]
    assert hashes["wrapped"] == hashes["plain"]
    assert midstride.replay(tmp_path / "wrapped").difference is None


def test_a_wrapped_table_publishes_only_its_changed_rows():
    problem = Problem(1, Discrete(2), 0.1, 1.0, features=50)
    learner = builders.WrappedTable(problem, np.random.default_rng(0), "sarsa").make_learner()
    learner.observe(
        midstride.Transition(np.int32([7]), midstride.Choice(1), 1.0, 0.1, np.int32([8]), None, True, False)
    )
    rows, values = learner.changes()
    assert (rows.tolist(), values["q"].tolist()) == ([7], [[0, 0.3]])


def test_the_example_charges_for_effort():
    with set_up(draft("wrapped-agent", {"agent.options.cost_per_s": 2.0})) as setup:
        learner = setup.learner()
    state = np.zeros(3, np.float32)
    learner.observe(
        midstride.Transition(state, midstride.Choice(np.float32([1.5])), -1.0, 0.05, state, None, False, False)
    )
    assert learner.replay.rows(0, 1)["reward"].item() == pytest.approx(-1 - 2 * 1.5**2 * 0.05)


@pytest.mark.slow
def test_the_example_swings_the_pendulum_up():
    result = midstride.run("wrapped-agent", out=False, quiet=True)
    assert np.mean(result.returns[-10:]) > -400


def test_builtin_agent_resolves_defaults_as_a_run_does():
    rng = np.random.default_rng(0)
    assert midstride.builtin_agent("SAC", Problem(3, Box(-1, 1, (8,)), 0.1, 1.0), rng).keys.entropy == -0.25
    grid = Problem(3, Discrete(2), 0.1, 1.0, discrete_observations=True)
    stored = tomllib.loads(midstride.run("CliffWalking-v1", period="1s", steps=1, out=False, **QUIET).experiment.toml())
    assert midstride.builtin_agent("dqn", grid, rng).keys.n_step == stored["agent"]["n_step"] == 1


@pytest.mark.parametrize(
    ("kind", "keys", "message"),
    [
        ("dqm", {}, "there is no 'dqm'"),
        ("dqn", {"lr": 0.1}, "step_size"),
        ("dqn", {"horizon": "1s"}, "Set agent.horizon"),
        ("sac", {}, "needs continuous actions"),
        ("sarsa", {}, 'states = "features"'),
        ("mcts", {}, "needs a model"),
        ("dqn", {"pipeline": "skip"}, "cannot be wrapped"),
        ("mcts", {"model": "support.planned:line"}, "cannot be wrapped"),
    ],
)
def test_what_cannot_be_reused_or_wrapped_is_refused(kind, keys, message):
    with pytest.raises(BadInput, match=message):
        builders.Wrapped(Problem(1, Discrete(3), 0.1, 1.0), np.random.default_rng(0), kind, **keys).make_policy(False)
