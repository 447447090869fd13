"""A twin that is restored in mid-episode from a built-in agent's saved state goes on exactly as the original does."""

import copy

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import midstride
from midstride import BadInput, Choice, Problem, Transition
from midstride.actors.policy import complete_policy
from midstride.runtime.arrays import sha256, snapshot

UNIT, THREE = Box(-1, 1, (1,)), Discrete(3)
NETWORK = {"hidden": [8], "batch": 8, "warmup": 5, "updates_per_step": 0.7, "replay_size": 64}
NOISE = {"noise_time": "500ms"}
PLANNER = NETWORK | {"model": "support.planned:line", "budget": 20}
AGENTS = {
    "sac": ("sac", UNIT, None, NETWORK | NOISE | {"n_step": 3}),
    "dqn": ("dqn", THREE, None, NETWORK | NOISE),
    "sac-skip": ("sac", UNIT, None, NETWORK | NOISE | {"pipeline": "skip"}),
    "dqn-parallel": ("dqn", THREE, None, NETWORK | NOISE | {"pipeline": "parallel"}),
    "temporl-sac": ("temporl", UNIT, None, NETWORK | NOISE),
    "temporl-dqn": ("temporl", THREE, None, NETWORK | NOISE),
    "mcts": ("mcts", THREE, None, PLANNER),
    "mcts-slow": ("mcts", THREE, None, PLANNER | {"deadline": "200ms"}),
    "sarsa": ("sarsa", THREE, 20, NOISE | {"boredom": 0.1, "final_epsilon": 0, "epsilon_time": "60s"}),
    "expected-sarsa": ("expected-sarsa", THREE, 20, {"trace_delay": "300ms"}),
    "q-learning": ("q-learning", THREE, 20, {}),
    "monte-carlo": ("monte-carlo", THREE, 20, {"target_epsilon": 0.05}),
    "actor-critic": ("actor-critic", UNIT, 20, NOISE | {"trace_delay": "300ms"}),
    "temporl-table": ("temporl", THREE, 20, {}),
}
EPISODE_STEPS = 37


class Walk:
    """An agent on a line. Rewards grow a millionfold at step 40, so that steps are held back and later released."""

    def __init__(self, name):
        kind, space, self.features, keys = AGENTS[name]
        problem = Problem(1, space, 0.1, 2.0, self.features, delay_s=0.2 if name == "mcts-slow" else 0.0)
        self.builder = midstride.builtin_agent(kind, problem, np.random.default_rng(0), **keys)
        self.policy, self.learner = self.builder.make_policy(greedy=False), self.builder.make_learner()
        self.searches = kind == "mcts"
        self.rng = np.random.default_rng(1)
        self.number, self.place, self.choice = 0, 0.0, None

    def state(self):
        return np.float32([self.place]) if self.features is None else np.int32([int(self.place) % self.features])

    def choose(self):
        weights = self.learner.weights()
        if not self.searches:
            return self.policy.choose(weights, self.state(), self.rng)
        self.policy.start(weights, self.state())
        self.policy.think(weights, 8)
        return self.policy.answer(self.rng, {"searches": 0, "policy_alone": 0})

    def step(self):
        """Returns all that the agent showed in this step."""
        first, last = self.number % EPISODE_STEPS == 0, (self.number + 1) % EPISODE_STEPS == 0
        if first:
            self.place = 0.0
            self.policy.begin_episode()
            self.choice = self.choose()
        state, choice = self.state(), self.choice
        self.place += choice.action - 1 if isinstance(choice.action, int) else float(choice.action[0])
        reward = -(1 + abs(self.place - 7)) * (1e6 if self.number >= 40 else 1)
        holding = choice.held + 1 < choice.hold
        self.choice = choice._replace(held=choice.held + 1) if holding else self.choose()
        after = None if last else self.choice
        self.learner.observe(Transition(state, choice, reward, 0.1, self.state(), after, False, not first))
        while self.learner.train(self.rng):
            pass
        self.number += 1
        changes = self.learner.changes() if self.number % 7 == 0 else None
        decision = [np.asarray(part).tolist() for part in self.choice]
        return decision, sha256(self.learner.save()), self.learner.gauges(), changes and changes[0].tolist()

    def twin(self, name):
        twin = Walk(name)
        twin.rng, twin.number, twin.place, twin.choice = copy.deepcopy(self.rng), self.number, self.place, self.choice
        replay = self.learner.replay
        if replay is not None and replay.written > replay.oldest:
            twin.learner.replay.load(replay.oldest, replay.rows(replay.oldest, replay.written))
        twin.learner.restore(snapshot(self.learner.save()))
        twin.learner.restore_transient(snapshot(self.learner.save_transient()))
        twin.policy.restore(snapshot(self.policy.save()))
        return twin


@pytest.mark.parametrize("name", AGENTS)
@pytest.mark.parametrize("steps", [0, 3, 23, 52, 90])
def test_a_restored_twin_goes_on_identically(name, steps):
    original = Walk(name)
    for _ in range(steps):
        original.step()
    if steps == 52:
        assert original.learner.gauges()["wild_rewards"] > 0
    twin = original.twin(name)
    for _ in range(60):
        assert twin.step() == original.step()


@pytest.mark.parametrize("name", AGENTS)
def test_saved_state_is_plain_numbers_and_example_weights_are_like_the_learners(name):
    walk = Walk(name)
    for _ in range(52):
        walk.step()
    for saved in (walk.policy.save(), walk.learner.save_transient()):
        assert all(array.dtype.kind in "biuf" for array in saved.values())
    example, real = walk.builder.example_weights(), walk.learner.weights()
    assert {key: (it.shape, it.dtype) for key, it in example.items()} == {
        key: (it.shape, it.dtype) for key, it in real.items()
    }


def test_state_of_a_later_version_is_refused():
    walk, later = Walk("sac"), {"version": np.array([2])}
    with pytest.raises(BadInput, match="SacPolicy has format 2"):
        walk.policy.restore(walk.policy.save() | later)
    with pytest.raises(BadInput, match="ReplayLearner has format 2"):
        walk.learner.restore_transient(walk.learner.save_transient() | later)


def test_a_users_policy_saves_only_if_it_has_both_methods_in_our_form():
    class Own:
        def begin_episode(self): ...
        def choose(self, weights, state, rng):
            return Choice(1)

        def save(self, path): ...
        def restore(self, path): ...

    own = Own()
    policy = complete_policy(own)
    assert (policy.choose, policy.save(), policy.choose_s) == (own.choose, None, 10e-6)
