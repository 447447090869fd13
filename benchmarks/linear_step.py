"""Time one step (choose, then learn) of AC-S against dense numpy, and of SARSA(λ) against swiftsarsa.

All get the same recorded Critterbot states: 51 active among 50,001 features, γ 0.99, λ 0.7. Rounds alternate between
the two sides, and the best of each is kept. Needs `pip install swiftsarsa`.
"""

import math
import time
from dataclasses import replace

import numpy as np
import swiftsarsa
from gymnasium.spaces import Discrete

from midstride.actors.linear import epsilon_greedy
from midstride.actors.perception.history import Perception, PerceptionConfig
from midstride.actors.policy import Problem
from midstride.config.agents.actor_critic import ActorCriticSettings
from midstride.config.agents.td import TdSettings
from midstride.devices.sim.critterbot import Critterbot
from midstride.learners.linear.traces import CUTOFF
from midstride.runtime.experience import Transition

STEPS = 5000
ROUNDS = 7
GAMMA = 0.99
LAMBDA = 0.7
ACTIONS = 3
rng = np.random.default_rng(0)


def record():
    robot = Critterbot()
    safe = np.zeros(1, np.float32)
    perception = Perception(
        PerceptionConfig(history=5, actions=5, features=True), robot.observation_space, robot.action_space, safe
    )
    robot.reset(0, rng)
    steps = []
    for now in range(0, STEPS * 10**7, 10**7):
        sample = robot.read(now)
        action = np.float32(rng.normal(0, 40, 1).clip(-93, 93))
        steps.append((perception.perceive(sample.observation, safe, 0), sample.reward))
        robot.write(now, action)
        perception.chosen(action)
    return steps, Problem(perception.size, robot.action_space, 0.01, -0.01 / math.log(GAMMA), perception.features)


def ours(agent, steps):
    choose = agent.policy.choose
    observe = agent.learner.observe
    weights = agent.learner.weights()
    state = steps[0][0]
    choice = choose(weights, state, rng)
    for next_state, reward in steps:
        next_choice = choose(weights, next_state, rng)
        observe(Transition(state, choice, reward, 0.01, next_state, next_choice, False, True))
        state = next_state
        choice = next_choice


def dense(features, steps):
    """Dense traces, updated in place. Features are still looked up by index."""
    weights, traces, scratch = np.zeros((3, 3, features))
    step_sizes = np.array([[1.0], [0.1], [0.1]]) / len(steps[0][0]) / 10
    state = steps[0][0]
    for next_state, reward in steps:
        value, mean, log_sigma = weights[:, state].sum(1).tolist()
        sigma = math.exp(min(0, max(-3.7, log_sigma)))
        offset = rng.normal(mean, sigma) - mean
        error = reward + GAMMA * weights[0, next_state].sum() - value
        traces *= GAMMA * LAMBDA
        traces[:, state] += [[1], [offset], [offset**2 - sigma**2]]
        weights += np.multiply(traces, step_sizes * error, out=scratch)
        state = next_state


def swift(learner, steps):
    for state, reward in steps:
        learner.learn(state, reward, GAMMA, epsilon_greedy(learner.get_action_values(state), 0.1, rng)[0])


def compare(name, peer, *sides):
    best = [math.inf, math.inf]
    for _ in range(ROUNDS):
        for side, (run, subject, steps) in enumerate(sides):
            began = time.perf_counter()
            run(subject, steps)
            best[side] = min(best[side], (time.perf_counter() - began) / len(steps) * 1e6)
    print(f"{name}: {best[0]:.1f} µs; {peer}: {best[1]:.1f} µs; ratio {best[1] / best[0]:.1f}")


def main():
    steps, problem = record()
    print(f"{problem.features:,} features, {problem.state_size} active")
    critic = ActorCriticSettings(kind="actor-critic").build(problem, rng)
    # Dense traces turn denormal after 1,900 steps, which would slow the peer unfairly.
    compare("AC-S", "dense numpy", (ours, critic, steps), (dense, problem.features, steps[:1000]))
    sarsa = TdSettings(kind="sarsa").build(replace(problem, action_space=Discrete(ACTIONS)), rng)
    peer = swiftsarsa.SwiftSarsaBinaryFeatures(problem.features, ACTIONS, LAMBDA, 1e-3, 1e-3, 0.3, 0.999, CUTOFF, 1e-8)
    listed = [(state.tolist(), reward) for state, reward in steps]
    compare("SARSA(λ)", "swiftsarsa", (ours, sarsa, steps), (swift, peer, listed))


if __name__ == "__main__":
    main()
