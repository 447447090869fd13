"""What a policy decides, and what a learner is told about it."""

from typing import TYPE_CHECKING, Any, Final, Generic, Literal, NamedTuple, TypeVar

from midstride.runtime.arrays import Action, Array, Arrays

if TYPE_CHECKING:  # a TypeVar takes a default only from Python 3.13
    import typing_extensions

    StateT = typing_extensions.TypeVar("StateT", bound=Array | Arrays, default=Array, covariant=True)
else:
    StateT = TypeVar("StateT", bound=Array | Arrays, covariant=True)
"""A state is one flat array, or with `perception.flatten = false` a dict of typed arrays."""

ActedBy = Literal["agent", "person", "safe", "unknown"]
"""Whose action it is. "safe" is the device's safe action. Recordings from before format 3 do not say."""
AGENT: Final = "agent"
PERSON: Final = "person"
SAFE: Final = "safe"
UNKNOWN: Final = "unknown"


class Choice(NamedTuple):
    """A policy's answer to a state."""

    action: Action
    log_probability: float = 0.0
    """Of this action under the behaviour policy; a density for a Box."""
    hold: int = 1
    """Periods of world time to keep the action for. The policy is not asked again until they have passed."""
    held: int = 0
    """Set by the actor: periods of the hold that have already passed. 0 marks a decision."""
    extras: Any = None
    """Anything else that the learner needs: numbers, strings, arrays, and lists or dicts of them."""


class Transition(NamedTuple, Generic[StateT]):
    """One step of experience. There is one for every reading, also during a hold."""

    state: StateT
    choice: Choice
    """The action to credit: the policy's choice, or the person's action when `acted_by` is "person"."""
    reward: float
    """All that accrued between the two states."""
    elapsed_s: float
    """World time between the two states. Discount by exp(-elapsed_s / horizon_s)."""
    next_state: StateT
    next_choice: Choice | None
    """The policy's. None when the episode ended, by termination or by truncation."""
    terminated: bool
    """Nothing follows `next_state`, so do not bootstrap from it."""
    follows: bool
    """`state` is the last transition's `next_state`. False at each episode's start, after any loss, and after a
    handover between the agent and a person: cut eligibility traces and n-step windows there."""
    version: int = 0
    """Of the weights that the actor held at `next_state`."""
    number: int = 0
    """Counts the transitions sent, so that the learner's node sees losses."""
    applied: Action | None = None
    """The action in force at the device when `next_state` was read, after any delay, clipping or ramp."""
    acted_by: ActedBy = AGENT
    """Who gave `applied`."""
