"""A device and an agent simple enough to work out by hand. In one process, they leave their records here."""

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Tuple

import midstride
from midstride import Agent, Choice, Sample

MS = 1_000_000
calls = []
"""(what, now, value) for each call to a Counter."""
observed = []
"""Each transition that a Listener was given."""


class Counter:
    """Reads the number of steps in the episode, and pays that number as the reward."""

    observation_space = Box(0, 1e6, (1,))
    action_space = Box(-1, 1, (1,))
    hardware = False
    period_s = 0.01
    safe_action = -0.5

    def __init__(self, length=5, ending="terminated", raises_at=None, every=1):
        self.length, self.ending, self.raises_at, self.every = length, ending, raises_at, every
        self.buffer, self.reads = np.zeros(1, np.float32), 0

    def reset(self, now, rng):
        calls.append(("reset", now, None))
        self.step = -1

    def write(self, now, action):
        calls.append(("write", now, float(action[0])))

    def read(self, now):
        calls.append(("read", now, None))
        self.reads += 1
        if self.reads % self.every:
            return None
        self.step += 1
        if self.step == self.raises_at:
            raise ZeroDivisionError("the toy broke")
        self.buffer[0] = self.step  # reused, as real devices do
        return Sample(self.buffer, self.step, **{self.ending: self.step == self.length})

    def halt(self):
        calls.append(("halt", None, None))


class Nested(Counter):
    observation_space = Dict(speed=Box(-9, 9, (2,), np.float64), parts=Tuple([Discrete(3, start=1), Box(0, 9, (1, 1))]))

    def read(self, now):
        return super().read(now)._replace(observation={"speed": [0.5, -2], "parts": (2, [[self.step]])})


class Echo:
    """Chooses `gain` times the state's first value."""

    def __init__(self, gain, hold):
        self.gain, self.hold = gain, hold

    def begin_episode(self):
        pass

    def choose(self, weights, state, rng):
        return Choice([self.gain * float(state[0])], hold=self.hold, extras={"seen": int(weights["seen"][0])})


class Listener:
    """Its one weight counts the transitions that it has seen."""

    def __init__(self):
        self.seen = np.zeros(1)

    def observe(self, step):
        if step.number:  # those of the dry run have none
            observed.append(step)
        self.seen += 1

    def train(self, rng):
        return False

    def weights(self):
        return {"seen": self.seen}

    save = weights

    def restore(self, saved):
        self.seen = saved["seen"]


def echo(problem, rng, gain=0.1, hold=1, latency_s=0.0):
    return Agent(Echo(gain, hold), Listener(), Echo(-gain, 1), latency_s)


def tables(device=Counter, **options):
    return {
        "world": {"kind": f"support.toys:{device.__name__}", "options": options},
        "agent": {"kind": "support.toys:echo"},
    }


def play(changes=None, target=None, **options):
    """Run on the virtual clock, with fresh records."""
    calls.clear()
    observed.clear()
    options = {"clock": "virtual", "out": False, "quiet": True} | options
    return midstride.run(target or tables(), set=changes, **options)


def writes():
    """(milliseconds since the first read, action) for each write."""
    start = next(now for what, now, _ in calls if what == "read")
    return [((now - start) / MS, round(value, 6)) for what, now, value in calls if what == "write"]
