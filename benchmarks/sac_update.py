"""One update of plain SAC on one core, beside SBX's and the arithmetic floor."""

import timeit

import gymnasium
import numpy as np
import turns
from gymnasium.spaces import Box

TITLE = "One update"
ROUNDS = 3
SAMPLES = 5000
IN_A_CALL = 20
# inputs, actions, width, batch
SMALL = (3, 1, 64, 100)
LARGE = (17, 6, 256, 256)


def best_s(call):
    call()
    number = max(1, int(0.02 / timeit.timeit(call, number=1)))
    return min(timeit.repeat(call, number=number, repeat=15)) / number


def best_rate(_):
    """Multiply-adds a second, in whichever matrix product is quickest: ours or BLAS's, small or large."""
    from midstride.actors.nets.network import forward, initialise, mlp, new_activations, zeros

    turns.use_one_core()
    rng = np.random.default_rng(0)

    def rate(rows, width):
        layout = mlp(width, (), width)
        parameters = initialise(layout, rng)
        activations = new_activations(layout, rows)
        a = zeros(rows, width)
        b = zeros(width, width)
        c = zeros(rows, width)
        for array in (activations, a, b):
            array[:] = rng.standard_normal(array.shape)
        ours_s = best_s(lambda: forward(layout, parameters, activations))
        blas_s = best_s(lambda: np.dot(a, b, out=c))
        return rows * width * width / min(ours_s, blas_s)

    return max(rate(100, 64), rate(256, 256), rate(1024, 1024))


def multiply_adds(states, actions, width, batch):
    # The actor: two passes forward, then two products back for each layer but the first, which needs one.
    # Each critic: three passes forward, the same way back, and one more pass back, to the action.
    actor = width * (width + 2 * actions)
    critic = width * (width + 1)
    return batch * (4 * actor + 3 * states * width + 2 * (6 * critic + (4 * states + 5 * actions) * width))


def ours(states, actions, width, batch, seed):
    from midstride import Problem, Transition
    from midstride.config.agents.sac import SacSettings

    turns.use_one_core()
    rng = np.random.default_rng(seed)
    settings = SacSettings(hidden=(width, width), batch=batch, layer_norm=False, actor_every=1, n_step=1)
    agent = settings.build(Problem(states, Box(-1, 1, (actions,)), 0.05, 5.0), rng)
    rule = agent.learner.rule
    weights = agent.learner.weights()
    for state, after in rng.standard_normal((SAMPLES, 2, states), np.float32):
        choice = agent.policy.choose(weights, state, rng)
        rule.remember(Transition(state, choice, rng.normal(), 0.05, after, None, False, False))
    return best_s(lambda: rule.update(1000, rng))


class Noise(gymnasium.Env):
    def __init__(self, states, actions):
        self.observation_space = Box(-1, 1, (states,))
        self.action_space = Box(-1, 1, (actions,))

    def reset(self, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), self.np_random.normal(), False, False, {}


def sbx(states, actions, width, batch, seed):
    turns.use_one_core()
    from sbx import SAC

    settings = {"policy_kwargs": {"net_arch": [width, width]}, "learning_starts": SAMPLES, "seed": seed}
    model = SAC("MlpPolicy", Noise(states, actions), **settings).learn(SAMPLES)
    return [best_s(lambda count=count: model.train(count, batch)) / count for count in (1, IN_A_CALL)]


def measure(peers):
    from midstride.terminal.progress import table

    contenders = {"rate": (turns.OURS, best_rate)}
    for size in (SMALL, LARGE):
        contenders |= {("ours", size): (turns.OURS, ours, *size), ("sbx", size): (peers, sbx, *size)}
    runs = turns.take_turns(contenders, ROUNDS)
    rate = max(runs["rate"])
    rows = []
    for size in (SMALL, LARGE):
        floor_s = multiply_adds(*size) / rate
        ours_s = min(runs["ours", size])
        sbx_s = [min(times) for times in zip(*runs["sbx", size], strict=True)]
        name = "{0} inputs, {2}×{2}, batch {3}".format(*size)
        rows.append([name, *(f"{time_s * 1e6:,.0f} µs" for time_s in (floor_s, ours_s, *sbx_s))])
    return f"""\
One update of plain SAC with its sampling, on one core, at the best of {ROUNDS} rounds. The floor is the update's
multiply-adds at the best rate that any matrix product reached, {2 * rate / 1e9:.0f} GFLOP/s.

{table(["", "Floor", "midstride", "SBX", f"SBX, {IN_A_CALL} in a call"], rows)}

{turns.ratio_line("256×256, speed against the quicker SBX", min(sbx_s) / ours_s)}
{turns.ratio_line("256×256, time against the floor", ours_s / floor_s)}
"""
