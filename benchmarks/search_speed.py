"""Simulations per second of the search against jitted mctx: batch 1, the same CartPole model and the same network.

Each side makes whole searches from fresh roots, called from Python, with the action read back. Ours keeps no subtree.
mctx runs `muzero_policy`, which is the same PUCT. It is also timed inside one jitted loop, free of all call overhead.
Rounds alternate, and the best of each side is kept. Needs `pip install mctx`.
"""

import math
import time
from collections import defaultdict
from functools import partial

import gymnasium
import jax
import jax.numpy as jnp
import mctx
import numpy as np

from midstride.actors.nets.network import NORM_EPSILON, initialise, mlp
from midstride.actors.perception.normaliser import Statistics
from midstride.actors.planning.mcts import MctsPolicy, SearchBudget
from midstride.actors.planning.model import Model
from midstride.devices.sim.gym import GymDevice
from midstride.devices.sim.models import bundled

BUDGETS = (16, 64, 256)
ROOTS = 40
ROUNDS = 5
DISCOUNT = math.exp(-0.01)
EXPLORATION = 1.25
rng = np.random.default_rng(0)
step, constants = bundled(GymDevice(lambda: gymnasium.make("CartPole-v1")))
layout = mlp(4, (64, 64), 3, layer_norm=True)
parameters = initialise(layout, rng)
WEIGHTS = {
    "network": parameters,
    "normaliser": Statistics(4, enabled=False).normaliser,
    "scales": np.array([1, 100, EXPLORATION, 1, 0, 0]),
}
LAYERS = [
    jnp.array(parameters[layer["start"] :][: (layer["inputs"] + 1) * layer["outputs"]].reshape(-1, layer["outputs"]))
    for layer in layout
]


def network(x):
    for layer in LAYERS[:-1]:
        x = jax.nn.relu(jax.nn.standardize(x @ layer[:-1] + layer[-1], epsilon=NORM_EPSILON))
    x = x @ LAYERS[-1][:-1] + LAYERS[-1][-1]
    return x[:, :2], 100 + x[:, 2]


def recurrent(_, __, action, state):
    gravity, pole_mass, mass, length, moment, push, step_s, _, most_x, most_angle, *_ = constants
    _, speed, angle, spin = state.T
    cos = jnp.cos(angle)
    sin = jnp.sin(angle)
    shove = (jnp.where(action == 1, push, -push) + moment * spin**2 * sin) / mass
    spin_rate = (gravity * sin - cos * shove) / (length * (4 / 3 - pole_mass * cos**2 / mass))
    state = state + step_s * jnp.stack([speed, shove - moment * spin_rate * cos / mass, spin, spin_rate], 1)
    fell = (abs(state[:, 0]) > most_x) | (abs(state[:, 2]) > most_angle)
    (logits, value) = network(state)
    discount = jnp.where(fell, 0.0, DISCOUNT)
    return mctx.RecurrentFnOutput(reward=jnp.ones(1), discount=discount, prior_logits=logits, value=value), state


def their_search(budget, key, state):
    logits, value = network(state[None])
    root = mctx.RootFnOutput(prior_logits=logits, value=value, embedding=state[None])
    return mctx.muzero_policy((), key, root, recurrent, budget, dirichlet_fraction=0.0, pb_c_init=EXPLORATION).action[0]


def our_search(policy, state):
    policy.begin_episode()
    policy.start(WEIGHTS, state)
    made = policy.think(WEIGHTS, 2**30)
    policy.answer(rng, defaultdict(int))
    return made


def check_sameness(model, state):
    """The child that one simulation adds has the same state and value on both sides."""
    policy = MctsPolicy(model, layout, SearchBudget(1, 1, 4, 1.0), DISCOUNT, 0)
    our_search(policy, state)
    action = policy.tree.edges[0]["child"].argmax()
    output, child = recurrent((), None, jnp.array([action]), state[None])
    np.testing.assert_allclose(policy.tree.states[1], child[0], atol=1e-5)
    np.testing.assert_allclose(policy.tree.vertices[1]["value"], output.value[0], atol=1e-3)


def compare(model, budget, roots):
    policy = MctsPolicy(model, layout, SearchBudget(budget, budget, budget + 1, 1.0), DISCOUNT, 0)
    search = partial(their_search, budget, jax.random.key(0))
    jitted = jax.jit(search)
    looped = jax.jit(partial(jax.lax.map, search))
    on_device = [jnp.array(root) for root in roots]
    stacked = jnp.array(roots)
    assert sum(our_search(policy, root) for root in roots) == budget * ROOTS
    sides = [
        lambda: [our_search(policy, root) for root in roots],
        lambda: [int(jitted(root)) for root in on_device],
        lambda: looped(stacked).block_until_ready(),
    ]
    best = [math.inf] * len(sides)
    for _ in range(ROUNDS + 1):  # the first compiles
        for side, searches in enumerate(sides):
            began = time.perf_counter()
            searches()
            best[side] = min(best[side], time.perf_counter() - began)
    ours, theirs, inside = (budget * ROOTS / seconds for seconds in best)
    print(
        f"{budget} simulations: {ours:,.0f} a second; mctx {theirs:,.0f}, ratio {ours / theirs:.1f}; "
        f"mctx in a jitted loop {inside:,.0f}, ratio {ours / inside:.1f}"
    )


def main():
    model = Model(step, 4, constants)
    roots = rng.uniform(-0.05, 0.05, (ROOTS, 4)).astype(np.float32)
    check_sameness(model, roots[0])
    for budget in BUDGETS:
        compare(model, budget, roots)


if __name__ == "__main__":
    main()
