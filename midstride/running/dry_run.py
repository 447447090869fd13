"""Tries perception and the agent on made-up input, so that compiling and mistakes come before anything moves."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import cast

import numpy as np
from gymnasium.spaces import Box
from numpy.random import Generator

from midstride.actors.choices import ChoiceChecker
from midstride.actors.perception.node import Perceiver
from midstride.actors.policy import Policy, Problem
from midstride.devices.spaces import observation_copier
from midstride.learners.builder import AgentBuilder, BuiltAgent
from midstride.learners.learner import Learner
from midstride.learners.node import checked_arrays
from midstride.running.setup import Setup, blaming
from midstride.running.stage_groups import check_speed, time_layers
from midstride.runtime.arrays import Array, Arrays, Weights
from midstride.runtime.errors import BadInput
from midstride.runtime.experience import Choice, Transition

_MOST_STEPS = 1500
_EPISODE_STEPS = 4


def _least_s(call: Callable[[], object]) -> float:
    """The first call may compile, so the quicker of two counts."""
    times = []
    for _ in range(2):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def dry_run_perception(setup: Setup, perception: Perceiver) -> Array | Arrays:
    """A made-up state. The first real observation begins an episode, which clears this one away."""
    space = setup.observation_space
    space.seed(0)
    state = perception.perceive(observation_copier(space)(space.sample()), setup.safe_action, 0.0)
    if state is not None:
        return state
    problem = setup.problem
    if problem.state_spec is not None:
        return {name: np.zeros(shape, dtype) for name, (shape, dtype) in problem.state_spec.items()}
    return np.zeros(problem.state_size, np.float32 if problem.features is None else np.int32)


def dry_run(setup: Setup, acting: bool, learning: bool) -> Setup:
    """Exercise a scratch agent, and return the setup with what was measured. Raises BadInput.

    Args:
        acting: the policies may run in this process.
        learning: the learner may. With `acting` too, as in the driver or a spare worker, a learner that is built
            apart and placed on another host is left out, since this host may lack what it needs.
    """
    with blaming("On a made-up observation, perception"):
        perception = setup.perception()
        state = cast(Array, dry_run_perception(setup, perception))  # or a dict, for an agent that takes one
        setup = replace(setup, perceive_s=_least_s(lambda: dry_run_perception(setup, perception)))
    with blaming("On made-up experience, the agent"):
        setup = _try_agent(setup, state, acting, learning)
    if setup.pipeline and not setup.layers_s:  # the driver's figures stand for the workers too
        layers_s = time_layers(setup.pipeline)
        check_speed(setup.pipeline, setup.experiment, layers_s)
        setup = replace(setup, layers_s=layers_s)
    return setup


def _try_agent(setup: Setup, state: Array, acting: bool, learning: bool) -> Setup:
    rng = np.random.default_rng(0)
    builder = replace(setup, problem=replace(setup.problem, dry_run=True)).builder()
    if acting and setup.learner_is_remote and not isinstance(builder, BuiltAgent):
        learning = False
    learner = setup.learner(builder) if learning else None
    weights = _example_weights(builder, learner)
    if weights is None and learner is not None:
        setup = replace(setup, trial_weights=checked_arrays(learner.weights(), "weights"))
    if weights is None:
        weights = setup.trial_weights
    if weights is None:
        return setup

    policy, greedy = setup.policies(builder)
    if acting:
        _try_policy(greedy, weights, state, setup.problem, rng)
    choice = _try_policy(policy, weights, state, setup.problem, rng)
    if acting:
        setup = replace(setup, choose_s=_least_s(lambda: policy.choose(weights, state, rng)))
    if learner is not None:
        _try_learner(learner, state, choice, setup.problem, rng)
    return setup


def _example_weights(builder: AgentBuilder, learner: Learner | None) -> Weights | None:
    """The builder's. Every process tries the policy on these, so they must be like the learner's."""
    given = builder.example_weights()
    if given is None:
        return None
    example = checked_arrays(given, "weights")
    if learner is not None:
        example_shapes = {name: array.shape for name, array in example.items()}
        shapes = {name: array.shape for name, array in checked_arrays(learner.weights(), "weights").items()}
        if shapes != example_shapes:
            raise BadInput(
                f"The learner's weights are {shapes}, and the builder's example_weights() are {example_shapes}. "
                "Make example_weights return the same names and shapes, or None."
            )
    return example


def _try_policy(policy: Policy, weights: Weights, state: Array, problem: Problem, rng: Generator) -> Choice:
    policy.on_weights(weights)
    policy.begin_episode()
    return ChoiceChecker(problem)(policy.choose(weights, state, rng))


def _try_learner(learner: Learner, state: Array, choice: Choice, problem: Problem, rng: Generator) -> None:
    """Feed it short episodes until it has made an update, and then have it save."""
    if isinstance(problem.action_space, Box):
        choice = choice._replace(action=np.nan_to_num(choice.action))
    for number in range(_MOST_STEPS):
        first = number % _EPISODE_STEPS == 0
        last = (number + 1) % _EPISODE_STEPS == 0
        next_choice = None if last else choice
        step = Transition(state, choice, 1.0, problem.period_s, state, next_choice, last, follows=not first)
        learner.observe(step._replace(applied=choice.action))
        learner.train(rng)
        if last and learner.updates != 0:
            learner.changes()
            checked_arrays(learner.save(), "save")
            return
