"""A Policy and a Learner of your own: REINFORCE on a linear softmax, for discrete actions."""

import math

import numpy as np

from midstride import Agent, Choice


def probabilities(matrix, state):
    preferences = matrix @ state
    odds = np.exp(preferences - preferences.max())
    return odds / odds.sum()


class Softmax:
    def __init__(self, greedy):
        self.greedy = greedy

    def begin_episode(self):
        pass

    def choose(self, weights, state, rng):
        chances = probabilities(weights["matrix"], state)
        action = chances.argmax() if self.greedy else rng.choice(len(chances), p=chances)
        return Choice(action, math.log(chances[action]))


class Reinforce:
    def __init__(self, problem, step_size):
        self.matrix = np.zeros((problem.action_space.n, problem.state_size))
        self.horizon_s, self.step_size = problem.horizon_s, step_size
        self.episode, self.finished = [], []
        self.updates = 0

    def observe(self, step):
        if not step.follows:  # a new episode, or a gap in this one
            self.episode = []
        self.episode.append(step)
        if step.next_choice is None:
            self.finished.append(self.episode)

    def train(self, rng):
        if not self.finished:
            return False
        returns, gradients, total = [], [], 0.0
        for step in reversed(self.finished.pop(0)):
            total = step.reward + math.exp(-step.elapsed_s / self.horizon_s) * total
            surprise = -probabilities(self.matrix, step.state)
            surprise[step.choice.action] += 1
            returns.append(total)
            gradients.append(np.outer(surprise, step.state))
        advantages = (np.array(returns) - np.mean(returns)) / (np.std(returns) + 1e-8)
        self.matrix += self.step_size * np.tensordot(advantages, gradients, 1) / math.sqrt(len(returns))
        self.updates += 1
        return bool(self.finished)

    def weights(self):
        return {"matrix": self.matrix}

    def save(self):
        return {"matrix": self.matrix, "updates": np.array(self.updates)}

    def restore(self, saved):
        self.matrix, self.updates = saved["matrix"], int(saved["updates"])


def make(problem, rng, step_size):
    return Agent(Softmax(greedy=False), Reinforce(problem, step_size), greedy=Softmax(greedy=True))
