"""Deep TempoRL's policy: another policy chooses the action, and a skip head chooses how long to hold it."""

from gymnasium.spaces import Box
from numpy.random import Generator

from midstride.actors.nets.compiled import kernel
from midstride.actors.nets.network import forward, forward_s, new_activations
from midstride.actors.nets.simd import at
from midstride.actors.perception.normaliser import normalise
from midstride.actors.policy import Policy, Problem
from midstride.actors.sac import UnitScale
from midstride.runtime.arrays import Array, Arrays, Weights
from midstride.runtime.experience import Choice


class SkipPolicy(Policy):
    """Reads the weights "skip" and "normaliser", and those of `base`.

    The skip head reads the state and the action, one-hot or within [-1, 1]. Its output i is the gain from holding
    the action for i + 1 periods instead of one.

    A hold teaches about all shorter ones, so exploring only lengthens it. Uniformly random holds, as in the paper,
    would keep knocking over whatever the agent balances.

    Args:
        base: chooses the action.
        layout: the skip head's, from `mlp`, with one output for each length of hold.
        decision_cost: what each decision saved is worth, in typical rewards.
        epsilon: the probability of lengthening a hold by one period, and then by each further one.
    """

    def __init__(self, base: Policy, layout: Array, problem: Problem, decision_cost: float, epsilon: float) -> None:
        self.choose_s = base.choose_s + 3e-6 + forward_s(layout)
        self._base = base
        self._layout = layout
        self._activations = new_activations(layout, 1)
        self._action_input = self._activations[0, problem.state_size : layout["inputs"][0]]
        space = problem.action_space
        self._scale = UnitScale(space) if isinstance(space, Box) else None
        self._decision_cost = float(decision_cost)
        self._epsilon = epsilon
        self._max_hold = int(layout["outputs"][-1])

    def begin_episode(self) -> None:
        self._base.begin_episode()

    def choose(self, weights: Weights, state: Array, rng: Generator) -> Choice:
        choice = self._base.choose(weights, state, rng)
        if self._scale:
            self._action_input[:] = self._scale(choice.action)
        else:
            self._action_input[:] = 0
            self._action_input[choice.action] = 1
        hold = _best_hold(
            self._layout, weights["skip"], weights["normaliser"], self._activations, state, self._decision_cost
        )
        while self._epsilon and hold < self._max_hold and rng.random() < self._epsilon:
            hold += 1
        return Choice(choice.action, choice.log_probability, hold)

    def save(self) -> Arrays | None:
        return self._base.save()

    def restore(self, saved: Arrays) -> None:
        self._base.restore(saved)


@kernel
def _best_hold(
    layout: Array, parameters: Array, normaliser: Array, activations: Array, state: Array, decision_cost: float
) -> int:
    normalise(normaliser, at(state, 0), at(activations, 0))
    forward(layout, parameters, activations)
    gains = at(activations, layout[-1]["writes"])
    hold = 1
    best = 0.0
    for saved in range(1, layout[-1]["outputs"]):
        if gains[saved] + saved * decision_cost > best:
            hold = saved + 1
            best = gains[saved] + saved * decision_cost
    return hold
