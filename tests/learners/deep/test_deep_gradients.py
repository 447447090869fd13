"""The whole SAC and DQN updates, against losses written out in float64."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

from midstride.actors.policy import Problem
from midstride.config.agents.dqn import DqnSettings
from midstride.config.agents.sac import SacSettings
from midstride.learners.deep import sac
from midstride.learners.deep.optimiser import adam, polyak_update
from midstride.learners.deep.replay import put
from midstride.runtime.experience import Choice, Transition

from support import oracle

ROWS = 13


def filled(settings, space, networks):
    """A rule with random experience, and with parameters and targets that all differ."""
    rng = np.random.default_rng(0)
    rule = settings.builder(Problem(5, space, 0.1, 0.5), rng).make_rule()
    space.seed(0)
    for _ in range(50):
        state, after = rng.standard_normal((2, 5), np.float32)
        rule.remember(
            Transition(state, Choice(space.sample()), rng.normal(), 0.1, after, None, rng.random() < 0.2, True)
        )
    for network in networks(rule):
        for array in (network.parameters, network.target):
            array += 0.1 * rng.standard_normal(len(array))
    return rule


def same_batch(rule, seed):
    """Undo what an update added to the batch's returns."""
    rule.memory.sample(rule.batch, 3, np.random.default_rng(seed))
    assert 0 < np.count_nonzero(rule.batch.discounts) < ROWS
    return rule.batch


@pytest.mark.parametrize(
    ("hidden", "layer_norm", "actions", "gap"),
    [((24, 10), False, 2, 0), ((24, 10), True, 2, 0), ((24,), True, 1, 0), ((), False, 17, 0), ((24, 10), True, 2, 99)],
)
def test_sac(hidden, layer_norm, actions, gap):
    """With a `gap` between their values, one critic is the lower in every row."""
    settings = SacSettings(
        hidden=hidden, batch=ROWS, n_step=3, layer_norm=layer_norm, temperature=0.3, step_size=0, curiosity=0
    )
    rule = filled(settings, Box(-3, 5, (actions,)), lambda rule: (rule.actor, *rule.critics))
    actor, critics, layout = rule.actor, rule.critics, rule.critics[0].layout
    critics[0].parameters[layout["start"][-1] + layout["inputs"][-1]] += gap
    targets = [critic.target.copy() for critic in critics]

    def soft_value(policy, values, states, noise):
        actions, log_density = oracle.squashed(oracle.network(actor.layout, policy, states), noise)
        both = [oracle.network(layout, parameters, np.hstack([states, actions]))[:, 0] for parameters in values]
        return np.minimum(*both) - 0.3 * log_density, log_density

    rule.update(1, np.random.default_rng(1))  # the critics alone
    batch = same_batch(rule, 1)
    wanted = (
        batch.returns + batch.discounts * soft_value(actor.parameters, targets, batch.next_states, rule._noise[0])[0]
    )
    x = np.hstack([batch.states, batch.actions])
    for critic in critics:
        oracle.assert_gradient(
            critic.gradient,
            lambda p: 0.5 * np.mean((oracle.network(layout, p, x)[:, 0] - wanted) ** 2),
            critic.parameters,
        )

    rule.update(2, np.random.default_rng(2))
    context = [critic.parameters for critic in critics], same_batch(rule, 2).states, rule._noise[1]
    oracle.assert_gradient(actor.gradient, lambda p: -soft_value(p, *context)[0].mean(), actor.parameters)
    entropy = -soft_value(actor.parameters, *context)[1].mean()
    assert rule.temperature[1, 0] == pytest.approx(entropy - actions * settings.entropy, rel=1e-4)


def test_sac_survives_a_saturated_actor():
    rule = filled(SacSettings(batch=ROWS), Box(-1, 1, (1,)), lambda rule: (rule.actor,))
    rule.actor.parameters[:] *= 1e3
    rule.update(1, np.random.default_rng(1))
    put(rule.batch.states, rule.actor.activations, 0)
    entropy = sac.actor_gradient(
        rule.actor, *rule.critics, np.float32(1), rule.batch.states, rule._noise[0], rule._draws
    )
    assert -np.inf < entropy < -100
    assert np.isfinite(rule.actor.gradient).all()


@pytest.mark.parametrize("layer_norm", [False, True])
def test_dqn(layer_norm):
    settings = DqnSettings(hidden=(24, 10), batch=ROWS, n_step=3, layer_norm=layer_norm, step_size=0)
    rule = filled(settings, Discrete(4), lambda rule: (rule.values,))
    layout, parameters, target = rule.values.layout, rule.values.parameters, rule.values.target.copy()
    rule.update(1, np.random.default_rng(1))
    batch, rows = same_batch(rule, 1), np.arange(ROWS)
    preferred, trailing = (oracle.network(layout, p, batch.next_states) for p in (parameters, target))
    assert (preferred.argmax(1) != trailing.argmax(1)).any()  # so double DQN differs from the single form
    wanted = batch.returns + batch.discounts * trailing[rows, preferred.argmax(1)]

    def loss(p):
        return 0.5 * np.mean(
            (oracle.network(layout, p, batch.states)[rows, batch.actions[:, 0].astype(int)] - wanted) ** 2
        )

    oracle.assert_gradient(rule.values.gradient, loss, parameters)


def test_adam_follows_its_formula():
    rng = np.random.default_rng(0)
    parameters, moments = np.zeros(37, np.float32), np.zeros((2, 37), np.float32)
    expected = first = second = 0
    for number in range(1, 30):
        gradient = rng.standard_normal(37, np.float32) * np.logspace(-9, 2, 37, dtype=np.float32)
        adam(parameters, gradient, moments, 0.01, number)
        first, second = 0.9 * first + 0.1 * gradient, 0.999 * second + 0.001 * gradient.astype(float) ** 2
        expected -= 0.01 * first / (1 - 0.9**number) / (np.sqrt(second / (1 - 0.999**number)) + 1e-8)
    np.testing.assert_allclose(parameters, expected, rtol=1e-4, atol=1e-6)


def test_idle_moments_never_become_denormal():
    parameters, moments = np.zeros(1, np.float32), np.full((2, 1), 1e-29, np.float32)
    for number in range(1, 25_000):
        adam(parameters, np.zeros(1, np.float32), moments, 0.01, number)
    assert ((moments == 0) | (moments >= np.finfo(np.float32).tiny)).all()


def test_a_target_trails():
    target = np.array([0, 8], np.float32)
    polyak_update(target, np.array([4, 0], np.float32), 0.25)
    assert target.tolist() == [1, 6]
