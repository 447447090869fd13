"""The protocol of a policy, and the problem that an agent is built for."""

import inspect
from dataclasses import dataclass
from typing import Literal, Protocol, TypeAlias

import numpy as np
from gymnasium.spaces import Box, Discrete
from numpy.random import Generator

from midstride.runtime.arrays import Action, Array, Arrays, Weights
from midstride.runtime.experience import Choice

ActionSpace: TypeAlias = "Box | Discrete[np.int64]"


@dataclass(frozen=True)
class Problem:
    """The world as the agent sees it, after perception."""

    state_size: int
    """The length of every state."""
    action_space: ActionSpace
    """A flat float32 Box in the device's units, or a Discrete that starts at 0."""
    period_s: float
    horizon_s: float
    """Discounts are exp(-elapsed_s / horizon_s). May be infinite."""
    features: int | None = None
    """None: a state is an unnormalised float32 vector. Otherwise it is the int32 indices of the active ones among
    this many binary features; a table has one active."""
    normalise: bool = True
    """Whether the learner should keep statistics of vector states, and publish them with its weights."""
    hardware: bool = False
    """Something real moves, so exploration should be smooth."""
    state_spec: dict[str, tuple[tuple[int, ...], str]] | None = None
    """With `perception.flatten = false`, a state is a dict of arrays, and this has the shape and dtype of each.
    `state_size` is then their total number of values."""
    discrete_observations: bool = False
    """Whether the device observes one of a finite number of states, as in a grid world."""
    safe_action: Action = 0
    """What the device does while it has no command."""
    delay_s: float = 0.0
    """The device's own delay, from a reading to the effect of the command that answers it."""
    dry_run: bool = False
    """The agent is a scratch copy, to be tried on made-up experience. It should skip its warm-up, if any."""
    one_hot: bool = False
    """Whether a vector state is just a Discrete observation: a 1 in its place, and 0 elsewhere."""


StateKind = Literal["vector", "features", "either"]
"""The states that an agent needs: see `Problem.features`. With "either", `perception.tilings` decides."""


class Policy(Protocol):
    """Chooses actions. The actor calls it like this:

        policy.on_weights(weights)              # first, and whenever new weights have arrived
        for each episode:
            policy.begin_episode()
            for each state:
                choice = policy.choose(weights, state, rng)

    A class of your own needs only `begin_episode` and `choose`, and need not inherit from this one.
    """

    choose_s: float = 10e-6
    """The time that the virtual clock charges for one `choose`."""

    def begin_episode(self) -> None:
        """Forget whatever belongs to the last episode, such as correlated noise."""
        return None

    def choose(self, weights: Weights, state: Array, rng: Generator) -> Choice:
        """Choose an action for a state of shape [state_size], or for a dict of arrays if there is a `state_spec`.

        It runs on the control path. It changes neither `weights` nor `state`, and keeps no reference to `weights`.
        """
        ...

    def on_weights(self, weights: Weights) -> None:
        """Take note of new weights, between two decisions. Slow work, such as loading a model, belongs here."""
        return None

    def save(self) -> Arrays | None:
        """All that the policy remembers from one decision to the next, so that a replay can start mid-episode.

        A policy that remembers nothing returns {}. None means that it has no way to save.
        """
        return None

    def restore(self, saved: Arrays) -> None:
        """Put a newly built policy into the state that `save` returned. No `begin_episode` comes before or after."""
        return None


class AdaptedPolicy(Policy):
    """A user's policy, with defaults for the members that it lacks. Its own methods are called directly."""

    def __init__(self, own: object) -> None:
        for name in ("choose_s", "begin_episode", "choose", "on_weights"):
            if hasattr(own, name):
                setattr(self, name, getattr(own, name))
        if _can_save(own):
            for name in ("save", "restore"):
                setattr(self, name, getattr(own, name))

    def choose(self, weights: Weights, state: Array, rng: Generator) -> Choice:
        raise NotImplementedError("The policy has no `choose`.")


def _can_save(own: object) -> bool:
    """A `save(path)` of the user's, written for some other purpose, does not count."""
    save = getattr(own, "save", None)
    return callable(save) and hasattr(own, "restore") and not inspect.signature(save).parameters


def complete_policy(policy: Policy) -> Policy:
    """The policy itself if it already fits the whole protocol, and otherwise an adapter that does."""
    if Policy in type(policy).__mro__ and _can_save(policy):
        return policy
    return AdaptedPolicy(policy)
