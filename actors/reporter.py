"""An actor's reports to the learner."""

from math import isfinite

from midstride.runtime.durations import SECOND
from midstride.runtime.experience import Choice, Transition
from midstride.runtime.messages import TERMINATED, State, build
from midstride.runtime.node import Context


class Reporter:
    def __init__(self, context: Context) -> None:
        self.follows = False
        """Set it to False at an episode's start, and wherever a step is left out."""
        self._context, self._number = context, context.incarnation << 40

    def report(self, last: State, choice: Choice, state: State, next_choice: Choice | None, version: int) -> bool:
        """Send the step between two states of an episode, unless the device was not following the agent all along."""
        reward = state.reward_total - last.reward_total
        if state.gaps != last.gaps or not isfinite(reward):
            self.follows = False
            self._context.counts["transitions_cut"] += 1
            return False
        self._number += 1
        elapsed_s, terminated = (state.tick_ns - last.tick_ns) / SECOND, state.ending == TERMINATED
        step = (last.value, choice, reward, elapsed_s, state.value, next_choice, terminated, self.follows)
        self._context.send(build(Transition, (*step, version, self._number)))
        self.follows = True
        return True
