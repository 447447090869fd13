"""Deep TempoRL's policy: another policy chooses the action, and a skip head chooses how long to hold it."""

from gymnasium.spaces import Box
from numpy.random import Generator

from midstride.actors.nets.compiled import kernel
from midstride.actors.nets.network import forward, forward_s, new_tape
from midstride.actors.nets.simd import at
from midstride.actors.perception.normaliser import normalise
from midstride.actors.policy import Policy, Problem
from midstride.actors.sac import UnitScale
from midstride.runtime.arrays import Array, Weights
from midstride.runtime.experience import Choice


class SkipPolicy:
    """Needs the weights "skip" and "normaliser", and those of `acting`.

    The head reads the state and the action, one-hot or within [-1, 1]. Output i is the gain from holding for i + 1
    periods instead of one. Each decision saved is worth `decision_cost`.

    A hold teaches about all shorter ones, so exploring only lengthens it: by one period with probability `epsilon`,
    and then again. Uniformly random holds would keep knocking over whatever the agent balances.
    """

    def __init__(self, acting: Policy, layout: Array, problem: Problem, decision_cost: float, epsilon: float) -> None:
        self._acting, self._layout, self._tape = acting, layout, new_tape(layout, 1)
        self._action = self._tape[0, problem.state_size : layout["inputs"][0]]
        space = problem.action_space
        self._scale = UnitScale(space) if isinstance(space, Box) else None
        self._decision_cost, self._epsilon, self._max_hold = float(decision_cost), epsilon, int(layout["outputs"][-1])
        self.choose_s = getattr(acting, "choose_s", 0.0) + 3e-6 + forward_s(layout)

    def begin_episode(self) -> None:
        self._acting.begin_episode()

    def choose(self, weights: Weights, state: Array, rng: Generator) -> Choice:
        action, log_probability, *_ = self._acting.choose(weights, state, rng)
        if self._scale:
            self._action[:] = self._scale(action)
        else:
            self._action[:] = 0
            self._action[action] = 1
        hold = _hold(self._layout, weights["skip"], weights["normaliser"], self._tape, state, self._decision_cost)
        while self._epsilon and hold < self._max_hold and rng.random() < self._epsilon:
            hold += 1
        return Choice(action, log_probability, hold)


@kernel
def _hold(layout: Array, parameters: Array, normaliser: Array, tape: Array, state: Array, decision_cost: float) -> int:
    normalise(normaliser, at(state, 0), at(tape, 0))
    forward(layout, parameters, tape)
    gains, hold, best = at(tape, layout[-1]["writes"]), 1, 0.0
    for saved in range(1, layout[-1]["outputs"]):
        if gains[saved] + saved * decision_cost > best:
            hold, best = saved + 1, gains[saved] + saved * decision_cost
    return hold
