"""A trial of perception and the agent on made-up input, before the run."""

import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from gymnasium.spaces import Box

from midstride.actors.node import ChoiceChecker
from midstride.actors.perception.history import Perception
from midstride.devices.spaces import observation_copier
from midstride.learners.node import checked_arrays
from midstride.running.prepare import Setup, blaming
from midstride.running.stage_groups import check_speed, time_layers
from midstride.runtime.arrays import Array
from midstride.runtime.experience import Transition

_DRY_RUN_STEPS = 1500


def _least_s(call: Callable[[], object]) -> float:
    """The first call may compile, so the quicker of two counts."""
    times = []
    for _ in range(2):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def dry_run_perception(setup: Setup, perception: Perception) -> Array:
    """A made-up state. The first real observation begins an episode, which clears this one away."""
    space = setup.observation_space
    space.seed(0)
    state = perception.perceive(observation_copier(space)(space.sample()), setup.safe_action, 0.0)
    dtype = np.float32 if setup.problem.features is None else np.int32
    return np.zeros(setup.problem.state_size, dtype) if state is None else state


def dry_run(setup: Setup, acting: bool, learning: bool) -> Setup:
    """Exercise a scratch agent on made-up experience, so that compiling and mistakes come before anything moves."""
    problem, rng = setup.problem, np.random.default_rng(0)
    with blaming("On a made-up observation, perception"):
        perception = setup.perception()
        state = dry_run_perception(setup, perception)
        perceive_s = _least_s(lambda: dry_run_perception(setup, perception))
    with blaming("On made-up experience, the agent"):
        settings = setup.experiment.agent
        if hasattr(settings, "warmup") and settings.warmup:  # a long one would outlast the rehearsal
            settings = settings.model_copy(update={"warmup": 0})
        agent, check = settings.build(problem, np.random.default_rng(setup.experiment.run.seed)), ChoiceChecker(problem)
        weights = checked_arrays(agent.learner.weights(), "weights")
        for policy in [agent.greedy or agent.policy, agent.policy][not acting :]:
            policy.begin_episode()
            choice = check(policy.choose(weights, state, rng))
        choose_s = _least_s(lambda: agent.policy.choose(weights, state, rng)) if acting else 0.0
        if isinstance(problem.action_space, Box):
            choice = choice._replace(action=np.nan_to_num(choice.action))
        for step in range(_DRY_RUN_STEPS if learning else 0):
            ends = step % 4 == 3
            following = None if ends else choice
            agent.learner.observe(
                Transition(state, choice, 1.0, problem.period_s, state, following, ends, step % 4 > 0)
            )
            agent.learner.train(rng)
            if ends and getattr(agent.learner, "updates", None) != 0:
                getattr(agent.learner, "changes", bool)()
                checked_arrays(agent.learner.save(), "save")
                break
    if (pipeline := setup.pipeline) and not setup.layers_s:  # the driver's figures stand for the workers too
        setup = replace(setup, layers_s=time_layers(pipeline))
        check_speed(pipeline, setup.experiment, setup.layers_s)
    return replace(setup, perceive_s=perceive_s, choose_s=choose_s)
