"""Whole updates through a pipeline, against losses in float64 on the lagged states that the steps were given with."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

from midstride.actors.policy import Problem
from midstride.config.agents.dqn import DqnSettings
from midstride.config.agents.sac import SacSettings
from midstride.runtime.experience import Choice, Transition

from support import oracle

ROWS, STEPS, KEPT, SIZE = 13, 50, 37, 5
pytestmark = pytest.mark.parametrize(
    ("variant", "hidden"), [("parallel", (24, 10)), ("skip", (24, 10)), ("skip", (9,) * 4)]
)


def trained(kind, variant, hidden, space, name, **keys):
    """After one update: the rule, its batch as drawn, and what each layer read for the two actions of each window."""
    rng = np.random.default_rng(0)
    settings = kind(pipeline=variant, hidden=hidden, batch=ROWS, n_step=3, step_size=0, replay_size=KEPT, **keys)
    rule = settings.build(Problem(SIZE, space, 0.1, 0.5), rng).learner.rule
    states = rng.normal(3, 2, (STEPS + 1, SIZE)).astype(np.float32)
    seen = rng.normal(3, 2, (STEPS + 1, len(hidden) + 1 if variant == "skip" else 1, SIZE)).astype(np.float32)
    space.seed(0)
    choices = [Choice(space.sample(), extras=read.ravel()) for read in seen]
    for at in range(STEPS):
        rule.remember(
            Transition(states[at], choices[at], rng.normal(), 0.1, states[at + 1], choices[at + 1], False, at % 7 > 0)
        )
    for array in (getattr(rule, name).parameters, getattr(rule, name).target):
        array += 0.1 * rng.standard_normal(len(array))
    rule.target = getattr(rule, name).target.copy()
    rule.update(1, np.random.default_rng(1))
    rule.memory.sample(rule.batch, 3, np.random.default_rng(1))  # undoes what the update added to the returns
    places, lengths = rule.batch.spans.T
    first = np.where(places < STEPS - KEPT, places + KEPT, places)  # the ring has wrapped
    seen = (seen - states[1:].mean(0)) / states[1:].std(0)
    assert len(set(lengths)) > 1
    return rule, rule.batch, seen[first].swapaxes(0, 1), seen[first + lengths].swapaxes(0, 1)


def through(layout, parameters, seen):
    return oracle.network(layout, parameters, seen[0], list(seen[1:]))


def test_sac(variant, hidden):
    keys = {"temperature": 0.3, "actor_every": 1, "target_rate": 1e-30, "curiosity": 0}
    rule, batch, seen, next_seen = trained(SacSettings, variant, hidden, Box(-3, 5, (2,)), "actor", **keys)
    actor, layout = rule.actor, rule.critics[0].layout

    def soft_value(parameters, seen, states, noise):
        """The critics see the present state, and the actor older ones. No step has parted them from their targets."""
        actions, log_density = oracle.squashed(through(actor.layout, parameters, seen), noise)
        both = [oracle.network(layout, it.parameters, np.hstack([states, actions]))[:, 0] for it in rule.critics]
        return np.minimum(*both) - 0.3 * log_density

    oracle.assert_gradient(
        actor.gradient, lambda p: -soft_value(p, seen, batch.states, rule._noise[1]).mean(), actor.parameters
    )
    targets = batch.returns + batch.discounts * soft_value(
        actor.parameters, next_seen, batch.next_states, rule._noise[0]
    )
    rule._actor_every = 10  # the actor's update spoils the critics' gradients
    rule.update(3, np.random.default_rng(1))
    x = np.hstack([batch.states, batch.actions])
    oracle.assert_gradient(
        rule.critics[0].gradient,
        lambda p: 0.5 * np.mean((oracle.network(layout, p, x)[:, 0] - targets) ** 2),
        rule.critics[0].parameters,
    )


def test_dqn(variant, hidden):
    rule, batch, seen, next_seen = trained(DqnSettings, variant, hidden, Discrete(4), "values")
    values, rows = rule.values, np.arange(ROWS)
    preferred, trailing = (through(values.layout, p, next_seen) for p in (values.parameters, rule.target))
    targets = batch.returns + batch.discounts * trailing[rows, preferred.argmax(1)]
    chosen = batch.actions[:, 0].astype(int)
    oracle.assert_gradient(
        values.gradient,
        lambda p: 0.5 * np.mean((through(values.layout, p, seen)[rows, chosen] - targets) ** 2),
        values.parameters,
    )
