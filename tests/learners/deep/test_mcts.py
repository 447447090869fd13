import numpy as np
import pytest
from gymnasium.spaces import Discrete
from scipy.special import log_softmax

from midstride.actors.nets.network import forward, initialise, inputs, mlp, new_activations, outputs
from midstride.actors.planning.search import BASELINE, EXPLORATION, FAMILIARITY, UNINFORMED, UNIT
from midstride.actors.policy import Problem
from midstride.learners.deep.mcts import MctsRule, SearchMemory, search_gradient
from midstride.learners.deep.off_policy import ReplayLearner
from midstride.learners.deep.optimiser import trainable
from midstride.runtime.arrays import sha256, snapshot
from midstride.runtime.experience import Choice, Transition

LAYOUT = mlp(1, (16,), 3, layer_norm=True)


def learner():
    memory = SearchMemory(Problem(1, Discrete(2), 0.01, 1.0), 3, 100, optimistic=True)
    rule = MctsRule(
        memory, LAYOUT, np.random.default_rng(0),
        period_s=0.01, batch=16, step_size=0.01, exploration=0.05, exploration_steps=10, curiosity=0.5,
    )  # fmt: skip
    return ReplayLearner(rule, updates_per_step=10, warmup=0)


def step(reward=-1.0, extras=None, terminated=False, elapsed_s=0.01, state=0.0):
    choice = Choice(0, extras=None if extras is None else np.float32(extras))
    return Transition(np.float32([state]), choice, reward, elapsed_s, np.float32([state]), None, terminated, True)


def predict(parameters, states):
    activations = new_activations(LAYOUT, len(states))
    inputs(LAYOUT, activations)[:] = states
    forward(LAYOUT, parameters, activations)
    return outputs(LAYOUT, activations).astype(float)


def test_the_gradient_matches_finite_differences():
    rng = np.random.default_rng(0)
    network, states = trainable(LAYOUT, initialise(LAYOUT, rng), 3), np.float32([[-1], [0.5], [2]])
    targets = np.float32([[0.25, 0.75, 7], [0, 0, 0], [1, 0, -3]])

    def loss(parameters):
        y, searched = predict(parameters, states)[::2], targets[::2]
        errors = y[:, 2] - 0.1 * (searched[:, 2] - 2)
        return (-(searched[:, :2] * log_softmax(y[:, :2], 1)).sum() + (errors**2).sum() / 2) / 3

    search_gradient(network, states, targets, 0.1, 2.0)
    nudges = 1e-3 * np.eye(len(network.parameters), dtype=np.float32)
    slopes = [(loss(network.parameters + nudge) - loss(network.parameters - nudge)) / 2e-3 for nudge in nudges]
    assert np.abs(slopes).max() > 0.05
    assert network.gradient == pytest.approx(slopes, abs=2e-3)


def test_it_learns_the_targets_at_the_root_and_not_at_the_state_seen():
    student, rng = learner(), np.random.default_rng(0)
    for side in [-1, 1] * 50:
        student.observe(step(200.0, [side, 0.5 + 0.3 * side, 0.5 - 0.3 * side, 20_000 + 1000 * side], state=-side))
        student.observe(step(200.0, state=side))
        while student.train(rng):
            pass
    weights = student.weights()
    y = predict(weights["network"], [[-1], [1]])
    assert np.exp(log_softmax(y[:, :2], 1))[:, 0] == pytest.approx([0.2, 0.8], abs=0.02)
    assert weights["scales"][BASELINE] + weights["scales"][UNIT] * y[:, 2] == pytest.approx([19_000, 21_000], abs=100)
    assert weights["scales"][EXPLORATION] == pytest.approx(0.05)


@pytest.mark.parametrize(
    ("steps", "familiarity", "lost"),
    [
        ([step(-4), step(-4), step(-8, elapsed_s=0.02)], 2, 0),
        ([step(-4), step(-4, terminated=True), step(-4)], 0, 0),
        ([step(-4), step(-3), step(-4)], 0, 0),
        ([step(1), step(1)], 0, 0),
        ([step(0), step(0, terminated=True)], 0, 1),
        ([step(0), step(1), step(0)], 0, 0),
    ],
)
def test_it_explores_only_until_something_happens(steps, familiarity, lost):
    student = learner()
    for it in steps:
        student.observe(it)
    assert student.weights()["scales"][[FAMILIARITY, UNINFORMED]].tolist() == [familiarity, lost]


def test_a_restored_learner_goes_on_the_same():
    first, second = learner(), learner()
    for number in range(20):
        first.observe(step(-number, [number, 1, 0, -number], state=number))
        first.train(np.random.default_rng(number))
    second.replay.load(0, first.replay.rows(0, 20))
    second.restore(snapshot(first.save()))
    for student in (first, second):
        student.observe(step())
        student.train(np.random.default_rng(0))
    assert sha256(first.weights()) == sha256(second.weights())
